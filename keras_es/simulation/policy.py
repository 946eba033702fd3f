"""The network as a quick function of NumPy arrays, on given weights."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import keras
import numpy as np
from keras import ops

from keras_es.backends import backend
from keras_es.core import trees
from keras_es.core.types import Tensor, Tree
from keras_es.taps.passes import Scope, call_network


class Compiling(NamedTuple):
    """What `compile` was told. A `jit_compile` of None means XLA where that can run."""

    run_eagerly: bool
    jit_compile: bool | None


class Policies:
    def __init__(self, network: keras.Model, compiling: Compiling) -> None:
        self._network = network
        compiler: Callable[..., Tree] = _eagerly
        if not compiling.run_eagerly:
            compiler = functools.partial(backend.compile_policy, jit_compile=compiling.jit_compile)
        self._single, self._stacked = compiler(self._run), compiler(self._run_stacked)

    def single(self, weights: list[np.ndarray]) -> Callable[[Tree], Tree]:
        """From a batch of inputs to outputs."""
        return self._single(weights)

    def stacked(
        self, weights: list[np.ndarray], stacks: dict[int, np.ndarray]
    ) -> Callable[[np.ndarray], np.ndarray]:
        """From a batch of inputs for each candidate to their outputs, in one call."""
        if not stacks:
            policy = self.single(weights)
            return lambda x: policy(x[0])[None]
        shared = {index: weight for index, weight in enumerate(weights) if index not in stacks}
        return self._stacked((shared, stacks))

    def _run(self, weights: list[Tensor], x: Tree) -> Tree:
        values = dict(zip(map(id, self._network.weights), weights, strict=True))
        with Scope(lambda variable: values.get(id(variable))):
            return call_network(self._network, x, training=False)

    def _run_stacked(self, weights: Tree, x: Tensor) -> Tensor:
        shared, stacks = weights

        def one(row: Tree) -> Tensor:
            merged = {**shared, **row[0]}
            return self._run([merged[index] for index in sorted(merged)], row[1])

        return ops.vectorized_map(one, (stacks, x))


def _eagerly(function: Callable[[Tree, Tree], Tree]) -> Callable[[Tree], Callable[[Tree], Tree]]:
    return lambda weights: lambda x: trees.to_numpy(function(*trees.to_tensors((weights, x))))
