"""Several virtual CPU devices, and two real processes."""

import concurrent.futures
import functools
import socket

import keras
import numpy as np
import pytest

from keras_es.backends import backend
from keras_es.fitness import Gym
from tests.helpers import (
    BACKEND,
    ROOT,
    assert_close,
    assert_identical,
    jax_only,
    regression_data,
    run_python,
    tensorflow_only,
)
from tests.scaling.runs import BATCH, CASES, copies, model_for, on_devices, outcome
from tests.simulation.toys import Drift, simulated

# For two steps, TensorFlow is quicker without a trace, and JAX with one.
REFERENCE = {"run_eagerly": BACKEND == "tensorflow"}


@functools.cache
def on_one_device(case, normalizes):
    return outcome(model_for(case, normalizes, **REFERENCE))


@pytest.fixture
def places(monkeypatch):
    """On TensorFlow, the devices on which passes through the network are traced."""
    found = set()
    if BACKEND == "tensorflow":
        import tensorflow as tf

        def noting(real, *args):
            found.add(tf.no_op().device[-5:] if tf.inside_function() else "")
            return real(*args)

        for owner, name in ((tf.math, "tanh"), (backend, "vectorized_map")):
            monkeypatch.setattr(owner, name, functools.partial(noting, getattr(owner, name)))
    return found


@pytest.mark.parametrize(
    ("case", "count"),
    [*((case, 4) for case in list(CASES)[:3]), *((case, 2) for case in list(CASES)[2:])],
)
def test_steps_equal_those_of_one_device_and_the_replicas_stay_identical(case, count, places):
    normalizes = (case, count) != ("layerwise", 4)  # without it, it resamples
    with on_devices(count):
        model = model_for(case, normalizes)
        found = outcome(model)
        model.fit(*regression_data(20 * BATCH), batch_size=BATCH, verbose=0)
    if BACKEND == "tensorflow" and case in ("open_es", "layerwise"):  # every device runs passes
        assert places >= {f"CPU:{index}" for index in range(count)}
    assert_close(found, on_one_device(case, normalizes), 1e-3)
    # TensorFlow keeps the state of the optimizer and of the strategy on its first device only.
    state = model.weights + model.optimizer.variables if BACKEND == "jax" else model.network.weights
    for variable in state:
        first, *others = copies(variable)
        assert np.isfinite(first).all()
        assert_identical([first] * (count - 1), others)


def test_a_short_last_batch_validation_and_saving_work(tmp_path):
    x, y = regression_data(BATCH + 7)
    alone = model_for("per_example_es", **REFERENCE)
    wanted = outcome(alone, x, y)
    loss, predictions = alone.evaluate(x, y, verbose=0)[0], alone.predict(x, verbose=0)
    with on_devices(2):
        model = model_for("per_example_es")
        assert_close(outcome(model, x, y, validation_data=(x, y)), wanted)
        assert_close([model.history.history["val_loss"]], [loss])
        assert_close([model.predict(x, verbose=0)], [predictions])
        model.save(tmp_path / "model.keras")
    assert_close(outcome(keras.saving.load_model(tmp_path / "model.keras")), outcome(alone))


def test_a_simulator_trains_as_on_one_device():
    results = []
    for count in (1, 2):
        with on_devices(count):
            keras.utils.set_random_seed(0)
            model = simulated(Gym(Drift))
            model.fit(epochs=2, validation_steps=2, verbose=0)
            results.append(model.network.get_weights())
    assert_close(*results)


@tensorflow_only
def test_xla_and_a_distributed_dataset_give_the_same_steps():
    import tensorflow as tf

    dataset = tf.data.Dataset.from_tensor_slices(regression_data(2 * BATCH)).batch(BATCH)
    with on_devices(2):
        model = model_for("per_example_es", jit_compile=True)
        dataset = tf.distribute.get_strategy().experimental_distribute_dataset(dataset)
    assert_close(outcome(model, dataset), on_one_device("per_example_es", True))


@tensorflow_only
def test_other_tensorflow_strategies_are_refused_with_the_alternatives():
    import tensorflow as tf

    with pytest.raises(ValueError, match=r"DataParallel.*ray"):
        backend._devices_of(object.__new__(tf.distribute.MultiWorkerMirroredStrategy))


@jax_only
def test_a_batch_that_does_not_divide_works_and_names_the_sizes_that_do():
    with on_devices(4), pytest.warns(UserWarning, match="Use 8 or 12"):
        model_for("noisy_backprop").fit(*regression_data(10), verbose=0)


@jax_only
def test_a_simulator_is_refused_on_several_processes(monkeypatch):
    with on_devices(2), pytest.raises(ValueError, match="ray"):
        model = simulated(Gym(Drift))
        monkeypatch.setattr("jax.process_count", lambda: 2)
        model.fit(verbose=0)


@jax_only
def test_two_processes_take_the_steps_of_one_and_stay_identical(tmp_path):
    cases = ["per_example_es", "layerwise", "swarm"]
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"

    def process(rank):
        run_python("-m", "tests.scaling.runs", address, rank, tmp_path, *cases, cwd=ROOT)

    with concurrent.futures.ThreadPoolExecutor() as threads:
        list(threads.map(process, range(2)))
    for case in cases:
        first, second = (list(np.load(tmp_path / f"{case}{rank}.npz").values()) for rank in (0, 1))
        assert_identical(first, second)
        wanted = on_one_device(case, case != "layerwise")
        assert_close(first[: len(wanted)], wanted)
