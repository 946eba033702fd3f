"""The files of every release open whole, and train on."""

import io
import warnings
import zipfile

import h5py
import keras
import numpy as np
import pytest

from keras_es.model import run_of
from tests.helpers import assert_close, assert_identical, extras_of
from tests.resumable import FIXTURES, MORE_RUNS, RUNS, make, state, train

FILES = [f"v1_{name}" for name in RUNS] + [f"4fd658f_{name}" for name in RUNS | MORE_RUNS]
# What a file says of itself, and the logs of the last epoch.
NO_STATE = ("format_version", "memory_size", "rules", "_unmerged", "metrics", "tracker")


def held_in(stem):
    """Every array in a file, read without Keras."""
    content, arrays = zipfile.ZipFile(FIXTURES / f"{stem}.keras").read("model.weights.h5"), {}
    with h5py.File(io.BytesIO(content)) as file:
        file.visititems(lambda name, v: arrays.update({name: v[()]} if hasattr(v, "shape") else {}))
    return {name: v for name, v in arrays.items() if not any(part in name for part in NO_STATE)}


@pytest.mark.parametrize("stem", FILES)
def test_every_array_of_a_released_file_is_in_the_model(stem):
    model = keras.saving.load_model(FIXTURES / f"{stem}.keras")
    loaded = [
        *state(model),
        *extras_of(model).values().values(),
        run_of(model).progress.draws.numpy(),
    ]
    held = held_in(stem)
    assert len(held) > 10
    for name, array in held.items():
        assert any(np.array_equal(array, value, equal_nan=True) for value in loaded), name


@pytest.mark.parametrize("name", RUNS | MORE_RUNS)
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
