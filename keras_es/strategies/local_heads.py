"""Scores each block of a network by a small head of its own."""

import dataclasses
import functools
import itertools
import operator
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import keras
import numpy as np
from keras import ops
from scipy.linalg import hadamard

from keras_es.assembly.refusals import NO_EXAMPLES
from keras_es.assembly.request import Request
from keras_es.assembly.source import Scoring, Source
from keras_es.assembly.strategy import BaseStrategy, Sigma
from keras_es.backends import backend
from keras_es.core import checks, harm, noise
from keras_es.core.decorrelation import ROWS, Inputs
from keras_es.core.protocols import Context, Estimate, Estimator, Stepper
from keras_es.core.shaping import mirrored_gains
from keras_es.core.stepper import OptimizerStepper
from keras_es.core.trees import finite_part
from keras_es.core.types import Key, State, Tensor, Tree
from keras_es.evaluators import whole
from keras_es.evaluators.heads import HeadEvaluator
from keras_es.network import heads
from keras_es.network.adapters.normalization import NormalizationAdapter
from keras_es.network.blocks import Learner, Place

_MOST_PROBES = 64
_USUAL = 8.0  # logits within this factor of 1 are of the usual size
_FULL_RATE = 0.01  # from this rate of the optimizer on, the heads learn at their own
_PROBE_STREAM, _SHARED_STREAM, _FIRST_WHOLE_STREAM = range(3)


