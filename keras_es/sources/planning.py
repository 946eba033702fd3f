"""The automatic choices of XLA, population and chunk size: fixed rules on shapes and memory."""

import contextlib
import math

import keras
from keras import ops

from keras_es.backends import backend
from keras_es.core import Batch, Tree, compat, trees
from keras_es.core.compat import Scope
from keras_es.graph.network import PureNetwork
from keras_es.objectives.base_scorer import Scorer
from keras_es.rules.conv import convolves
from keras_es.sampling import noise
from keras_es.sampling.candidates import Layout, NoiseSpec
from keras_es.sources import Choices, Compiled, Request, Source
from keras_es.sources.footprint import Footprint
from keras_es.sources.passes import Problem

# How many numbers one chunk may hold. On a CPU, a chunk that outgrows the cache only gets slower.
_CPU_CHUNK = 2**21
_ACCELERATOR_CHUNK = 2**27
_AFFORDABLE_CHUNKS = 2  # take about as long as all that a step does besides

# On a CPU, XLA compiles a step for three times as long as graph mode takes to start. Beyond this
# many variables, as in a transformer of five blocks, that comes to most of a minute.
_MOST_XLA_VARIABLES = 100
# A run of this many steps, or one whose candidates hold this many numbers in all, loses about as
# much time in graph mode as XLA takes to compile a small network.
_STEPS_FOR_XLA = 2000
_NUMBERS_FOR_XLA = 2**33
_LOOP_SLOWDOWN = 4  # graph mode loses that time so many times sooner in a network with an RNN

# Beyond this many weights, memory counts for more than the time that it takes to save it.
_LARGE = 2**23
_ANALYSED_EXAMPLES = 3  # of a large network

_POPULATION = 128
_POPULATION_OF_CONVOLUTIONS = 32  # on a CPU
_POPULATION_OF_LARGE_NETWORKS = 16
_POLICY_SHARE = 0.6  # a policy's sigma, over the size of a new kernel's weights


def is_large(network: keras.Model) -> bool:
    """Whether it has so many weights, frozen ones included, that memory comes before speed."""
    return sum(math.prod(weight.shape) for weight in network.weights) > _LARGE


def choose_batch_to_analyse(compiled: Compiled, pure: PureNetwork, batch: Batch) -> Batch:
    """The analysis keeps every layer's output, so a large network gets only a few examples."""
    if not is_large(pure.network):
        return batch
    small_batch = try_few_examples(compiled, pure, batch)
    return batch if small_batch is None else small_batch


def try_few_examples(compiled: Compiled, pure: PureNetwork, batch: Batch) -> Batch | None:
    """A few of the batch's examples; None if it has no rows, or the model does not take so few."""
    leaves = [leaf for leaf in keras.tree.flatten(batch) if leaf is not None]
    if not all(trees.is_dense(leaf) and leaf.shape[:1] == (batch.size,) for leaf in leaves):
        return None
    examples = min(int(batch.size), _ANALYSED_EXAMPLES)
    small_batch = trees.take(batch, ops.arange(examples, dtype="int32"))
    # A layer or the loss may take only one size of batch. Any other error comes again on the whole.
    with contextlib.suppress(Exception), Scope():
        compiled.update_metrics(small_batch, pure.run(small_batch.x, {}))
        return small_batch
    return None


def prefers_xla(network: keras.Model, request: Request) -> bool:
    """Whether XLA should be faster than graph mode.

    On a CPU it is not for convolutions, for large transformers and for what it compiles slowly.
    """
    if not backend.HAS_GRAPH_MODE:
        return True
    is_slow = _convolves_slowly(network) or _attends_slowly(network) or _compiles_slowly(network)
    return not (is_slow or request.calls_host)


def settle_xla(compiled: Compiled, request: Request, choices: Choices) -> bool | None:
    """Whether to use XLA. Returns None where XLA is wanted, but has yet to show that it can run."""
    if compiled.run_eagerly:
        return False
    if compiled.jit_compile is not None:
        return compiled.jit_compile
    if choices.jit_compile is not None:
        return choices.jit_compile
    if compiled.supports_xla and prefers_xla(compiled.network, request):
        return None
    return False


