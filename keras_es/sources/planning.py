"""The automatic choices of XLA, population and chunk size: fixed rules on shapes and memory."""

import contextlib
import math
from typing import NamedTuple

import keras
import numpy as np
from keras import ops

from keras_es.backends import backend
from keras_es.core import Batch, Tree, compat, trees
from keras_es.core.compat import Scope
from keras_es.graph.network import PureNetwork
from keras_es.objectives.scorers import Scorer
from keras_es.rules.conv import convolves
from keras_es.sampling import noise
from keras_es.sampling.candidates import Layout, NoiseSpec
from keras_es.sources import Choices, Compiled, Request, Source
from keras_es.sources.passes import Problem


class Footprint(NamedTuple):
    """Counts of numbers, on one device."""

    state: int  # of one walker
    walkers: int  # the further states that a swarm keeps
    activations: int  # of one pass over the batch
    noise: int  # along one direction
    signs: int
    frozen: int = 0  # in bytes, since they may be quantised

    @property
    def direction(self) -> int:
        """Its noise, and the weights and passes of its candidates."""
        return self.noise + self.signs * (self.noise + self.activations)

    def size(self, directions: int) -> int:
        """In bytes, with this many directions or probes side by side."""
        numbers = self.state * (1 + self.walkers) + self.activations + directions * self.direction
        return self.frozen + numbers * np.dtype(keras.config.floatx()).itemsize

    def directions_within(self, budget: int) -> int:
        return (budget - self.size(0)) // (self.size(1) - self.size(0))

    def check(self, budget: int, directions: int) -> None:
        """Refuse a step that does not fit, naming the largest part that the user can lower."""
        if self.size(directions) <= budget:
            return
        parts = {
            "Lower the `batch_size`": (1 + self.signs) * self.activations,
            "Lower the swarm's `walkers` or `memory`": self.state * self.walkers,
            "Set `noise_rank` for wide Dense layers": (1 + self.signs) * self.noise,
            "Use a smaller network or an optimizer with fewer slots, such as SGD": self.state,
        }
        advice = max(parts, key=parts.__getitem__)
        if (fitting := self.directions_within(budget)) > 0:
            advice = f"Lower `chunk_size` to {fitting * self.signs}"
        raise ValueError(
            f"A step needs about {self.size(directions):,} bytes, which is more than "
            f"`memory_budget`. {advice}, or raise the budget. Received: memory_budget={budget:,}"
        )


# How many numbers one chunk may hold. On a CPU, a chunk that outgrows the cache only gets slower.
_CPU_CHUNK = 2**21
_ACCELERATOR_CHUNK = 2**27

# On a CPU, XLA compiles a step for three times as long as graph mode takes to start. Beyond this
# many variables, as in a transformer of five blocks, that comes to most of a minute.
_MOST_XLA_VARIABLES = 100
# Either of these takes about as much longer in graph mode as XLA takes to compile a small network.
_STEPS_FOR_XLA, _NUMBERS_FOR_XLA = 1000, 2**33

# Beyond this many weights, memory counts for more than the time that it takes to save it.
_LARGE = 2**23
_ANALYSED_EXAMPLES = 3  # of a large network

_POPULATIONS = (32, 64, 128)
_LEAST_POPULATION = 16  # of a large network
_POLICY_SHARE = 0.6

MOST_FITTED_OUTPUTS = 32


def is_large(network: keras.Model) -> bool:
    return sum(math.prod(weight.shape) for weight in network.weights) > _LARGE


def batch_to_analyse(compiled: Compiled, pure: PureNetwork, batch: Batch) -> Batch:
    """The analysis keeps every layer's output, so a large network gets only a few examples."""
    leaves = [leaf for leaf in keras.tree.flatten(batch) if leaf is not None]
    has_rows = all(trees.is_dense(leaf) and leaf.shape[:1] == (batch.size,) for leaf in leaves)
    if not (is_large(pure.network) and has_rows):
        return batch
    few = trees.take(batch, ops.arange(min(int(batch.size), _ANALYSED_EXAMPLES), dtype="int32"))
    # A layer or the loss may take only one size of batch. Any other error comes again on that.
    with contextlib.suppress(Exception), Scope():
        compiled.update_metrics(few, pure.run(few.x, {}))
        return few
    return batch


def prefers_xla(network: keras.Model, request: Request) -> bool:
    """XLA wins but on a CPU, for convolutions, large transformers and what it compiles slowly."""
    if not backend.HAS_GRAPH_MODE:
        return True
    is_slow = _convolves_slowly(network) or _attends_slowly(network) or _compiles_slowly(network)
    return not (is_slow or request.calls_host)


def settled_xla(compiled: Compiled, request: Request, choices: Choices) -> bool | None:
    """None where XLA is wanted, if it can run."""
    for settled in (False if compiled.run_eagerly else compiled.jit_compile, choices.jit_compile):
        if settled is not None:
            return settled
    return None if compiled.supports_xla and prefers_xla(compiled.network, request) else False


