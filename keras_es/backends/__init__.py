"""Private: what differs between Keras backends. No other code imports TensorFlow or JAX."""

from typing import TYPE_CHECKING

import keras

if TYPE_CHECKING or keras.backend.backend() == "tensorflow":
    from keras_es.backends import tensorflow as backend
elif keras.backend.backend() == "jax":
    from keras_es.backends import jax as backend
else:
    raise ImportError(
        "keras_es runs on TensorFlow and JAX only. Set KERAS_BACKEND=tensorflow or "
        f"KERAS_BACKEND=jax before importing Keras. Received: backend={keras.backend.backend()!r}"
    )

__all__ = ["backend"]