def count_steps_for_xla(compiled: Compiled, footprint: Footprint, spec: NoiseSpec | None) -> int:
    """How many steps a run must have for XLA to repay its wait; 0 where it is used at once.

    On a CPU, graph mode starts many seconds sooner, and XLA saves only a part of each step.
    """
    if not backend.HAS_GRAPH_MODE or backend.on_accelerator() or compiled.devices(False).count > 1:
        return 0
    directions = spec.directions if spec else 1
    numbers_per_step = footprint.per_direction * directions
    steps = _STEPS_FOR_XLA
    if any(isinstance(layer, keras.layers.RNN) for layer in compat.layers_of(compiled.network)):
        steps //= _LOOP_SLOWDOWN
    return min(steps, _NUMBERS_FOR_XLA // numbers_per_step)


def may_fuse(source: Source, layout: Layout) -> bool:
    """Whether a step that stays in graph mode is free to compile some of its parts with XLA.

    XLA is still far faster on a part of the step that runs no convolution.
    """
    compiled = source.compiled
    if compiled.run_eagerly or source.request.calls_host or layout.devices.count != 1:
        return False
    is_our_choice = compiled.jit_compile is None
    return is_our_choice and source.choices.jit_compile is False


def can_fuse_stages(compiled: Compiled, problem: Problem, batch: Batch) -> bool:
    """Whether XLA can compile passes of this network, and is not slow on them."""
    if not compiled.supports_xla:  # as after `enable_op_determinism`
        return False
    if _compiles_slowly(compiled.network) or _attends_slowly(compiled.network):
        return False
    return can_use_xla(problem, batch, None)


def can_use_xla(problem: Problem, batch: Batch, reward: Scorer | None) -> bool:
    """False where a layer, the objective or a metric does what XLA cannot compile once for all."""
    pure = problem.pure

    def run_clean_pass(arguments: Tree) -> Tree:
        batch, weights, buffers, key = arguments
        with pure.scope(weights, buffers, pure.random_state(key)):
            predictions = pure.run(batch.x, {})
            results = []
            if reward is not None:
                results.append(reward.value(batch.y, predictions, batch.sample_weight))
            results.append(problem.update_metrics(batch, predictions))
            results.append(problem.objective.total(batch, predictions))
            return results

    weights, buffers = backend.read([pure.weights, pure.buffers])
    return backend.can_use_xla(run_clean_pass, (batch, weights, buffers, noise.key_of(0)))


def runs_singly(network: keras.Model) -> bool:
    """Whether each further pair of candidates takes as long as the first."""
    return _convolves_slowly(network) or is_large(network)


def choose_population_size(network: keras.Model) -> int:
    """The default number of candidates. Where pairs run one at a time, few use the time best."""
    if is_large(network):
        return _POPULATION_OF_LARGE_NETWORKS
    if _convolves_slowly(network):
        return _POPULATION_OF_CONVOLUTIONS
    return _POPULATION


def fits_one_chunk(footprint: Footprint, spec: NoiseSpec) -> bool:
    """Whether a CPU runs all of these candidates side by side."""
    return footprint.per_direction * spec.directions <= _CPU_CHUNK


def count_affordable_directions(footprint: Footprint) -> int:
    """How many directions a step has time for: a power of two, and at least 1."""
    chunk = _ACCELERATOR_CHUNK if backend.on_accelerator() else _CPU_CHUNK
    directions = max(_AFFORDABLE_CHUNKS * chunk // footprint.per_direction, 1)
    return 1 << (directions.bit_length() - 1)


def choose_chunk_size(
    compiled: Compiled, problem: Problem, footprint: Footprint, spec: NoiseSpec, budget: int | None
) -> int:
    """How many candidates run side by side.

    A user's budget replaces the default on an accelerator. On a CPU it can only lower it.
    """
    # A function in NumPy is to get all candidates at once.
    wants_wide_chunks = backend.on_accelerator() or problem.calls_host
    numbers = _ACCELERATOR_CHUNK if wants_wide_chunks else _CPU_CHUNK
    directions = numbers // footprint.per_direction
    if budget is not None and backend.on_accelerator():
        directions = footprint.directions_within(budget)
    elif budget is not None:
        directions = min(footprint.directions_within(budget), directions)
    if compiled.run_eagerly or (_convolves_slowly(compiled.network) and not wants_wide_chunks):
        directions = 1
    directions = max(min(directions, spec.directions), 1)
    return len(spec.signs) * directions


def choose_policy_sigma(weights: list[keras.Variable]) -> float:
    """A policy's default sigma: a share of the size of new kernels, by Glorot's rule.

    A policy's return is often flat until it acts quite differently, so the share is large.
    """
    shapes = [tuple(weight.shape) for weight in weights if len(weight.shape) > 1]
    if not shapes:
        return 0.1
    summed_variance = sum(2 * shape[-1] * shape[-2] / (shape[-1] + shape[-2]) for shape in shapes)
    kernel_weights = sum(math.prod(shape) for shape in shapes)
    sigma = _POLICY_SHARE * math.sqrt(summed_variance / kernel_weights)
    return float(f"{sigma:.2g}")


def _compiles_slowly(network: keras.Model) -> bool:
    return not backend.on_accelerator() and len(network.weights) > _MOST_XLA_VARIABLES


def _attends_slowly(network: keras.Model) -> bool:
    """On a CPU, XLA takes about twice the time and the memory for a large transformer."""
    layers = compat.layers_of(network)
    attends = any(isinstance(layer, keras.layers.EinsumDense) for layer in layers)
    return not backend.on_accelerator() and attends and is_large(network)


def _convolves_slowly(network: keras.Model) -> bool:
    """A CPU has no fast convolution under XLA, nor with a kernel for each candidate."""
    if backend.on_accelerator():
        return False
    return any(convolves(layer) for layer in compat.layers_of(network))
