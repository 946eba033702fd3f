"""Lets a strategy search as if observations were normalised, while the network takes raw ones.

A layer with the kernel K and the bias b, on inputs normalised as (x - mean) / deviation, is one
with K / deviation and b - mean K / deviation on raw inputs. A strategy searches among the first
kind of weights. The network, and every policy that is played, has the second: they are folded.
"""

from keras_es.simulation.normalization.detection import find_first_layers
from keras_es.simulation.normalization.folding import Fold, fold_gradients, fold_weights
from keras_es.simulation.normalization.moments import Moments, Sums, Tally
from keras_es.simulation.normalization.state import Normalization, change_averages, normalized_entry

__all__ = [
    "Fold",
    "Moments",
    "Normalization",
    "Sums",
    "Tally",
    "change_averages",
    "find_first_layers",
    "fold_gradients",
    "fold_weights",
    "normalized_entry",
]
