"""Private: the types of the values that pass between the parts of a step."""

from keras_es.core.aliases import NOTHING, Calls, Logs, Restore, Tensor, Tree
from keras_es.core.devices import Devices
from keras_es.core.step_inputs import Batch, Key, State, StepInfo
from keras_es.core.step_results import Clean, Harm, Report

__all__ = [
    "NOTHING",
    "Batch",
    "Calls",
    "Clean",
    "Devices",
    "Harm",
    "Key",
    "Logs",
    "Report",
    "Restore",
    "State",
    "StepInfo",
    "Tensor",
    "Tree",
]
