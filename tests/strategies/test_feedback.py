"""The feedback matrices that `PerExampleES` learns over many steps."""

import keras
import numpy as np
import pytest
from keras import layers, ops

from keras_es import Swarm
from keras_es.preconditioning import ROWS
from keras_es.rules.conv import PlainConvRule
from keras_es.strategies import PerExampleES
from keras_es.strategies.per_example.feedback import GROUP_SIZE, Movements, fit_changes
from tests.helpers import (
    Noting,
    assert_agrees_with_autodiff,
    assert_close,
    assert_identical,
    autodiff,
    compiled,
    cosine,
    extras_of,
    fit_steps,
    numbers,
    prepare,
    strategy_of,
    summary_of,
)


def data_for(network, count=32):
    rng = np.random.default_rng(0)
    shape = (count, *network.input_shape[1:])
    is_text = network.inputs[0].dtype == "int32"
    x = rng.integers(20, size=shape, dtype="int32") if is_text else rng.normal(size=shape)
    y = [rng.normal(size=(count, *out.shape[1:])).astype("float32") for out in network.outputs]
    return x if is_text else x.astype("float32"), y if len(y) > 1 else y[0]


def on_images(*body, outputs=2):
    ending = [layers.Flatten(), layers.Dense(outputs)] if outputs else []
    return keras.Sequential([keras.Input((4, 4, 3)), *body, *ending])


def on_rows(*body, features=3):
    return keras.Sequential([keras.Input((8, features)), *body, layers.Dense(2)])


def conv(**options):
    return layers.Conv2D(4, 3, padding="same", **options)


def convolutional():
    return on_images(conv(activation="relu"), layers.MaxPool2D())


def matrices_of(model):
    return extras_of(model).arrays("maps")


class OwnCode(keras.Layer):
    def build(self, shape):
        self.conv, self.pool = conv(), layers.AveragePooling2D(2)
        self.conv.build(shape)

    def call(self, x):
        return self.pool(ops.softplus(3 * self.conv(x)))


def two_outputs():
    inputs = keras.Input((4, 4, 3))
    x = layers.Flatten()(layers.MaxPool2D()(conv(activation="tanh")(inputs)))
    return keras.Model(inputs, [layers.Dense(1)(x), layers.Dense(2, "softmax")(x)])


def embedding():
    body = [layers.Embedding(20, 8), layers.GlobalAveragePooling1D(), layers.Dense(2)]
    return keras.Sequential([keras.Input((12,), dtype="int32"), *body])


def two_branches():
    """Each learns from its own noise alone, so their matrices are fitted together."""
    inputs = keras.Input((4, 6))
    x = layers.Dense(12, "tanh")(inputs) + layers.Dense(12)(inputs)
    return keras.Model(inputs, layers.Dense(2)(layers.Flatten()(x)))


def test_a_change_of_a_matrix_is_a_ridge_regression_on_the_sound_rows():
    rng = np.random.default_rng(0)
    rows, outputs, old = (
        rng.normal(size=shape).astype("float32") for shape in [(2, 40, 7), (2, 40, 3), (7, 3)]
    )
    sound = rng.random((2, 40)) < 0.9
    given = [rows.copy(), outputs.copy()]
    given[0][0, 3, 1], given[1][1, 35, 0] = np.inf, np.nan
    movements = Movements([ops.array(given[0])], ops.array(given[1]))
    found = fit_changes([ops.array(old)], movements, ops.array(sound))
    sound[0, 3] = sound[1, 35] = False
    wanted = 0
    for pair in range(2):
        for group in (slice(GROUP_SIZE), slice(GROUP_SIZE, None)):
            m, o = (part[pair, group][sound[pair, group]] for part in (rows, outputs))
            ridge = 0.01 * np.sum(m**2) * np.eye(7)
            wanted += np.linalg.solve(m.T @ m + ridge, m.T @ (o - m @ old))
    assert_close(numbers(found), [wanted], 0.02)


