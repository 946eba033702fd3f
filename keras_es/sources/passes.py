"""The pass of the network over a minibatch, without noise, and the passes that build on it."""

import contextlib
import functools
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import keras
import numpy as np
from keras import ops
from keras.backend import is_float_dtype

from keras_es.backends import backend
from keras_es.core import Batch, Calls, Clean, Key, State, Tensor, Tree, compat, trees
from keras_es.core.compat import Scope
from keras_es.core.trees import finite_part, is_dense
from keras_es.graph.ends import Ends
from keras_es.graph.network import PureNetwork
from keras_es.graph.records import LayerInfo, LayerRecord, Reach, Seen
from keras_es.graph.tape import Tape
from keras_es.objectives import Objective, joint_penalty
from keras_es.objectives.failures import Outcomes, compare_candidates
from keras_es.objectives.probes import LinearObjective, Outputs, Probed, Probes
from keras_es.objectives.scorers import FitnessObjective
from keras_es.rules.base import LayerRule
from keras_es.rules.dense import DenseRule
from keras_es.sampling import noise, scales
from keras_es.sampling.candidates import Candidates, Direction, Full, LowRank, Scores
from keras_es.sampling.failures import demote
from keras_es.sources import UpdateMetrics


class Problem(NamedTuple):
    """What stays the same from one minibatch to the next."""

    pure: PureNetwork
    objective: Objective
    update_metrics: UpdateMetrics
    prefix: Sequence[keras.Layer] = ()  # the layers whose outputs no trainable weight can change
    low_rank: Sequence[DenseRule] = ()  # these take low-rank noise, however often they are called
    # Where a score is probed: the layers whose units are then scored in the predictions' place.
    ends: Ends = Ends()
    probes: Probes | None = None

    @property
    def calls_host(self) -> bool:
        """Whether a candidate's pass calls NumPy."""
        return self.pure.calls_host or (self.objective.calls_host and not self.probes)


