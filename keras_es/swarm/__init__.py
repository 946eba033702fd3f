"""The fractal swarm. `Swarm` holds its settings, and the rest is private."""

from keras_es.swarm.settings import Swarm

__all__ = ["Swarm"]
