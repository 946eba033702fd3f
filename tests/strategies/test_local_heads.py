import keras
import numpy as np
import pytest
from keras import layers, ops

import keras_es
from keras_es.fitness import Gym, NumPy
from keras_es.rules.pooling import Grid
from keras_es.strategies import LocalHeads
from tests.families import Tied, floats
from tests.helpers import (
    BACKEND,
    assert_close,
    assert_identical,
    class_data,
    compiled,
    cosine,
    extras_of,
    fit_steps,
    numbers,
    prepare,
    regression_data,
    small_network,
    strategy_of,
    summary_of,
    tensorflow_only,
)

LOSS = "sparse_categorical_crossentropy"


def with_random_heads(model, *batch):
    """New heads are zero, and would give no credit. Returns the kernels that they have now."""
    prepare(model, *batch)
    rng, variables = np.random.default_rng(0), extras_of(model).variables
    kernels = [variable for name, variable in variables.items() if name.endswith(".kernel")]
    for kernel in kernels:
        kernel.assign(rng.normal(size=kernel.shape) / np.sqrt(kernel.shape[0]))
    return [kernel.numpy() for kernel in kernels]


def change_in_a_step(model, *batch):
    before = [variable.numpy() for variable in model.network.trainable_variables]
    model.train_on_batch(*batch)
    return [
        old - new.numpy()
        for old, new in zip(before, model.network.trainable_variables, strict=True)
    ]


def gradient(loss, network):
    variables = network.trainable_variables

    def of_values(values):
        held = [(v, v.value) for v in network.non_trainable_variables]
        with keras.StatelessScope([*held, *zip(variables, values, strict=True)]):
            return loss()

    values = [ops.convert_to_tensor(variable.numpy()) for variable in variables]
    if BACKEND == "jax":
        import jax

        return numbers(jax.jit(jax.grad(of_values))(values))
    import tensorflow as tf

    with tf.GradientTape() as tape:
        tape.watch(values)
        result = of_values(values)
    return numbers(tape.gradient(result, values))


def residual():
    """A function of the input, and of what to do wherever a kernel reads a block's output."""
    stem = [
        layers.Conv2D(4, 3, padding="same"),
        layers.BatchNormalization(),
        layers.Activation("tanh"),
    ]
    stem = keras.Sequential(stem)
    depthwise, groups = (
        layers.DepthwiseConv2D(2, padding="same", depth_multiplier=2),
        layers.GroupNormalization(2),
    )
    separable = layers.SeparableConv2D(4, 2, padding="same", depth_multiplier=2, activation="tanh")
    strided, norm = layers.Conv2D(4, 2, 2, "same", groups=2), layers.LayerNormalization()
    hidden, rms = (
        layers.Dense(5, kernel_regularizer=keras.regularizers.L2(0.1)),
        layers.RMSNormalization(),
    )
    last = layers.Dense(3, "softmax")

    def run(x, read):
        x = stem(x, training=True)
        branch = separable(read(ops.tanh(groups(depthwise(read(x))))))
        x = layers.MaxPool2D()(
            x + branch * ops.sigmoid(layers.GlobalAveragePooling2D(keepdims=True)(x))
        )
        x = layers.Flatten()(layers.AveragePooling2D(2)(norm(strided(read(x)))))
        return last(read(rms(hidden(read(x)))))

    return run, hidden


def test_a_step_is_backprops_on_the_local_losses():
    (run, hidden), inputs = residual(), keras.Input((7, 6, 2))
    network = keras.Model(inputs, run(inputs, lambda x: x))
    x, y, weights = floats(7, 6, 2), np.arange(6) % 3, np.linspace(0.5, 2, 6, dtype="float32")
    optimizer = keras.optimizers.SGD(1.0)
    model = compiled(network, LocalHeads(sigma=0.01), optimizer=optimizer, loss=LOSS)
    kernels = with_random_heads(model, x, y, weights)

    def local_losses():
        predictions, left = [], list(kernels)

        def read(x):
            units, kernel = ops.reshape(x, (len(y), -1)), left.pop(0)
            units /= ops.sqrt(ops.mean(units**2))
            predictions.append(ops.softmax(units @ kernel[:-1] + kernel[-1]))
            return ops.stop_gradient(x)

        predictions.append(run(ops.convert_to_tensor(x), read))
        assert not left
        loss = keras.losses.SparseCategoricalCrossentropy()
        return sum(loss(y, p, weights) for p in predictions) + 0.1 * ops.sum(hidden.kernel**2)

    wanted = gradient(local_losses, network)
    for got, part in zip(change_in_a_step(model, x, y, weights), wanted, strict=True):
        # A bias before a BatchNorm has no slope at all.
        np.testing.assert_allclose(got, part, atol=0.01 * np.abs(part).max() + 1e-5)
    text = summary_of(model)
    assert "local loss" in text and "head 5, which reads 5 units" in text and "whole" not in text


