"""What a backend provides: a module of these functions, and a subclass of `Trainer`."""

from collections.abc import Callable
from typing import Protocol

import keras
import numpy as np

from keras_es.backends.graphs import Graph
from keras_es.core.types import State, Tensor, Tree


class Backend(Protocol):
    HAS_GRAPH_MODE: bool  # whether a step still runs as one program without XLA

    def read(self, variables: Tree) -> Tree:
        """The variables' present values, which later assignments do not change."""

    def descend(
        self, optimizer: keras.Optimizer, variables: State, state: State, gradients: list[Tensor]
    ) -> State:
        """The state after one update. The variables keep their values."""

    def gradient(
        self, function: Callable[[list[Tensor]], tuple[Tensor, Tree]], weights: list[Tensor]
    ) -> tuple[list[Tensor], Tree]:
        """The derivative of `function`'s first result, and its second result."""

    def map_rows(self, function: Callable[[Tree], Tree], stack: Tree) -> Tree:
        """The stacked results of `function` on each row in turn. It is traced once."""

    def fused(self, function: Callable[[], Tree]) -> Tree:
        """The result of `function`, by XLA, inside a step that runs in graph mode."""

    def compile_pure(self, function: Callable[..., Tree]) -> Callable[..., Tree]:
        """A function of tensors alone, compiled even inside an eager step."""

    def compile_policy(
        self, function: Callable[[Tree, Tree], Tree], jit_compile: bool | None
    ) -> Callable[[Tree], Callable[[Tree], Tree]]:
        """`function(constants, x)`, in two calls. The second takes and gives NumPy, quickly."""

    def call_on_host(
        self, function: Callable[..., np.ndarray], arguments: Tree, rows: Tensor
    ) -> Tensor:
        """`function` of the arguments as NumPy arrays; it gives a float32 for each of `rows`."""

    def trace(
        self, function: Callable[[list[Tensor]], list[Tensor]], arguments: list[Tensor]
    ) -> Graph: ...

    def exact_matmul(self, a: Tensor, b: Tensor) -> Tensor:
        """By default, a GPU rounds float32 factors to ten bits."""

    def correlate(self, x: Tensor, maps: Tensor, layer: keras.Layer) -> Tensor | None:
        """The sum over examples and places of each of a convolution's patches times `maps` there.

        Channels are last. None where the backend has no operation of its own for that.
        """

    def row_by_row(self, rows: np.ndarray) -> object:
        """Data for `fit` with a `batch_size` of 1, in the form whose epochs start soonest."""

    def current_trace(self) -> object:
        """Something that compares as equal within one trace, and differs in its loops."""

    def lacks_values(self, error: BaseException) -> bool:
        """Whether it says that code has asked a traced tensor for its numbers."""

    def on_accelerator(self) -> bool: ...

    def can_vectorize(self, function: Callable[[Tree], Tree], batch: Tree) -> bool:
        """Whether `function`, which uses `vectorized_map`, traces with no fallback to a loop."""

    def can_use_xla(self, function: Callable[[Tree], Tree], arguments: Tree) -> bool:
        """Whether XLA compiles `function`, and once for any values of the arguments."""
