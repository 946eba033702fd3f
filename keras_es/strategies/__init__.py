"""The ways to turn the scores of candidates into an estimate of the gradient."""

from keras_es.strategies.open_es import OpenES
from keras_es.strategies.per_example_es import PerExampleES

__all__ = ["OpenES", "PerExampleES"]
