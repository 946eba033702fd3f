"""Private: where a step's scores come from, minibatches or a simulator, and what they are told."""

from keras_es.sources.base import Compiled, Source, UpdateMetrics, no_metrics
from keras_es.sources.request import Choices, Request

__all__ = ["Choices", "Compiled", "Request", "Source", "UpdateMetrics", "no_metrics"]
