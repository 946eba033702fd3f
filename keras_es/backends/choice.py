"""Picks the functions and the trainer of the backend that Keras runs on."""

from typing import TYPE_CHECKING

import keras

from keras_es.backends.interface import Backend

if TYPE_CHECKING or keras.backend.backend() == "tensorflow":
    from keras_es.backends.tensorflow import functions
    from keras_es.backends.tensorflow.trainer import Trainer
elif keras.backend.backend() == "jax":
    from keras_es.backends.jax import functions
    from keras_es.backends.jax.trainer import Trainer
else:
    raise ImportError(
        "keras_es runs on TensorFlow and JAX only. Set KERAS_BACKEND=tensorflow or "
        f"KERAS_BACKEND=jax before importing Keras. Received: backend={keras.backend.backend()!r}"
    )

backend: Backend = functions

if TYPE_CHECKING:
    # The type checker takes the branch for TensorFlow. This has it check JAX's functions as well.
    from keras_es.backends.jax import functions as jax_functions

    _jax_backend: Backend = jax_functions

__all__ = ["Trainer", "backend"]
