import json
import signal
import subprocess
import sys
import zipfile

import h5py
import keras
import numpy as np
import pytest
from keras import ops

from keras_es.fitness import Minimize, NumPy
from keras_es.strategies import OpenES, PerExampleES
from tests import families, resumable
from tests.helpers import (
    ROOT,
    assert_close,
    assert_identical,
    class_data,
    compiled,
    numbers,
    regression_data,
    run_python,
    small_network,
)
from tests.resumable import make, state, train


def arrays(path):
    with np.load(path) as file:
        return list(file.values())


def reloaded(model, folder):
    model.save(folder / "model.keras")
    return keras.saving.load_model(folder / "model.keras")


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Each strategy's files after N steps, and its state after 2N."""
    folder, states = tmp_path_factory.mktemp("saved"), {}
    for kind in (OpenES, PerExampleES):
        keras.utils.set_random_seed(0)
        model = make(kind)
        train(model)
        model.save(folder / f"{kind.__name__}.keras")
        model.save_weights(folder / f"{kind.__name__}.weights.h5")
        train(model)
        states[kind] = state(model)
    return folder, states


def test_resuming_in_a_new_process_is_bit_identical(saved):
    folder, states = saved
    paths = [folder / f"{kind.__name__}.keras" for kind in states]
    run_python("-m", "tests.resumable", "resume", *paths, cwd=ROOT)
    for path, wanted in zip(paths, states.values(), strict=True):
        assert_identical(arrays(f"{path}.npz"), wanted)


def test_weights_alone_resume_a_new_model_bit_identically(saved):
    folder, states = saved
    model = make(OpenES, seed=123)
    model.load_weights(folder / "OpenES.weights.h5")
    train(model)
    assert_identical(state(model), states[OpenES])


def test_backup_and_restore_resumes_after_sigkill(saved, tmp_path):
    command = [sys.executable, "-m", "tests.resumable", "killed", str(tmp_path)]
    assert subprocess.run(command, cwd=ROOT, capture_output=True).returncode == -signal.SIGKILL
    model = make(seed=123)
    assert train(model, 4, [keras.callbacks.BackupAndRestore(tmp_path)]).epoch == [2, 3]
    assert_identical(state(model), saved[1][PerExampleES])


@pytest.mark.parametrize("name", ["v1_per_example_es", "v1_open_es"])
def test_files_of_every_format_version_go_on_training(name):
    """TensorFlow wrote them, so on JAX this also shows that a run can change backends."""
    model = keras.saving.load_model(resumable.FIXTURES / f"{name}.keras")
    loaded = state(model)
    train(model)
    assert_close(model.network.get_weights(), arrays(resumable.FIXTURES / f"{name}_resumed.npz"))
    model.load_weights(resumable.FIXTURES / f"{name}.weights.h5")
    assert_identical(state(model), loaded)


def test_a_lambda_is_asked_for_again_and_then_resumes_exactly(tmp_path):
    def fitness():
        return lambda y, p: -ops.sqrt(ops.mean(ops.square(y - p)))

    x, y = regression_data()
    model = compiled(fitness=fitness(), loss=None)
    model.train_on_batch(x, y)
    again = reloaded(reloaded(model, tmp_path), tmp_path)
    assert type(again.strategy) is OpenES
    np.testing.assert_array_equal(again.predict(x, verbose=0), model.predict(x, verbose=0))
    with pytest.raises(ValueError, match=r"`model.fitness = \.\.\.`"):
        again.fit(x, y, verbose=0)
    again.fitness = fitness()
    for each in (model, again):
        each.train_on_batch(x, y)
    assert_identical(state(again), state(model))


@keras.saving.register_keras_serializable("tests")
def registered(y, p):
    return -abs(y - p)


class Unregistered(keras.metrics.AUC):
    pass


@pytest.mark.parametrize("fitness", ["accuracy", Minimize("mse"), registered, NumPy(registered)])
def test_a_fitness_with_a_name_is_saved(fitness, tmp_path):
    assert reloaded(compiled(fitness=fitness), tmp_path).fitness == fitness


def test_a_keras_metric_is_saved_with_its_settings(tmp_path):
    model = compiled(fitness=keras.metrics.FBetaScore(beta=2.0), loss=None)
    model.evaluate(*class_data(), verbose=0)
    assert reloaded(model, tmp_path).fitness.beta == 2


@pytest.mark.parametrize(
    "fitness",
    [
        NumPy(np.dot),
        Minimize(lambda y, p: p),
        Unregistered(),
        keras.metrics.MeanMetricWrapper(lambda y, p: p),
    ],
)
def test_code_is_never_saved(fitness, tmp_path):
    model = reloaded(compiled(fitness=fitness), tmp_path)
    assert model.fitness is None
    assert model._run.lost_fitness


def test_a_custom_loop_goes_on_with_fresh_noise_after_loading(tmp_path):
    model, data = compiled(), regression_data()
    model.estimate_gradient(*data)
    again = reloaded(model, tmp_path)
    assert_identical(*(numbers(each.estimate_gradient(*data)) for each in (model, again)))


def test_the_network_comes_out_of_a_checkpoint_as_plain_keras(tmp_path):
    network = small_network(ops.sign)
    network.compile(loss=lambda y, p: p)
    model = reloaded(compiled(network, fitness=lambda y, p: p), tmp_path)
    model.network.save(tmp_path / "plain.keras")
    script = (
        "import sys; sys.modules['keras_es'] = None; import keras, numpy;"
        "print(float(keras.saving.load_model('plain.keras')(numpy.ones((1, 4)))[0, 0]))"
    )
    printed = run_python("-c", script, cwd=tmp_path)
    assert float(printed) == pytest.approx(float(network(np.ones((1, 4)))[0, 0]))


def test_a_subclassed_network_that_was_not_yet_built_resumes(tmp_path):
    model, (x, y) = compiled(families.Tied()), regression_data()
    model.train_on_batch(x, y[:, :2])
    with keras.saving.custom_object_scope({"Tied": families.Tied}):
        again = reloaded(model, tmp_path)
    assert_identical(state(again), state(model))


def test_a_newer_model_file_is_refused(saved, tmp_path):
    with (
        zipfile.ZipFile(saved[0] / "OpenES.keras") as old,
        zipfile.ZipFile(tmp_path / "new.keras", "w") as new,
    ):
        config = json.loads(old.read("config.json"))
        config["config"]["format_version"] = 99
        for name in old.namelist():
            new.writestr(name, json.dumps(config) if name == "config.json" else old.read(name))
    with pytest.raises(ValueError, match=r"format version 99.*upgrade"):
        keras.saving.load_model(tmp_path / "new.keras")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        ("newer", "format version 99"),
        ("step", "damaged: it lacks keras_es's `step`"),
        ("plain", "model.network.load_weights"),
    ],
)
def test_bad_weights_are_refused_and_change_nothing(saved, tmp_path, damage, message):
    path = tmp_path / "bad.weights.h5"
    path.write_bytes((saved[0] / "OpenES.weights.h5").read_bytes())
    with h5py.File(path, "r+") as file:
        del file["vars/step" if damage == "step" else "vars/format_version"]
        if damage == "newer":
            file["vars/format_version"] = 99
    if damage == "plain":
        make().network.save_weights(path)
    model = make(OpenES)
    model.optimizer.build(model.trainable_variables)
    before = state(model)
    with pytest.raises(ValueError, match=message):
        model.load_weights(path)
    assert_identical(state(model), before)
