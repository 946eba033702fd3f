import keras
import numpy as np
import pytest
from PIL import Image

from keras_es.callbacks import FitnessThreshold, PlotHistory, ReduceSigmaOnPlateau, SigmaScheduler
from keras_es.fitness import BlackBox
from keras_es.step.validation import TrainingData
from keras_es.strategies import OpenES
from tests.helpers import assert_identical, compiled, regression_data, small_network


def fit(model, epochs, *callbacks, **options):
    return model.fit(
        *regression_data(), epochs=epochs, callbacks=list(callbacks), verbose=0, **options
    ).history


def test_the_scheduler_sets_the_sigma_that_candidates_get(model):
    model.optimizer.learning_rate = 0.0
    history = fit(model, 2, SigmaScheduler(lambda epoch, sigma: [1e-2, 1e-3][epoch]))
    assert history["sigma"] == pytest.approx([1e-2, 1e-3])
    assert history["population_std"][0] / history["population_std"][1] == pytest.approx(10, rel=0.3)


def test_the_scheduler_sees_the_sigma_of_the_strategy_that_auto_picks():
    network = small_network(head=keras.ops.round)
    model = compiled(network, loss=lambda y, p: keras.ops.mean(keras.ops.square(y - p)))
    history = fit(model, 2, SigmaScheduler(lambda epoch, sigma: sigma / 2))
    assert history["sigma"] == pytest.approx([0.02 / 2, 0.02 / 4])
    with pytest.raises(ValueError, match="`sigma` must be a positive"):
        fit(model, 1, SigmaScheduler(lambda epoch, sigma: 0))


def test_sigma_falls_on_a_plateau_only(model):
    reduce = ReduceSigmaOnPlateau("loss", patience=2, min_sigma=0.03)
    assert fit(model, 5, reduce)["sigma"] == pytest.approx([0.08] * 5)
    model.optimizer.learning_rate = 0.0
    assert fit(model, 8, reduce)["sigma"] == pytest.approx([0.08] * 3 + [0.04] * 2 + [0.03] * 3)


def error(model, x, y):
    kernel, bias, last_kernel, last_bias = model.network.get_weights()
    return np.mean((np.tanh(x @ kernel + bias) @ last_kernel + last_bias - y) ** 2)


def test_the_threshold_saves_and_stops_at_the_first_weights_that_reach_it(model, shared, tmp_path):
    x, y = regression_data(48)
    errors, weights = [], []

    def note(epoch, logs):
        errors.append(error(model, x[:32], y[:32]))
        weights.append(model.get_weights())

    def run(callback):
        model.load_weights(shared[1])
        return model.fit(x, y, 16, 5, 0, [callback], validation_split=0.33, shuffle=False).history

    stale = run(keras.callbacks.LambdaCallback(on_epoch_end=note))["loss"]
    threshold = errors[2] * 1.001
    assert min(*errors[:2], stale[2]) > threshold
    path = tmp_path / "new" / "{epoch}.keras"
    assert run(FitnessThreshold(-threshold, filepath=path))["fitness"][2:] == pytest.approx(
        [-errors[2]]
    )
    (file,) = path.parent.iterdir()
    assert file.stem == "3"
    for each in (model, keras.saving.load_model(file)):
        assert_identical(each.get_weights(), weights[2])

    path = tmp_path / "{epoch}.weights.h5"
    run(FitnessThreshold(threshold, "loss", filepath=path, stop=False))
    assert sorted(file.name[0] for file in tmp_path.glob("*.h5")) == ["3", "4", "5"]
    assert_identical(model.get_weights(), weights[-1])


def test_weights_that_a_step_has_taken_past_the_threshold_are_not_saved(tmp_path):
    network = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, use_bias=False)])
    network.set_weights([np.array([[0.1]])])
    fitness = BlackBox(lambda policy, seed: -abs(policy.weights[0].item()))
    optimizer = keras.optimizers.Adam(5.0)
    model = compiled(
        network, OpenES(population_size=2), fitness=fitness, optimizer=optimizer, loss=None
    )
    stop = FitnessThreshold(-0.2, filepath=tmp_path / "good.keras")
    assert model.fit(verbose=0, callbacks=[stop]).history["fitness"] == pytest.approx([-0.1])
    assert not model.stop_training and not list(tmp_path.iterdir())


def test_the_threshold_scores_the_data_as_fit_reads_it():
    x, y = np.arange(8.0)[:, None], np.arange(8) % 2
    data = TrainingData({"x": ((x[[i]], y[[i]]) for i in range(8)), "steps_per_epoch": 2})
    data.keep()
    assert len([next(data.arguments["x"]) for _ in range(5)]) == 5
    assert [batch[0].item() for batch in data.for_evaluate()["x"]] == [3, 4]
    assert next(data.arguments["x"])[0].item() == 5
    data = TrainingData({"x": x, "y": y, "class_weight": {0: 1, 1: 3}, "validation_split": 0.5})
    (batch,) = data.for_evaluate()["x"].get_numpy_iterator()
    assert_identical(batch, (x[:4], y[:4], [1, 3, 1, 3]))


def test_a_key_that_is_never_logged_is_reported(model):
    with pytest.raises(ValueError, match=r"Set `monitor` to one of.*'loss'.*'accuracy'"):
        fit(model, 1, FitnessThreshold(0.9, "accuracy"))
    with pytest.warns(UserWarning, match="'val_loss' was never logged"):
        fit(model, 1, ReduceSigmaOnPlateau())


def test_the_plot_shows_the_history(model, tmp_path):
    plot = PlotHistory(tmp_path / "plots" / "run.PNG")
    history = fit(model, 4, plot, validation_data=regression_data(), validation_freq=2)
    assert Image.open(plot.filepath).format == "PNG"
    lines = {line.get_label(): line for axes in plot._picture._figure.axes for line in axes.lines}
    assert lines.keys() == history.keys() - {"evaluations"}
    assert list(lines["val_loss"].get_xdata()) == [2, 4]
    assert list(lines["val_loss"].get_ydata()) == history["val_loss"]


def test_a_plain_model_has_no_sigma():
    network = small_network()
    network.compile(loss="mse")
    with pytest.raises(TypeError, match="ESModel"):
        fit(network, 1, SigmaScheduler(lambda epoch, sigma: sigma))


@pytest.mark.parametrize(
    ("make", "name"),
    [
        (lambda: ReduceSigmaOnPlateau(factor=1.5), "factor"),
        (lambda: ReduceSigmaOnPlateau(mode="up"), "mode"),
        (lambda: FitnessThreshold(1, filepath="model.pkl"), "filepath"),
        (lambda: FitnessThreshold(1, stop=False), "filepath"),
        (lambda: PlotHistory("run.txt"), "filepath"),
    ],
)
def test_bad_arguments_are_named(make, name):
    with pytest.raises(ValueError, match=name):
        make()
