"""Settles how each example gets a score of its own: from the objective itself, or from probes."""

import math
from typing import NamedTuple

import keras

from keras_es.core import Batch, Tensor, Tree
from keras_es.core.compat import Scope
from keras_es.graph.ends import EndFinder, Ends, NoEnds
from keras_es.graph.network import PureNetwork
from keras_es.graph.trials import Trials
from keras_es.objectives import NotPerExample, Objective
from keras_es.objectives.base_scorer import Scorer
from keras_es.objectives.batch_probes import BatchProbes
from keras_es.objectives.check import ObjectiveCheck
from keras_es.objectives.example_probes import ExampleProbes
from keras_es.objectives.host_scorer import HostScorer
from keras_es.objectives.probes import Outputs, Probes
from keras_es.objectives.unit_probes import UnitProbes


class Scoring(NamedTuple):
    """How examples get their scores. Without `probes`, the objective scores every candidate."""

    probes: Probes | None = None
    ends: Ends = Ends()  # the layers whose units the probes move
    shapes: tuple[tuple[int, ...], ...] = ()  # of those units, on the first batch
    remark: str | None = None  # for the summary

    @property
    def unit_count(self) -> int:
        """How many units the ends have over the whole first batch."""
        return sum(math.prod(shape) for shape in self.shapes)

    def count_tokens(self, predictions: Tree) -> int | None:
        """How many positions an example has, if the ends and the predictions agree on that."""
        if any(len(shape) < 3 for shape in self.shapes):
            return None
        tokens = self.shapes[0][1]
        predicted_shapes = [tuple(leaf.shape) for leaf in keras.tree.flatten(predictions)]
        all_agree = all(shape[1:2] == (tokens,) for shape in [*predicted_shapes, *self.shapes])
        if all_agree and tokens > 2:
            return tokens
        return None


class ScoringPlanner(NamedTuple):
    """Chooses a `Scoring` by trials on the first batch."""

    pure: PureNetwork
    batch: Batch
    predictions: Tree
    check: ObjectiveCheck
    side_by_side: bool  # whether probes may be vectorised

    def plan(self, objective: Objective, scorer: Scorer | None) -> Scoring:
        """Raises `NotPerExample` where examples can have no score of their own."""
        try:
            self.check.check_per_example(objective)
        except NotPerExample:
            return self._plan_for_batch(objective)
        if not isinstance(scorer, HostScorer):
            return Scoring()
        try:
            return self._plan_for_examples(objective, scorer)
        except NoEnds as reason:
            return Scoring(remark=f"The fitness scores every candidate, since {reason}.")

    def plan_probes(self, objective: Objective, scorer: Scorer | None) -> Scoring:
        """As `plan`, but every kind of score is probed. It may also raise `NoEnds`."""
        try:
            self.check.check_per_example(objective)
        except NotPerExample:
            return self._plan_for_batch(objective)
        return self._plan_for_examples(objective, scorer)

    def _plan_for_examples(self, objective: Objective, scorer: Scorer | None) -> Scoring:
        """A score of each example is probed; or this raises `NoEnds`."""
        finder = EndFinder(self.pure, self.batch)
        ends = finder.find()
        if not finder.keeps_rows_apart(ends):
            raise NoEnds("the network mixes examples after its last trainable layer")
        outputs = self._make_outputs(finder, ends)
        probes: Probes
        if isinstance(scorer, HostScorer):
            probes = ExampleProbes(scorer, self.side_by_side)
        else:
            probes = UnitProbes(objective, self.batch, outputs, self.side_by_side)
        return make_probed_scoring(probes, ends, _list_shapes(outputs.units))

    def _plan_for_batch(self, objective: Objective) -> Scoring:
        """A score of the whole batch is probed; or this raises `NotPerExample`."""
        leaves = keras.tree.flatten(self.predictions)
        if any(leaf.shape[:1] != (self.batch.size,) for leaf in leaves):
            raise NotPerExample("the network's outputs do not have one row for each example")
        if self._reads_weights(objective):
            raise NotPerExample("the score reads the weights, and not only the outputs")
        finder = EndFinder(self.pure, self.batch)
        try:
            ends = finder.find()
        except NoEnds as reason:
            raise NotPerExample(f"the score is of the whole batch, and {reason}") from None
        outputs = self._make_outputs(finder, ends)
        probes = BatchProbes(objective, self.batch, outputs, self.side_by_side)
        return make_probed_scoring(probes, ends, _list_shapes(outputs.units))

    def _make_outputs(self, finder: EndFinder, ends: Ends) -> Outputs:
        def predict(units: list[Tensor]) -> Tree:
            with ends.replacing(units):
                return self.pure.run(self.batch.x, {})

        trials = Trials(self.pure, self.batch)
        return Outputs(self.predictions, finder.units_of(ends), predict, trials.scope)

    def _reads_weights(self, objective: Objective) -> bool:
        """Whether the score, even without its penalties, reads a trainable weight."""
        read_ids: set[int] = set()
        with Scope(lambda variable: read_ids.add(id(variable))):
            objective.total_without_penalties(self.batch, self.predictions)
        return any(id(weight) in read_ids for weight in self.pure.weights)


def make_probed_scoring(probes: Probes, ends: Ends, shapes: tuple[tuple[int, ...], ...]) -> Scoring:
    names = " and ".join(layer.name for layer in reversed(ends.layers))
    remark = f"{probes.remark} of {names}, whose units move by sigma times their spread."
    return Scoring(probes, ends, shapes, remark)


def _list_shapes(units_by_end: list[Tensor]) -> tuple[tuple[int, ...], ...]:
    return tuple(tuple(units.shape) for units in units_by_end)
