"""The fractal swarm. `Swarm` holds its settings, and the rest is private."""

from keras_es.swarm.multipliers import size_ranges
from keras_es.swarm.settings import Swarm

__all__ = ["Swarm", "size_ranges"]
