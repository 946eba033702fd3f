import keras
import numpy as np
import pytest
from keras import layers, ops
from sklearn import metrics as sk

import keras_es
from keras_es.fitness import Minimize, NumPy
from keras_es.strategies import OpenES, PerExampleES
from tests import families
from tests.helpers import (
    BACKEND,
    assert_close,
    assert_identical,
    class_data,
    compiled,
    every_evaluator,
    numbers,
    prepare,
    regression_data,
    small_network,
    unshaped,
)

WEIGHTS = np.linspace(0.1, 2, 48, dtype="float32")


def scored(fitness, strategy="auto", network=None, **options):
    network = network or small_network(head="softmax")
    return compiled(network, strategy, fitness=fitness, **{"loss": None, **options})


def hits(y, p):
    return ops.equal(ops.argmax(p, -1), y)


def numpy_f1(y, p, sample_weight=None):
    return sk.f1_score(y, p.argmax(1), average="macro", sample_weight=sample_weight)


def numpy_accuracy(y, p, sample_weight=None):
    return sk.accuracy_score(y, p.argmax(1), sample_weight=sample_weight)


def numpy_log_likelihood(y, p, sample_weight):
    return -np.mean(sample_weight * -np.log(p[np.arange(len(y)), y]))


class Hits(keras.metrics.Mean):
    def update_state(self, y_true, y_pred, sample_weight=None):
        super().update_state(ops.cast(hits(y_true, y_pred), "float32"), sample_weight)


class Precision(keras.metrics.Precision):
    def update_state(self, y_true, y_pred, sample_weight=None):
        super().update_state(
            ops.equal(y_true, 0), ops.cast(y_pred[:, 0] > 0.33, "float32"), sample_weight
        )


def numpy_precision(y, p, sample_weight):
    return sk.precision_score(y == 0, p[:, 0] > 0.33, sample_weight=sample_weight)


# A step treats these as it does `hits` and "f1_score", so they need no trace of their own.
AS_ANOTHER = [lambda: "Accuracy", keras.metrics.SparseCategoricalAccuracy, Precision]


@pytest.mark.parametrize(
    ("make", "in_numpy"),
    [
        (AS_ANOTHER[0], numpy_accuracy),
        (lambda: hits, numpy_accuracy),
        (keras.metrics.SparseCategoricalAccuracy, numpy_accuracy),
        (Hits, numpy_accuracy),
        (lambda: NumPy(lambda y, p: y == p.argmax(1)), numpy_accuracy),
        (lambda: Minimize(keras.losses.SparseCategoricalCrossentropy()), numpy_log_likelihood),
        (lambda: "f1_score", numpy_f1),
        (Precision, numpy_precision),
        (lambda: NumPy(numpy_f1), numpy_f1),
    ],
)
def test_every_kind_of_fitness_is_scored_as_numpy_scores_it(make, in_numpy):
    x, y = class_data(48)
    model = scored(make(), jit_compile="auto" if isinstance(make(), NumPy) else BACKEND == "jax")
    wanted = in_numpy(y, ops.convert_to_numpy(model.network(x)), WEIGHTS)
    assert model.evaluate(x, y, 48, 0, WEIGHTS) == pytest.approx(wanted, rel=1e-4)
    prepare(model, x, y, WEIGHTS)
    is_of_batch = in_numpy in (numpy_f1, numpy_precision)  # with more outputs than weights
    assert type(model.strategy) is (OpenES if is_of_batch else PerExampleES)
    if make in AS_ANOTHER:
        return
    logs = model.train_on_batch(x, y, WEIGHTS, return_dict=True)
    assert "loss" not in logs
    assert logs["fitness"] == pytest.approx(wanted, rel=1e-4)
    assert logs["population_best"] > logs["population_mean"] == pytest.approx(wanted, abs=0.1)


