"""Real worker processes, and the pool's rules on stand-ins that fail on cue."""

import multiprocessing
import os
import signal
from concurrent.futures import Future

import keras
import numpy as np
import pytest
from keras import layers, ops

from keras_es.fitness import BlackBox, Gym
from keras_es.simulation.messages import Job, Task
from keras_es.simulation.pool import Pool
from tests.helpers import assert_identical
from tests.simulation.toys import Drift, simulated


def test_the_result_is_the_same_with_workers_of_which_one_dies_and_none_is_left(
    tmp_path, monkeypatch
):
    monkeypatch.setenv("LOKY_MAX_MEMORY_LEAK_SIZE", "1")  # a worker that grows must stay
    parent = os.getpid()

    class Mortal(Drift):
        def step(self, action):
            if os.getpid() != parent:
                (tmp_path / str(os.getpid())).touch()
                if (marker := tmp_path / "die").exists():
                    marker.unlink()
                    os.kill(os.getpid(), signal.SIGKILL)
            return super().step(action)

    class Doubled(layers.Layer):
        def call(self, x):
            return 2 * x

    class Script(keras.callbacks.Callback):
        def on_epoch_end(self, epoch, logs=None):
            if epoch == 0:
                (tmp_path / "die").touch()
            if epoch == 2:
                raise KeyboardInterrupt

    results = []
    for workers in (2, 1):
        keras.utils.set_random_seed(0)
        body = [layers.Dense(2), Doubled(), layers.Lambda(lambda x: ops.sin(x))]
        model = simulated(
            Gym(Mortal, workers=workers), keras.Sequential([keras.Input((2,)), *body])
        )
        with pytest.raises(KeyboardInterrupt):
            model.fit(epochs=5, validation_steps=2, callbacks=[Script()], verbose=0)
        results.append([*model.get_weights(), model.history.history["val_fitness"]])
    assert_identical(*results)
    pids = [int(path.name) for path in tmp_path.iterdir() if path.name.isdigit()]
    assert len(pids) == 3
    for pid in pids:
        with pytest.raises(ProcessLookupError):
            os.kill(pid, 0)


def test_an_error_in_a_worker_brings_its_traceback():
    def fragile(policy, seed):
        return policy(np.ones((1, 2))).sum() + {}["missing"]

    model = simulated(BlackBox(fragile, timeout=60))
    before = model.network.get_weights()
    with pytest.raises(KeyError, match="missing") as caught:
        model.fit(verbose=0)
    assert "in fragile" in str(caught.value.__cause__)
    assert_identical(before, model.network.get_weights())
    assert not multiprocessing.active_children()


class Scripted:
    """A worker whose runs go as a shared script says, and then well."""

    deaths = (ConnectionError,)

    def __init__(self, script, events):
        self.script, self.events = script, events

    def load(self, job, example):
        self.events.append("load" if job.weights else "keep")
        future = Future()
        future.set_result(None)
        return future

    def run(self, task):
        future, fate = Future(), self.script.pop(0) if self.script else "well"
        if fate == "die":
            future.set_exception(ConnectionError())
        elif fate == "well":
            future.set_result(task.position)
        return future

    def kill(self):
        self.events.append("kill")


def run_pool(script, workers, tasks):
    events = []
    pool = Pool(lambda: Scripted(script, events), workers, timeout=0.01)
    job, tasks = Job([np.ones(1)], None, None), [Task(p, 1, [0], 1) for p in range(tasks)]
    pool.run(job, tasks[:1])  # as a step plays the unperturbed network, and then its candidates
    return pool.run(job, tasks), events


def test_the_weights_go_to_each_worker_once_and_failed_tasks_run_again():
    assert run_pool([], 2, 5) == ([0, 1, 2, 3, 4], ["load", "keep", "load"])
    outcomes, events = run_pool(["well", "hang", "well", "die"], 2, 5)
    assert outcomes == [0, 1, 2, 3, 4]
    assert (events.count("kill"), events.count("load")) == (2, 4)


@pytest.mark.parametrize(
    ("fate", "error", "message"),
    [("die", RuntimeError, "died 3 times"), ("hang", TimeoutError, "time limit 3 times")],
)
def test_reruns_are_bounded(fate, error, message):
    with pytest.raises(error, match=message):
        run_pool([fate] * 3, 1, 1)
