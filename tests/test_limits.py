"""`subject_to`: limits hold, their multipliers are Lagrange's, and both are saved and logged."""

import keras
import numpy as np
import pytest
from keras import layers, ops
from sklearn.metrics import precision_score

import keras_es
from keras_es.fitness import AtLeast, AtMost, BlackBox, Minimize, NumPy
from keras_es.step.multipliers import init_multipliers, update_multipliers
from tests.helpers import BACKEND, assert_identical, regression_data, small_network, summary_of

pytestmark = pytest.mark.filterwarnings("error:Training has not met")
may_miss = pytest.mark.filterwarnings("ignore:Training has not met")


def limited(network, limits, strategy="auto", loss="mse", rate=0.02, **options):
    model = keras_es.ESModel(network, strategy, subject_to=limits, seed=1, **options)
    model.compile(keras.optimizers.Adam(rate), loss, jit_compile=BACKEND == "jax")
    return model


def linear(activation=None):
    unit = layers.Dense(1, activation, kernel_initializer="zeros")
    return keras.Sequential([keras.Input((4,)), unit])


def centred_data():
    """Least squares leaves no error, and predicts 0 on average."""
    x = np.random.default_rng(0).normal(size=(1280, 4)).astype("float32")
    x -= x.mean(0)
    return x, x @ np.full((4, 1), 0.5, "float32")


@keras.saving.register_keras_serializable("tests")
def level(y_true, y_pred):
    return 100 * y_pred[:, 0]


@pytest.mark.parametrize(
    "strategy",
    [
        "hybrid",
        pytest.param("auto", marks=pytest.mark.slow),
        pytest.param("open_es", marks=pytest.mark.slow),
    ],
)
def test_the_solution_and_the_multiplier_are_those_of_lagrange(strategy):
    """With a mean prediction of b the least loss is b^2, whose slope is 2 b, or 2 b / 100."""
    x, y = centred_data()
    model = limited(linear(), [AtLeast(level, 50), AtMost("mae", 10)], strategy)
    history = model.fit(x, y, batch_size=32, epochs=12, verbose=0).history
    kernel, bias = model.network.get_weights()
    np.testing.assert_allclose(kernel, 0.5, atol=0.03)
    assert 0.4995 <= bias[0] <= 0.51
    assert np.mean(history["level_multiplier"][-5:]) == pytest.approx(0.01, rel=0.25)
    assert history["mae_multiplier"][-1] == 0
    assert "Subject to: level at least 50" in summary_of(model)


def test_the_control_does_not_depend_on_units():
    def run(objective_unit, limit_unit):
        rng = np.random.default_rng(0)
        entry = init_multipliers(1)
        for step in range(10):
            slack = ops.array(limit_unit * rng.normal(-1, 1, 1), "float32")
            sizes = ops.array(rng.uniform(1, 2, 2) * [objective_unit, limit_unit], "float32")
            entry = update_multipliers(entry, slack, sizes, 1 / (step + 1))
        return float(entry["multipliers"][0]) * limit_unit / objective_unit

    assert run(1, 1) > 0
    assert run(1e4, 1e-5) == pytest.approx(run(1, 1), rel=1e-4)


def rare_class():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(2560, 4)).astype("float32")
    return x, (x.sum(1) + 0.7 * rng.logistic(size=len(x)) > 2).astype("int32")


@pytest.mark.slow
def test_precision_holds_on_the_whole_set_although_small_batches_are_biased():
    x, y = rare_class()
    model = limited(linear("sigmoid"), [AtLeast("precision", 0.9)], loss=None, fitness="recall")
    model.fit(x, y, batch_size=32, epochs=10, verbose=0)
    is_chosen = np.asarray(model.network(x))[:, 0] > 0.5
    assert 0.9 <= precision_score(y, is_chosen) < 0.92

    # The true direction, at the lowest threshold with that precision.
    hits = np.cumsum(y[np.argsort(-x.sum(1))])
    most_hits = hits[hits / np.arange(1, len(y) + 1) >= 0.9].max()
    assert y[is_chosen].sum() > 0.8 * most_hits


def spread(y_true, y_pred):
    return ops.std(y_pred)


def highest(y_true, y_pred):
    return y_pred.max()


