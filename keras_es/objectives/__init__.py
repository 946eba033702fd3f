"""Private: a loss, a function or a metric, as a score for each example or batch."""

from keras_es.objectives.base import NotPerExample, Objective
from keras_es.objectives.loss import LossObjective
from keras_es.objectives.penalties import separable_gradient, sum_joint_penalty

__all__ = ["LossObjective", "NotPerExample", "Objective", "separable_gradient", "sum_joint_penalty"]