@keras.saving.register_keras_serializable("keras_es")
@dataclasses.dataclass(frozen=True, kw_only=True)
class LocalHeads(BaseStrategy[HeadEvaluator]):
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

    Args:
        sigma: How far a probe moves a logit; and a unit, over its layer's standard deviation. Step
            functions, such as `sign` and accuracy, are probed five times as far. It is a number, or
            a Keras `LearningRateSchedule` over steps. Defaults to `None`, which means `0.1`,
            adapted to the scores.
        decorrelate: As in `Layerwise`. Defaults to `True`.
    """

    sigma: Sigma | None = None
    decorrelate: bool = True

    def __post_init__(self) -> None:
        checks.choice("decorrelate", self.decorrelate, (True, False))
        super().__post_init__()

    @property
    def _sigma(self) -> Sigma:
        return whole.SIGMA if self.sigma is None else self.sigma

    def _conflicts(self, request: Request) -> Iterator[str]:
        if request.simulates:
            yield f"`{type(self).__name__}` {NO_EXAMPLES}"

    def _scoring(self, source: Source) -> Scoring[HeadEvaluator]:
        return source.head_scores(whole.noise_spec(None), self.decorrelate)

    def _stepper(self, context: Context[HeadEvaluator]) -> Stepper:
        return _HeadStepper(context, functools.partial(_estimate, context), divides_by_sigma=True)


class _HeadStepper(OptimizerStepper[HeadEvaluator]):
    @property
    def estimator(self) -> Estimator:
        raise ValueError(
            "`LocalHeads` needs its heads to learn along with the network, and `estimate_gradient` "
            "changes no state. Use `fit` or `train_on_batch`, or else `Layerwise`."
        )


class _Probed(NamedTuple):
    """What the probes of all heads have shown."""

    credits: dict[Place, Tensor]  # the local losses' slopes, where layers learn from them
    slopes: dict[int, list[Tensor]]  # of the normalisations, by their place among the learners
    inputs: dict[tuple[int, ...], Tensor]  # a sample of each matrix's, by its weights' positions
    scores: Tensor  # of the probes of the network's own logits, as (probes, 2, examples)
    harm: harm.Harm  # that those did
    heads: Tree  # after this step


def _estimate(
    context: Context[HeadEvaluator], state: State, evaluator: HeadEvaluator, key: Key, sigma: Tensor
) -> Estimate:
    plan, calls, weights = evaluator.plan, evaluator.calls, state.weights
    rate = ops.minimum(ops.cast(context.learning_rate(), sigma.dtype) / _FULL_RATE, 1.0)
    with evaluator.scope():
        drawn = plan.blocks.random_responses(calls, sigma)

    def probe() -> _Probed:
        pooled = [finite_part(g.pooled(p.within(calls))) for p, g in plan.blocks.heads.items()]
        steps = state.extras["heads"]["steps"] + 1
        before = zip(state.extras["heads"]["blocks"], pooled, strict=True)
        held = [head.observing(x, steps) for head, x in before]
        rows = [head.rows(x) for head, x in zip(held, pooled, strict=True)]
        logits = [ops.matmul(x, head.kernel) for head, x in zip(held, rows, strict=True)]
        logits.append(
            ops.reshape(ops.cast(plan.blocks.logits.within(calls), sigma.dtype), (-1, plan.logits))
        )
        units = _units(ops.stack(logits))
        on_logits, own, scores, done = _probe_logits(
            evaluator, ops.stack(logits), key, sigma * units
        )
        credits = {plan.blocks.logits: own}
        # One layer alone cannot reach huge targets. So the blocks then grow as the outputs should.
        growth = ops.sum(finite_part(ops.ravel(own) * ops.ravel(logits[-1])))
        growths = ops.unstack(growth * ops.maximum(1 - 1 / ops.ravel(units), 0.0))
        on_pooled = map(heads.Head.to_pooled, held, on_logits, pooled, growths)
        for (place, grid), credit in zip(plan.blocks.heads.items(), on_pooled, strict=True):
            credits[place] = grid.unpooled(credit, place.within(calls))
        with evaluator.scope():
            credits = plan.blocks.passed_back(calls, credits, sigma, drawn)
        slopes, wanted = {}, dict[Place, Tensor]()
        for at, learner in enumerate(plan.blocks.learners):
            if isinstance(learner.adapter, NormalizationAdapter):
                slopes[at] = learner.slopes(calls, credits)
            else:
                wanted |= {place: credits[place] for place in learner.places}
        held = heads.improved(
            held, rows, on_logits, steps, ops.unstack(rate * ops.ravel(units)), context.matmul
        )
        inputs = {
            one.indices: one.adapter.some_inputs(one.inputs(calls), ROWS)
            for one in plan.blocks.learners
            if one.adapter and one.indices in context.decorrelates
        }
        return _Probed(wanted, slopes, inputs, scores, done, {"blocks": held, "steps": steps})

    found = (backend.fused if plan.fused else operator.call)(probe)
    variables = whole.WholeVariables(
        weights, evaluator.variable_sizes(), sigma, key, whole.noise_spec(None), plan.layout
    )
    gradients = evaluator.separable_slopes(variables.sigmas)

    def add(slopes: Iterable[tuple[int, Tensor]], sign: float = 1.0) -> None:
        for index, slope in slopes:
            gradients[index] += sign * ops.cast(slope, gradients[index].dtype)

    for at, learner in enumerate(plan.blocks.learners):
        if learner.adapter is None:
            score = functools.partial(_local_score, evaluator, learner, found.credits)
            stream = _FIRST_WHOLE_STREAM + at
            add(variables.slopes(learner.indices, stream, score, score({}))[0].items(), -1.0)
            continue
        with evaluator.scope():
            slopes = found.slopes.get(at) or learner.slopes(calls, found.credits)
        add(zip(learner.indices, slopes, strict=True))
    if (shared := evaluator.clean_shared) is not None:
        everything = range(len(weights))
        slopes_of_all = variables.slopes(everything, _SHARED_STREAM, evaluator.shared_with, shared)
        add(slopes_of_all[0].items(), -1.0)
    return Estimate(
        gradients,
        ops.ravel(ops.mean(found.scores, -1)),
        ops.any(ops.isfinite(found.scores)),
        {"heads": found.heads},
        ops.cast(2 * found.scores.shape[0] * (len(plan.blocks.heads) + 1), "uint32"),
        list(itertools.starmap(Inputs, found.inputs.items())),
        found.harm,
    )


def _units(logits: Tensor) -> Tensor:
    """What counts as 1 for each stack of logits: about 1, unless the outputs are huge or tiny."""
    sizes = ops.sqrt(ops.mean(ops.square(finite_part(logits)), (1, 2), keepdims=True))
    sizes = ops.maximum(sizes, sizes[-1])
    return ops.where(sizes > 0, ops.maximum(ops.minimum(_USUAL * sizes, 1.0), sizes / _USUAL), 1.0)


def _probe_logits(
    evaluator: HeadEvaluator, logits: Tensor, key: Key, sigma: Tensor
) -> tuple[list[Tensor], Tensor, Tensor, harm.Harm]:
    """The slopes of the mean loss along each head's logits, and along the network's; and the scores
    of the latter's probes, with their harm. `logits` stacks the heads' and then the network's.

    Probe p of an example is that example's own signs, times row p of a Hadamard matrix.
    """
    plan, dtype = evaluator.plan, sigma.dtype
    own = plan.blocks.logits.within(evaluator.calls)
    sets, examples = logits.shape[0], ops.shape(logits)[1]
    count = min(1 << (plan.logits - 1).bit_length(), _MOST_PROBES)
    patterns = ops.array(hadamard(count)[:, np.arange(plan.logits) % count], dtype)
    keys = noise.fold_in(noise.fold_in(key, _PROBE_STREAM), ops.arange(examples, dtype="int"))
    signs = ops.cast(noise.draw(keys, [(plan.logits,)], "rademacher")[0], dtype)
    size = sigma * plan.width
    moves = patterns[:, None, None] * signs * size
    moved = ops.stack([logits + moves, logits - moves], 1)
    scores = evaluator.scores(ops.reshape(moved, (2 * count * sets, examples, plan.logits)))
    scores = ops.reshape(scores, (count, 2, sets * examples))
    # A mirror that is not finite counts as the worse, and where both are not, there is no gain.
    gains = mirrored_gains(scores, np.nan)
    sums = ops.reshape(ops.matmul(ops.transpose(gains), patterns), ops.shape(logits))
    *slopes, last = ops.unstack(-sums * signs / (size * count * ops.cast(examples, dtype)), sets)
    scores = ops.reshape(scores, (count, 2, sets, examples))[:, :, -1]
    done = harm.judged(harm.sums(scores, evaluator.own_scores(logits[-1])))
    return slopes, ops.reshape(last, ops.shape(own)), scores, done


def _local_score(
    evaluator: HeadEvaluator,
    learner: Learner,
    credits: Mapping[Place, Tensor],
    weights: Mapping[int, Tensor],
) -> Tensor:
    """To first order, what the heads gain if the layer has these weights, as (1,)."""
    parts = zip(learner.places, evaluator.rerun(learner, weights), strict=True)
    changes = ((place, x - place.within(evaluator.calls)) for place, x in parts)
    losses = (finite_part(credits[p] * ops.cast(x, credits[p].dtype)) for p, x in changes)
    return -ops.reshape(sum(map(ops.sum, losses)), (1,))
