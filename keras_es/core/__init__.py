"""Private: names for the values that pass between the parts of a step."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple, TypeAlias

import keras
from keras import ops

Tensor: TypeAlias = Any  # a tensor of whichever backend Keras runs on
Tree: TypeAlias = Any  # tensors nested in lists, tuples and dicts
Logs: TypeAlias = dict[str, Tensor]
# Replacements for the `call` of some layers, in one pass.
Calls: TypeAlias = Mapping[keras.Layer, Callable[..., Tensor]]
# Given an entry's name and its first value: the value that an earlier run left, or else that one.
Restore: TypeAlias = Callable[[str, Tree], Tree]
NOTHING: Mapping[str, Tree] = MappingProxyType({})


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
    most_excess: Tensor | None = None  # of `Harm`: a step with more moves no weight
    walker: Tensor | int = 0


class Harm(NamedTuple):
    """What a step's noise has done to its scores."""

    excess: Tensor = 0.0  # the harm, over what is tolerated: negative where the noise helps
    in_steps: Tensor = False  # whether the score mostly changes on one side of a pair alone


class Clean(NamedTuple):
    """The outcome of running the unperturbed network."""

    score: Tensor
    behavior: Tree  # its predictions, or what it did in a simulator
    metrics: list[Tensor]  # the model's metric variables, with this batch counted
    remainder: Tensor = 0.0  # what rounding has taken from a simulator's score
    outcomes: Tree = None  # of a fitness on data: the examples' `Outcomes`


class Report(NamedTuple):
    """What a step has to tell the logs."""

    metrics: list[Tensor]
    scores: Tensor  # of the population, as a vector; empty where there is none
    applied: Tensor  # False where nothing was finite, so that the step changed nothing
    passes: Tensor  # uint32: how often each example was scored
    means: Mapping[str, tuple[Tensor, Tensor]] = NOTHING  # (value, weight) for an epoch's mean
    latest: Mapping[str, Tensor] = NOTHING
    harm: Harm = Harm()
    is_flat: Tensor = False  # whether the noise has changed no score
    score: Tensor = 0.0  # the network's own, to tell why a step was skipped


def _here(place: int, function: Callable[[], Tree]) -> Tree:
    return function()


@dataclasses.dataclass(frozen=True)
class Devices:
    count: int = 1
    run: Callable[[int, Callable[[], Tree]], Tree] = _here  # calls a function on one of them

    def deal(self, size: int, function: Callable[[range], Tree], first: int = 0) -> list[Tree]:
        """`function` on each device's part of `range(size)`, starting at the device `first`."""
        parts = min(size, self.count)
        edges = itertools.pairwise(size * part // parts for part in range(parts + 1))
        return [
            self.run(place % self.count, functools.partial(function, range(*pair)))
            for place, pair in enumerate(edges, first)
        ]
