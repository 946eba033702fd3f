import keras
import numpy as np
import pytest
from PIL import Image

from keras_es.callbacks import FitnessThreshold, PlotHistory, ReduceSigmaOnPlateau, SigmaScheduler
from keras_es.fitness import Minimize
from keras_es.strategies import OpenES
from tests.helpers import assert_identical, compiled, regression_data, small_network


def fit(model, epochs, *callbacks, **options):
    return model.fit(
        *regression_data(), epochs=epochs, callbacks=list(callbacks), verbose=0, **options
    ).history


def test_the_scheduler_sets_the_sigma_that_candidates_get():
    model = compiled(strategy=OpenES(), optimizer=keras.optimizers.SGD(0.0))
    history = fit(model, 2, SigmaScheduler(lambda epoch, sigma: [1e-2, 1e-3][epoch]))
    assert history["sigma"] == pytest.approx([1e-2, 1e-3])
    assert history["population_std"][0] / history["population_std"][1] == pytest.approx(10, rel=0.3)


def test_the_scheduler_sees_the_sigma_of_the_strategy_that_auto_picks():
    model = compiled(loss=lambda y, p: keras.ops.mean(keras.ops.square(y - p)))
    history = fit(model, 2, SigmaScheduler(lambda epoch, sigma: sigma / 2))
    assert history["sigma"] == pytest.approx([OpenES().sigma / 2, OpenES().sigma / 4])
    with pytest.raises(ValueError, match="`sigma` must be a positive"):
        fit(model, 1, SigmaScheduler(lambda epoch, sigma: 0))


def test_sigma_falls_on_a_plateau_only():
    model = compiled(strategy=OpenES(sigma=0.08), optimizer=keras.optimizers.SGD(0.01))
    reduce = ReduceSigmaOnPlateau("loss", patience=2, min_sigma=0.03)
    assert fit(model, 5, reduce)["sigma"] == pytest.approx([0.08] * 5)
    model.optimizer.learning_rate = 0.0
    assert fit(model, 8, reduce)["sigma"] == pytest.approx([0.08] * 3 + [0.04] * 2 + [0.03] * 3)


def test_the_threshold_saves_and_stops(tmp_path):
    model = compiled(fitness=Minimize("mse"), optimizer=keras.optimizers.Adam(0.05))
    path = tmp_path / "new" / "{epoch}.keras"
    history = fit(model, 100, FitnessThreshold(-1.0, filepath=path))
    assert max(history["fitness"][:-1]) < -1 <= history["fitness"][-1]
    (file,) = path.parent.iterdir()
    assert file.stem == str(len(history["fitness"]))
    assert_identical(keras.saving.load_model(file).get_weights(), model.get_weights())

    keep_going = FitnessThreshold(1.0, "loss", filepath=tmp_path / "{epoch}.weights.h5", stop=False)
    losses = fit(model, 3, keep_going)["loss"]
    assert len(list(tmp_path.glob("*.h5"))) == np.sum(np.array(losses) <= 1) == 3


def test_a_key_that_is_never_logged_is_reported():
    model = compiled()
    with pytest.raises(ValueError, match=r"Set `monitor` to one of.*'loss'.*'fitness'"):
        fit(model, 1, FitnessThreshold(0.9))
    with pytest.warns(UserWarning, match="'val_loss' was never logged"):
        fit(model, 1, ReduceSigmaOnPlateau())


def test_the_plot_shows_the_history(tmp_path):
    plot = PlotHistory(tmp_path / "plots" / "run.PNG")
    history = fit(compiled(), 4, plot, validation_split=0.5, validation_freq=2)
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
