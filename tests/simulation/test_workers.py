"""Real worker processes, and the pool's rules on stand-ins that fail on cue."""

import contextlib
import dataclasses
import json
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import Future

import cloudpickle
import gymnasium
import keras
import numpy as np
import pytest
from gymnasium.envs.registration import EnvSpec
from keras import layers, ops

from keras_es.fitness import BlackBox, Gym
from keras_es.simulation.messages import Job, Task
from keras_es.workers.caller import Caller
from keras_es.workers.errors import Failure
from keras_es.workers.pool import Pool
from tests.helpers import assert_identical
from tests.simulation.toys import Drift, JointError, simulated


def test_workers_behave_as_this_process_though_one_dies_and_none_is_left(tmp_path, monkeypatch):
    monkeypatch.setenv("LOKY_MAX_MEMORY_LEAK_SIZE", "1")  # a worker that grows must stay
    parent = os.getpid()

    class Local(JointError):
        """A worker cannot import it, like a class of the user's script."""

    class Mortal(Drift):
        def step(self, action):
            if (tmp_path / "fail").exists():
                raise Local(7, "joint limit")
            if os.getpid() != parent:
                (tmp_path / str(os.getpid())).touch()
                with contextlib.suppress(FileNotFoundError):
                    (tmp_path / "die").unlink()
                    os.kill(os.getpid(), signal.SIGKILL)
            return super().step(action)

    class Doubled(layers.Layer):
        def call(self, x):
            return 2 * x

    class Script(keras.callbacks.Callback):
        def on_epoch_end(self, epoch, logs=None):
            self.weights = self.model.get_weights()
            (tmp_path / ("die", "go on", "fail")[epoch]).touch()

    monkeypatch.setattr(sys.modules["__main__"], "Mortal", Mortal, raising=False)
    spec = EnvSpec("Mortal-v0", "__main__:Mortal", disable_env_checker=True)
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    results = []
    for options in ({}, {"workers": 2, "timeout": 1e300}):
        keras.utils.set_random_seed(0)
        body = [layers.Dense(2), Doubled(), layers.Lambda(lambda x: ops.sin(x))]
        model = simulated(Gym(spec.id, **options), keras.Sequential([keras.Input((2,)), *body]))
        body[0].bias.constraint = keras.constraints.NonNeg()
        with pytest.raises(Local, match=r"^7: joint limit$") as caught:
            model.fit(epochs=5, validation_steps=2, callbacks=[script := Script()], verbose=0)
        assert_identical(script.weights, model.get_weights())
        results.append([*model.get_weights(), model.history.history["val_fitness"]])
        (tmp_path / "fail").unlink()
        (tmp_path / "die").unlink(missing_ok=True)
    assert_identical(*results)
    assert caught.value.code == 7
    assert "in step" in str(caught.value.__cause__)
    pids = [int(path.name) for path in tmp_path.iterdir() if path.name.isdigit()]
    assert len(pids) == 3
    for pid in pids:
        with pytest.raises(ProcessLookupError):
            os.kill(pid, 0)
    assert not multiprocessing.active_children()


def test_a_timeout_alone_starts_a_worker_and_ctrl_c_ends_it(monkeypatch):
    events = []

    class Interrupted(Scripted):
        def run(self, task):
            raise KeyboardInterrupt

    monkeypatch.setattr("keras_es.workers.processes.Process", lambda setup: Interrupted([], events))
    with pytest.raises(KeyboardInterrupt):
        simulated(BlackBox(lambda policy, seed: 0, timeout=60)).fit(verbose=0)
    assert events == ["load", "kill"]


@dataclasses.dataclass(frozen=True, slots=True)
class FrozenError(Exception):
    joint: int


class DeviceError(OSError):
    def __init__(self, *, port):
        super().__init__(5, "no answer", port)


@pytest.mark.parametrize(
    "error",
    [
        JointError(7, "joint limit"),
        FrozenError(joint=3),
        DeviceError(port="tty0"),
        FileNotFoundError(2, "no such file", "arm.xml"),
        json.JSONDecodeError("bad", "{", 1),
        subprocess.CalledProcessError(returncode=3, cmd="sim"),
        ExceptionGroup("both", [JointError(1, "left"), KeyError("right")]),
        ModuleNotFoundError("no mujoco", name="mujoco"),
        SystemExit(4),
    ],
    ids=lambda error: type(error).__name__,
)
def test_an_error_comes_back_whole(error):
    BaseException.__setattr__(error, "__cause__", JointError(1, "first"))
    got = Failure.of(error, cloudpickle).rebuild_error()
    assert (type(got), str(got), repr(got)) == (type(error), str(error), repr(error))
    for name in ("code", "joint", "errno", "filename", "pos", "returncode", "name"):
        assert getattr(got, name, None) == getattr(error, name, None)
    assert type(got.__cause__) is JointError
    assert type(error).__name__ in str(got.__cause__.__cause__)


def test_an_error_that_cannot_be_sent_brings_its_text():
    class Locked(Exception):
        lock = threading.Lock()

    got = Failure.of(Locked("joint limit"), cloudpickle).rebuild_error()
    assert isinstance(got, RuntimeError)
    assert "Locked: joint limit" in str(got)


def test_a_worker_takes_over_the_callers_settings(monkeypatch):
    spec = EnvSpec("Locked-v0", Drift, kwargs={"log": threading.Lock()})
    monkeypatch.setattr(gymnasium, "registry", {spec.id: spec})
    with np.errstate(divide="raise"):
        caller = Caller.capture(cloudpickle)
    with np.errstate():
        caller.imitate()
        assert np.geterr()["divide"] == "raise"
    with pytest.raises(ValueError, match=r"'Locked-v0' cannot be sent to a worker.*lock"):
        gymnasium.make(gymnasium.registry[spec.id])


class Scripted:
    """A worker whose runs go as a shared script says, and then well."""

    death_errors = (ConnectionError,)

    def __init__(self, script, events):
        self.script, self.events = script, events

    def load(self, job, example):
        self.events.append("keep" if job.weights[0] is None else "load")
        future = Future()
        future.set_result(None)
        return future

    def run(self, task):
        future, fate = Future(), self.script.pop(0) if self.script else "well"
        if fate == "die":
            future.set_exception(ConnectionError())
        elif fate == "well":
            future.set_result(task.chunk_index)
        return future

    def kill(self):
        self.events.append("kill")


def run_pool(script, workers, tasks):
    events = []
    pool = Pool(lambda: Scripted(script, events), workers, timeout=0.01)
    job, tasks = Job([np.ones(1)], None), [Task(p, 1, [0], 1) for p in range(tasks)]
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
