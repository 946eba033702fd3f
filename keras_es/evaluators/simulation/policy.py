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
from keras_es.core.compat import call_network
from keras_es.core.types import Tensor, Tree
from keras_es.evaluators.simulation.layers import check_assignments
from keras_es.network.passes import Scope


class Compiling(NamedTuple):
    """What `compile` was told. A `jit_compile` of None means XLA where that can run."""

    run_eagerly: bool
    jit_compile: bool | None


class Policies:
    def __init__(self, network: keras.Model, compiling: Compiling) -> None:
        self._network = network
        self._seeds: list[int] | None = None  # as `check_assignments` gives them
        compiler: Callable[..., Tree] = _eagerly
        if not compiling.run_eagerly:
            compiler = functools.partial(backend.compile_policy, jit_compile=compiling.jit_compile)
        self._single, self._stacked = compiler(self._run), compiler(self._run_stacked)

    def single(self, weights: list[np.ndarray], seed: int) -> Callable[[Tree], Tree]:
        """From a batch of inputs to outputs. `seed` is for layers that are random in inference."""
        policy, calls = self._single(weights), itertools.count()
        return lambda x: policy((x, self._draw(x, seed, next(calls))))

    def stacked(
        self, weights: list[np.ndarray], stacks: dict[int, np.ndarray], seed: int
    ) -> Callable[[np.ndarray], np.ndarray]:
        """From a batch of inputs for each candidate to their outputs, in one call."""
        if not stacks:
            alone = self.single(weights, seed)
            return lambda x: alone(x[0])[None]
        shared = {index: weight for index, weight in enumerate(weights) if index not in stacks}
        policy, calls = self._stacked((shared, stacks)), itertools.count()
        return lambda x: policy((x, self._draw(x[0], seed, next(calls))))

    def _draw(self, x: Tree, seed: int, call: int) -> list[np.ndarray]:
        """A state for each seed that the network uses. The first call checks its layers."""
        if self._seeds is None:
            self._seeds = check_assignments(self._network, trees.to_tensors(x))
        if not self._seeds:
            return []
        rng = np.random.default_rng([seed, call])
        return list(rng.integers(2**30, size=(len(self._seeds), 2), dtype="int32"))

    def _run(self, weights: list[Tensor], inputs: Tree) -> Tree:
        values = dict(zip(map(id, self._network.weights), weights, strict=True))
        x, states = inputs[0], dict(zip(self._seeds or (), inputs[1], strict=True))

        def lookup(variable: keras.Variable) -> Tensor | None:
            if id(variable) in states:
                return ops.cast(states[id(variable)], variable.dtype)
            return values.get(id(variable))

        with Scope(lookup):
            return call_network(self._network, x, training=False)

    def _run_stacked(self, weights: Tree, inputs: Tree) -> Tensor:
        (shared, stacks), (x, states) = weights, inputs

        def one(row: Tree) -> Tensor:
            merged = {**shared, **row[0]}
            return self._run([merged[index] for index in sorted(merged)], (row[1], states))

        return ops.vectorized_map(one, (stacks, x))


def _eagerly(function: Callable[[Tree, Tree], Tree]) -> Callable[[Tree], Callable[[Tree], Tree]]:
    return lambda weights: lambda x: trees.to_numpy(function(*trees.to_tensors((weights, x))))
