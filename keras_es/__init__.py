"""Train a Keras model without gradients, inside `model.fit()`."""

from keras_es import callbacks, fitness, layers, optimizers, schedules, strategies
from keras_es.chains import load_chain, save_chain
from keras_es.model import ESModel
from keras_es.simulation.novelty import Novelty
from keras_es.smoothing import smoothed
from keras_es.sparsity import Sparsity
from keras_es.swarm import Swarm

__version__ = "0.2.0"
__all__ = [
    "ESModel",
    "Novelty",
    "Sparsity",
    "Swarm",
    "callbacks",
    "fitness",
    "layers",
    "load_chain",
    "optimizers",
    "save_chain",
    "schedules",
    "smoothed",
    "strategies",
]
