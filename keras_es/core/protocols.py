"""Where the parts of a step meet.

Whatever passes between them is a tensor or a tree of them, and higher scores are always better.
"""

from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Generic, NamedTuple, Protocol, TypeAlias, TypeVar

import numpy as np
from keras import ops

from keras_es.core.candidates import Candidates, Layout
from keras_es.core.decorrelation import Inputs, Matmul
from keras_es.core.harm import Harm
from keras_es.core.types import Batch, Key, State, StepInfo, Tensor, Tree

_NOTHING: Mapping[str, Tree] = MappingProxyType({})
_HARMLESS = Harm()


class Clean(NamedTuple):
    """The outcome of running the unperturbed network."""

    score: Tensor
    behavior: Tree  # its predictions, or what it did in a simulator
    metrics: list[Tensor]  # the model's metric variables, with this batch counted
    remainder: Tensor = 0.0  # what rounding has taken from a simulator's score


class Scores(NamedTuple):
    """Of each candidate, as vectors."""

    compared: Tensor  # they may have been shifted, so that rounding keeps their differences
    logged: Tensor
    beside_clean: Callable[[], tuple[Tensor, Tensor]]  # theirs and the network's, to judge sigma by
    behaviors: np.ndarray | None = None


class Evaluator(Protocol):
    """Scores one network on one step's data."""

    @property
    def clean(self) -> Clean: ...

    def observed(self, state: State) -> State:
        """`state`, with what the layers have assigned in this step, such as running statistics."""


class CandidateEvaluator(Evaluator, Protocol):
    """Also gives one score to each candidate around that network."""

    layout: Layout

    def scores(self, candidates: Candidates) -> Scores: ...


class Bonus(Protocol):
    """A second score, for what candidates did in a simulator."""

    weight: float  # its share in a blend with the first

    def init(self, population_size: int) -> Tree: ...

    def scores(self, behaviors: np.ndarray | None, held: Tree) -> tuple[Tensor, Tree]: ...


class Estimate(NamedTuple):
    """A strategy's answer for one step."""

    gradients: list[Tensor]  # signed for an optimizer that descends
    scores: Tensor  # the candidates' raw scores, as a vector
    informed: Tensor  # False where nothing at all was finite
    extras: Mapping[str, Tree] = _NOTHING  # those of the state's that change
    passes: Tensor | None = None  # how often each example was scored, if not once for each score
    inputs: Sequence[Inputs] = ()  # of the layers whose estimate a step may decorrelate
    harm: Harm = _HARMLESS  # that the noise did to the scores
    has_slopes: Tensor = True  # False where no sigma would have told the candidates apart
    # Stands in for the gradients, and needs no copy of them: (weights, c) -> weights + c * those.
    add_to: Callable[[list[Tensor], Tensor], list[Tensor]] | None = None


# Given an entry's name and its first value: the value that an earlier run left, or else that one.
Restore: TypeAlias = Callable[[str, Tree], Tree]


class Report(NamedTuple):
    """What a step has to tell the logs."""

    metrics: list[Tensor]
    scores: Tensor  # of the population, as a vector; empty where there is none
    applied: Tensor  # False where nothing was finite, so that the step changed nothing
    passes: Tensor  # uint32: how often each example was scored
    means: Mapping[str, tuple[Tensor, Tensor]] = _NOTHING  # (value, weight) for an epoch's mean
    latest: Mapping[str, Tensor] = _NOTHING
    harm: Harm = _HARMLESS  # as in `Estimate`
    has_slopes: Tensor = True  # likewise
    score: Tensor = 0.0  # the network's own, to tell why a step was skipped


Estimator: TypeAlias = Callable[[State, Batch, StepInfo], list[Tensor]]


class Stepper(Protocol):
    """Advances a state. A stepper may wrap another without knowing what that one keeps."""

    @property
    def estimator(self) -> Estimator | None:
        """What `estimate_gradient` calls. None where the stepper moves the weights itself."""
        return None

    def init(self, state: State, restore: Restore) -> State:
        """`state`, with the extras that this stepper keeps."""
        return state

    def step(self, state: State, batch: Batch, info: StepInfo) -> tuple[State, Report]:
        """One step, as a pure function."""

    def adopt(self, state: State) -> State:
        """`state`, with extras that suit weights which a user has set."""
        return state

    def publish(self, state: State) -> State:
        """The state as the user should see it. The next step goes on as if from `state`."""
        return state


class Wrapper(Stepper):
    """A stepper that passes on to another whatever it does not override."""

    def __init__(self, inner: Stepper) -> None:
        self.inner = inner

    @property
    def estimator(self) -> Estimator | None:
        return self.inner.estimator

    def init(self, state: State, restore: Restore) -> State:
        return self.inner.init(state, restore)

    def adopt(self, state: State) -> State:
        return self.inner.adopt(state)

    def publish(self, state: State) -> State:
        return self.inner.publish(state)


E = TypeVar("E", bound=Evaluator)
MakeEvaluator: TypeAlias = Callable[[State, Batch, Key], E]
# Counts the clean predictions in the model's metrics; returns the values of their variables.
UpdateMetrics: TypeAlias = Callable[[Batch, Tree], list[Tensor]]


class Context(NamedTuple, Generic[E]):
    """What a stepper is given to work with."""

    make_evaluator: MakeEvaluator[E]
    # The optimizer as a pure function: (state, gradients, a multiplier on its rate) -> state.
    descend: Callable[[State, list[Tensor], Tensor | None], State]
    learning_rate: Callable[[], Tensor]
    constrain: Callable[[list[Tensor]], list[Tensor]]  # applies the weights' constraints
    # The layers for which `descend` gets a decorrelated estimate, by their weights' positions;
    # and for each, the outputs that it feeds.
    decorrelates: Mapping[tuple[int, ...], tuple[int, ...]]
    matmul: Matmul = ops.matmul  # one that keeps all of its arguments' digits
    bonus: Bonus | None = None
    is_new: bool = False  # whether the run has made no step yet
    make_unbiased: MakeEvaluator[E] | None = None  # for `estimate_gradient`, where that differs
    extras: Mapping[str, Tree] = _NOTHING  # the first values of what goes with the evaluator
    # If the optimizer is plain SGD, and nothing else needs the old weights: its slots after a step.
    count_step: Callable[[list[Tensor]], list[Tensor]] | None = None