class BatchPass:
    """A `Pass`. Making one runs the network, and keeps a record of each of the `layers`.

    Its tape also has the calls of `operations`, and the pre-activations of the layers of `rules`.

    Attributes:
        scored: The predictions; or the ends' units, where the score is probed.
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
        self.problem, self.state, self.batch, self.key = problem, state, batch, key
        pure = problem.pure
        self._random_state = pure.random_state(key)
        self._sized = _sized_by_calls(pure, [i.layer for i in layers] + [r.layer for r in rules])
        self.tape = Tape(
            pure,
            [*operations, *problem.prefix, *self._sized],
            [*rules, *(info.rule for info in layers if not info.is_repeated)],
            {info.layer: info.uses() for info in layers if info.is_repeated},
        )
        with self.scope() as self._clean_scope:
            with problem.ends.noting() as units:
                self.predictions = self.tape.run(batch.x)
            self.scored = units or self.predictions
            self.records = [info.record(self.tape) for info in layers]
            self.penalty = joint_penalty(self._clean_scope, pure.weights)
        within = compat.layers_of(pure.network)
        self._added = {layer: set(compat.added_loss_ids(layer)) for layer in within}

    @functools.cached_property
    def score(self) -> Tensor:
        with self._resumed():
            return self.problem.objective.total(self.batch, self.predictions)

    @functools.cached_property
    def clean(self) -> Clean:
        score = self.score
        outcomes = self.outcomes
        with self._resumed():
            metrics = self.problem.update_metrics(self.batch, self.predictions)
        return Clean(score, self.predictions, metrics, outcomes=outcomes)

    @functools.cached_property
    def outcomes(self) -> Outcomes | None:
        """Of each example under a fitness; None under a loss."""
        objective = self.problem.objective
        if not isinstance(objective, FitnessObjective):
            return None
        with self._resumed():
            return objective.outcomes(self.batch, self.predictions)

    def _resumed(self) -> Scope:
        # Each later pass makes the layers forget which of this one's `add_loss` terms are theirs.
        for layer, ids in self._added.items():
            compat.added_loss_ids(layer).update(ids)
        return self._clean_scope

    def observed(self, state: State) -> State:
        # One bad example spoils a batch statistic, even where the others can still train.
        def latest(variable: keras.Variable, old: Tensor) -> Tensor:
            new = self._clean_scope.state_mapping.get(id(variable))
            return old if new is None else trees.select(trees.all_finite(new), new, old)

        pure = self.problem.pure
        return state._replace(
            weights=list(map(latest, pure.weights, state.weights)),
            buffers=list(map(latest, pure.buffers, state.buffers)),
        )

    def scope(self, weights: Mapping[int, Tensor | Callable[[], Tensor]] = {}) -> Scope:
        """For another pass on this batch, with other values for the weights at some positions."""
        values = [weights.get(index, weight) for index, weight in enumerate(self.state.weights)]
        return self.problem.pure.scope(values, self.state.buffers, self._random_state)

    def rerun(self, calls: Calls) -> Tree:
        """The predictions of such a pass. What precedes all trainable weights is not run again."""
        once = (own[0] for layer in self.problem.prefix if len(own := self.tape.of[layer]) == 1)
        replays = {call.operation: call.replay for call in once if not call.is_looped}
        return self.problem.pure.run(self.batch.x, {**replays, **calls})

    def rescore(self, calls: Calls) -> Tree:
        """What such a pass is scored on: the ends' units if there are probes, else `rerun`."""
        with self.problem.ends.noting() as units:
            predictions = self.rerun(calls)
        return units or predictions

    def predict_from(self, units: list[Tensor]) -> Tree:
        """The predictions if the ends had these units. A compiled step runs only what follows."""
        with self.problem.ends.replacing(units):
            return self.rerun({})

    def scores(self, candidates: Candidates) -> Scores:
        def along(direction: Direction) -> Tensor:
            responses = self.responses(candidates, direction)

            def side(sign: float | Tensor) -> Tensor:
                with self.candidate(candidates, direction, sign, responses, {}) as (_, outputs):
                    return self._measure(outputs)

            return ops.stack(self.sides(candidates, side))

        is_large = candidates.layout.regenerates
        own = self.outcomes
        shape = () if own is None else ops.shape(own.pack())
        found = self._singly(candidates) if is_large else candidates.map(along, shape)
        if own is None:
            scores = ops.ravel(found)
            return Scores(scores, scores, lambda: (scores, self.score))
        return compare_candidates(ops.reshape(found, (candidates.spec.size, *shape)), own)

    def _measure(self, predictions: Tree) -> Tensor:
        """A candidate's score under a loss, and its packed `Outcomes` under a fitness."""
        objective = self.problem.objective
        if isinstance(objective, FitnessObjective):
            return objective.outcomes(self.batch, predictions).pack()
        return objective.total(self.batch, predictions)

    def responses(self, candidates: Candidates, direction: Direction) -> dict[LayerRecord, Tensor]:
        """sigma x E, at the layers that all candidates feed alike. A mirrored pair shares it."""
        first = (record for record in self.records if record.info.shared_input)
        return {r: r.response(direction, candidates.sigmas[r.indices[0]]) for r in first}

    def sides(self, candidates: Candidates, run: Callable[[float | Tensor], Tree]) -> list[Tree]:
        """The result of `run` for each sign. Where NumPy is called, it gets both at once."""
        signs = candidates.spec.signs
        if not (self.problem.calls_host and candidates.width > 1):
            return list(map(run, signs))
        both = backend.vectorized_map(run, ops.array(signs, keras.config.floatx()))
        return [keras.tree.map_structure(operator.itemgetter(at), both) for at in range(len(signs))]

    @contextlib.contextmanager
    def candidate(
        self,
        candidates: Candidates,
        direction: Direction,
        sign: float | Tensor,
        responses: Mapping[LayerRecord, Tensor],
        seen: Mapping[LayerRecord, list[Seen]],
    ) -> Iterator[tuple[Scope, Tree]]:
        """Run one candidate. Its scope stays open, so that regularisers see its weights.

        The layers in `seen` add their calls to it.
        """
        steps = [_signed(sign, sigma) for sigma in candidates.sigmas]
        weights = [
            _moved(*parts) if isinstance(parts[2], Full) else functools.partial(_moved, *parts)
            for parts in zip(candidates.weights, steps, direction, strict=True)
        ]
        calls, products = dict[keras.Layer, Callable[..., Tensor]](), {}
        for rule in self.problem.low_rank:
            if isinstance(factors := direction[index := rule.indices[0]], LowRank):
                own = candidates.weights[index], factors, steps[index]
                products[rule.layer] = functools.partial(rule.low_rank_product, *own)
                calls[rule.layer] = functools.partial(_activated, rule, products[rule.layer])
        for record in self.records:
            if record in responses:
                moved = _moved_by(record.z, sign, ops.cast(responses[record], record.z.dtype))
                calls |= record.rerun(z=moved, seen=seen.get(record))
            elif record.has_statistics or record in seen:
                calls |= record.rerun(z=products.get(record.info.layer), seen=seen.get(record))
        with self.scope(dict(enumerate(weights))) as scope:
            yield scope, self.rescore(calls)

    def is_silent(self) -> Tensor:
        """Whether all examples have the very same prediction, although their labels differ."""
        labels_differ = ops.logical_not(trees.has_equal_rows(self.batch.y))
        return ops.logical_and(labels_differ, trees.has_equal_rows(self.predictions))

    def variable_sizes(self) -> list[Tensor]:
        """How large each variable's noise should be, where nothing better is known."""
        spreads: dict[int, tuple[Tensor, Tensor]] = {}
        for call in self.tape.calls:  # the innermost come first
            if call.operation in self._sized and not call.is_looped:
                own = _spread(call.arguments[0]), _spread(call.outputs)
                spreads = dict.fromkeys(map(id, call.operation.trainable_variables), own) | spreads
        pairs = zip(self.problem.pure.weights, self.state.weights, strict=True)
        return [scales.of_variable(weight, spreads.get(id(v))) for v, weight in pairs]

    def _singly(self, candidates: Candidates) -> Tensor:
        """One candidate at a time, and none ever whole: in about the memory of inference."""
        signs = candidates.spec.signs

        def score(number: Tensor) -> Tensor:
            key = noise.fold_in(candidates.key, number // len(signs))
            candidate = _Candidate(candidates, key, ops.take(ops.array(signs), number % len(signs)))
            with self.scope(dict(enumerate(candidate.weights))):
                predictions = self.rerun(candidate.pacing(self.problem.pure))
                return self._measure(predictions)

        numbers = _after(self.score, ops.arange(candidates.spec.size, dtype="int32"))
        return ops.cast(backend.map_rows(score, numbers), keras.config.floatx())


class ExampleScores:
    """A score for each example, in a clean pass and in the passes near it.

    Attributes:
        of: The clean pass.
        clean_parts: Its scores, as `parts` gives them.
        clean: Their sum for each example.
        probed: What the probes have shown, where the score is probed.
    """

    def __init__(self, clean: BatchPass, sigma: Tensor) -> None:
        self.of = clean
        self.by_token = any(record.info.reach is not Reach.ALL for record in clean.records)
        self.objective = clean.problem.objective
        self.batch = clean.batch
        self.probed: Probed | None = None
        with clean.scope():
            if probes := clean.problem.probes:
                outputs = Outputs(clean.predictions, clean.scored, clean.predict_from, clean.scope)
                self.probed = probes.run(clean.batch, outputs, clean.key, sigma)
                self.objective = LinearObjective()
                self.batch = Batch(clean.batch.x, self.probed.slopes)
            self.clean_parts = self.parts(clean.scored)
        self.clean = ops.sum(self.clean_parts, 0)
        if self.objective.calls_host:
            _ = clean.clean  # The logs reuse these solves, which the candidates' would displace.

    def parts(self, predictions: Tree) -> Tensor:
        """As (parts, examples): the scores of an example's tokens, or else of its outputs."""
        objective, dtype = self.objective, keras.config.floatx()
        if self.by_token:
            return ops.transpose(ops.cast(objective.per_token(self.batch, predictions), dtype))
        return ops.stack(
            [ops.cast(part, dtype) for part in objective.per_output(self.batch, predictions)]
        )

    def means(self, scores: Tensor) -> Tensor:
        """For the logs: from scores of (pairs, 2, examples) to those of (pairs, 2).

        Under a fitness, an example that fails counts as worse than the others.
        """
        if self.probed or not isinstance(self.objective, FitnessObjective):
            return ops.mean(scores, -1)
        succeeded = ops.isfinite(scores)
        means = ops.mean(demote(scores, succeeded, (1, 2)), -1)
        return ops.where(ops.any(succeeded, -1), means, np.nan)

    def under(self, calls: Calls, weights: Mapping[int, Tensor] = {}) -> Tensor:
        """The `parts` of a pass with these changes."""
        with self.of.scope(weights):
            return self.parts(self.of.rescore(calls))


class _Candidate:
    """Its version of a variable is made when a layer reads it, and after that layer's input."""

    def __init__(self, candidates: Candidates, key: Key, sign: Tensor) -> None:
        self._candidates, self._key, self._sign = candidates, key, sign
        self._trace, self._made = backend.current_trace(), dict[int, Tensor]()
        self.weights = [functools.partial(self._weight, i) for i in range(len(candidates.weights))]

    def pacing(self, pure: PureNetwork) -> Calls:
        trained = set(map(id, pure.weights))
        owners = (one for one in pure.layers if trained & set(map(id, compat.own_variables(one))))
        return {layer: functools.partial(self._paced, pure.call_of(layer)) for layer in owners}

    def _paced(self, call: Callable[..., Tree], *args: Tree, **options: Tree) -> Tree:
        floats = (x for x in keras.tree.flatten(args) if is_dense(x) and is_float_dtype(x.dtype))
        if backend.current_trace() == self._trace:  # no value may leave a traced loop
            self._made = {}
            if (x := next(floats, None)) is not None:
                self._key = self._key._replace(low=_after(x, self._key.low))
        return call(*args, **options)

    def _weight(self, index: int) -> Tensor:
        made = self._made if backend.current_trace() == self._trace else {}
        if index not in made:
            weight, sigma = self._candidates.weights[index], self._candidates.sigmas[index]
            size = ops.cast(self._sign, sigma.dtype) * sigma
            made[index] = self._candidates.moved(weight, index, self._key, size)
        return made[index]


def _after(x: Tensor, integers: Tensor) -> Tensor:
    """The same integers, plus a zero that is known only once `x` is.

    Otherwise nothing keeps a backend from drawing the noise of all layers at the start.
    """
    return integers + ops.cast(0 * finite_part(ops.sum(ops.ravel(x)[:1])), integers.dtype)


def _moved(weight: Tensor, step: Tensor, direction: Full | LowRank) -> Tensor:
    return weight + step * direction.formed()


def _activated(
    rule: LayerRule, product: Callable[[Tensor], Tensor], /, inputs: Tensor, *_: Tree, **__: Tree
) -> Tensor:
    return rule.activate(product(inputs))


def _signed(sign: float | Tensor, x: Tensor) -> Tensor:
    if isinstance(sign, float):
        return x if sign > 0 else -x
    return ops.cast(sign, x.dtype) * x


def _moved_by(z: Tensor, sign: float | Tensor, step: Tensor) -> Tensor:
    return z - step if isinstance(sign, float) and sign < 0 else z + _signed(sign, step)


def _sized_by_calls(pure: PureNetwork, with_rules: Iterable[keras.Layer]) -> list[keras.Layer]:
    """The other layers with trainable weights. One around a loop stands for those within."""
    trained, left_out = set(map(id, pure.weights)), {*with_rules, *pure.factored}
    owners = {
        layer
        for layer in compat.layers_of(pure.network)[1:]
        if layer not in left_out and not trained.isdisjoint(map(id, compat.own_weights(layer)))
    }
    looping = keras.layers.RNN | keras.layers.Wrapper
    within = {
        one: compat.layers_of(one) if isinstance(one, looping) else [one] for one in pure.layers
    }
    return [layer for layer in pure.layers if not owners.isdisjoint(within[layer])]


def _spread(tree: Tree) -> Tensor:
    floats = (x for x in keras.tree.flatten(tree) if is_dense(x) and is_float_dtype(x.dtype))
    return scales.spread(next(floats, ops.ones(())))
