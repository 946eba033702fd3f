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
from keras_es.objectives.check import ObjectiveCheck
from keras_es.objectives.function_scorer import Scorer
from keras_es.objectives.host_scorer import HostScorer
from keras_es.objectives.probes import BatchProbes, ExampleProbes, Outputs, Probes


class Scoring(NamedTuple):
    """Without `probes`, the objective itself scores every candidate."""

    probes: Probes | None = None
    ends: Ends = Ends()  # the layers whose units the probes move
    shapes: tuple[tuple[int, ...], ...] = ()  # of those units, on the first batch
    remark: str | None = None  # for the summary

    @property
    def units(self) -> int:
        """Of the whole first batch."""
        return sum(map(math.prod, self.shapes))

    def tokens(self, predictions: Tree) -> int | None:
        """How many positions an example has, if the ends and the predictions agree on that."""
        shapes = [tuple(leaf.shape) for leaf in keras.tree.flatten(predictions)]
        sides = {shape[1:2] for shape in [*shapes, *self.shapes]}
        if len(sides) > 1 or any(len(shape) < 3 for shape in self.shapes):
            return None
        return length if (length := self.shapes[0][1]) > 2 else None


class FirstBatch(NamedTuple):
    pure: PureNetwork
    batch: Batch
    predictions: Tree
    check: ObjectiveCheck
    side_by_side: bool  # whether probes may be vectorised

    def plan_scoring(self, objective: Objective, scorer: Scorer | None) -> Scoring:
        """Raises `NotPerExample` where examples can have no score of their own."""
        try:
            self.check.check_per_example(objective)
        except NotPerExample:
            return self._plan_for_batch(objective)
        return self._plan_for_solver(scorer) if isinstance(scorer, HostScorer) else Scoring()

    def _plan_for_solver(self, scorer: HostScorer) -> Scoring:
        finder = EndFinder(self.pure, self.batch)
        try:
            ends = finder.find()
            if not finder.keeps_rows_apart(ends):
                raise NoEnds("the network mixes examples after its last trainable layer")
        except NoEnds as reason:
            return Scoring(remark=f"The fitness scores every candidate, since {reason}.")
        return _probing(ExampleProbes(scorer, self.side_by_side), ends, finder.units_of(ends))

    def _plan_for_batch(self, objective: Objective) -> Scoring:
        leaves = keras.tree.flatten(self.predictions)
        if any(leaf.shape[:1] != (self.batch.size,) for leaf in leaves):
            raise NotPerExample("the network's outputs do not have one row for each example")
        read: set[int] = set()
        with Scope(lambda variable: read.add(id(variable))):
            objective.of_outputs(self.batch, self.predictions)
        if not read.isdisjoint(map(id, self.pure.weights)):
            raise NotPerExample("the score reads the weights, and not only the outputs")
        finder = EndFinder(self.pure, self.batch)
        try:
            ends = finder.find()
        except NoEnds as reason:
            raise NotPerExample(f"the score is of the whole batch, and {reason}") from None

        def predict(units: list[Tensor]) -> Tree:
            with ends.replacing(units):
                return self.pure.run(self.batch.x, {})

        units = finder.units_of(ends)
        outputs = Outputs(self.predictions, units, predict, Trials(self.pure, self.batch).scope)
        probes = BatchProbes(objective, self.batch, outputs, self.side_by_side)
        return _probing(probes, ends, units)


def _probing(probes: Probes, ends: Ends, units: list[Tensor]) -> Scoring:
    names = " and ".join(layer.name for layer in reversed(ends.layers))
    remark = f"{probes.remark} of {names}, whose units move by sigma times their spread."
    return Scoring(probes, ends, tuple(tuple(z.shape) for z in units), remark)
