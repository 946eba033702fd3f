"""Wrappers for what `ESModel(fitness=...)` maximises."""

from keras_es.objectives.simulators import BlackBox, Gym
from keras_es.objectives.wrappers import Minimize, NumPy

__all__ = ["BlackBox", "Gym", "Minimize", "NumPy"]
