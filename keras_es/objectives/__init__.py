"""Private: a loss, a function or a metric, as a score for each example or batch."""

from keras_es.objectives.base import NotPerExample, Objective
from keras_es.objectives.loss import LossObjective
from keras_es.objectives.penalties import joint_penalty, separable_slope

__all__ = ["LossObjective", "NotPerExample", "Objective", "joint_penalty", "separable_slope"]
