"""Wrappers for what `ESModel(fitness=...)` maximises."""

from keras_es.fitness.wrappers import Minimize, NumPy

__all__ = ["Minimize", "NumPy"]
