"""Names for the values that pass between the parts of a step."""

from typing import Any, NamedTuple, TypeAlias

import keras
from keras import ops

Tensor: TypeAlias = Any  # a tensor of whichever backend Keras runs on
Tree: TypeAlias = Any  # tensors nested in lists, tuples and dicts
Logs: TypeAlias = dict[str, Tensor]


class Batch(NamedTuple):
    """One minibatch, as `fit` passes it."""

    x: Tree
    y: Tree = None
    sample_weight: Tree = None

    @property
    def size(self) -> Tensor:
        """The number of examples: a tensor where the trace does not know it."""
        return ops.shape(next(x for x in keras.tree.flatten(self.x) if x is not None))[0]


class State(NamedTuple):
    """All that a step changes in one network: lists of variables, or of their values."""

    weights: list[Tensor]  # trainable, so perturbed
    buffers: list[Tensor]  # what layers keep, such as BatchNorm statistics; not frozen weights
    slots: list[Tensor]  # the optimizer's own
    extras: dict[str, Tree]  # whatever else is kept, by owner. The names are part of the format.

    def with_extras(self, **entries: Tree) -> "State":
        return self._replace(extras={**self.extras, **entries})

    def without(self, entry: str) -> "State":
        return self._replace(extras={k: v for k, v in self.extras.items() if k != entry})


class Key(NamedTuple):
    """The 64 bits that name a stream of noise: two uint32 tensors of one shape."""

    high: Tensor
    low: Tensor


class StepInfo(NamedTuple):
    """What sets one step apart from another."""

    step: Tensor  # uint32, from 0
    key: Key
    sigma: Tensor
    rate: Tensor | None = None  # a multiplier on the optimizer's learning rate
    gain: Tensor | None = None  # what sigma has been multiplied by, where the step keeps its size
    most_excess: Tensor | None = None  # of `core.harm`: a step with more moves no weight
    walker: Tensor | int = 0