@pytest.mark.filterwarnings("ignore:.*rms_scaling")
def test_a_last_normalisation_with_other_options_moves_as_under_backprop():
    norm = layers.LayerNormalization(rms_scaling=True, center=False)
    network = keras.Sequential([small_network(head="sigmoid"), norm])
    model = compiled(network, "local_heads", optimizer=keras.optimizers.SGD(1.0), run_eagerly=True)
    x, y = regression_data(64)
    y += [12, -12, 12]
    wanted = gradient(lambda: ops.mean((network(x) - y) ** 2), network)
    assert cosine(change_in_a_step(model, x, y)[-1], wanted[-1]) > 0.95


@pytest.mark.parametrize("channels_first", [False, True])
def test_a_grid_averages_its_cells_and_hands_their_credit_back(channels_first):
    x = floats(7, 8, 3)
    given = ops.convert_to_tensor(np.moveaxis(x, -1, 1) if channels_first else x)
    grid = Grid.over(tuple(given.shape[1:]), channels_first, most=47)
    cells = np.pad(x, [(0, 0), (0, 1), (0, 0), (0, 0)]).reshape(6, 2, 4, 2, 4, 3).mean((2, 4))
    assert_close(numbers([grid.pooled(given)]), [cells.reshape(6, 12)])
    credit = floats(12)
    back = numbers([grid.unpool(ops.convert_to_tensor(credit), given) * given])[0]
    assert_close([back.sum((1, 2, 3))], [(credit * cells.reshape(6, 12)).sum(1)])


@tensorflow_only
def test_probes_meet_the_dropout_mask_of_the_pass_although_xla_runs_them():
    body = [layers.RandomTranslation(0.1, 0.1), layers.Conv2D(32, 2), layers.Flatten()]
    network = keras.Sequential(
        [keras.Input((2, 2, 1)), *body, layers.Dropout(0.5), layers.Dense(3)]
    )
    model = compiled(network, "local_heads", optimizer="sgd", jit_compile="auto")
    batch = floats(2, 2, 1)[:1], floats(3)[:1]
    with_random_heads(model, *batch)
    assert strategy_of(model)._is_fused
    _, bias, kernel, _ = change_in_a_step(model, *batch)
    kept = kernel.any(1)
    assert 4 < kept.sum() < 28
    np.testing.assert_array_equal(bias != 0, kept)


class Block(layers.Layer):
    def __init__(self):
        super().__init__()
        self.dense, self.activation = layers.Dense(4), layers.PReLU()

    def call(self, x):
        return self.activation(self.dense(x))


def test_it_looks_into_custom_layers_and_perturbs_unknown_ones_whole():
    block, last = Block(), layers.Dense(3, activity_regularizer="l2")
    network, (x, y) = keras.Sequential([keras.Input((4,)), block, last]), regression_data()
    model = compiled(network, "local_heads", optimizer=keras.optimizers.SGD(1.0))
    (kernel,) = with_random_heads(model, x, y)

    def local_losses():
        units = block(x)
        rows = units / ops.sqrt(ops.mean(units**2))
        outputs = (rows @ kernel[:-1] + kernel[-1], last(ops.stop_gradient(units)))
        penalty = 0.01 * ops.sum(last(units) ** 2) / len(x)
        return sum(ops.mean((output - y) ** 2) for output in outputs) + penalty

    wanted = gradient(local_losses, network)
    assert min(map(cosine, change_in_a_step(model, x, y), wanted)) > 0.9
    assert summary_of(model).count("perturbed whole") == 1


def test_it_trains_signs_on_accuracy_in_half_precision_past_a_bad_example():
    hidden = [layers.Dense(8, ops.sign, dtype="mixed_bfloat16") for _ in range(2)]
    network = keras.Sequential([keras.Input((4,)), *hidden, layers.Dense(3)])
    optimizer = keras.optimizers.Adam(0.03)
    model = compiled(network, "local_heads", optimizer=optimizer, loss=None, fitness="accuracy")
    x, y = class_data(256)
    fit_steps(model, 200, np.r_[x, np.full_like(x[:1], np.nan)], np.r_[y, y[:1]])
    assert np.mean(np.argmax(network(x), 1) == y) > 0.9
    assert all(layer.bias.numpy().all() for layer in hidden)


