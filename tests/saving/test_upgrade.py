"""The files of every release open whole, and train on."""

import io
import json
import re
import warnings
import zipfile

import h5py
import keras
import numpy as np
import pytest
from keras.src.utils.naming import to_snake_case

import keras_es
from keras_es.model import run_of
from tests.helpers import BACKEND, assert_close, assert_identical, extras_of, flat
from tests.resumable import FIXTURES, MORE_RUNS, RUNS, make, state, train
from tests.saving import runs_69cb5a3

FILES = [f"v1_{name}" for name in RUNS] + [f"4fd658f_{name}" for name in RUNS | MORE_RUNS]
FORMAT_2_FILES = [f"69cb5a3_{name}" for name in [*runs_69cb5a3.RUNS, "gym_no_bias_swarm"]]
# What a file says of itself, and the logs of the last epoch.
NO_STATE = ("format_version", "memory_size", "extras_size", "rules", "_unmerged")
NO_STATE += ("metrics", "tracker")


def arrays_in_file(stem):
    """Every array in a file by its path, read without Keras."""
    content = zipfile.ZipFile(FIXTURES / f"{stem}.keras").read("model.weights.h5")
    arrays = {}

    def collect(path, item):
        if isinstance(item, h5py.Dataset) and not any(word in path for word in NO_STATE):
            arrays[path] = item[()]

    with h5py.File(io.BytesIO(content)) as file:
        file.visititems(collect)
    return arrays


def arrays_in_model(model):
    """Every array in a model with a `Sequential` network, by the path that a file has it under."""
    variables = {}
    kinds = []
    for layer in model.network.layers:
        kind = to_snake_case(type(layer).__name__)
        name = f"{kind}_{kinds.count(kind)}" if kind in kinds else kind
        kinds.append(kind)
        for index, variable in enumerate(layer.weights):
            variables[f"layers/sequential/layers/{name}/vars/{index}"] = variable
    for index, variable in enumerate(model.optimizer.variables):
        variables[f"optimizer/vars/{index}"] = variable
    for name, variable in run_of(model).progress.saved_variables().items():
        variables[f"vars/{name}"] = variable
    for name, variable in extras_of(model).variables.items():
        variables[f"vars/extras.{name}"] = variable
    return {path: variable.numpy() for path, variable in variables.items()}


def path_today(stem, path):
    """Where a model must have what the file has under `path`."""
    if stem in FORMAT_2_FILES:
        return path
    if stem.endswith("_gym"):  # the file's weights are for normalised observations
        path = re.sub(r"^layers/.*/dense/vars/", "vars/extras.normalized.weights.", path)
    return path.replace("memory.", "extras.").replace("extras.spreads", "extras.strategy.scales")


@pytest.mark.filterwarnings("ignore:This file of format 1")
@pytest.mark.parametrize("stem", FILES + FORMAT_2_FILES)
def test_every_array_of_a_released_file_is_in_its_place(stem):
    loaded = arrays_in_model(keras.saving.load_model(FIXTURES / f"{stem}.keras"))
    saved = arrays_in_file(stem)
    assert len(saved) > 10
    for path, array in saved.items():
        is_narrowed = array.dtype == np.int64 and keras.backend.backend() == "jax"  # to int32
        found = loaded[path_today(stem, path)]
        np.testing.assert_array_equal(found, array, path, strict=not is_narrowed)


# The run "defaults" had a least-squares fit of its last layer. "per_example_es" pins that strategy.
@pytest.mark.parametrize("name", [name for name in RUNS | MORE_RUNS if name != "defaults"])
def test_a_run_goes_on_with_the_steps_that_its_release_took(name):
    """This pins each strategy's step. TensorFlow wrote the files, so JAX must agree with it too."""
    model = keras.saving.load_model(FIXTURES / f"4fd658f_{name}.keras")
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*does not fit")
        train(model)
    weights = model.network.get_weights()
    if name == "gym":  # that release had weights for normalised observations
        mean, variance = (extras_of(model).array(f"observations.{k}") for k in ("mean", "variance"))
        weights = [weights[0] * np.sqrt(variance)[:, None], weights[1] + mean @ weights[0]]
    with np.load(FIXTURES / f"4fd658f_{name}_resumed.npz") as resumed:
        assert_close(weights, list(resumed.values()))


@pytest.mark.parametrize("stem", [s for s in FILES if (FIXTURES / f"{s}.weights.h5").exists()])
def test_released_weights_give_what_the_whole_file_does(stem):
    model = make(stem.partition("_")[2], dropout=0)
    model.load_weights(FIXTURES / f"{stem}.weights.h5")
    assert_identical(state(model), state(keras.saving.load_model(FIXTURES / f"{stem}.keras")))


def test_a_swarm_that_only_copied_goes_on_blending_from_its_walkers():
    """Weights alone do not say how their swarm cloned, and the default has changed."""
    model = make("swarm", dropout=0)
    model.load_weights(FIXTURES / "v1_swarm.weights.h5")
    moves = extras_of(model).array("swarm.moves")
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*does not fit")
        train(model, 1)
    assert extras_of(model).array("swarm.moves").min() > moves.min() > 0


