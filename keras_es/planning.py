"""The automatic choices of XLA and of chunk size: fixed rules on layers, shapes and device."""

import contextlib
import math
from collections.abc import Iterator

import keras
from keras import ops

from keras_es.backends import backend
from keras_es.core.population import Sampling
from keras_es.core.types import Batch, Tensor, Tree
from keras_es.fitness.minibatch import Problem
from keras_es.taps.passes import Scope

# How many numbers one chunk may hold. On a CPU, a chunk that outgrows the cache only gets slower.
_CPU_BUDGET = 2**21
_ACCELERATOR_BUDGET = 2**27


def prefers_xla(model: keras.Model) -> bool:
    """XLA wins everywhere but on a CPU's convolutions, where TensorFlow's own kernels do."""
    if not backend.HAS_GRAPH_MODE:
        return True
    return not model._calls_host and (backend.on_accelerator() or not _convolves(model))


def can_use_xla(problem: Problem, batch: Batch) -> bool:
    """False where a layer, the objective or a metric does something that XLA cannot."""

    def clean_pass(batch: Batch) -> Tree:
        with _pass(problem, batch, backend.read(problem.pure.weights)) as predictions:
            return problem.objective.total(batch, predictions), problem.update_metrics(
                batch, predictions
            )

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
