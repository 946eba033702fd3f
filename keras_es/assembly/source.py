"""Where a step's scores come from, and how a strategy asks for the kind that it needs."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Generic, Protocol

import keras

from keras_es.assembly.request import Choices
from keras_es.core.candidates import Layout, NoiseSpec
from keras_es.core.protocols import CandidateEvaluator, E, Evaluator, MakeEvaluator
from keras_es.core.types import Batch, Tensor, Tree
from keras_es.evaluators.candidates import ExampleEvaluator
from keras_es.evaluators.heads import HeadEvaluator
from keras_es.evaluators.probes import ProbeEvaluator, Stage
from keras_es.evaluators.simulation.normalization import Normalization
from keras_es.evaluators.simulation.simulation import Simulation
from keras_es.network.analysis import LayerInfo
from keras_es.network.blocks import Blocks
from keras_es.network.passes import PureNetwork
from keras_es.objectives.check import ObjectiveCheck
from keras_es.objectives.scorer import Scorer


@dataclasses.dataclass(frozen=True)
class Scoring(Generic[E]):
    """A source's answer to a strategy. Beside the evaluator, it has what the summary shows."""

    make_evaluator: MakeEvaluator[E]
    layout: Layout
    population: NoiseSpec | None = None  # of the whole-model candidates, if there are any
    layers: Sequence[LayerInfo] = ()
    stages: Sequence[Stage] | None = None  # of the probes, if there are any
    decorrelate: bool = False
    # The layers whose estimates could be decorrelated, and the outputs that each one feeds.
    on_units: Mapping[tuple[int, ...], tuple[int, ...]] = dataclasses.field(default_factory=dict)
    obstacles: Mapping[keras.Layer, str] = dataclasses.field(default_factory=dict)  # to credit
    # Where that estimate leaves some of the gradient out: the scoring whose estimate does not.
    unbiased: "Scoring[E] | None" = None
    credits_examples: bool = False
    blocks: Blocks | None = None  # if heads score them
    extras: Mapping[str, Tree] = dataclasses.field(default_factory=dict)  # as in `Context`


class Source(Protocol):
    pure: PureNetwork
    choices: Choices  # complete once the strategy has asked for its scores
    make_plain: MakeEvaluator[Evaluator]  # for the clean network alone
    make_judge: MakeEvaluator[Evaluator] | None = None  # for the swarm's reward
    sign: float = 1.0  # a score, times this, is what the logs show
    check: ObjectiveCheck | None = None
    has_joint_penalty: bool = False
    remarks: Sequence[str] = ()  # sentences on how the objective is credited
    self_assignments: Sequence[str] = ()  # a sentence on each layer that assigns its own weights
    simulations: Sequence[Simulation] = ()  # the fitness's, then the reward's
    normalization: Normalization | None = None  # of a simulator's observations

    def clean_scores(self) -> Scoring[Evaluator]:
        """A score for the network itself, and for no candidate."""

    def batch_scores(self, spec: NoiseSpec, chunk_size: int | None) -> Scoring[CandidateEvaluator]:
        """One score for each candidate."""

    def example_scores(
        self, spec: NoiseSpec, chunk_size: int | None, decorrelate: bool
    ) -> Scoring[ExampleEvaluator]:
        """A score for each candidate and example."""

    def probe_scores(
        self, spec: NoiseSpec, probes: int | None, decorrelate: bool
    ) -> Scoring[ProbeEvaluator]:
        """A score for each probe of a layer and each example. `spec` is for all other weights."""

    def head_scores(self, spec: NoiseSpec, decorrelate: bool) -> Scoring[HeadEvaluator]:
        """A score for each probe of a block's head and each example. `spec` is as above."""

    def finish(self) -> None:
        """The step is assembled, so what only the assembly needed may be freed."""

    def check_fitness(self, scorer: Scorer | None) -> None:
        """Refuse another fitness at once, if it is known not to give what was asked for."""


def no_metrics(batch: Batch, predictions: Tree) -> list[Tensor]:
    return []
