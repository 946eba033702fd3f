"""Train a Keras model without gradients, inside `model.fit()`."""

from keras_es import callbacks, fitness, schedules, strategies
from keras_es.model import ESModel

__version__ = "0.1.0"
__all__ = ["ESModel", "callbacks", "fitness", "schedules", "strategies"]
