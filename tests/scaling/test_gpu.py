"""Run these with `pytest -m gpu` on a machine that has one."""

import keras
import pytest

from keras_es.backends import backend
from tests.helpers import BACKEND, assert_close
from tests.scaling.runs import CASES, model_for, outcome

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not backend.on_accelerator(), reason=f"{BACKEND} sees no GPU"),
]


@pytest.mark.parametrize("case", CASES)
def test_the_weights_live_on_the_gpu_and_its_steps_equal_the_cpus(case):
    with keras.device("cpu:0"):
        wanted = outcome(model_for(case))
    model = model_for(case, jit_compile="auto")
    assert_close(outcome(model), wanted, 0.02)  # GPUs multiply with fewer bits by default
    for variable in model.network.trainable_variables:
        value = variable.value
        place = value.device.platform if BACKEND == "jax" else value.device
        assert "gpu" in place.lower()
