"""The automatic choices of XLA, chunk size, probes and a policy's sigma: fixed rules on shapes."""

import contextlib
import itertools
import math
from collections.abc import Iterator

import keras
import numpy as np
from keras import ops
from keras.src.trainers.trainer import model_supports_jit

from keras_es.backends import backend
from keras_es.budget import Footprint
from keras_es.core import noise
from keras_es.core.population import Sampling
from keras_es.core.seams import Stage
from keras_es.core.types import Batch, Tensor, Tree
from keras_es.fitness.layers import Plan
from keras_es.fitness.minibatch import Problem
from keras_es.fitness.scorer import Scorer
from keras_es.taps.embedding import EmbeddingTap
from keras_es.taps.passes import Scope
from keras_es.taps.rule_survey import Probed, RuleSurvey
from keras_es.taps.watcher import convolves

# How many numbers one chunk may hold. On a CPU, a chunk that outgrows the cache only gets slower.
_CPU_CHUNK = 2**21
_ACCELERATOR_CHUNK = 2**27

# On a CPU, XLA compiles a step for three times as long as graph mode takes to start. Beyond this
# many variables, as in a transformer of five blocks, that comes to most of a minute.
_MOST_XLA_VARIABLES = 100

_POLICY_SHARE = 0.6

# Each stage of `Layerwise` traces and runs all that follows it, so deep networks share stages.
_MOST_STAGES = 6
_MOST_PROBES = 32  # more were not worth their time, unless they leave next to no noise
_MOST_EXACT_PROBES = 128
_FEW_UNITS = 16  # a stage with no more than these gets the probes that make it exact
_PASSES = 12.0  # what all probes may cost together, in forward passes of Dense layers
_CONVOLUTION_COST = 2  # of a stage that reruns one, over what `Watcher.work` says
_KERNEL_VARIANCE = 1 / 8  # of a kernel's noise: patches vary along few of its directions
# What a step, and a probe, cost for each example whatever their size, in `Watcher.work`.
_STEP_OVERHEAD, _OVERHEAD = 4000, 200


def prefers_xla(model: keras.Model) -> bool:
    """XLA wins but on a CPU, for convolutions and for networks that it is slow to compile."""
    if not backend.HAS_GRAPH_MODE:
        return True
    suits = backend.on_accelerator() or not (_convolves(model) or _compiles_slowly(model))
    return suits and not model._calls_host


def can_use_xla(problem: Problem, batch: Batch, reward: Scorer | None) -> bool:
    """False where a layer, the objective or a metric does what XLA cannot compile once for all."""
    pure = problem.pure

    def clean_pass(changing: Tree) -> Tree:
        batch, *state = changing
        with pure.scope(*state):
            predictions = pure.run(batch.x, {})
            rewards = (
                [] if reward is None else [reward.value(batch.y, predictions, batch.sample_weight)]
            )
            metrics = problem.update_metrics(batch, predictions)
            return problem.objective.total(batch, predictions), rewards, metrics

    weights, buffers = backend.read([pure.weights, pure.buffers])
    return backend.can_use_xla(clean_pass, (batch, weights, buffers, noise.key_of(0)))


def directions_at_once(size: Footprint, memory_budget: int | None) -> int:
    """A user's budget replaces the default on an accelerator. On a CPU it can only lower it."""
    accelerated = backend.on_accelerator()
    default = (_ACCELERATOR_CHUNK if accelerated else _CPU_CHUNK) // size.direction
    if memory_budget is None:
        return default
    allowed = size.directions_within(memory_budget)
    return allowed if accelerated else min(allowed, default)


def chunk_size(
    model: keras.Model, problem: Problem, batch: Batch, sampling: Sampling, most: int
) -> int:
    """The candidates along up to `most` directions, and at least along one."""
    signs = len(sampling.signs)
    # A CPU has no fast convolution with a kernel for each candidate.
    if model.run_eagerly or (_convolves(model) and not backend.on_accelerator()):
        return signs
    directions = min(most, sampling.directions)
    return signs * directions if directions > 1 and _can_vectorize(problem, batch) else signs


def policy_sigma(weights: list[keras.Variable]) -> float:
    """A share of the size that new kernels of these shapes have, by Glorot's rule.

    A policy's return is often flat until it acts quite differently, so the share is large.
    """
    shapes = [tuple(weight.shape) for weight in weights if len(weight.shape) > 1]
    if not shapes:
        return 0.1
    variances = [2 * shape[-1] * shape[-2] / (shape[-1] + shape[-2]) for shape in shapes]
    return float(f"{_POLICY_SHARE * math.sqrt(sum(variances) / sum(map(math.prod, shapes))):.2g}")


