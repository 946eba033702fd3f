"""Where the parts of a step meet. The fourth seam, `Shaper`, is in `shaping`.

Whatever crosses a seam is a tensor or a tree of them, and higher scores are always better.
"""

from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple, Protocol, TypeAlias

from keras import ops

from keras_es.core.decorrelation import Inputs, Matmul
from keras_es.core.directions import Direction
from keras_es.core.population import Layout, Population
from keras_es.core.scales import Extent
from keras_es.core.types import Batch, Key, State, Tensor, Tick, Tree

_NOTHING: Mapping[str, Tree] = MappingProxyType({})


class Clean(NamedTuple):
    """The outcome of running the unperturbed network."""

    score: Tensor
    behavior: Tree  # its predictions, or what it did in a simulator
    metrics: list[Tensor]  # the model's metric variables, with this batch counted
    remainder: Tensor = 0.0  # what rounding has taken from a simulator's score


class Evaluator(Protocol):
    """Scores one network, and candidates around it, on one step's data."""

    layout: Layout

    @property
    def clean(self) -> Clean: ...

    def scores(self, population: Population) -> Tensor:
        """Each candidate's score, as (directions, signs)."""

    def observed(self, state: State) -> State:
        """`state`, with what the layers have assigned in this step, such as running statistics."""


class Site(Protocol):
    """A tapped layer, as the clean pass found it."""

    @property
    def indices(self) -> tuple[int, ...]:
        """Where its kernel, then its bias, stand among the weights."""

    def input_norm(self) -> Tensor:
        """How far noise of sigma 1 moves a unit: the root mean square of |x|, bias included."""

    def extent(self) -> Extent:
        """How large its pre-activation is."""

    def blank_credit(self) -> Tensor:
        """Zeros in the shape of a `Trial`'s movement of it."""

    def project(self, credit: Tensor) -> list[Tensor]:
        """sum_i x_i^T credit_i / |x_i|^2, for each of `indices`."""


class Trial(NamedTuple):
    """What the candidates along one direction gave."""

    examples: Tensor  # (signs, outputs, batch): each output's part in each example's score
    shared: list[Tensor]  # empty, or one (signs,): the terms that belong to no example
    # sigma x E at each projected site, for the clean x; then how far each mapped site really moved.
    # They are zero where the layer's output stays put.
    movements: list[Tensor]


class ExampleEvaluator(Evaluator, Protocol):
    """An evaluator whose score is a mean over examples, plus terms that belong to none."""

    sites: Sequence[Site]  # in the order in which the network calls them
    projected: Sequence[Site]  # those whose row i acts on example i alone
    mapped: Sequence[Site]  # convolutions of which the same holds: `project` is not exact for them
    clean_examples: Tensor  # (outputs, batch)
    clean_shared: Tensor | None  # (1,): the terms that belong to no example, if there are any
    reaches: Sequence[tuple[int, ...]]  # for each weight, the outputs that it can change

    def trial(self, population: Population, direction: Direction) -> Trial:
        """Run the candidates along one direction."""

    def separable_slopes(self, sigmas: list[Tensor]) -> list[Tensor]:
        """The mean estimate for the penalties that `trial` leaves out: L1 and L2."""

    def inputs(self) -> list[Inputs]:
        """Of the layers that are credited on their units."""


class Rule(Protocol):
    """A layer that can be perturbed for each example apart, as the clean pass found it."""

    indices: tuple[int, ...]  # where its variables stand among the weights

    @property
    def noise_shape(self) -> tuple[Tensor, ...]:
        """It starts with the examples. Only its last side is sure to be known in a trace."""

    def unit(self) -> Tensor:
        """The size of its noise where sigma is 1."""

    def movement(self, noise: Tensor) -> Tensor:
        """How far a noise, flattened to one row for each example, moves the pre-activation."""

    def felt(self, credit: Tensor, size: Tensor) -> Tensor:
        """Of the slopes along the entries of a noise of that size, those that can be real."""

    def carry(self, felt: Tensor) -> list[Tensor]:
        """From those, to slopes along its variables."""

    @property
    def has_statistics(self) -> bool:
        """Whether it normalises by the batch's statistics, which probes hold still."""

    def pull(self, slopes: Tensor) -> Tensor:
        """How the score falls as those statistics rise, given its slopes along the noise."""


class Stage(NamedTuple):
    """Consecutive rules that are probed together."""

    rules: range
    probes: int
    blur: float  # the share of an estimate's noise that orthogonal probes leave
    fused: bool  # whether it is compiled by itself, within a step that is not


