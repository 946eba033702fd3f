"""benchmarks/gpu.py, on whichever device there is."""

import importlib
from types import SimpleNamespace

import pytest

from keras_es.backends import backend
from tests.helpers import BACKEND, ROOT


@pytest.fixture
def gpu(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return importlib.import_module("gpu")


def test_it_writes_tables_that_name_the_device(gpu, tmp_path, monkeypatch):
    monkeypatch.setattr(gpu, "BATCH", 4)
    file = tmp_path / "new/gpu.md"
    gpu.main(["--out", str(file), "--strategies", "noisy_backprop", "--networks", "mlp"])
    title, *lines = file.read_text().splitlines()
    assert BACKEND in title and ("CPU" in title) != backend.on_accelerator()
    check, speed = (line.strip("| ").split(" | ") for line in lines if "noisy_backprop" in line)
    assert check[-1] == "passed" and len(speed) == 5 and float(speed[2]) > 0


def test_a_step_that_differs_from_the_cpus_fails_it_and_time_runs_out(gpu, tmp_path, monkeypatch):
    changes = iter([1.0, 1.2])

    def three_steps(strategy):
        monkeypatch.setattr(gpu, "time", SimpleNamespace(monotonic=lambda: float("inf")))
        return next(changes), {"GPU" if backend.on_accelerator() else "CPU"}

    monkeypatch.setattr(gpu, "three_steps", three_steps)
    with pytest.raises(SystemExit, match="A check failed"):
        gpu.main(["--out", str(tmp_path / "gpu.md")])
    assert "no time for the other 9 rows" in (tmp_path / "gpu.md").read_text()