def steps_for_xla(compiled: Compiled, size: Footprint, spec: NoiseSpec | None) -> int:
    """On a CPU, graph mode starts many seconds sooner, and XLA saves only a part of each step."""
    if not backend.HAS_GRAPH_MODE or backend.on_accelerator() or compiled.devices(False).count > 1:
        return 0
    return min(
        _STEPS_FOR_XLA, _NUMBERS_FOR_XLA // (size.direction * (spec.directions if spec else 1))
    )


def may_fuse(source: Source, layout: Layout) -> bool:
    """In graph mode, XLA is still far faster on a part of the step that runs no convolution."""
    compiled = source.compiled
    is_open = compiled.jit_compile is None and layout.devices.count == 1
    stays_without = source.choices.jit_compile is False
    return is_open and stays_without and not (compiled.run_eagerly or source.request.calls_host)


def can_fuse_stages(compiled: Compiled, problem: Problem, batch: Batch) -> bool:
    return (
        compiled.supports_xla  # not after `enable_op_determinism`
        and not (_compiles_slowly(compiled.network) or _attends_slowly(compiled.network))
        and can_use_xla(problem, batch, None)
    )


def can_use_xla(problem: Problem, batch: Batch, reward: Scorer | None) -> bool:
    """False where a layer, the objective or a metric does what XLA cannot compile once for all."""
    pure = problem.pure

    def clean_pass(changing: Tree) -> Tree:
        batch, weights, buffers, key = changing
        with pure.scope(weights, buffers, pure.random_state(key)):
            predictions = pure.run(batch.x, {})
            rewards = (
                [] if reward is None else [reward.value(batch.y, predictions, batch.sample_weight)]
            )
            metrics = problem.update_metrics(batch, predictions)
            return problem.objective.total(batch, predictions), rewards, metrics

    weights, buffers = backend.read([pure.weights, pure.buffers])
    return backend.can_use_xla(clean_pass, (batch, weights, buffers, noise.key_of(0)))


def runs_singly(network: keras.Model) -> bool:
    """Whether each further pair of candidates takes as long as the first."""
    return _convolves_slowly(network) or is_large(network)


def population_size(network: keras.Model, predictions: Tree) -> int:
    """Where candidates run one pair at a time, few serve best for their time.

    There are still enough to fit the last layer, if the usual number could.
    """
    if not runs_singly(network):
        return _POPULATIONS[-1]
    sizes = (_LEAST_POPULATION, *_POPULATIONS) if is_large(network) else _POPULATIONS
    units = math.prod(keras.tree.flatten(predictions)[0].shape[1:])
    enough = (size for size in sizes if can_fit_outputs(units, size // 2))
    return next(enough, sizes[0])


def can_fit_outputs(units: int, pairs: int) -> bool:
    """Whether least squares can tell each example's slope along the last layer's units."""
    return units <= MOST_FITTED_OUTPUTS and pairs >= 1.25 * units + 3


def chunk_size(
    compiled: Compiled, problem: Problem, size: Footprint, spec: NoiseSpec, budget: int | None
) -> int:
    """A user's budget replaces the default on an accelerator. On a CPU it can only lower it."""
    is_wide = backend.on_accelerator() or problem.calls_host  # which is to get all at once
    most = (_ACCELERATOR_CHUNK if is_wide else _CPU_CHUNK) // size.direction
    if budget is not None:
        allowed = size.directions_within(budget)
        most = allowed if backend.on_accelerator() else min(allowed, most)
    if compiled.run_eagerly or (_convolves_slowly(compiled.network) and not is_wide):
        most = 1
    return len(spec.signs) * max(min(most, spec.directions), 1)


def policy_sigma(weights: list[keras.Variable]) -> float:
    """A share of the size that new kernels of these shapes have, by Glorot's rule.

    A policy's return is often flat until it acts quite differently, so the share is large.
    """
    shapes = [tuple(weight.shape) for weight in weights if len(weight.shape) > 1]
    if not shapes:
        return 0.1
    variances = [2 * shape[-1] * shape[-2] / (shape[-1] + shape[-2]) for shape in shapes]
    return float(f"{_POLICY_SHARE * math.sqrt(sum(variances) / sum(map(math.prod, shapes))):.2g}")


def _compiles_slowly(network: keras.Model) -> bool:
    return not backend.on_accelerator() and len(network.weights) > _MOST_XLA_VARIABLES


def _attends_slowly(network: keras.Model) -> bool:
    """On a CPU, XLA takes about twice the time and the memory for a large transformer."""
    attends = any(isinstance(one, keras.layers.EinsumDense) for one in compat.layers_of(network))
    return not backend.on_accelerator() and attends and is_large(network)


def _convolves_slowly(network: keras.Model) -> bool:
    """A CPU has no fast convolution under XLA, nor with a kernel for each candidate."""
    return not backend.on_accelerator() and any(map(convolves, compat.layers_of(network)))
