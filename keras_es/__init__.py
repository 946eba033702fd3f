"""Train a Keras model without gradients, inside `model.fit()`."""

from keras_es import schedules, strategies
from keras_es.model import ESModel

__version__ = "0.1.0"
__all__ = ["ESModel", "schedules", "strategies"]
