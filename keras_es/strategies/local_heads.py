"""Scores each block of a network by a small head of its own."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Mapping
from typing import NamedTuple, NoReturn

import keras
import numpy as np
from keras import ops

from keras_es.backends import backend, descent
from keras_es.core import Batch, Harm, Key, Restore, State, Tensor, Tree, checks
from keras_es.core.compat import Scope, supports_xla
from keras_es.core.trees import finite_part
from keras_es.decorrelation import ROWS, LayerInputs
from keras_es.graph.blocks import (
    BlockFinder,
    Edge,
    Elementwise,
    Learner,
    NoBlocks,
    Place,
    step_width,
)
from keras_es.graph.tape import Call
from keras_es.objectives import NotPerExample, Objective
from keras_es.objectives.scorers import Scorer
from keras_es.rules.normalization import NormalizationRule
from keras_es.sampling import noise
from keras_es.sampling.adaptation import harm_sums, judge_harm
from keras_es.sampling.shaping import orthogonal_signs, probe
from keras_es.sources import Request, Source, planning
from keras_es.sources.passes import BatchPass
from keras_es.strategies.base import (
    NO_RULE,
    PROBE_SIGMA,
    BaseStrategy,
    Estimate,
    Estimator,
    ProbedGradients,
    Sigma,
    SlopeEstimator,
    needing_examples,
)
from keras_es.strategies.heads import Head, grids_at, improved

_MOST_PROBES = 64
_USUAL = 8.0  # logits within this factor of 1 are of the usual size
_FULL_RATE = 0.01  # from this rate of the optimizer on, the heads learn at their own
_PROBE_STREAM, _SHARED_STREAM, _FIRST_WHOLE_STREAM = range(3)


@keras.saving.register_keras_serializable("keras_es")
@dataclasses.dataclass(frozen=True, kw_only=True)
class LocalHeads(BaseStrategy):
    """A strategy for deep networks, whose step costs a few forward passes at any depth.

    A block is a layer with a kernel, and the normalisation, activation, pooling and residual sum
    that follow it. Each block has a head: a linear map from its output, averaged over a coarse
    grid, to predictions like the network's. Mirrored probes of a head's logits show how they should
    move for each example, and one more pair shows how each activation responds. No credit passes
    through a kernel of the network.

    So a block learns what helps its own head, and **the estimate is of these local losses, not of
    the model's**. Only the last layer learns from the model's. The heads are saved with the run,
    and are never part of the network.

    The network must put out one vector for each example, and the objective must score each example
    apart. For anything else, use `Layerwise`.

    ```python
    strategy = keras_es.strategies.LocalHeads()
    model = keras_es.ESModel(network, strategy)
    model.compile(keras.optimizers.Adam(0.01), "mse")
    ```

    Args:
        sigma: How far a probe moves a logit; and a unit, over its layer's standard deviation. Step
            functions, such as `sign` and accuracy, are probed five times as far. It is a number, or
            a Keras `LearningRateSchedule` over steps. Defaults to `None`, which means `0.1`,
            adapted to the scores.
        decorrelate: As in `Layerwise`. Defaults to `True`.
    """

    sigma: Sigma | None = None
    decorrelate: bool = True

    _default_sigma = PROBE_SIGMA

    def __post_init__(self) -> None:
        checks.choice("decorrelate", self.decorrelate, (True, False))
        super().__post_init__()

    @property
    def _given_sigma(self) -> Sigma | None:
        return self.sigma

    def _conflicts(self, request: Request) -> Iterator[str]:
        return needing_examples(self, request)

    def _build(self, source: Source) -> Estimator:
        return _LocalHeads(self, source)


class _Probed(NamedTuple):
    """What the probes of all heads have shown."""

    credits: dict[Place, Tensor]  # the local losses' slopes, where layers learn from them
    slopes: dict[int, list[Tensor]]  # of the normalisations, by their place among the learners
    inputs: dict[tuple[int, ...], Tensor]  # a sample of each matrix's, by its weights' positions
    scores: Tensor  # of the probes of the network's own logits, as (probes, 2, examples)
    harm: Harm  # that those did
    heads: Tree  # after this step


class _LocalHeads(SlopeEstimator):
    """Finds each example's slopes by probing the logits of a head on each block."""

    def __init__(self, strategy: LocalHeads, source: Source) -> None:
        super().__init__(strategy, source, strategy.decorrelate)
        source, finder = self.source, BlockFinder(self.source.analysis)
        try:
            self._blocks = blocks = finder.find()
        except NoBlocks as reason:
            _refuse(f"cannot cut the network into blocks, since {reason}")
        calls, batch = finder.calls, source.batch
        self._grids = grids_at(blocks.heads, calls)
        logits = np.random.default_rng(0).standard_normal(
            blocks.logits.within(calls).shape, "float32"
        )
        logits = logits.reshape(int(batch.size), -1)
        self._logits, self._spec = logits.shape[1], ProbedGradients.spec(None)
        whole = [index for one in blocks.learners if one.rule is None for index in one.indices]
        size = source.footprint(
            self._spec, strategy.decorrelate, whole, keras.tree.flatten(self._first_heads())
        )
        self._settle_layout(size, self._spec, None)
        self._settle_decorrelation(
            filter(None, (one.rule for one in blocks.learners)), [(0,)] * len(source.pure.weights)
        )

        def scores(logits: Tensor) -> np.ndarray:
            with Scope():
                return ops.convert_to_numpy(self._scores(calls, batch, logits))

        self._width = step_width(scores, logits)
        self._map = backend.map_rows if source.compiled.run_eagerly else backend.vectorized_map
        self._is_fused = planning.may_fuse(source, self.layout) and self._can_fuse(calls, logits)
        self.remarks = ["The estimate is of each block's local loss, and not of the model's."]

    def check_objective(self, objective: Objective, scorer: Scorer | None) -> None:
        try:
            self.source.check.check_per_example(objective)
        except NotPerExample as reason:
            _refuse(f"needs a score for each example, and cannot find one, since {reason}")

    def init(self, state: State, restore: Restore, is_new: bool) -> State:
        return state.with_extras(heads=restore("heads", self._first_heads()))

    def run(self, state: State, batch: Batch, key: Key) -> BatchPass:
        blocks = self._blocks
        return BatchPass(
            self.source.problem, state, batch, key, (), blocks.operations, blocks.rules
        )

    def estimate(self, clean: BatchPass, key: Key, sigma: Tensor) -> Estimate:
        blocks, calls = self._blocks, self._blocks.calls(clean.tape)
        rate = ops.cast(descent.learning_rate(self.source.compiled.optimizer), sigma.dtype)
        with clean.scope():
            drawn = blocks.random_responses(calls, sigma)
        probe_heads = functools.partial(
            self._probe_heads, clean, calls, drawn, key, sigma, ops.minimum(rate / _FULL_RATE, 1.0)
        )
        found = backend.fused(probe_heads) if self._is_fused else probe_heads()
        gradients = ProbedGradients(clean, key, sigma, self._spec, self.layout)
        for at, learner in enumerate(blocks.learners):
            if learner.rule is None:
                score = functools.partial(_local_score, clean, calls, learner, found.credits)
                gradients.add_whole(learner.indices, _FIRST_WHOLE_STREAM + at, score, score({}))
                continue
            with clean.scope():
                gradients.add(
                    learner.indices, found.slopes.get(at) or learner.slopes(calls, found.credits)
                )
        gradients.add_penalties(_SHARED_STREAM)
        return Estimate(
            gradients.parts,
            ops.ravel(ops.mean(found.scores, -1)),
            ops.any(ops.isfinite(found.scores)),
            {"heads": found.heads},
            ops.cast(2 * found.scores.shape[0] * (len(blocks.heads) + 1), "uint32"),
            list(itertools.starmap(LayerInputs, found.inputs.items())),
            found.harm,
        )

    def unbiased(self) -> Estimator:
        raise ValueError(
            "`LocalHeads` needs its heads to learn along with the network, and `estimate_gradient` "
            "changes no state. Use `fit` or `train_on_batch`, or else `Layerwise`."
        )

    def describe(self, layer: keras.Layer, indices: set[int]) -> str:
        blocks = self._blocks
        if not (
            learner := next(
                (one for one in blocks.learners[::-1] if min(indices) in one.indices), None
            )
        ):
            return "not used, so not perturbed"
        text, end = "scored by the model's objective", blocks.nearest_end(learner.places[0])
        if end in blocks.heads:
            number, units = blocks.heads.index(end) + 1, self._grids[end].units
            text = f"scored by head {number}, which reads {units} units"
        return (
            text if learner.rule else f"{text}; its variables are perturbed whole, since {NO_RULE}"
        )

    def _first_heads(self) -> Tree:
        heads = [Head.first(grid.units, self._logits) for grid in self._grids.values()]
        return {"blocks": heads, "steps": ops.zeros(())}

    def _probe_heads(
        self,
        clean: BatchPass,
        calls: list[Call],
        drawn: Mapping[Edge, Tensor],
        key: Key,
        sigma: Tensor,
        rate: Tensor,
    ) -> _Probed:
        """All of a step that XLA runs faster than graph mode: all but the kernels' sums."""
        blocks, state = self._blocks, clean.state.extras["heads"]
        pooled = [finite_part(grid.pooled(p.within(calls))) for p, grid in self._grids.items()]
        steps = state["steps"] + 1
        heads = [head.observing(x, steps) for head, x in zip(state["blocks"], pooled, strict=True)]
        rows = [head.rows(x) for head, x in zip(heads, pooled, strict=True)]
        logits = [ops.matmul(x, head.kernel) for head, x in zip(heads, rows, strict=True)]
        own = blocks.logits.within(calls)
        logits.append(ops.reshape(ops.cast(own, sigma.dtype), (-1, self._logits)))
        units = _units(ops.stack(logits))
        with clean.scope():
            (*on_logits, last), scores = self._probe_logits(
                clean, calls, ops.stack(logits), key, sigma * units
            )
            harm = judge_harm(harm_sums(scores, self._scores(calls, clean.batch, logits[-1])))
        credits = {blocks.logits: ops.reshape(last, ops.shape(own))}
        # One layer alone cannot reach huge targets. So the blocks then grow as the outputs should.
        growth = ops.sum(finite_part(last * logits[-1]))
        growths = ops.unstack(growth * ops.maximum(1 - 1 / ops.ravel(units), 0.0))
        on_pooled = map(Head.to_pooled, heads, on_logits, pooled, growths)
        for (place, grid), credit in zip(self._grids.items(), on_pooled, strict=True):
            credits[place] = grid.unpooled(credit, place.within(calls))
        slopes, wanted = {}, dict[Place, Tensor]()
        with clean.scope():
            credits = blocks.passed_back(calls, credits, sigma, drawn)
            for at, learner in enumerate(blocks.learners):
                if isinstance(learner.rule, NormalizationRule):
                    slopes[at] = learner.slopes(calls, credits)
                else:
                    wanted |= {place: credits[place] for place in learner.places}
        heads = improved(heads, rows, on_logits, steps, ops.unstack(rate * ops.ravel(units)))
        inputs = {
            one.indices: one.rule.some_inputs(one.inputs(calls), ROWS)
            for one in blocks.learners
            if one.rule and one.indices in self.decorrelated
        }
        return _Probed(wanted, slopes, inputs, scores, harm, {"blocks": heads, "steps": steps})

    def _probe_logits(
        self, clean: BatchPass, calls: list[Call], logits: Tensor, key: Key, sigma: Tensor
    ) -> tuple[list[Tensor], Tensor]:
        """The mean loss's slopes along each of a stack of logits, and the last one's scores.

        A probe's signs are multiplied by each example's own.
        """
        sets, examples, size = logits.shape[0], ops.shape(logits)[1], sigma * self._width
        keys = noise.fold_in(noise.fold_in(key, _PROBE_STREAM), ops.arange(examples, dtype="int"))
        signs = ops.cast(noise.draw(keys, [(self._logits,)], "rademacher")[0], sigma.dtype)

        def score(directions: Tensor) -> Tensor:
            moved = logits + directions[:, None, None] * signs * size
            moved = ops.reshape(moved, (directions.shape[0] * sets, examples, self._logits))
            return self._map(functools.partial(self._scores, calls, clean.batch), moved)

        count = min(1 << (self._logits - 1).bit_length(), _MOST_PROBES)
        # A mirror that is not finite counts as the worse, and where both are not, there is no gain.
        gains, scores = probe(
            score, orthogonal_signs(count, np.arange(self._logits), sigma.dtype), np.nan
        )
        slopes = (
            ops.reshape(gains, ops.shape(logits)) * signs / (-size * ops.cast(examples, size.dtype))
        )
        return ops.unstack(slopes, sets), ops.reshape(scores, (count, 2, sets, examples))[:, :, -1]

    def _scores(self, calls: list[Call], batch: Batch, logits: Tensor) -> Tensor:
        """Each example's score, if the network had put out these logits. Call it inside a scope."""
        logits = ops.reshape(logits, ops.shape(self._blocks.logits.within(calls)))
        scores = self.source.problem.objective.per_example(
            batch, self._blocks.predictions(calls, logits)
        )
        return ops.cast(scores, keras.config.floatx())

    def _can_fuse(self, calls: list[Call], logits: np.ndarray) -> bool:
        """Only what probes rerun must suit XLA, and not, say, a layer that augments the images."""
        edges = [edge for edge in self._blocks.edges if not calls[edge.end.call].seeds]

        def probes(changing: Tree) -> Tree:
            batch, logits, sigma = changing
            with Scope():
                return self._scores(calls, batch, logits), [
                    edge.to_inputs.response(calls[edge.end.call], sigma)
                    for edge in edges
                    if isinstance(edge.to_inputs, Elementwise)
                ]

        arguments = self.source.batch._replace(x=None), ops.array(logits), ops.ones(())
        # No layer supports it after `enable_op_determinism`.
        is_allowed = supports_xla(self._blocks.learners[-1].layer)
        return is_allowed and backend.can_use_xla(probes, arguments)