class LayerEvaluator(Protocol):
    """An evaluator that can rerun a part of the clean pass."""

    layout: Layout
    rules: Sequence[Rule]  # in the order in which the network calls them
    stages: Sequence[Stage]
    rest: list[int]  # the weights that belong to no rule
    clean_examples: Tensor
    clean_shared: Tensor | None  # (1,): the terms that belong to no example, if there are any
    resamples: bool  # whether the stages before the last should probe only some examples

    def on_rows(self, rows: Tensor) -> tuple["LayerEvaluator", Tensor]:
        """An evaluator on these examples alone; and what restores the scale of their scores."""

    def run_stage(self, stage: Stage, function: Callable[[], Tree]) -> Tree:
        """Call `function`, compiled as the stage says."""

    def over_probes(self, function: Callable[[Tree], Tree], stack: Tree, first: int) -> Tree:
        """The stacked results of `function` on each row. They are dealt out from device `first`."""

    def nudged(self, movements: Mapping[int, Tensor]) -> tuple[Tensor, dict[int, Tensor]]:
        """Each example's score with these rules' layers moved; and its part in later statistics."""

    def examples_with(self, weights: Mapping[int, Tensor]) -> Tensor:
        """Each example's score, with other values for some of `rest`."""

    def shared_with(self, weights: Mapping[int, Tensor]) -> Tensor:
        """As `clean_shared`, with other values for some weights."""

    def separable_slopes(self, sigmas: list[Tensor]) -> list[Tensor]:
        """As in `ExampleEvaluator`."""

    def inputs(self) -> list[Inputs]:
        """As in `ExampleEvaluator`."""


class Estimate(NamedTuple):
    """A strategy's answer for one step."""

    gradients: list[Tensor]  # signed for an optimizer that descends
    scores: Tensor  # the candidates' raw scores, as a vector
    informed: Tensor  # False where nothing at all was finite
    memory: Mapping[str, Tree] = _NOTHING  # the entries of the state's memory that change
    passes: Tensor | None = None  # how often each example was scored, if not once for each score
    inputs: Sequence[Inputs] = ()  # of the layers whose estimate a step may decorrelate
    clean: Tensor | None = None  # the network's own score, if sigma may be lowered by it


# Given an entry's name and its first value: the value that an earlier run left, or else that one.
Recall: TypeAlias = Callable[[str, Tree], Tree]


class Estimator(Protocol):
    """What `OptimizerStepper` needs of a strategy."""

    def _init(self, state: State, recall: Recall) -> State: ...

    def _estimate(
        self, state: State, evaluator: Evaluator, key: Key, sigma: Tensor
    ) -> Estimate: ...


class Report(NamedTuple):
    """What a step has to tell the logs."""

    metrics: list[Tensor]
    scores: Tensor  # of the population, as a vector; empty where there is none
    applied: Tensor  # False where the step left everything as it was
    passes: Tensor  # uint32: how often each example was scored
    means: Mapping[str, tuple[Tensor, Tensor]] = _NOTHING  # (value, weight) for an epoch's mean
    latest: Mapping[str, Tensor] = _NOTHING
    clean: Tensor | None = None  # as in `Estimate`


class Stepper(Protocol):
    """Advances a state. A stepper may wrap another without knowing what that one remembers."""

    def init(self, state: State, recall: Recall) -> State:
        """`state`, with the entries that this stepper keeps in its memory."""

    def step(self, state: State, batch: Batch, tick: Tick) -> tuple[State, Report]:
        """One step, as a pure function."""

    def adopt(self, state: State) -> State:
        """`state`, with a memory that suits weights which a user has set."""
        return state

    def publish(self, state: State) -> State:
        """The state as the user should see it. The next step goes on as if from `state`."""
        return state


MakeEvaluator: TypeAlias = Callable[[State, Batch, Key], Evaluator]


class Tools(NamedTuple):
    """What the compiled model lends to a stepper."""

    make_evaluator: MakeEvaluator
    # The optimizer as a pure function: (state, gradients, a multiplier on its rate) -> state.
    descend: Callable[[State, list[Tensor], Tensor | None], State]
    learning_rate: Callable[[], Tensor]
    constrain: Callable[[list[Tensor]], list[Tensor]]  # applies the weights' constraints
    # The layers for which `descend` gets a decorrelated estimate, by their weights' positions;
    # and for each, the outputs that it feeds.
    decorrelates: Mapping[tuple[int, ...], tuple[int, ...]]
    matmul: Matmul = ops.matmul  # one that keeps all of its arguments' digits
