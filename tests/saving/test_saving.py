import json
import signal
import subprocess
import sys
import warnings
import zipfile

import h5py
import keras
import numpy as np
import pytest
from keras import layers, ops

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
    prepare,
    regression_data,
    small_network,
    summary_of,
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


@pytest.fixture(scope="module")
def resumed(tmp_path_factory):
    """The states of the first release's runs, once they have gone on, been saved, and gone on."""
    folder, states = tmp_path_factory.mktemp("resumed"), {}
    for name in resumable.RUNS:
        model = keras.saving.load_model(resumable.FIXTURES / f"v1_{name}.keras")
        with warnings.catch_warnings():
            warnings.filterwarnings("error", ".*does not fit")
            train(model)
        model.save(folder / f"{name}.keras")
        train(model)
        states[name] = {"last": state(model), "best": model.network.get_weights()}
        if name == "random_walk":
            keras_es.save_chain(model, folder / "best.chain")
    return folder, states


OTHER_PROCESS = """
import sys; sys.modules["keras_es"] = None
import keras, numpy
folder, *runs = sys.argv[1:]
plain = keras.saving.load_model(f"{folder}/plain.keras")
numpy.save(f"{folder}/plain.npy", plain(numpy.ones((1, 4))))
del sys.modules["keras_es"]
from tests.resumable import main
main("resume", *runs)
main("killed", f"{folder}/backup")
"""


@pytest.fixture(scope="module")
def other_process(resumed):
    """It opens a network without keras_es, resumes every run, and is then killed in a `fit`."""
    folder, network = resumed[0], small_network(ops.sign)
    network.compile(loss=lambda y, p: p)
    reloaded(compiled(network, fitness=lambda y, p: p), folder).network.save(folder / "plain.keras")
    runs = [folder / f"{name}.keras" for name in resumable.RUNS]
    command = [sys.executable, "-c", OTHER_PROCESS, folder, *runs]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=600)
    assert done.returncode == -signal.SIGKILL, done.stderr[-3000:]
    return folder, network


def test_resuming_in_a_new_process_is_bit_identical(resumed, other_process):
    folder, states = resumed
    for name, seen in states.items():
        assert_identical(arrays(folder / f"{name}.keras.npz"), seen["last"])
    assert_close(arrays(folder / "chain.npz"), states["random_walk"]["best"], tolerance=1e-6)


def test_the_network_comes_out_of_a_checkpoint_as_plain_keras(other_process):
    folder, network = other_process
    assert_close([np.load(folder / "plain.npy")], numbers([network(np.ones((1, 4)))]), 1e-6)


def test_loading_drops_a_change_of_sigma_that_no_step_has_used(saved):
    model, wanted = make("gym"), make("gym")
    model._run.change_sigma(lambda sigma: 100.0)
    for one in (model, wanted):
        one.load_weights(saved / "run.weights.h5")
        one.train_on_batch()
    assert_identical(state(model), state(wanted))


def test_backup_and_restore_resumes_after_sigkill(other_process, tmp_path, monkeypatch):
    first, model = make("open_es"), make("open_es", seed=123)
    first.optimizer.build(first.trainable_variables)
    first.save_weights(tmp_path / "first.weights.h5")
    backup = keras.callbacks.BackupAndRestore(other_process[0] / "backup", double_checkpoint=True)
    dumps = json.dumps
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        # It fails between the weights and the epoch's number.
        patch.setattr(
            json, "dumps", lambda v, **more: 1 / 0 if "'epoch'" in str(v) else dumps(v, **more)
        )
        train(model, 4, [backup])
    assert train(model, 4, [backup]).epoch == [2, 3]
    restored, model._initial_epoch = state(model), None
    model.load_weights(tmp_path / "first.weights.h5")
    train(model, 4)
    assert_identical(restored, state(model))


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("run.keras", lambda model, path: model.save(path)),
        ("new/run", lambda model, path: model.save(path, zipped=False)),
        ("run.weights.h5", lambda model, path: model.save_weights(path)),
        ("run.weights.json", lambda model, path: model.save_weights(path, max_shard_size=1e-7)),
    ],
)
def test_a_kill_during_a_save_would_find_the_last_good_file(name, save, tmp_path, monkeypatch):
    def files():
        found = (file for file in tmp_path.rglob("*") if ".saving-" not in str(file))
        return {file: file.read_bytes() for file in found if file.is_file()}

    model, during = keras_es.ESModel(small_network()), []
    save(model, tmp_path / name)
    before, stock = files(), layers.Dense.save_own_variables
    model.network.set_weights(small_network().get_weights())
    monkeypatch.setattr(
        layers.Dense, "save_own_variables", lambda *a: (stock(*a), during.append(files()))
    )
    save(model, tmp_path / name)
    assert during and all(seen == before for seen in during)
    again = keras_es.ESModel(small_network())
    if "weights" in name:
        again.load_weights(tmp_path / name)
    else:
        again = keras.saving.load_model(tmp_path / name)
    assert_identical(again.get_weights(), model.get_weights())
    assert files().keys() == before.keys() and not list(tmp_path.rglob(".saving-*"))