def _units(logits: Tensor) -> Tensor:
    """What counts as 1 for each stack of logits: about 1, unless the outputs are huge or tiny."""
    sizes = ops.sqrt(ops.mean(ops.square(finite_part(logits)), (1, 2), keepdims=True))
    sizes = ops.maximum(sizes, sizes[-1])
    return ops.where(sizes > 0, ops.maximum(ops.minimum(_USUAL * sizes, 1.0), sizes / _USUAL), 1.0)


def _local_score(
    clean: BatchPass,
    calls: list[Call],
    learner: Learner,
    credits: Mapping[Place, Tensor],
    weights: Mapping[int, Tensor],
) -> Tensor:
    """To first order, what the heads gain if the layer has these weights, as (1,)."""
    variables = {id(clean.problem.pure.weights[index]): w for index, w in weights.items()}
    with clean.scope():
        outputs = keras.tree.flatten(calls[learner.places[0].call].rerun({}, variables))
    changes = ((place, outputs[place.output] - place.within(calls)) for place in learner.places)
    losses = (finite_part(credits[p] * ops.cast(x, credits[p].dtype)) for p, x in changes)
    return -ops.reshape(sum(map(ops.sum, losses)), (1,))


def _refuse(cause: str) -> NoReturn:
    raise ValueError(
        f"`LocalHeads` {cause}. Use `Layerwise`, which needs no heads: wrap the network in a new "
        "`ESModel` with `strategy='layerwise'`."
    ) from None
