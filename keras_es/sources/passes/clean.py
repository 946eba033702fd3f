"""The pass of the network over a minibatch without noise, on which all other passes build."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import keras
from keras import ops
from keras.backend import is_float_dtype

from keras_es.core import Batch, Calls, Clean, Key, State, Tensor, Tree, compat, trees
from keras_es.core.compat import Scope
from keras_es.graph.ends import Ends
from keras_es.graph.network import PureNetwork
from keras_es.graph.records import LayerInfo
from keras_es.graph.tape import Tape
from keras_es.objectives import Objective, sum_joint_penalty
from keras_es.objectives.failures import Outcomes
from keras_es.objectives.probes import Probes
from keras_es.objectives.scorers import FitnessObjective
from keras_es.rules.base import LayerRule
from keras_es.rules.dense import DenseRule
from keras_es.sampling import scales
from keras_es.sources import UpdateMetrics


class Problem(NamedTuple):
    """What stays the same from one minibatch to the next."""

    pure: PureNetwork
    objective: Objective
    update_metrics: UpdateMetrics
    prefix: Sequence[keras.Layer] = ()  # the layers whose outputs no trainable weight can change
    low_rank: Sequence[DenseRule] = ()  # these take low-rank noise, however often they are called
    # Where the score is probed: the layers whose units are then scored instead of the predictions.
    ends: Ends = Ends()
    probes: Probes | None = None

    @property
    def calls_host(self) -> bool:
        """Whether a candidate's pass calls NumPy."""
        return self.pure.calls_host or (self.objective.calls_host and not self.probes)


class CleanPass:
    """Making one runs the network without noise. It can then be rerun with changes.

    Args:
        layers: The layers to keep a `LayerRecord` of.
        operations: Further operations whose calls the tape keeps.
        rules: The rules of further layers whose pre-activations the tape keeps.

    Attributes:
        tape: The calls that the pass has made.
        records: The inputs and pre-activations of each of the `layers`.
        predictions: The network's outputs.
        scored: The predictions; or, where the score is probed, a list of the ends' units.
        penalty: The pass's `sum_joint_penalty`, or None.
    """

    def __init__(
        self,
        problem: Problem,
        state: State,
        batch: Batch,
        key: Key,
        layers: Sequence[LayerInfo] = (),
        operations: Sequence[keras.Operation] = (),
        rules: Sequence[LayerRule] = (),
    ) -> None:
        self.problem = problem
        self.state = state
        self.batch = batch
        self.key = key
        pure = problem.pure
        self._random_state = pure.random_state(key)

        layers_with_rules = [info.layer for info in layers] + [rule.layer for rule in rules]
        self._layers_without_rules = _find_other_trained_layers(pure, layers_with_rules)
        taped_operations = [*operations, *problem.prefix, *self._layers_without_rules]
        taped_rules = list(rules) + [info.rule for info in layers if not info.is_repeated]
        repeated_layers = {info.layer: info.uses() for info in layers if info.is_repeated}
        self.tape = Tape(pure, taped_operations, taped_rules, repeated_layers)

        with self.scope() as self._clean_scope:
            with problem.ends.noting() as units:
                self.predictions = self.tape.run(batch.x)
            self.scored = _choose_scored(units, self.predictions)
            self.records = [info.record(self.tape) for info in layers]
            self.penalty = sum_joint_penalty(self._clean_scope, pure.weights)
        self._added_loss_ids = {
            layer: set(compat.added_loss_ids(layer)) for layer in compat.layers_of(pure.network)
        }

    @functools.cached_property
    def score(self) -> Tensor:
        """The batch's score less the penalties, as a scalar."""
        with self._reopen_scope():
            return self.problem.objective.total(self.batch, self.predictions)

    @functools.cached_property
    def outcomes(self) -> Outcomes | None:
        """How each example did under a fitness; None under a loss."""
        objective = self.problem.objective
        if not isinstance(objective, FitnessObjective):
            return None
        with self._reopen_scope():
            return objective.outcomes(self.batch, self.predictions)

    @functools.cached_property
    def result(self) -> Clean:
        """The score, the predictions, and the model's metrics with this batch counted."""
        score = self.score
        outcomes = self.outcomes
        with self._reopen_scope():
            metrics = self.problem.update_metrics(self.batch, self.predictions)
        return Clean(score, self.predictions, metrics, outcomes=outcomes)

    def observed(self, state: State) -> State:
        """`state`, with what the layers have assigned in this pass, such as running statistics."""
        pure = self.problem.pure
        return state._replace(
            weights=self._read_assigned(pure.weights, state.weights),
            buffers=self._read_assigned(pure.buffers, state.buffers),
        )

    def is_silent(self) -> Tensor:
        """Whether all examples have the very same prediction, although their labels differ."""
        labels_differ = ops.logical_not(trees.has_equal_rows(self.batch.y))
        return ops.logical_and(labels_differ, trees.has_equal_rows(self.predictions))

    def measure_noise_sizes(self) -> list[Tensor]:
        """A scalar for each variable: how large its noise should be, if nothing better is known."""
        spreads: dict[int, tuple[Tensor, Tensor]] = {}  # of its layer's input and output, by `id`
        for call in self.tape.calls:  # the innermost come first, and so take precedence
            if call.operation not in self._layers_without_rules or call.is_looped:
                continue
            input_spread = _measure_spread(call.arguments[0])
            output_spread = _measure_spread(call.outputs)
            for variable in call.operation.trainable_variables:
                spreads.setdefault(id(variable), (input_spread, output_spread))
        sizes = []
        for variable, weight in zip(self.problem.pure.weights, self.state.weights, strict=True):
            sizes.append(scales.of_variable(weight, spreads.get(id(variable))))
        return sizes

    def scope(self, weights: Mapping[int, Tensor | Callable[[], Tensor]] = {}) -> Scope:
        """Makes the scope for another pass on this batch, with the same dropout masks.

        `weights` replaces the trainable variables at some indices. One that is given as a function
        is formed only if a layer reads it.
        """
        values = [weights.get(index, weight) for index, weight in enumerate(self.state.weights)]
        return self.problem.pure.scope(values, self.state.buffers, self._random_state)

    def rerun(self, calls: Calls) -> Tree:
        """Runs the network with some layers' calls replaced, and returns its predictions.

        Call it inside a `scope`. What precedes all trainable weights is not run again.
        """
        return self.problem.pure.run(self.batch.x, self._add_replays(calls))

    def rerun_for_scoring(self, calls: Calls) -> Tree:
        """Runs the network as `rerun` does, and returns that pass's counterpart of `scored`."""
        with self.problem.ends.noting() as units:
            predictions = self.problem.pure.run(self.batch.x, self._add_replays(calls))
        return _choose_scored(units, predictions)

    def predict_from(self, units: list[Tensor]) -> Tree:
        """The predictions if the ends had these units. A compiled step runs only what follows."""
        with self.problem.ends.replacing(units):
            return self.rerun({})

    def _add_replays(self, calls: Calls) -> Calls:
        """Adds calls that give the clean outputs, for layers before all trainable weights."""
        replays = {}
        for layer in self.problem.prefix:
            taped = self.tape.calls_of[layer]
            if len(taped) == 1 and not taped[0].is_looped:
                replays[taped[0].operation] = taped[0].replay
        return {**replays, **calls}

    def _reopen_scope(self) -> Scope:
        """Returns the clean pass's own scope, in which its `add_loss` terms count again."""
        # Each later pass makes the layers forget which of this one's `add_loss` terms are theirs.
        for layer, ids in self._added_loss_ids.items():
            compat.added_loss_ids(layer).update(ids)
        return self._clean_scope

    def _read_assigned(self, variables: list[keras.Variable], values: list[Tensor]) -> list[Tensor]:
        """For each variable, the finite value that this pass has assigned; else its given value."""
        latest = []
        for variable, value in zip(variables, values, strict=False):
            assigned = self._clean_scope.state_mapping.get(id(variable))
            if assigned is None:
                latest.append(value)
            else:
                # One bad example spoils a batch statistic, even where the others can still train.
                latest.append(trees.select(trees.all_finite(assigned), assigned, value))
        return latest


