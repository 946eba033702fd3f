"""Several virtual CPU devices, and two real processes."""

import concurrent.futures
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


@pytest.mark.parametrize(
    ("case", "count"), [*((case, 2) for case in CASES), *((case, 4) for case in list(CASES)[:3])]
)
def test_steps_equal_those_of_one_device_and_the_replicas_stay_identical(case, count):
    options = {"normalizes": (case, count) != ("layerwise", 4)}  # without it, it resamples
    wanted = outcome(model_for(case, **options))
    with on_devices(count):
        model = model_for(case, **options)
        assert_close(outcome(model), wanted, 1e-3)
        model.fit(*regression_data(200 * BATCH), batch_size=BATCH, verbose=0)
    # TensorFlow keeps the state of the optimizer and of the strategy on its first device only.
    state = model.weights + model.optimizer.variables if BACKEND == "jax" else model.network.weights
    for variable in state:
        first, *others = copies(variable)
        assert np.isfinite(first).all()
        assert_identical([first] * (count - 1), others)


def test_a_short_last_batch_validation_and_saving_work(tmp_path):
    x, y = regression_data(BATCH + 7)
    alone = model_for("per_example_es")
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
@pytest.mark.parametrize("case", ["open_es", "layerwise"])
def test_every_device_runs_passes(case):
    import tensorflow as tf

    with on_devices(2):
        model = model_for(case)
        data = tuple(map(tf.constant, regression_data()))
        model._prepare(data)
    graph = tf.function(model.train_step, autograph=False).get_concrete_function(data).graph
    places = {op.device[-5:] for op in graph.get_operations() if op.type == "Tanh"}
    assert places == {"CPU:0", "CPU:1"}


@tensorflow_only
def test_xla_and_a_distributed_dataset_give_the_same_steps():
    import tensorflow as tf

    wanted = outcome(model_for("per_example_es"))
    dataset = tf.data.Dataset.from_tensor_slices(regression_data(2 * BATCH)).batch(BATCH)
    with on_devices(2):
        model = model_for("per_example_es", jit_compile=True)
        dataset = tf.distribute.get_strategy().experimental_distribute_dataset(dataset)
    assert_close(outcome(model, dataset), wanted)


@tensorflow_only
def test_other_tensorflow_strategies_are_refused_with_the_alternatives():
    import tensorflow as tf

    with pytest.raises(ValueError, match=r"DataParallel.*ray"):
        backend.mirrors.devices_of(object.__new__(tf.distribute.MultiWorkerMirroredStrategy))


@jax_only
def test_a_batch_that_does_not_divide_works_and_names_the_sizes_that_do():
    with on_devices(4), pytest.warns(UserWarning, match="Use 8 or 12"):
        model_for("open_es").fit(*regression_data(10), verbose=0)


@jax_only
def test_a_simulator_is_refused_on_several_processes(monkeypatch):
    with on_devices(2), pytest.raises(ValueError, match="ray"):
        model = simulated(Gym(Drift))
        monkeypatch.setattr("jax.process_count", lambda: 2)
        model.fit(verbose=0)


@jax_only
@pytest.mark.parametrize("case", ["per_example_es", "layerwise", "swarm"])
def test_two_processes_take_the_steps_of_one_and_stay_identical(case, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"

    def process(rank):
        out = tmp_path / f"{rank}.npz"
        run_python("-m", "tests.scaling.runs", address, rank, case, out, cwd=ROOT)
        return list(np.load(out).values())

    with concurrent.futures.ThreadPoolExecutor() as threads:
        first, second = threads.map(process, range(2))
    assert_identical(first, second)
    wanted = outcome(model_for(case, normalizes=case != "layerwise"))
    assert_close(first[: len(wanted)], wanted)
