"""benchmarks/gpu.py, on whichever device there is."""

import os
import subprocess

import numpy as np
import pytest

from benchmarks import gpu
from benchmarks.common.store import read_entries
from keras_es.backends import backend
from tests.helpers import BACKEND, ROOT, tensorflow_only


def test_it_writes_tables_and_results_that_name_the_device(tmp_path, monkeypatch):
    monkeypatch.setattr(gpu, "BATCH", 4)
    file = tmp_path / "new/gpu.md"
    gpu.main(["--cpu", "--out", str(file), "--strategies", "noisy_backprop", "--networks", "mlp"])
    title, *lines = file.read_text().splitlines()
    assert BACKEND in title and ("CPU" in title) != backend.on_accelerator()
    check, speed = (line.strip("| ").split(" | ") for line in lines if "noisy_backprop" in line)
    assert check[-1] == "passed" and len(speed) == 5 and float(speed[2]) > 0
    entry = read_entries(tmp_path / "new/gpu.json")["speed/mlp/noisy_backprop"]
    assert entry["machine"]["device"] in title
    assert entry["result"]["step"] == pytest.approx(float(speed[2]), abs=0.06)


def test_a_step_that_differs_from_the_cpus_fails_it(tmp_path, monkeypatch):
    changes, places = iter([1.0, 1.2]), {"GPU" if backend.on_accelerator() else "CPU"}
    monkeypatch.setattr(gpu, "three_steps", lambda strategy: (next(changes), places))
    file = tmp_path / "gpu.md"
    with pytest.raises(SystemExit, match="A check failed"):
        gpu.main(["--cpu", "--out", str(file), "--strategies", "ars", "--networks", "resnet20"])
    assert "| 1.7e-01 | FAILED |" in file.read_text()


@tensorflow_only
def test_an_examples_accuracy_and_epochs_are_read_from_what_it_prints(tmp_path):
    labels = np.arange(200) % 10
    images = np.broadcast_to(np.eye(28)[labels, None], (200, 28, 28))  # a column for each class
    np.savez(tmp_path / "mnist.npz", x_train=images, y_train=labels, x_test=images, y_test=labels)
    result = gpu.run_example("mnist.py --epochs 4", tmp_path)
    assert result["test"] == 100 and len(result["epochs"]) == 4
    with pytest.raises(SystemExit, match=r"cifar10\.npz is missing"):
        gpu.main(["--cpu", "--data", str(tmp_path)])


def test_without_a_gpu_it_fails_and_says_why(tmp_path, monkeypatch):
    monkeypatch.setattr(backend, "on_accelerator", lambda: False)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    for driver, cause in ((None, "no NVIDIA driver"), ("nvidia-smi", r"pip install .*cuda")):
        monkeypatch.setattr(gpu.shutil, "which", lambda name, found=driver: found)
        with pytest.raises(SystemExit, match=f"finds no GPU.*{cause}.*--cpu"):
            gpu.main(["--out", str(tmp_path / "gpu.md")])
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("name", "extra"), [("tensorflow", "cuda"), ("jax", "jax-cuda")])
@pytest.mark.parametrize("target", ["demo", "gpu"])
def test_make_installs_the_gpu_build_where_there_is_a_driver(target, name, extra, tmp_path):
    driver, path = tmp_path / "nvidia-smi", f"{tmp_path}{os.pathsep}{os.environ['PATH']}"
    command = ["make", "--dry-run", target, f"VENV={tmp_path / 'new'}", f"KERAS_BACKEND={name}"]
    for status in (0, 1):
        driver.write_text(f"#!/bin/sh\nexit {status}\n")
        driver.chmod(0o755)
        plan = subprocess.check_output(
            command, cwd=ROOT, env=os.environ | {"PATH": path}, text=True
        )
        assert (f'".[{extra}]"' in plan) == (status == 0)
    assert f"\n{extra} =\n" in (ROOT / "setup.cfg").read_text()
