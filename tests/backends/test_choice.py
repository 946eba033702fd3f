import subprocess
import sys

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


def test_another_backend_is_refused():
    script = "import keras; keras.backend.backend = lambda: 'torch'; import keras_es"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, cwd=ROOT)
    assert "Set KERAS_BACKEND=tensorflow or KERAS_BACKEND=jax" in done.stderr
    assert "backend='torch'" in done.stderr