class Averaging(Noting):
    """Over about 50 steps, since a part of each estimate is that step's own, and noisy."""

    def update_step(self, gradient, variable, learning_rate):
        mean = self.latest[self._get_variable_index(variable)]
        self.assign_add(mean, 0.02 * (gradient - mean))


# One block comes before the last layer, so the mean over examples leaves nothing out.
ONE_BLOCK = {
    "pooled": convolutional,
    "normalised": lambda: on_images(
        conv(use_bias=False), layers.BatchNormalization(), layers.ReLU(), layers.MaxPool2D()
    ),
    "pooled first": lambda: on_images(
        conv(use_bias=False), layers.MaxPool2D(), layers.BatchNormalization(), layers.ReLU()
    ),
    "separable": lambda: on_images(layers.SeparableConv2D(4, 3, depth_multiplier=2)),
    "own activation": lambda: on_images(OwnCode()),
    "embedding": embedding,
    "recurrent": lambda: on_rows(layers.LSTM(6, recurrent_initializer="zeros")),
    "two branches": two_branches,
    "two outputs": two_outputs,
    "many outputs": lambda: on_images(conv(strides=2, activation="tanh"), outputs=80),
    "an image": lambda: on_images(conv(strides=2), layers.Conv2D(2, 1), outputs=None),
}


@pytest.mark.parametrize("name", ONE_BLOCK)
def test_a_matrix_that_has_settled_gives_the_gradient(name):
    network = ONE_BLOCK[name]()
    strategy = PerExampleES(population_size=2, decorrelate=False)
    model, (x, y) = compiled(network, strategy, optimizer=Averaging()), data_for(network)
    batches = keras.tree.map_structure(lambda part: np.concatenate([part] * 250), (x, y))
    model.fit(*batches, shuffle=False, verbose=0)
    for found, wanted in zip(numbers(model.optimizer.latest), autodiff(model, x, y), strict=True):
        assert cosine(found, wanted) > 0.85
        assert 0.6 < np.linalg.norm(found) / np.linalg.norm(wanted) < 1.4


class Brittle(keras.Layer):
    """Fails for any example whose first unit is positive, which noise brings about."""

    def call(self, x):
        return x + ops.where(x[:, :1] > 0, np.nan, 0.0)


def test_candidates_that_are_not_finite_stay_out_of_a_matrix():
    body = [layers.Dense(70, bias_initializer="ones"), Brittle(), layers.Dense(2)]
    network = keras.Sequential([keras.Input((80,)), *body])
    kernel, bias = body[0].get_weights()
    kernel[:, 0], bias[0] = 0, -0.1
    body[0].set_weights([kernel, bias])
    model = compiled(network, PerExampleES(population_size=8, sigma=0.5), optimizer=Noting())
    fit_steps(model, 100, *data_for(network))
    assert np.isfinite(matrices_of(model)[0]).all()
    assert cosine(matrices_of(model)[0], body[2].kernel.numpy()) > 0.9


def test_estimate_gradient_is_unbiased_and_leaves_the_matrices_alone():
    first = layers.Conv2D(2, 4, activation="tanh", use_bias=False)
    network = on_images(first, layers.Conv2D(2, 1, activation="tanh", use_bias=False))
    model = compiled(network, PerExampleES(population_size=32, sigma=0.01))
    batch = data_for(network, 4)
    model.train_on_batch(*batch)
    before = matrices_of(model)
    assert before[0].any()
    assert_agrees_with_autodiff(model, *batch)
    assert_identical(matrices_of(model), before)


def test_a_penalty_on_activity_reaches_a_layer_with_a_matrix():
    body = conv(activity_regularizer=keras.regularizers.L2(10.0)), layers.AveragePooling2D(4)
    network = on_images(*body)
    model, batch = compiled(network, optimizer=keras.optimizers.Adam(0.02)), data_for(network)
    before = np.std(body[0](batch[0]))
    fit_steps(model, 40, *batch)
    assert matrices_of(model)
    assert np.std(body[0](batch[0])) < before / 3


