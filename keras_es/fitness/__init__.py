"""Wrappers for what `ESModel(fitness=...)` maximises."""

from keras_es.fitness.simulators import BlackBox, Gym
from keras_es.fitness.wrappers import Minimize, NumPy

__all__ = ["BlackBox", "Gym", "Minimize", "NumPy"]