def lora_network(**lora):
    body = [
        layers.Embedding(5, 4, **lora),
        layers.Conv1D(3, 1, **lora),
        layers.EinsumDense("abc,cd->abd", (2, 3), **lora),
        layers.Dense(3, **lora),
    ]
    return keras.Sequential([keras.Input((2,), dtype="int32"), *body])


def test_lora_and_single_frozen_variables_come_back_as_they_were(tmp_path):
    network, x, rng = lora_network(lora_rank=2), np.array([[1, 3]]), np.random.default_rng(0)
    network.set_weights([rng.normal(size=weight.shape) for weight in network.weights])
    network.layers[-1].bias.trainable = False
    model = compiled(network)
    model.optimizer.build(model.trainable_variables)
    again = reloaded(model, tmp_path)
    assert_identical(state(again), state(model))
    assert [v.trainable for v in again.weights] == [v.trainable for v in model.weights]
    for lora in ({}, {"lora_rank": 1}, {"lora_rank": 2, "lora_alpha": 5}):
        other = keras_es.ESModel(lora_network(**lora))  # which can take only the merged kernels
        other.load_weights(tmp_path / "model.keras")
        assert_close(numbers([other(x)]), numbers([network(x)]), 1e-5)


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
    with pytest.warns(UserWarning, match="novelty and strategy state does not fit"):
        model.train_on_batch()


def test_a_lambda_is_asked_for_again_and_then_resumes_exactly(tmp_path):
    def fitness():
        return lambda y, p: -ops.sqrt(ops.mean(ops.square(y - p)))

    x, y = regression_data()
    model = compiled(small_network(head=ops.round), fitness=fitness(), loss=None)
    model.train_on_batch(x, y)
    again = reloaded(reloaded(model, tmp_path), tmp_path)
    assert type(again.strategy) is OpenES
    assert_close([again.predict_on_batch(x)], numbers([model(x)]), 1e-6)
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
    model, data = compiled(strategy=OpenES(population_size=2)), regression_data()
    model.estimate_gradient(*data)
    again = reloaded(model, tmp_path)
    assert_identical(*(numbers(each.estimate_gradient(*data)) for each in (model, again)))


@pytest.mark.parametrize(("given", "adapts"), [({}, True), ({"sigma": 0.02}, False)])
def test_a_sigma_that_was_left_to_us_still_is_after_loading(given, adapts, tmp_path):
    model = reloaded(compiled(strategy=keras_es.strategies.OpenES(**given)), tmp_path)
    assert model.strategy.get_config()["sigma"] == given.get("sigma")
    summary = summary_of(prepare(model, *regression_data()))
    assert ("Sigma is adapted" in summary) == adapts
    assert ("It starts from 0.02." in summary) == adapts


def test_a_subclassed_network_that_was_not_yet_built_resumes(tmp_path):
    model, (x, y) = compiled(families.Tied(), OpenES(population_size=2)), regression_data()
    model.train_on_batch(x, y[:, :2])
    with keras.saving.custom_object_scope({"Tied": families.Tied}):
        again = reloaded(model, tmp_path)
    assert_identical(state(again), state(model))


def with_config(saved, folder, entry, value):
    """A copy of the saved run, in which the entry has that value, or is missing for None."""
    path = folder / "edited.keras"
    with zipfile.ZipFile(saved / "run.keras") as old, zipfile.ZipFile(path, "w") as new:
        part = config = json.loads(old.read("config.json"))
        *parents, last = entry.split(".")
        for parent in parents:
            part = part[parent]
        del part[last]
        part |= {} if value is None else {last: value}
        for name in old.namelist():
            new.writestr(name, json.dumps(config) if name == "config.json" else old.read(name))
    return path


