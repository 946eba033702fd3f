"""The pass of the unperturbed network over a minibatch."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import keras
from keras import ops

from keras_es.core import compat, trees
from keras_es.core.decorrelation import ROWS, Inputs
from keras_es.core.protocols import Clean, Evaluator, UpdateMetrics
from keras_es.core.types import Batch, Key, State, Tensor, Tree
from keras_es.network.analysis import LayerInfo
from keras_es.network.flows import Flows
from keras_es.network.passes import Calls, PureNetwork, merged
from keras_es.network.prefix import Prefix
from keras_es.network.records import LayerRecord
from keras_es.objectives import penalties
from keras_es.objectives.objective import Objective


class Problem(NamedTuple):
    """What stays the same from one minibatch to the next."""

    pure: PureNetwork
    objective: Objective
    update_metrics: UpdateMetrics
    by_token: bool = False  # whether each of an example's positions is scored apart
    prefix: Sequence[keras.Layer] = ()  # the layers whose outputs no trainable weight can change


class CleanPass(Evaluator):
    """What all evaluators on a minibatch share. Making one runs the unperturbed network."""

    def __init__(
        self,
        problem: Problem,
        state: State,
        batch: Batch,
        key: Key,
        layers: Sequence[LayerInfo] = (),
        calls: Calls | None = None,
    ) -> None:
        """`calls` record the pass, in the place of the `layers`' own records."""
        self.records = [layer.record() for layer in layers]
        self._problem, self._batch, self._state, self._key = problem, batch, state, key
        self._scope = functools.partial(problem.pure.scope, buffers=state.buffers, key=key)
        self._prefix = Prefix(problem.pure, problem.prefix)
        self._flows = Flows(problem.pure, (record.adapter.layer for record in self.records))
        with self._scope(state.weights) as self._clean_scope:
            recordings = [self._flows.recording(), self._prefix.recording()]
            calls = calls or merged(recordings + [record.recording() for record in self.records])
            self._predictions = problem.pure.run(batch.x, calls)
            self._score = problem.objective.total(batch, self._predictions)
            self._penalty = penalties.joint_penalty(self._clean_scope, problem.pure.weights)
        for record in self.records:
            record.finish()
        within = compat.layers_of(problem.pure.network)
        self._added = {layer: set(compat.added_loss_ids(layer)) for layer in within}

    @functools.cached_property
    def clean(self) -> Clean:
        # Each later pass makes the layers forget which of this one's `add_loss` terms are theirs.
        for layer, ids in self._added.items():
            compat.added_loss_ids(layer).update(ids)
        with self._clean_scope:
            metrics = self._problem.update_metrics(self._batch, self._predictions)
        return Clean(self._score, self._predictions, metrics)

    @property
    def clean_shared(self) -> Tensor | None:
        """The terms that belong to no example, as (1,), if there are any."""
        return None if self._penalty is None else -ops.reshape(self._penalty, (1,))

    def shared_with(self, weights: Mapping[int, Tensor]) -> Tensor:
        """As `clean_shared`, with other values for some weights."""
        values = [weights.get(index, w) for index, w in enumerate(self._state.weights)]
        with self._scope(values) as scope:
            self._rerun({})
            return -ops.reshape(penalties.joint_penalty(scope, self._problem.pure.weights), (1,))

    def _rerun(self, calls: Calls) -> Tree:
        """The predictions of another pass. Call it inside a scope."""
        return self._problem.pure.run(self._batch.x, {**self._prefix.replaying(), **calls})

    def observed(self, state: State) -> State:
        # One bad example spoils a batch statistic, even where the others can still train.
        def latest(variable: keras.Variable, old: Tensor) -> Tensor:
            new = self._clean_scope.state_mapping.get(id(variable))
            return old if new is None else trees.select(trees.all_finite(new), new, old)

        pure = self._problem.pure
        return state._replace(
            weights=list(map(latest, pure.weights, state.weights)),
            buffers=list(map(latest, pure.buffers, state.buffers)),
        )

    def variable_sizes(self) -> list[Tensor]:
        """How large each variable's noise should be, where nothing better is known."""
        return self._flows.sizes(self._state.weights)

    def separable_slopes(self, sigmas: list[Tensor]) -> list[Tensor]:
        """The mean estimate for the penalties that candidates leave out: L1 and L2."""
        variables = self._problem.pure.weights
        return list(map(penalties.separable_slope, variables, self._state.weights, sigmas))

    def inputs(self, records: Iterable[LayerRecord]) -> list[Inputs]:
        """Of those among these layers whose estimates can be decorrelated."""
        chosen = (record for record in records if record.adapter.has_one_matrix)
        return [Inputs(r.indices, r.adapter.some_inputs(r.x, ROWS)) for r in chosen]


class ExampleScores(CleanPass):
    """A clean pass, and a score for each example of it and of the passes near it."""

    def score_examples(self, narrowing: Tensor) -> None:
        """Call this first. A score of the whole batch is probed `narrowing` times as widely."""
        with self._scope(self._state.weights):
            self._local, self._local_batch, self.harm = self._problem.objective.around(
                self._batch, self._predictions, self._key, narrowing
            )
            self.clean_parts = self._parts(self._predictions)
        self.clean_examples = ops.sum(self.clean_parts, 0)

    @property
    def has_slopes(self) -> Tensor:
        """False where no change of the outputs could change the scores."""
        return self._local.has_slopes(self._local_batch)

    def _parts(self, predictions: Tree) -> Tensor:
        """As (parts, examples): the scores of an example's tokens, or else of its outputs."""
        local, batch, dtype = self._local, self._local_batch, keras.config.floatx()
        if self._problem.by_token:
            return ops.transpose(ops.cast(local.per_token(batch, predictions), dtype))
        return ops.stack([ops.cast(part, dtype) for part in local.per_output(batch, predictions)])