def test_the_chunks_change_the_matrices_by_rounding_only():
    results = []
    for chunk_size in (2, 4):
        keras.utils.set_random_seed(0)
        model = compiled(embedding(), PerExampleES(population_size=6, chunk_size=chunk_size))
        fit_steps(model, 2, *data_for(model.network, 40))
        results.append(matrices_of(model))
    assert results[0][0].any()
    assert_close(*results)


def test_a_run_resumes_exactly_and_a_file_without_matrices_starts_them_empty(tmp_path):
    model = compiled(convolutional())
    batch = data_for(model.network)
    model.train_on_batch(*batch)
    model.save(tmp_path / "with.keras")
    model.train_on_batch(*batch)
    resumed = keras.saving.load_model(tmp_path / "with.keras")
    resumed.train_on_batch(*batch)
    assert_identical(*([*one.get_weights(), *matrices_of(one)] for one in (model, resumed)))

    extras_of(model).drop("maps")
    model.save(tmp_path / "without.keras")
    loaded = keras.saving.load_model(tmp_path / "without.keras")
    prepare(loaded, *batch)
    assert_identical(loaded.network.get_weights(), model.network.get_weights())
    assert [own.any() for own in matrices_of(loaded)] == [False]


@pytest.mark.parametrize(
    ("make", "options", "population"),
    [
        (convolutional, {}, 2),
        (convolutional, {"optimizer": "sgd"}, 2),
        (embedding, {}, 128),
        (lambda: on_images(layers.Flatten(), layers.Dense(300, "relu")), {}, 16),
        (lambda: on_rows(layers.Flatten(), layers.Dense(40, "relu"), features=100), {}, 4),
        (lambda: on_rows(layers.LSTM(40)), {}, 16),
        (lambda: on_rows(layers.SimpleRNN(128)), {}, 128),
        (lambda: on_rows(layers.LSTM(130)), {}, 128),  # its 8 outputs are too many for a matrix
        (lambda: on_images(conv(), layers.PReLU()), {}, 32),
        (lambda: on_images(layers.Flatten(), layers.Dense(40)), {"swarm": Swarm()}, 16),
        (
            lambda: on_images(),
            {"swarm": Swarm(), "strategy": PerExampleES(population_size=128)},
            128,
        ),
    ],
)
def test_the_default_population_follows_the_matrices_and_the_swarm(make, options, population):
    network = make()
    model = prepare(compiled(network, **options), *data_for(network))
    assert model.strategy.population_size == strategy_of(model).population.size == population


def test_a_larger_population_leaves_less_to_the_matrix():
    def summary(size):
        network = embedding()
        model = compiled(network, PerExampleES(population_size=size))
        return summary_of(prepare(model, *data_for(network)))

    assert "by a feedback matrix, since" in summary(2)
    assert "by a feedback matrix, and for 8% by the step's own scores" in summary(8)
    assert "by a feedback matrix, and for 33% by the step's own scores" in summary(32)
    assert "by a feedback matrix" not in summary(128)


def test_recurrent_towers_of_a_product_get_no_matrix():
    inputs = keras.Input((8, 3))
    product = layers.LSTM(16)(inputs) * layers.GRU(16)(inputs)
    network = keras.Model(inputs, layers.Dense(2)(product))
    model = compiled(network, PerExampleES(population_size=4))
    summary = summary_of(prepare(model, *data_for(network)))
    assert "by a feedback matrix" not in summary
    assert summary.count("changes sign from one example to another") == 2


def test_sigma_does_not_grow_when_few_candidates_tie_by_chance():
    def is_right(y, p):
        return ops.cast(y[:, 0] * p[:, 0] > 0, "float32")

    network = on_rows(layers.Flatten(), layers.Dense(40, "relu"))
    model = compiled(network, PerExampleES(population_size=2), fitness=is_right, optimizer=Noting())
    x, y = data_for(network)
    logs = [model.train_on_batch(x, y, return_dict=True) for _ in range(20)]
    assert any(log["population_std"] == 0 for log in logs)
    assert max(log["sigma"] for log in logs) < 0.31


