import runpy

import pytest

from tests.helpers import BACKEND, ROOT, run_python


@pytest.mark.skipif(BACKEND != "jax", reason="about JAX itself")
def test_jax_trains_without_tensorflow():
    script = """
import sys
sys.modules["tensorflow"] = None
from tests.helpers import compiled, regression_data
print(*compiled().fit(*regression_data(), epochs=9, verbose=0).history["loss"])
"""
    losses = [float(loss) for loss in run_python("-c", script, cwd=ROOT).split()]
    assert losses == sorted(losses, reverse=True)


def test_another_backend_is_refused(monkeypatch):
    monkeypatch.setattr("keras.backend.backend", lambda: "torch")
    with pytest.raises(ImportError, match=r"=tensorflow or KERAS_BACKEND=jax.*backend='torch'"):
        runpy.run_path(str(ROOT / "keras_es/backends/choice.py"))
