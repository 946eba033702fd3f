"""These start their own Ray on loopback: see tests/conftest.py."""

import os
import signal
import socket
import sys
import time

import keras
import pytest
import ray

from keras_es import saving
from keras_es.fitness import BlackBox, Gym
from keras_es.simulation import cluster
from tests.helpers import assert_identical
from tests.simulation.toys import Drift, simulated


def weights_after(fitness):
    keras.utils.set_random_seed(0)
    model = simulated(fitness)
    model.fit(epochs=3, verbose=0)
    return model.get_weights()


def test_a_local_ray_gives_the_weights_of_one_process_though_a_worker_is_killed(tmp_path):
    driver, marker = os.getpid(), tmp_path / "die"

    class Mortal(Drift):
        def step(self, action):
            if os.getpid() != driver and len(self.log) == 2 and marker.exists():
                marker.unlink()
                os.kill(os.getpid(), signal.SIGKILL)
            return super().step(action)

    marker.touch()
    assert_identical(
        weights_after(Gym(Mortal, workers=2, engine="ray")), weights_after(Gym(Mortal))
    )
    assert not marker.exists()
    assert not ray.is_initialized()


def test_a_cluster_is_joined_by_address_and_left_running(monkeypatch):
    from ray.cluster_utils import Cluster

    def score(policy, seed):
        return policy.weights[0].sum()

    head = Cluster(True, head_node_args={"num_cpus": 1, "include_dashboard": False})
    try:
        joined = weights_after(BlackBox(score, engine="ray", address=head.address))
        assert_identical(joined, weights_after(BlackBox(score)))
        ray.init(head.address)
        with pytest.raises(ValueError, match="already connected"):
            weights_after(BlackBox(score, engine="ray", address=head.address))
        monkeypatch.setattr(cluster, "_PLACE_SECONDS", 1)
        with pytest.raises(TimeoutError, match="lower `workers`"):
            weights_after(BlackBox(score, engine="ray", workers=2))
        assert ray.is_initialized()
    finally:
        ray.shutdown()
        head.shutdown()


def test_a_cluster_that_does_not_answer_fails_in_time(monkeypatch):
    monkeypatch.setattr(cluster, "_ANSWER_SECONDS", 3)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        address, start = f"127.0.0.1:{silent.getsockname()[1]}", time.monotonic()
        with pytest.raises(ConnectionError, match="within 3 seconds"):
            weights_after(Gym(Drift, engine="ray", address=address))
    assert time.monotonic() - start < 60


def test_a_saved_model_holds_no_address(tmp_path):
    model = simulated(Gym("Pendulum-v1", engine="ray", address="127.0.0.1:1"))
    model.save(tmp_path / "model.keras")
    with pytest.raises(ValueError, match=r"address.*model.fitness = "):
        keras.saving.load_model(tmp_path / "model.keras").fit()


def test_an_address_that_was_written_into_a_file_is_not_taken():
    config = saving.to_config(Gym("Pendulum-v1", engine="ray"))
    config["value"]["address"] = saving.to_config("127.0.0.1:1")
    assert saving.from_config(config) is saving.LOST


def test_what_is_missing_is_named(monkeypatch):
    with pytest.raises(ValueError, match='needs `engine="ray"`'):
        Gym(Drift, address="auto")
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(ImportError, match=r"keras-es\[ray\]"):
        weights_after(Gym(Drift, engine="ray"))