def test_a_layer_that_goes_round_the_last_gets_no_matrix():
    inputs = keras.Input((4, 4, 3))
    x = layers.GlobalAveragePooling2D()(conv()(inputs))
    network = keras.Model(inputs, x + layers.Dense(4)(x))
    model = prepare(compiled(network), *data_for(network))
    assert "by a feedback matrix" not in summary_of(model)
    assert model.strategy.population_size == 32


def test_walkers_that_blend_share_their_matrices():
    network, swarm = embedding(), Swarm(walkers=2, clone_every=3, distance=None)
    model = compiled(network, PerExampleES(population_size=2), swarm=swarm, optimizer=Noting())
    batch, stacks = data_for(network), []
    for _ in range(4):
        model.train_on_batch(*batch)
        stacks.append(extras_of(model).array("swarm.walkers.extras.maps.0"))
    # After the blend, they differ by one step's changes, and no longer by those of all steps.
    gaps = [np.linalg.norm(first - second) for first, second in stacks]
    assert gaps[3] < 0.8 * gaps[2]


@pytest.mark.parametrize(
    ("make_body", "sides"),
    [
        (lambda: [layers.Conv1D(20, 3, 2, "causal"), layers.GlobalMaxPool1D()], (None,)),
        (lambda: [layers.Conv2D(16, 2, dtype="mixed_float16"), layers.MaxPool2D()], (6, 6)),
        (lambda: [layers.Conv3D(3, 2, 2), layers.Conv3D(3, 2, dilation_rate=2)], (6, 6, 6)),
    ],
    ids=["any length", "float16", "three sides"],
)
def test_matrices_learn_from_batches_of_any_shape(make_body, sides):
    body = make_body()
    network = keras.Sequential([keras.Input((*sides, 1)), *body, layers.Flatten(), layers.Dense(1)])
    model, rng = compiled(network), np.random.default_rng(0)
    shapes = [(size, *(side or size for side in sides), 1) for size in (8, 5, 7)]
    batches = ((rng.random(shape, "float32"), np.ones((shape[0], 1))) for shape in shapes)
    before = body[0].kernel.numpy()
    model.fit(batches, steps_per_epoch=3, shuffle=False, verbose=0)
    assert matrices_of(model)[0].any()
    assert np.mean(body[0].kernel.numpy() != before) > 0.9


def test_a_cells_matrix_learns_from_sequences_of_any_length():
    body = [layers.GRU(12, recurrent_initializer="zeros"), layers.Dense(2)]
    network = keras.Sequential([keras.Input((None, 3)), *body])
    model = compiled(network, PerExampleES(population_size=4), optimizer=Noting())
    rng = np.random.default_rng(0)
    shapes = [(32, length, 3) for length in [5, 3] * 60]
    batches = ((rng.normal(size=shape).astype("float32"), np.ones((32, 2))) for shape in shapes)
    model.fit(batches, steps_per_epoch=120, shuffle=False, verbose=0)
    wanted = np.vstack([body[1].kernel.numpy(), np.zeros((4 * 12, 2))])  # the last step is first
    assert cosine(matrices_of(model)[0], wanted) > 0.9


def test_a_convolution_is_decorrelated_by_patches_of_every_example():
    x = np.random.default_rng(0).normal(size=(ROWS, 4, 4, 2)).astype("float32")
    layer = layers.Conv2D(1, 3, use_bias=False)
    layer.build(x.shape)
    (rows,) = numbers(
        [PlainConvRule(layer, {id(layer.kernel): 0}).sample_input_rows(ops.array(x), ROWS)]
    )
    patches = np.stack([x[:, i : i + 3, j : j + 3] for i in (0, 1) for j in (0, 1)], 1)
    assert (rows[:, None] == patches.reshape(ROWS, 4, -1)).all(-1).any(1).all()