@pytest.fixture(scope="module")
def released_outputs():
    with np.load(FIXTURES / "69cb5a3_outputs.npz") as file:
        return dict(file)


@pytest.mark.filterwarnings("error:.*does not fit")
@pytest.mark.parametrize("name", runs_69cb5a3.RUNS)
def test_a_file_of_format_2_predicts_the_same_and_trains_on(name, released_outputs):
    model = keras.saving.load_model(FIXTURES / f"69cb5a3_{name}.keras")
    assert run_of(model).given_strategy == runs_69cb5a3.RUNS[name][1].get("strategy")
    outputs = runs_69cb5a3.outputs_of(model, name)
    np.testing.assert_allclose(outputs, released_outputs[name], atol=1e-5)

    before = extras_of(model).values()
    weights = flat(model.network.get_weights())
    steps = int(run_of(model).progress.step.numpy())
    runs_69cb5a3.train(model, name, 1)
    assert run_of(model).progress.step.numpy() == steps + 1
    after = extras_of(model).values()
    assert after.keys() >= {key for key in before if not key.startswith("probes.")}
    if model.swarm:  # whose elite may stay as it is
        kernels = "swarm.walkers.weights.0"
        assert not np.array_equal(after[kernels], before[kernels])
    elif name == "gym":  # whose network's weights also follow the statistics
        kernel = "normalized.weights.0"
        assert 0 < np.abs(after[kernel] - before[kernel]).max() < 0.1
    else:
        assert 0 < np.abs(flat(model.network.get_weights()) - weights).max() < 0.1


@pytest.mark.parametrize(
    ("name", "entry"), [("maps", "maps"), ("solver", "probes"), ("local_heads", "heads")]
)
def test_the_fixtures_of_format_2_hold_the_state_that_they_are_for(name, entry):
    arrays = arrays_in_file(f"69cb5a3_{name}")
    assert any(array.any() for path, array in arrays.items() if f"extras.{entry}" in path)


def test_a_released_map_is_restored_and_not_started_afresh():
    model = keras.saving.load_model(FIXTURES / "69cb5a3_maps.keras")
    before = extras_of(model).values()
    model.estimate_gradient(runs_69cb5a3.inputs_for("maps"), np.zeros((8, 3), "float32"))
    after = extras_of(model).values()
    assert after.keys() == before.keys()
    assert_identical([after[name] for name in before], before.values())


@pytest.mark.parametrize("name", runs_69cb5a3.WITH_WEIGHTS)
def test_weights_of_format_2_give_what_the_whole_file_does(name):
    model = runs_69cb5a3.make(name)
    model.load_weights(FIXTURES / f"69cb5a3_{name}.weights.h5")
    loaded = arrays_in_model(model)
    whole = arrays_in_model(keras.saving.load_model(FIXTURES / f"69cb5a3_{name}.keras"))
    assert loaded.keys() == whole.keys()
    assert_identical([loaded[path] for path in whole], whole.values())


@pytest.mark.parametrize("name", runs_69cb5a3.WITH_CHAINS)
def test_a_chain_of_format_2_rebuilds_the_very_weights(name, released_outputs):
    make_network, _ = runs_69cb5a3.RUNS[name]
    network = keras_es.load_chain(make_network(), FIXTURES / f"69cb5a3_{name}.chain")
    # TensorFlow wrote the files, and JAX rounds the Gaussian draw of a `base_seed` otherwise.
    tolerance = 0 if BACKEND == "tensorflow" else 1e-7
    wanted = released_outputs[f"{name}.chain"]
    np.testing.assert_allclose(flat(network.get_weights()), wanted, rtol=0, atol=tolerance)


@pytest.mark.parametrize(
    ("stem", "arguments"),
    [
        ("69cb5a3_left_open", {"sigma": None, "population_size": None}),
        ("69cb5a3_given", {"sigma": 0.3, "population_size": 128}),
        ("69cb5a3_open_es", {"sigma": None, "population_size": 4}),
        ("69cb5a3_snes", {"initial_sigma": None}),
        ("69cb5a3_snes_given", {"initial_sigma": 0.1}),
        ("4fd658f_snes", {"initial_sigma": 0.1, "population_size": 8}),
    ],
)
def test_a_default_becomes_none_and_still_adapts_while_a_given_value_stays(
    stem, arguments, tmp_path
):
    model = keras.saving.load_model(FIXTURES / f"{stem}.keras")
    model.save(tmp_path / "again.keras")
    config = json.loads(zipfile.ZipFile(tmp_path / "again.keras").read("config.json"))["config"]
    assert config["format_version"] == 3 and "default_sigma" not in config
    assert config["strategy"]["config"].items() >= arguments.items()
    if stem in FORMAT_2_FILES:
        steps = extras_of(model).array("adaptation.steps")
        runs_69cb5a3.train(model, stem.partition("_")[2], 1)
        if None in arguments.values():
            assert extras_of(model).array("adaptation.steps") == steps + 1
        else:
            assert extras_of(model).array("adaptation.steps") is None
