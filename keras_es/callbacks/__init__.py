"""Callbacks for `ESModel`. Keras's own all work as well."""

from keras_es.callbacks.plots.history import PlotHistory
from keras_es.callbacks.plots.lineage import SwarmLineage
from keras_es.callbacks.sigma import ReduceSigmaOnPlateau, SigmaScheduler
from keras_es.callbacks.threshold import FitnessThreshold

__all__ = [
    "FitnessThreshold",
    "PlotHistory",
    "ReduceSigmaOnPlateau",
    "SigmaScheduler",
    "SwarmLineage",
]
