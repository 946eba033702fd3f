"""The automatic choices of XLA, chunk size, probes and a policy's sigma: fixed rules on shapes."""

import contextlib
import itertools
import math
from collections.abc import Iterator

import keras
import numpy as np
from keras import ops

from keras_es.backends import backend
from keras_es.core.population import Sampling
from keras_es.core.seams import Stage
from keras_es.core.types import Batch, Tensor, Tree
from keras_es.fitness.layers import Plan
from keras_es.fitness.minibatch import Problem
from keras_es.fitness.scorer import Scorer
from keras_es.strategies import Layerwise
from keras_es.taps.passes import Scope
from keras_es.taps.rule_survey import Probed, RuleSurvey
from keras_es.taps.tap import KernelTap

# How many numbers one chunk may hold. On a CPU, a chunk that outgrows the cache only gets slower.
_CPU_BUDGET = 2**21
_ACCELERATOR_BUDGET = 2**27

_POLICY_SHARE = 0.6

# Each stage of `Layerwise` traces and runs all that follows it, so deep networks share stages.
_MOST_STAGES = 6
_MOST_PROBES = 32
_PASSES_PER_STAGE = 2.0  # what its probes may cost, in forward passes
_OVERHEAD = 4000  # what a step costs for each example whatever its size, in `Watcher.work`


def prefers_xla(model: keras.Model) -> bool:
    """XLA wins everywhere but on a CPU's convolutions, where TensorFlow's own kernels do."""
    if not backend.HAS_GRAPH_MODE:
        return True
    return not model._calls_host and (backend.on_accelerator() or not _convolves(model))


def can_use_xla(problem: Problem, batch: Batch, reward: Scorer | None) -> bool:
    """False where a layer, the objective or a metric does something that XLA cannot."""

    def clean_pass(batch: Batch) -> Tree:
        with _pass(problem, batch, backend.read(problem.pure.weights)) as predictions:
            rewards = (
                [] if reward is None else [reward.value(batch.y, predictions, batch.sample_weight)]
            )
            metrics = problem.update_metrics(batch, predictions)
            return problem.objective.total(batch, predictions), rewards, metrics

    return backend.can_use_xla(clean_pass, batch)


def chunk_size(
    model: keras.Model,
    problem: Problem,
    batch: Batch,
    sampling: Sampling,
    factorable: frozenset[int],
) -> int:
    """As many candidates as fit the budget, and at least those along one direction."""
    signs = len(sampling.signs)
    # A CPU has no fast convolution with a kernel for each candidate.
    if model.run_eagerly or (_convolves(model) and not backend.on_accelerator()):
        return signs
    noise = sum(
        sampling.rank * sum(weight.shape)
        if sampling.rank and index in factorable
        else math.prod(weight.shape)
        for index, weight in enumerate(problem.pure.weights)
    )
    per_direction = noise + signs * (noise + problem.survey.activations)
    budget = _ACCELERATOR_BUDGET if backend.on_accelerator() else _CPU_BUDGET
    directions = min(budget // per_direction, sampling.directions)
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
    model: keras.Model, problem: Problem, batch: Batch, survey: RuleSurvey, strategy: Layerwise
) -> Plan:
    """Consecutive layers in even groups. The last is alone, since it is nearly free to rerun."""
    count = len(survey.layers)
    groups = min(count, _MOST_STAGES) - 1
    edges = [*np.linspace(0, count - 1, groups + 1).round().astype(int).tolist(), count]
    planned = []
    for start, end in itertools.pairwise(edges if count else []):
        layers = survey.layers[start:end]
        dimensions = sum(layer.dimensions for layer in layers)
        probes = int(strategy.probes or _probes(layers, dimensions, survey.work))
        planned.append(Stage(range(start, end), probes, max(0.0, 1 - probes / dimensions)))
    several = [survey.layers[stage.rules[0]] for stage in planned if stage.probes > 1]
    vectorized = not model.run_eagerly and _can_vectorize_probes(problem, batch, several[:1])
    return Plan(survey, planned, vectorized)


def _probes(layers: list[Probed], dimensions: int, work: float) -> int:
    """A power of two that fits the stage's budget, and no more than make the estimate exact."""
    own = sum(layer.work for layer in layers if isinstance(layer.tap, KernelTap))
    affordable = _PASSES_PER_STAGE * (work + _OVERHEAD) / (2 * layers[0].work_after + own)
    return min(
        1 << (max(int(affordable), 1).bit_length() - 1),
        1 << (dimensions - 1).bit_length(),
        _MOST_PROBES,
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


def _convolves(network: keras.Model) -> bool:
    # Every convolution in Keras has this attribute, and there is no public base class.
    return any(hasattr(layer, "kernel_size") for layer in network._flatten_layers())