def find_first_float(tree: Tree) -> Tensor | None:
    """The first leaf that is a dense floating-point tensor, if there is one."""
    for leaf in keras.tree.flatten(tree):
        if trees.is_dense(leaf) and is_float_dtype(leaf.dtype):
            return leaf
    return None


def _choose_scored(units: list[Tensor], predictions: Tree) -> Tree:
    """The ends' units, which a pass has only where the score is probed; else the predictions."""
    return units if units else predictions


def _measure_spread(tree: Tree) -> Tensor:
    """The spread of the first floating-point tensor among a call's arguments or outputs."""
    tensor = find_first_float(tree)
    if tensor is None:
        tensor = ops.ones(())
    return scales.spread(tensor)


def _find_other_trained_layers(
    pure: PureNetwork, layers_with_rules: Iterable[keras.Layer]
) -> list[keras.Layer]:
    """The layers with trainable weights, but for those with rules and those with LoRA.

    A layer around a loop stands for the layers within it.
    """
    trained_ids = {id(weight) for weight in pure.weights}
    left_out = {*layers_with_rules, *pure.factored}
    owners = set()
    for layer in compat.layers_of(pure.network)[1:]:
        is_trained = any(id(weight) in trained_ids for weight in compat.own_weights(layer))
        if is_trained and layer not in left_out:
            owners.add(layer)

    layers = []
    for layer in pure.layers:
        if isinstance(layer, keras.layers.RNN | keras.layers.Wrapper):
            stands_for_owner = not owners.isdisjoint(compat.layers_of(layer))
        else:
            stands_for_owner = layer in owners
        if stands_for_owner:
            layers.append(layer)
    return layers
