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

import keras_es
from keras_es.fitness import BlackBox, Gym, Minimize, NumPy
from keras_es.strategies import OpenES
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
    """The files of a run that has made a few steps."""
    folder, model = tmp_path_factory.mktemp("saved"), make("gym")
    train(model, 1)
    model.save(folder / "run.keras")
    model.save_weights(folder / "run.weights.h5")
    return folder


def test_resuming_in_a_new_process_is_bit_identical(tmp_path):
    states = {}
    for name in resumable.RUNS:
        model = make(name)
        train(model)
        model.save(tmp_path / f"{name}.keras")
        train(model)
        states[tmp_path / f"{name}.keras"] = state(model)
        if name == "random_walk":
            keras_es.save_chain(model, tmp_path / "best.chain")
            best = model.network.get_weights()
    run_python("-m", "tests.resumable", "resume", *states, cwd=ROOT)
    for path, wanted in states.items():
        assert_identical(arrays(f"{path}.npz"), wanted)
    assert_close(arrays(tmp_path / "chain.npz"), best, tolerance=1e-6)


def test_backup_and_restore_resumes_after_sigkill(tmp_path):
    command = [sys.executable, "-m", "tests.resumable", "killed", str(tmp_path)]
    assert subprocess.run(command, cwd=ROOT, capture_output=True).returncode == -signal.SIGKILL
    whole, model = make("open_es"), make("open_es", seed=123)
    train(whole, 4)
    assert train(model, 4, [keras.callbacks.BackupAndRestore(tmp_path)]).epoch == [2, 3]
    assert_identical(state(model), state(whole))


@pytest.mark.parametrize("name", [f"v1_{name}" for name in resumable.RUNS])
def test_files_of_every_format_version_go_on_training(name):
    """TensorFlow wrote them, so on JAX this also shows that a run can change backends."""
    model = keras.saving.load_model(resumable.FIXTURES / f"{name}.keras")
    loaded = state(model)
    train(model)
    assert_close(model.network.get_weights(), arrays(resumable.FIXTURES / f"{name}_resumed.npz"))
    model.load_weights(resumable.FIXTURES / f"{name}.weights.h5")
    assert_identical(state(model), loaded)


def test_weights_alone_resume_a_new_model_of_the_same_settings(saved):
    models = [keras.saving.load_model(saved / "run.keras"), make("gym", seed=123)]
    models[1].load_weights(saved / "run.weights.h5")
    for model in models:
        train(model, 1)
    assert_identical(*map(state, models))


def test_a_file_of_other_settings_is_reported_and_its_network_goes_on(saved):
    model = keras_es.ESModel(make("gym").network, fitness=Gym("Pendulum-v1", max_steps=2))
    model.compile(keras_es.optimizers.ClipUp())
    model.load_weights(saved / "run.weights.h5")
    with pytest.warns(UserWarning, match="novelty and spreads state does not fit"):
        model.train_on_batch()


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


@pytest.mark.parametrize(
    "fitness",
    ["accuracy", Minimize("mse"), registered, NumPy(registered), Gym("CartPole-v1", episodes=2)],
)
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
        BlackBox(lambda policy, seed: 0),
        Minimize(lambda y, p: p),
        Unregistered(),
        keras.metrics.MeanMetricWrapper(lambda y, p: p),
    ],
)
def test_code_is_never_saved(fitness, tmp_path):
    model = reloaded(compiled(fitness=fitness), tmp_path)
    assert model.fitness is None
    with pytest.raises(ValueError, match=r"model\.fitness = "):
        model.fit(*regression_data())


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
        zipfile.ZipFile(saved / "run.keras") as old,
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
        ("memory.spreads.0", "damaged: it lacks some"),
        ("plain", "model.network.load_weights"),
    ],
)
def test_bad_weights_are_refused_and_change_nothing(saved, tmp_path, damage, message):
    path = tmp_path / "bad.weights.h5"
    path.write_bytes((saved / "run.weights.h5").read_bytes())
    with h5py.File(path, "r+") as file:
        del file["vars/format_version" if damage in ("newer", "plain") else f"vars/{damage}"]
        if damage == "newer":
            file["vars/format_version"] = 99
    if damage == "plain":
        make("gym").network.save_weights(path)
    model = make("gym")
    model.optimizer.build(model.trainable_variables)
    before = state(model)
    with pytest.raises(ValueError, match=message):
        model.load_weights(path)
    assert_identical(state(model), before)
