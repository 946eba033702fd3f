"""Private: what differs between Keras backends. No other code imports TensorFlow or JAX."""

from keras_es.backends.choice import Trainer, backend

__all__ = ["Trainer", "backend"]