@pytest.mark.parametrize(
    ("entry", "value", "message"),
    [
        ("config.format_version", 99, "format version 99.*upgrade"),
        ("config.sparsity", None, "`config` lacks the entry `sparsity`"),
        ("config.network.class_name", None, "`network` lacks the entry `class_name`"),
        ("config.strategy.config.initial_sigma", None, "`strategy` lacks.*`initial_sigma`"),
        ("config.fitness.kind", "Gim", "`fitness` is of the unknown kind 'Gim'"),
        ("config.fitness.value.max_steps", None, "`fitness` lacks the entry `max_steps`"),
        ("config.fitness.value.episodes.value", -1, "`fitness`.*`episodes` must be"),
        ("compile_config.choices", None, "lacks the entry `choices`"),
        ("compile_config.choices.chunk_size", 0, "`choices`.*`chunk_size` must be"),
    ],
)
def test_a_damaged_config_is_refused_by_name(saved, tmp_path, entry, value, message):
    with pytest.raises(ValueError, match=message):
        keras.saving.load_model(with_config(saved, tmp_path, entry, value))


def test_an_address_in_a_file_is_not_taken(saved, tmp_path):
    path = with_config(saved, tmp_path, "config.fitness.value.address.value", "cluster.invalid:1")
    assert keras.saving.load_model(path).fitness is None


def test_one_changed_bit_in_an_archives_weights_is_noticed(saved, tmp_path):
    model, content = make("gym"), bytearray((saved / "run.keras").read_bytes())
    kernel = keras.saving.load_model(saved / "run.keras").network.get_weights()[0]
    content[content.index(kernel.tobytes())] ^= 1
    (tmp_path / "bad.keras").write_bytes(content)
    for load in (keras.saving.load_model, model.load_weights):
        with pytest.raises((ValueError, zipfile.BadZipFile), match=r"checksum|CRC"):
            load(tmp_path / "bad.keras")


@pytest.mark.parametrize(
    ("widths", "message"),
    [((6, 3), r"(?s)\(4, 5\).*\(4, 6\)"), ((5, 3, 3), "has 3 layers with weights.*has 2")],
)
def test_another_architecture_is_named(widths, message, tmp_path):
    other = keras.Sequential([keras.Input((4,)), *map(layers.Dense, widths)])
    keras_es.ESModel(other).save_weights(tmp_path / "other.weights.h5")
    model = keras_es.ESModel(small_network())
    before = model.get_weights()
    with pytest.raises(ValueError, match=message):
        model.load_weights(tmp_path / "other.weights.h5")
    assert_identical(model.get_weights(), before)
    assert "network" in dir(model)


def test_weights_that_were_saved_with_a_nan_still_open(tmp_path):
    model = keras_es.ESModel(small_network())
    model.network.layers[0].bias.assign(np.full(5, np.nan))
    assert_identical(reloaded(model, tmp_path).get_weights(), model.get_weights())


KERNEL = "layers/sequential/layers/dense/vars/0"


@pytest.mark.parametrize(
    ("entry", "value", "message"),
    [
        ("vars/format_version", 99, "format version 99"),
        ("vars/step", None, "damaged: it lacks keras_es's `step`"),
        ("vars/sigma_scale", np.nan, "`sigma_scale`.*cannot be nan"),
        ("vars/extras.strategy.scales.0", None, "damaged: it lacks some"),
        (KERNEL, np.full((3, 1), np.inf), "NaN or infinity for `.*kernel`"),
        ("plain", None, "model.network.load_weights"),
        ("truncated", None, "bad.weights.h5 was not loaded"),
    ],
)
def test_bad_weights_are_refused_and_change_nothing(saved, tmp_path, entry, value, message):
    path, content = tmp_path / "bad.weights.h5", (saved / "run.weights.h5").read_bytes()
    path.write_bytes(content[:-500] if entry == "truncated" else content)
    if entry == "plain":
        make("gym").network.save_weights(path)
    elif entry != "truncated":
        with h5py.File(path, "r+") as file:
            del file[entry]
            if value is not None:
                file[entry] = value
    model = make("gym")
    model.optimizer.build(model.trainable_variables)
    before = state(model)
    # `BackupAndRestore` turns to its second copy on an `OSError`.
    with pytest.raises(OSError if entry == "truncated" else ValueError, match=message):
        model.load_weights(path)
    assert_identical(state(model), before)