def stages(
    model: keras.Model,
    problem: Problem,
    batch: Batch,
    survey: RuleSurvey,
    asked: int | None,
    most: int | None,
) -> Plan:
    """Consecutive layers in even groups. The last is alone, since it is nearly free to rerun.

    `asked` is the user's number of probes, and `most` how many fit in memory side by side.
    """
    count = len(survey.layers)
    groups = min(count, _MOST_STAGES) - 1
    edges = [*np.linspace(0, count - 1, groups + 1).round().astype(int).tolist(), count]
    spans = [range(*pair) for pair in itertools.pairwise(edges if count else [])]
    members = [survey.layers[span.start : span.stop] for span in spans]
    shared = _share_probes(members, _PASSES * (survey.work + _STEP_OVERHEAD))
    # In graph mode, XLA is still far faster on a stage that reruns no convolution.
    fuses = (
        model._jit_is_automatic
        and model_supports_jit(model)  # not after `enable_op_determinism`
        and model._devices().count == 1
        and not (model.jit_compile or model.run_eagerly or model._calls_host)
        and not _compiles_slowly(model)
        and can_use_xla(problem, batch, None)
    )
    planned = []
    for span, group, automatic in zip(spans, members, shared, strict=True):
        probes = int(asked or automatic)
        blur = max(0.0, 1 - probes / sum(layer.dimensions for layer in group))
        convolving = group[0].precedes_convolution or group[0].on_weights
        planned.append(Stage(span, probes, blur, fuses and not convolving))
    several = [survey.layers[stage.rules[0]] for stage in planned if stage.probes > 1]
    fit = most is None or all(stage.probes <= most for stage in planned)
    vectorized = (
        fit and not model.run_eagerly and _can_vectorize_probes(problem, batch, several[:1])
    )
    # The last layer tells each example's importance, if all of the score passes through it. A
    # chosen few would have other statistics than the batch, and gain nothing if probes are exact.
    resamples = (
        survey.has_one_output and any(stage.blur for stage in planned[:-1]) and not survey.couples
    )
    return Plan(survey, planned, vectorized, resamples)


def _share_probes(groups: list[list[Probed]], budget: float) -> list[int]:
    """Each weight of a stage gets a variance of about `dimensions / probes`. Their sum is least,
    for the budget, with probes in proportion to `sqrt(weights * dimensions / cost)`.

    They are rounded to powers of two, for which they are orthogonal.
    """
    costs = list(map(_probe_cost, groups))
    shares = [math.sqrt(_variance(group) / cost) for group, cost in zip(groups, costs, strict=True)]
    total, counts = np.dot(shares, costs), []
    for group, share in zip(groups, shares, strict=True):
        exact = 1 << (sum(layer.dimensions for layer in group) - 1).bit_length()
        wanted = 1 << max(round(math.log2(budget * share / total)), 0)
        most = exact if exact <= _MOST_EXACT_PROBES else _MOST_PROBES
        counts.append(exact if exact <= _FEW_UNITS else min(wanted, most))
    return counts


def _probe_cost(group: list[Probed]) -> float:
    factor = _CONVOLUTION_COST if group[0].precedes_convolution else 1
    return factor * max(layer.work for layer in group) + _OVERHEAD


def _variance(group: list[Probed]) -> float:
    weights = sum(
        layer.dimensions  # an example reaches only the rows of its own tokens
        if isinstance(layer.tap, EmbeddingTap)
        else sum(math.prod(variable.shape) for variable in layer.tap.variables)
        for layer in group
    )
    return weights * sum(
        layer.dimensions
        * (_KERNEL_VARIANCE if layer.on_weights and convolves(layer.tap.layer) else 1)
        for layer in group
    )


def _can_vectorize_probes(problem: Problem, batch: Batch, layers: list[Probed]) -> bool:
    def two_probes(batch: Batch) -> Tree:
        def score(factor: Tensor) -> Tensor:
            def call(inputs: Tensor, **options: Tree) -> Tensor:
                z = layers[0].tap.pre_activation(inputs, **options)
                return layers[0].tap.activate(ops.cast(factor, z.dtype) * z)

            with Scope(lambda variable: None):
                predictions = problem.pure.run(batch.x, {layers[0].tap.layer: call})
                return problem.objective.per_example(batch, predictions)

        return ops.vectorized_map(score, ops.ones((2,)))

    return bool(layers) and backend.can_vectorize(two_probes, batch)


def _can_vectorize(problem: Problem, batch: Batch) -> bool:
    def two_candidates(batch: Batch) -> Tree:
        def score(weights: list[Tensor]) -> Tensor:
            with _pass(problem, batch, weights) as predictions:
                return problem.objective.total(batch, predictions)

        weights = backend.read(problem.pure.weights)
        return ops.vectorized_map(score, [ops.stack([weight, weight]) for weight in weights])

    return backend.can_vectorize(two_candidates, batch)


@contextlib.contextmanager
def _pass(problem: Problem, batch: Batch, weights: list[Tensor]) -> Iterator[Tree]:
    values = dict(zip(map(id, problem.pure.weights), weights, strict=True))
    with Scope(lambda variable: values.get(id(variable))):
        yield problem.pure.run(batch.x, {})


def _compiles_slowly(model: keras.Model) -> bool:
    return not backend.on_accelerator() and len(model.network.weights) > _MOST_XLA_VARIABLES


def _convolves(network: keras.Model) -> bool:
    return any(map(convolves, network._flatten_layers()))