def test_the_logs_are_of_the_whole_set_and_a_missed_limit_is_reported():
    x, y = (part[:48] for part in centred_data())
    limits = [AtLeast(spread, 1e3), AtMost(NumPy(highest), 1e3)]
    model = limited(linear(), limits, keras_es.strategies.OpenES(population_size=4))
    with pytest.warns(RuntimeWarning, match="not met the limit 'spread at least 1000'") as caught:
        history = model.fit(x, y, batch_size=16, validation_data=(x[:32], y[:32]), verbose=0)
    predictions = np.asarray(model.network(x))
    (message,) = [str(each.message) for each in caught if "not met" in str(each.message)]
    assert f"reached {predictions.std():.4g} " in message

    logs = {name: values[-1] for name, values in history.history.items()}
    assert logs["spread"] == pytest.approx(predictions.std(), rel=1e-4)
    assert logs["val_highest"] == pytest.approx(predictions[:32].max(), rel=1e-4)
    assert logs["spread_multiplier"] > 0 == logs["highest_multiplier"]
    loss = np.mean((predictions - y) ** 2)
    expected = [loss, predictions.std(), predictions.max()]
    assert model.evaluate(x, y, batch_size=16, verbose=0) == pytest.approx(expected, rel=1e-4)
    assert len(model.train_on_batch(x[:16], y[:16])) == 3


@may_miss
@pytest.mark.slow
def test_resuming_is_exact_and_a_lambda_must_be_given_again(tmp_path):
    x, y = (part[:64] for part in centred_data())

    def fit(model, epochs):
        model.fit(x, y, batch_size=16, epochs=epochs, shuffle=False, verbose=0)
        return model.get_weights()

    limits = [AtLeast(level, 5, name="height")]
    expected = fit(limited(linear(), limits, "hybrid"), 4)
    model = limited(linear(), limits, "hybrid")
    fit(model, 2)
    model.save(tmp_path / "run.keras")
    model.save_weights(tmp_path / "run.weights.h5")
    loaded = keras.saving.load_model(tmp_path / "run.keras")
    assert loaded.subject_to == tuple(limits)
    assert_identical(fit(loaded, 2), expected)

    unsaved = [AtLeast(lambda y, p: level(y, p), 5)]
    other = limited(linear(), unsaved, "hybrid")
    other.load_weights(tmp_path / "run.weights.h5")
    other.save(tmp_path / "lambda.keras")
    lost = keras.saving.load_model(tmp_path / "lambda.keras")
    with pytest.raises(ValueError, match=r"Set `model.subject_to = \.\.\.`"):
        fit(lost, 2)
    lost.subject_to = unsaved
    assert_identical(fit(lost, 2), expected)

    # Weights that the user sets are trained on from.
    lost.network.set_weights([np.full((4, 1), 7.0), np.full(1, 7.0)])
    lost.train_on_batch(x[:16], y[:16])
    assert np.all(lost.network.get_weights()[0] > 6.5)


def test_limits_are_named_after_their_scores():
    scores = ["mae", "mae", Minimize("mse"), keras.metrics.AUC(name="area"), lambda y, p: p]
    model = limited(small_network(), [AtMost(score, 1) for score in scores[:2] + scores[3:]])
    model.subject_to = [*model.subject_to, AtLeast(scores[2], -1)]
    names = {metric.name for metric in model.metrics}
    assert names >= {"mae", "mae_1", "area", "limit", "negative_mse"}


LIMIT = AtMost("mae", 1)
SIMULATOR = BlackBox(lambda policy, seed: 0.0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"subject_to": ["precision"]}, "must be a list of"),
        ({"subject_to": [AtLeast("mae", 1)]}, "AtMost"),
        ({"subject_to": [AtLeast("precise", 1)]}, "Unknown `score`"),
        ({"subject_to": [AtLeast("auc", 1, name="loss")]}, "Choose another"),
        ({"subject_to": [AtLeast(SIMULATOR, 1)]}, "Subtract a penalty"),
        ({"fitness": SIMULATOR}, "Subtract a penalty"),
        ({"fitness": LIMIT}, "subject_to="),
        ({"swarm": keras_es.Swarm(walkers=4)}, "cannot go with a `Swarm`"),
        ({"sparsity": keras_es.Sparsity(0.5)}, "cannot go with `Sparsity`"),
        ({"strategy": "local_heads"}, "`LocalHeads` cannot weigh"),
    ],
)
def test_what_cannot_work_is_refused(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        keras_es.ESModel(small_network(), **{"subject_to": [LIMIT], **options})


@pytest.mark.parametrize("bound", [np.nan, "precision", True])
def test_a_bound_is_a_finite_number(bound):
    with pytest.raises(ValueError, match="finite number"):
        AtLeast("precision", bound)


def test_an_error_in_a_score_names_its_limit():
    model = limited(small_network(), [AtMost(lambda y, p: None, 1, name="broken")])
    with pytest.raises(ValueError, match="the limit 'broken at most 1'"):
        model.estimate_gradient(*regression_data())
