"""Private: what differs between Keras backends. No other code imports TensorFlow or JAX."""

from typing import TYPE_CHECKING

import keras

from keras_es.backends.base import Backend

if TYPE_CHECKING or keras.backend.backend() == "tensorflow":
    from keras_es.backends import tensorflow as _module
    from keras_es.backends.tensorflow import Trainer
elif keras.backend.backend() == "jax":
    from keras_es.backends import jax as _module
    from keras_es.backends.jax import Trainer
else:
    raise ImportError(
        "keras_es runs on TensorFlow and JAX only. Set KERAS_BACKEND=tensorflow or "
        f"KERAS_BACKEND=jax before importing Keras. Received: backend={keras.backend.backend()!r}"
    )

if TYPE_CHECKING:
    from keras_es.backends import jax

    _other: Backend = jax

backend: Backend = _module

__all__ = ["Trainer", "backend"]
