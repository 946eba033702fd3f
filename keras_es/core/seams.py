"""Where the parts of a step meet. The fourth seam, `Shaper`, is in `shaping`.

Whatever crosses a seam is a tensor or a tree of them, and higher scores are always better.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol, TypeAlias

from keras_es.core.directions import Direction
from keras_es.core.population import Layout, Population
from keras_es.core.types import Batch, Key, State, Tensor, Tree


class Clean(NamedTuple):
    """The outcome of running the unperturbed network."""

    score: Tensor
    buffers: list[Tensor]  # advanced by this one pass
    metrics: list[Tensor]  # the model's metric variables, with this batch counted


class Evaluator(Protocol):
    """Scores one network, and candidates around it, on one step's data."""

    layout: Layout
    clean: Clean

    def scores(self, population: Population) -> Tensor:
        """Each candidate's score, as (directions, signs)."""


class Site(Protocol):
    """A tapped layer, as the clean pass found it."""

    @property
    def indices(self) -> tuple[int, ...]:
        """Where its kernel, then its bias, stand among the weights."""

    def input_norm(self) -> Tensor:
        """How far noise of sigma 1 moves a unit: the root mean square of |x|, bias included."""

    def spread(self) -> Tensor:
        """The standard deviation of its pre-activation."""

    def blank_credit(self) -> Tensor:
        """Zeros in the shape of the layer's pre-activation."""

    def felt(self, movement: Tensor) -> Tensor:
        """A stack of movements of the pre-activation, zeroed where the output stays put."""

    def project(self, credit: Tensor) -> list[Tensor]:
        """sum_i x_i^T credit_i / |x_i|^2, for each of `indices`."""


class Trial(NamedTuple):
    """What the candidates along one direction gave."""

    examples: Tensor  # (signs, batch): each example's score
    shared: list[Tensor]  # empty, or one (signs,): the terms that belong to no example
    movements: list[Tensor]  # sigma x E at each projected site, for the clean x


class ExampleEvaluator(Evaluator, Protocol):
    """An evaluator whose score is a mean over examples, plus terms that belong to none."""

    sites: Sequence[Site]  # in the order in which the network calls them
    projected: Sequence[Site]  # those whose row i acts on example i alone
    clean_examples: Tensor

    def trial(self, population: Population, direction: Direction) -> Trial:
        """Run the candidates along one direction."""

    def separable_slopes(self, population: Population) -> list[Tensor]:
        """The mean estimate for the penalties that `trial` leaves out: L1 and L2."""


class Estimate(NamedTuple):
    """A strategy's answer for one step."""

    gradients: list[Tensor]  # signed for an optimizer that descends
    scores: Tensor  # the candidates' raw scores, as a vector
    informed: Tensor  # False where nothing at all was finite


class Estimator(Protocol):
    """What a step needs of a strategy."""

    def _estimate(
        self, weights: list[Tensor], evaluator: Evaluator, key: Key, sigma: Tensor
    ) -> Estimate: ...


class Report(NamedTuple):
    """What a step has to tell the logs."""

    metrics: list[Tensor]
    scores: Tensor
    applied: Tensor  # False where the step left everything as it was


class Stepper(Protocol):
    """Advances a tree of state. A stepper may wrap another without knowing its tree."""

    def init(self, variables: State) -> Tree:
        """The Keras variables that hold the state between steps, given the model's own."""

    def step(self, state: Tree, batch: Batch, key: Key, sigma: Tensor) -> tuple[Tree, Report]:
        """One step, as a pure function of those variables' values."""

    def publish(self, state: Tree) -> State:
        """The values that the user should see in the model's own variables."""


MakeEvaluator: TypeAlias = Callable[[State, Batch, Key], Evaluator]
# The compiled optimizer as a pure function: (state, gradients) -> state.
Descend: TypeAlias = Callable[[State, list[Tensor]], State]