def test_a_metric_is_fresh_for_each_candidate_and_whole_for_the_epoch():
    x, y = class_data(48)
    network = small_network(head="softmax")
    strategy = OpenES(population_size=16, sigma=0.2, shaping=None)
    ours = scored(keras.metrics.F1Score(average="macro"), strategy, network)
    ours.evaluate(x[:12], y[:12], verbose=0)  # leaves counts behind
    theirs = scored(NumPy(numpy_f1), strategy, network, jit_compile="auto")
    assert_close(*(numbers(m.estimate_gradient(x, y, step=0)) for m in (ours, theirs)))
    wanted = numpy_f1(y, ops.convert_to_numpy(network(x)))
    assert ours.evaluate(x, y, batch_size=12, verbose=0) == pytest.approx(wanted, rel=1e-4)


@every_evaluator
def test_minimising_a_loss_as_a_fitness_equals_compiling_it(make_strategy):
    network, data = small_network(kernel_regularizer="l2"), (*regression_data(48), WEIGHTS)
    strategy = unshaped(make_strategy, population_size=4)
    as_loss = compiled(network, strategy)
    as_fitness = scored(Minimize(keras.losses.MeanSquaredError()), strategy, network)
    assert_close(*(numbers(m.estimate_gradient(*data, step=0)) for m in (as_fitness, as_loss)))


@pytest.mark.parametrize("fitness", ["accuracy", "auc", keras.metrics.F1Score(threshold=0.5)])
def test_flat_scores_train_with_the_defaults(fitness):
    x, targets = regression_data(256)
    y = (targets[:, 0] > 1.2).astype("int32")
    network = keras.Sequential([layers.Dense(8, "relu"), layers.Dense(1, "sigmoid")])
    model = scored(fitness, network=network, optimizer=keras.optimizers.Adam(0.01), loss="bce")
    first, _, history = (
        model.fit(np.tile(x, (times, 1)), np.tile(y, times), 64, verbose=0).history
        for times in (1, 58, 1)
    )
    assert first["fitness"][0] < 0.85 < 0.95 < history["fitness"][0]
    assert "loss" in history


def test_the_datas_dtypes_do_not_matter():
    x, y = class_data()
    model = scored(lambda y, p: ops.argmax(p, -1) == y)
    assert len({model.test_on_batch(x, y.astype(t)) for t in ("uint8", "int32", "int64")}) == 1
    x, y = regression_data()
    model = scored(lambda y, p: -abs(y - p))
    assert model.test_on_batch(x, y.astype("float64")) == model.test_on_batch(x, y)


