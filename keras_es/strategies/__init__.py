"""The ways to move a network's weights, given the scores of perturbed copies."""

from keras_es.strategies.ars import ARS
from keras_es.strategies.ask_tell import Strategy
from keras_es.strategies.cma_es import CMAES
from keras_es.strategies.hybrid import Hybrid
from keras_es.strategies.layerwise import Layerwise
from keras_es.strategies.local_heads import LocalHeads
from keras_es.strategies.noisy_backprop import NoisyBackprop
from keras_es.strategies.open_es import OpenES
from keras_es.strategies.per_example import PerExampleES
from keras_es.strategies.pgpe import PGPE
from keras_es.strategies.population import Population, Sampling
from keras_es.strategies.random_walk import RandomWalk
from keras_es.strategies.sep_cma import SepCMA
from keras_es.strategies.snes import SNES

__all__ = [
    "ARS",
    "CMAES",
    "PGPE",
    "SNES",
    "Hybrid",
    "Layerwise",
    "LocalHeads",
    "NoisyBackprop",
    "OpenES",
    "PerExampleES",
    "Population",
    "RandomWalk",
    "Sampling",
    "SepCMA",
    "Strategy",
]
