"""benchmarks/gpu.py, on whichever device there is."""

import os
import subprocess
from types import SimpleNamespace

import pytest

from benchmarks import gpu
from keras_es.backends import backend
from tests.helpers import BACKEND, ROOT


def test_it_writes_tables_that_name_the_device(tmp_path, monkeypatch):
    monkeypatch.setattr(gpu, "BATCH", 4)
    file = tmp_path / "new/gpu.md"
    gpu.main(["--cpu", "--out", str(file), "--strategies", "noisy_backprop", "--networks", "mlp"])
    title, *lines = file.read_text().splitlines()
    assert BACKEND in title and ("CPU" in title) != backend.on_accelerator()
    check, speed = (line.strip("| ").split(" | ") for line in lines if "noisy_backprop" in line)
    assert check[-1] == "passed" and len(speed) == 5 and float(speed[2]) > 0


def test_a_step_that_differs_from_the_cpus_fails_it_and_time_runs_out(tmp_path, monkeypatch):
    changes = iter([1.0, 1.2])

    def three_steps(strategy):
        monkeypatch.setattr(gpu, "time", SimpleNamespace(monotonic=lambda: float("inf")))
        return next(changes), {"GPU" if backend.on_accelerator() else "CPU"}

    monkeypatch.setattr(gpu, "three_steps", three_steps)
    with pytest.raises(SystemExit, match="A check failed"):
        gpu.main(["--cpu", "--out", str(tmp_path / "gpu.md")])
    others = len(gpu.STRATEGIES) - 1
    assert f"no time for the other {others} rows" in (tmp_path / "gpu.md").read_text()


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