def test_padding_does_not_count():
    network, x = families.chain(families.tokens(), layers.Embedding(5, 3, mask_zero=True))
    best = ops.convert_to_numpy(network(x)).argmax(-1)
    y = np.where(x == 0, 2 - best // 2 * 2, best)
    assert scored("accuracy", network=network).evaluate(x, y, verbose=0) == 1


def test_the_fitness_can_change_between_fits():
    x, y = class_data(48)
    model = scored(None, PerExampleES(population_size=2), loss="sparse_categorical_crossentropy")
    assert "fitness" not in model.fit(x, y, 48, verbose=0).history
    model.fitness = metric = keras.metrics.SparseCategoricalAccuracy()
    history = model.fit(x, y, 48, validation_data=(x, y), verbose=0).history
    wanted = numpy_accuracy(y, ops.convert_to_numpy(model(x)))
    assert history["val_fitness"] == pytest.approx([wanted])
    with pytest.raises(ValueError, match=r"`PerExampleES` needs.*reads the weights.*`OpenES`"):
        model.fitness = lambda y, p: ops.std(p) + ops.sum(model.network.weights[0])
    assert model.fitness is metric


@pytest.mark.parametrize(
    "fitness",
    [
        "mse",
        "huber",
        "sparse_categorical_crossentropy",
        keras.losses.Huber(),
        keras.losses.mean_absolute_error,
        keras.metrics.RootMeanSquaredError(),
        keras.metrics.FalsePositives(),
        Minimize(Minimize("mae")),
    ],
)
def test_an_error_is_not_a_fitness(fitness):
    with pytest.raises(ValueError, match=r"maximised.*fitness\.Minimize"):
        keras_es.ESModel(small_network(), fitness=fitness)


@pytest.mark.parametrize("fitness", ["acuracy", 3, keras.metrics.AUC])
def test_an_unknown_fitness_is_refused(fitness):
    with pytest.raises((ValueError, TypeError), match=r"`fitness`.*Received"):
        keras_es.ESModel(small_network(), fitness=fitness)


class OwnError(Exception):
    def __init__(self, code, text):
        self.code = code


def raises(y, p):
    raise OwnError(7, "boom")


@pytest.mark.parametrize("fitness", [raises, NumPy(raises)])
def test_the_fitnesss_own_error_arrives_as_itself(fitness):
    model = scored(fitness, jit_compile="auto")
    before = model.network.get_weights()
    for call in (model.fit, model.evaluate):
        with pytest.raises(OwnError, match="The fitness raised this"):
            call(*class_data(), verbose=0)
    assert_identical(before, model.network.get_weights())


def test_a_fitness_that_cannot_be_traced_gets_advice():
    with pytest.raises((NotImplementedError, TypeError), match=r"fitness\.NumPy"):
        scored(lambda y, p: np.asarray(p).max(1)).fit(*class_data(), verbose=0)


@pytest.mark.parametrize(
    ("fitness", "weights", "message"),
    [
        (lambda y, p: ops.mean(p, 0), None, r"one for each example.*shape \(3,\)"),
        (hits, None, r"\(N, N\)"),
        (lambda y, p: ops.mean(hits(y, p)), None, r"\(N, N\)"),
        (NumPy(lambda y, p: np.mean(y == p.argmax(1))), None, r"\(N, N\)"),
        (NumPy(lambda y, p: None), None, "returned None"),
        (NumPy(lambda y, p: "high"), None, "returned 'high'"),
        (lambda y, p: ops.max(p), WEIGHTS, "would drop `sample_weight`"),
        (NumPy(lambda y, p: p.max()), WEIGHTS, "would drop `sample_weight`"),
    ],
)
def test_a_bad_fitness_is_named_and_the_weights_stay(fitness, weights, message):
    x, y = class_data(48)
    model = scored(fitness, jit_compile="auto")
    before = model.network.get_weights()
    with pytest.raises(ValueError, match=message):
        model.fit(x, y[:, None], sample_weight=weights, verbose=0)
    assert_identical(before, model.network.get_weights())


def test_a_fitness_that_raises_in_mid_run_leaves_the_last_good_step():
    armed, snapshots = [], []

    def fitness(y, p):
        if armed:
            raise armed[0]
        return np.mean(y == p.argmax(1))

    class Arm(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs):
            snapshots.append(numbers(self.model.network.weights + self.model.optimizer.variables))
            armed.extend([OwnError(7, "boom")] * (batch == 1))

    optimizer = keras.optimizers.AdamW(weight_decay=0.5)
    strategy = OpenES(population_size=4)
    model = scored(NumPy(fitness), strategy, optimizer=optimizer, jit_compile="auto")
    with pytest.raises(OwnError) as caught:
        model.fit(*class_data(48), batch_size=12, callbacks=[Arm()], verbose=0)
    assert caught.value is armed[0] and len(snapshots) == 2
    for call in (model.train_on_batch, model.test_on_batch):
        with pytest.raises(OwnError):
            call(*class_data(12))
    armed[0] = StopIteration()  # which must not pass for the end of the data
    with pytest.raises(RuntimeError, match="StopIteration"):
        model.fit(*class_data(48), batch_size=12, verbose=0)
    assert_identical(snapshots[-1], numbers(model.network.weights + optimizer.variables))


def test_an_f_score_on_one_output_needs_a_threshold():
    x, y = class_data()
    model = scored("f1_score", network=keras.Sequential([layers.Dense(1, "sigmoid")]))
    with pytest.raises(ValueError, match=r"threshold=0\.5"):
        model.fit(x, y % 2, verbose=0)


def test_a_fitness_that_stays_flat_gets_one_warning(recwarn):
    model = scored("accuracy", OpenES(population_size=4, sigma=1e-7))
    model.fit(*class_data(120), batch_size=8, epochs=4, verbose=0)
    (warning,) = (w for w in recwarn if "same score" in str(w.message))
    assert "raise `sigma` (now 1e-07)" in str(warning.message)
