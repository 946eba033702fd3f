"""These start their own Ray on loopback: see tests/conftest.py."""

import os
import signal
import socket
import sys

import gymnasium
import keras
import numpy as np
import pytest
import ray
from gymnasium.envs.registration import EnvSpec

from keras_es import saving
from keras_es.fitness import BlackBox, Gym, NumPy
from keras_es.step.run import LOST
from tests.helpers import assert_identical, compiled, regression_data
from tests.simulation.toys import Drift, JointError, simulated


def weights_after(fitness):
    keras.utils.set_random_seed(0)
    model = simulated(fitness)
    model.fit(epochs=3, verbose=0)
    return model.get_weights()


def test_a_joined_cluster_behaves_as_this_process_and_is_left_running(tmp_path, monkeypatch):
    from ray.cluster_utils import Cluster

    class Local(JointError):
        """A worker cannot import it, like a class of the user's script."""

    def score(policy, seed):
        if os.path.exists("die"):
            os.kill(os.getpid(), signal.SIGKILL)
        if os.path.exists("fail"):
            raise Local(7, "joint limit")
        environment = gymnasium.make("Drift-v0", disable_env_checker=True)
        return policy(environment.reset(seed=seed)[0][None]).sum() * __import__("own_gain").GAIN

    head = Cluster(True, head_node_args={"num_cpus": 2, "include_dashboard": False})
    try:
        # None of this was so when the cluster started.
        (tmp_path / "code").mkdir()
        (tmp_path / "code" / "own_gain.py").write_text("GAIN = -1")
        monkeypatch.syspath_prepend(tmp_path / "code")
        monkeypatch.chdir(tmp_path)
        monkeypatch.setitem(gymnasium.registry, "Drift-v0", EnvSpec("Drift-v0", Drift))
        box, wanted = (
            BlackBox(score, workers=2, engine="ray", address=head.address),
            weights_after(BlackBox(score)),
        )
        keras.utils.set_random_seed(0)
        model = simulated(box)
        with model._session():  # so that the workers start once
            model.fit(epochs=3, verbose=0)
            assert_identical(model.get_weights(), wanted)
            (tmp_path / "fail").touch()
            with pytest.raises(Local, match=r"^7: joint limit$") as caught:
                model.evaluate(steps=1, verbose=0)
            assert type(caught.value) is Local
            assert "in score" in str(caught.value.__cause__)
            (tmp_path / "die").touch()
            # test_workers.py has a worker replaced.
            monkeypatch.setattr("keras_es.workers.pool._TRIES", 1)
            with pytest.raises(RuntimeError, match="A worker died"):
                model.evaluate(steps=1, verbose=0)
        assert not ray.is_initialized()

        ray.init(head.address)
        with pytest.raises(ValueError, match="already connected"):
            weights_after(box)
        monkeypatch.setattr("keras_es.workers.ray_actors._RESERVE_SECONDS", 0.2)
        with pytest.raises(TimeoutError, match="lower `workers`"):
            weights_after(BlackBox(score, engine="ray", workers=3))
        assert ray.is_initialized()
    finally:
        ray.shutdown()
        head.shutdown()


def test_a_local_ray_has_a_cpu_for_each_worker_and_ends_with_the_run():
    with simulated(Gym(Drift, engine="ray"))._session():
        assert ray.cluster_resources()["CPU"] == 1
    assert not ray.is_initialized()
    with pytest.raises(ValueError, match="`workers` can be at most 1,024"):
        weights_after(Gym(Drift, engine="ray", workers=2000))


def test_a_cluster_that_does_not_answer_is_given_up(monkeypatch):
    monkeypatch.setattr("keras_es.workers.ray_actors._CONNECT_SECONDS", 2)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        address = f"127.0.0.1:{silent.getsockname()[1]}"
        with pytest.raises(ConnectionError, match="within 2 seconds"):
            weights_after(Gym(Drift, engine="ray", address=address))


def test_a_saved_model_holds_no_address(tmp_path):
    model = simulated(Gym("Pendulum-v1", engine="ray", address="127.0.0.1:1"))
    model.save(tmp_path / "model.keras")
    with pytest.raises(ValueError, match=r"address.*model.fitness = "):
        keras.saving.load_model(tmp_path / "model.keras").fit()


def test_an_address_that_was_written_into_a_file_is_not_taken():
    config = saving.to_config(Gym("Pendulum-v1", engine="ray"))
    config["value"]["address"] = saving.to_config("127.0.0.1:1")
    assert saving.from_config(config, "fitness") is LOST


def test_what_is_missing_is_named(monkeypatch):
    with pytest.raises(ValueError, match='needs `engine="ray"`'):
        Gym(Drift, address="auto")
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(ImportError, match="pip install ray"):
        weights_after(Gym(Drift, engine="ray"))


@pytest.mark.slow
def test_a_fitness_may_write_to_its_arrays_and_follows_a_callback():
    goal = np.zeros(1)
    scratch = np.zeros(1000)

    def score(y_true, y_pred):
        y_pred *= 0
        y_true *= 0
        scratch[:] = goal
        return y_pred.sum(1) + scratch[0]

    model = compiled(loss=None, fitness=NumPy(score, engine="ray"))
    move = keras.callbacks.LambdaCallback(on_epoch_begin=lambda epoch, _: goal.fill(epoch))
    history = model.fit(*regression_data(), epochs=2, callbacks=[move], verbose=0)
    assert history.history["fitness"] == [0, 1]
