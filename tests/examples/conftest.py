import functools

import pytest

import keras_es
from tests.helpers import BACKEND


@pytest.fixture
def without_xla(monkeypatch):
    """On TensorFlow, XLA takes longer to compile a step than a short run takes without it."""
    compile_model = functools.partialmethod(keras_es.ESModel.compile, jit_compile=BACKEND == "jax")
    monkeypatch.setattr(keras_es.ESModel, "compile", compile_model)
