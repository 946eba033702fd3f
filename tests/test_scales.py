"""The default follows backprop, whatever the size of the targets and of the heads' weights."""

import keras
import numpy as np
import pytest
from keras import layers

import keras_es
from keras_es.strategies import PerExampleES
from tests.helpers import Descent, assert_close, autodiff, compiled, cosine, small_network
from tests.reference import decorrelated

RNG = np.random.default_rng(0)
X = RNG.normal(size=(640 * 32, 8)).astype("float32")
CLASSES = (X @ RNG.normal(size=(8, 4))).argmax(1)


def predictions(make_network, x, y, rate, batch_size=32, seed=0, **options):
    """After one epoch of the default, and after one of backprop from the same weights."""
    results = []
    for wrap in (keras_es.ESModel, lambda network: network):
        keras.utils.set_random_seed(seed)
        network = make_network()
        model = wrap(network)
        model.compile(keras.optimizers.Adam(rate), **options, steps_per_execution=32)
        model.fit(x, y, batch_size=batch_size, shuffle=False, verbose=0)
        results.append(keras.tree.map_structure(np.asarray, network(x)))
    return results


def one_hidden_layer(width):
    return keras.Sequential([keras.Input((8,)), layers.Dense(width, "relu"), layers.Dense(1)])


@pytest.mark.parametrize(("scale", "slack"), [(1000, 1.5), (0.001, 3)])
def test_targets_of_any_size(scale, slack):
    y = scale * (5 + X[:, :1])
    found = predictions(lambda: one_hidden_layer(100), X, y, 0.02, loss="mse")
    ours, backprops = np.mean((np.array(found) - y) ** 2, (1, 2))
    assert ours < slack * backprops


def test_single_examples_with_large_targets_learn_more_than_their_mean():
    x = X[:1280]
    y = 1000 * (5 + x[:, :1])
    model = compiled(one_hidden_layer(32), optimizer=keras.optimizers.Adam(0.02))
    model.fit(x, y, batch_size=1, shuffle=False, verbose=0)
    assert np.mean((model.predict_on_batch(x) - y) ** 2) < y.var() / 2


def test_a_light_head_with_large_targets_learns_beside_a_classifier():
    def network():
        hidden = layers.Dense(64, "relu")(inputs := keras.Input((8,)))
        return keras.Model(inputs, [layers.Dense(1)(hidden), layers.Dense(4, "softmax")(hidden)])

    y, losses = 5000 + 1000 * X[:, :1], ["mse", "sparse_categorical_crossentropy"]
    ours, backprops = predictions(
        network, X, [y, CLASSES], 0.03, loss=losses, loss_weights=[1e-6, 1]
    )
    assert np.mean((ours[0] - y) ** 2) < 3 * np.mean((backprops[0] - y) ** 2)
    assert np.mean(ours[1].argmax(1) == CLASSES) > np.mean(backprops[1].argmax(1) == CLASSES) - 0.05


def test_an_autoencoder_with_a_narrow_middle():
    def network():
        body = [layers.Dense(32, "relu"), layers.Dense(3), layers.Dense(32, "relu")]
        return keras.Sequential([keras.Input((40,)), *body, layers.Dense(40)])

    x = np.float32(X[:, :3] @ np.random.default_rng(1).normal(size=(3, 40)) / np.sqrt(3))
    ours, backprops = (np.mean((p - x) ** 2) for p in predictions(network, x, x, 0.003, loss="mse"))
    assert ours < 2 * backprops


def test_with_more_pairs_than_units_a_step_is_near_the_decorrelated_gradient():
    network, x, y = small_network(), X[:2, :4], X[:2, 4:7]
    strategy = PerExampleES(population_size=126, sigma=0.01, chunk_size=50)
    model, before = compiled(network, strategy, optimizer=Descent(1.0)), network.get_weights()
    wanted = decorrelated(x, *autodiff(model, x, y)[:2])
    model.train_on_batch(x, y)
    moves = [b - a for b, a in zip(before, network.get_weights(), strict=True)]
    assert cosine(moves[0], wanted[0]) > 0.98
    assert_close(moves[:2], wanted, 0.5)  # a unit's movements vary in size, by chance


def test_local_heads_reach_large_targets():
    x = np.tile(X, (4, 1))
    y = 1000 + 100 * (np.abs(x[:, :1]) + x[:, 1:2])
    body = [layers.Dense(32, "relu"), layers.Dense(32, "relu"), layers.Dense(1)]
    model = compiled(keras.Sequential([keras.Input((8,)), *body]), "local_heads")
    model.fit(x, y, verbose=0)
    assert np.mean((model.predict_on_batch(x) - y) ** 2) < y.var()


@pytest.mark.parametrize(
    "middle",
    [
        lambda: layers.SeparableConv1D(16, 3, activation="relu"),
        lambda: layers.Conv1DTranspose(16, 3, activation="relu"),
    ],
)
def test_the_noise_of_a_layer_with_small_outputs_does_not_swamp_them(middle):
    """Such noise would raise the candidates' loss far above the network's, and stall the rest."""
    body = [layers.Reshape((8, 1)), layers.Conv1D(16, 2, activation="relu"), middle()]
    network = keras.Sequential([keras.Input((8,)), *body, layers.Flatten(), layers.Dense(4)])
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model = compiled(network, optimizer=keras.optimizers.Adam(0.003), loss=loss)
    x, y = 0.1 * X[: 300 * 32], CLASSES[: 300 * 32]
    model.fit(x, y, verbose=0)
    assert np.mean(model.predict_on_batch(x).argmax(1) == y) > 0.65
