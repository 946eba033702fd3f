"""The network as a quick function of NumPy arrays, on given weights."""

import functools
import itertools
from collections.abc import Callable
from typing import NamedTuple

import keras
import numpy as np
from keras import ops

from keras_es.backends import backend
from keras_es.core import trees
from keras_es.core.shortcuts import agrees
from keras_es.core.types import Tensor, Tree
from keras_es.evaluators.simulation.layers import check_assignments
from keras_es.evaluators.simulation.perceptron import Perceptron
from keras_es.evaluators.simulation.recurrence import Recurrence
from keras_es.network.passes import Scope

_ROUNDING = 2e-5  # of float32, over a few layers


class Compiling(NamedTuple):
    """What `compile` was told. A `jit_compile` of None means XLA where that can run."""

    run_eagerly: bool
    jit_compile: bool | None


class Policies:
    def __init__(
        self,
        network: keras.Model,
        compiling: Compiling,
        prepare: Callable[[Tree], Tree] = lambda x: x,
    ) -> None:
        """`prepare` turns what a policy is given into the network's inputs."""
        self._network, self._prepare, self._recurrence = network, prepare, Recurrence(network)
        self._seeds: list[int] | None = None  # as `check_assignments` gives them
        compiler: Callable[..., Tree] = _eagerly
        if not compiling.run_eagerly:
            compiler = functools.partial(backend.compile_policy, jit_compile=compiling.jit_compile)
        self._single, self._stacked = compiler(self._run), compiler(self._run_stacked)
        self._needs_backend = compiling.run_eagerly

    def single(self, weights: list[np.ndarray], seed: int) -> Callable[[Tree], Tree]:
        """From a batch of inputs to outputs. `seed` is for layers that are random in inference."""
        policy, calls = self._single(weights), itertools.count()
        return lambda x: policy((x, self._draw(x, seed, next(calls)), []))[0]

    def stacked(
        self, weights: list[np.ndarray], stacks: dict[int, np.ndarray], seed: int, width: int
    ) -> Callable[[np.ndarray], Tree]:
        """From `width` inputs for each candidate to their outputs, in one call.

        Each is an episode's, and recurrent layers carry their state from call to call.
        """
        if self._perceptron:
            return self._perceptron.bound([stacks.get(i, w) for i, w in enumerate(weights)])
        states, calls = self._recurrence.first_states(width), itertools.count()
        if stacks:
            count = len(next(iter(stacks.values())))
            states = keras.tree.map_structure(lambda one: np.stack([one] * count), states)
            shared = {index: weight for index, weight in enumerate(weights) if index not in stacks}
            policy = self._stacked((shared, stacks))
        else:
            policy = self._single(weights)

        def call(x: np.ndarray) -> Tree:
            nonlocal states
            seeds = self._draw(x[0], seed, next(calls))
            outputs, states = policy((x if stacks else x[0], seeds, states))
            return outputs

        return call

    @functools.cached_property
    def _perceptron(self) -> Perceptron | None:
        """It is tried on random weights and inputs, so that every worker decides alike."""
        network, rng = self._network, np.random.default_rng(0)
        if self._needs_backend or (perceptron := Perceptron.of(network)) is None:
            return None
        shapes = [
            (4, *(side or 1 for side in network.input_shape[1:])),
            *(w.shape for w in network.weights),
        ]
        x, *weights = (rng.standard_normal(shape, "float32") for shape in shapes)
        weights = [weight / np.float32(np.sqrt(len(weight))) for weight in weights]
        with keras.device("cpu:0"):
            plain = self._run(trees.to_tensors(weights), (ops.array(x), [], []))[0]
        is_alike = agrees(lambda: perceptron.bound(weights)(x[None])[0], plain, _ROUNDING)
        return perceptron if is_alike else None

    def _draw(self, x: Tree, seed: int, call: int) -> list[np.ndarray]:
        """A state for each seed that the network uses. The first call checks its layers."""
        if self._seeds is None:
            inputs = self._prepare(trees.to_tensors(x))
            states = self._recurrence.first_states(len(x)) if self._recurrence.layers else []
            run = functools.partial(self._recurrence.call, inputs, states)
            self._seeds = check_assignments(self._network, run)
        if not self._seeds:
            return []
        rng = np.random.default_rng([seed, call])
        return list(rng.integers(2**30, size=(len(self._seeds), 2), dtype="int32"))

    def _run(self, weights: list[Tensor], inputs: Tree) -> Tree:
        values = dict(zip(map(id, self._network.weights), weights, strict=True))
        x, drawn, states = inputs
        seeds = dict(zip(self._seeds or (), drawn, strict=True))

        def lookup(variable: keras.Variable) -> Tensor | None:
            if id(variable) in seeds:
                return ops.cast(seeds[id(variable)], variable.dtype)
            return values.get(id(variable))

        with Scope(lookup):
            return self._recurrence.call(self._prepare(x), states)

    def _run_stacked(self, weights: Tree, inputs: Tree) -> Tree:
        (shared, stacks), (x, seeds, states) = weights, inputs

        def one(row: Tree) -> Tree:
            merged = {**shared, **row[0]}
            return self._run([merged[index] for index in sorted(merged)], (row[1], seeds, row[2]))

        return ops.vectorized_map(one, (stacks, x, states))


def _eagerly(function: Callable[[Tree, Tree], Tree]) -> Callable[[Tree], Callable[[Tree], Tree]]:
    return lambda weights: lambda x: trees.to_numpy(function(*trees.to_tensors((weights, x))))