def test_a_block_does_not_fade_under_a_head_that_is_too_confident():
    norm, (x, y) = layers.BatchNormalization(), class_data(64)
    body = [layers.Dense(64), norm, layers.ReLU(), layers.Dense(3, "softmax")]
    network, optimizer = keras.Sequential([keras.Input((4,)), *body]), keras.optimizers.Adam(0.01)
    model, rng = compiled(network, "local_heads", optimizer=optimizer, loss=LOSS), np.random
    model.fit(np.tile(x, (200, 1)), rng.choice(y, 200 * len(y)), batch_size=16, verbose=0)
    assert np.sqrt(np.mean(norm.gamma.numpy() ** 2)) > 0.5


def test_a_trace_for_sequences_of_any_length_takes_the_steps_of_an_eager_run():
    rng = np.random.default_rng(0)
    batches = [(rng.integers(0, 5, (6, length)), floats(1)) for length in (6, 3, 6)]

    def trained(run_eagerly):
        keras.utils.set_random_seed(0)
        body = [layers.Embedding(5, 200), layers.Conv1D(4, 2), layers.GlobalMaxPool1D()]
        network = keras.Sequential([keras.Input((None,), dtype="int32"), *body, layers.Dense(1)])
        model = compiled(network, "local_heads", optimizer="sgd", run_eagerly=run_eagerly)
        with_random_heads(model, *batches[0])
        before = network.get_weights()
        model.fit((batch for batch in batches), verbose=0, shuffle=False)
        return list(map(np.subtract, network.get_weights(), before))

    changes = trained(False)
    assert all(change.any() for change in changes)
    assert_close(changes, trained(True), 0.01)


def test_a_swarm_resumes_exactly_with_its_heads_and_the_network_has_none(tmp_path):
    swarm, data = keras_es.Swarm(walkers=2, clone_every=2), class_data()
    model = compiled(small_network(head="softmax"), "local_heads", loss=LOSS, swarm=swarm)
    fit_steps(model, 3, *data)
    model.save(tmp_path / "run.keras")
    loaded = keras.saving.load_model(tmp_path / "run.keras")
    for one in (model, loaded):
        fit_steps(one, 3, *data)
    assert_identical(loaded.get_weights(), model.get_weights())
    assert extras_of(loaded).array("swarm.walkers.extras.heads.blocks.0.kernel").any()
    assert len(model.network.weights) == 4


def test_the_usual_callbacks_work_and_a_checkpoint_of_weights_holds_the_heads(tmp_path):
    model = compiled(small_network(head="softmax"), "local_heads", loss=LOSS)
    data, file = class_data(), tmp_path / "run.weights.h5"
    callbacks = [
        keras.callbacks.ModelCheckpoint(file, save_weights_only=True),
        keras.callbacks.EarlyStopping(min_delta=9.0, patience=1),
    ]
    logs = model.fit(*data, epochs=9, validation_data=data, callbacks=callbacks, verbose=0).history
    assert logs.keys() == {"loss", "val_loss", "sigma", "evaluations"} and len(logs["loss"]) == 2
    fit_steps(model, 2, *data)
    wanted = model.get_weights()
    model.load_weights(file)
    fit_steps(model, 2, *data)
    assert_identical(model.get_weights(), wanted)


def frozen_end():
    network = small_network()
    network.layers[-1].trainable = False
    return network


def sequence_end():
    return keras.Sequential([*small_network().layers, layers.Reshape((3, 1))])


class OwnWeight(Tied):
    def call(self, x):
        return self.head(self.encoder(self.gain * x))


@pytest.mark.parametrize(
    ("make_network", "options", "cause"),
    [
        (lambda: keras.Sequential([layers.Dense(3)]), {}, "no layer with trainable weights"),
        (frozen_end, {}, "last layers are frozen"),
        (sequence_end, {}, "one vector for each example"),
        (OwnWeight, {"loss": lambda y, p: p[:, 0]}, "belongs to none of its layers"),
        (small_network, {"fitness": NumPy(lambda y, p: np.std(p))}, "a score for each example"),
    ],
)
def test_what_heads_cannot_serve_is_refused_with_a_pointer(make_network, options, cause):
    model = compiled(make_network(), "local_heads", **options)
    with pytest.raises(ValueError, match=f"{cause}.*Use the default strategy"):
        model.train_on_batch(*regression_data())


def test_other_refusals_change_nothing():
    with pytest.raises(ValueError, match="a simulator gives one score"):
        keras_es.ESModel(small_network(), "local_heads", fitness=Gym("CartPole-v1"))
    model = compiled(strategy="local_heads")
    with pytest.raises(ValueError, match="Use `fit` or `train_on_batch`"):
        model.estimate_gradient(*regression_data())
    with pytest.raises(ValueError, match="Use the default strategy"):
        model.fitness = lambda y, p: ops.std(p)
    assert model.fitness is None
