"""The functions that each backend provides, in its module `functions`.

A stack is a tree of tensors that share a first axis, of rows.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple, Protocol

import keras
import numpy as np

from keras_es.backends.paths import Paths
from keras_es.core import State, Tensor, Tree, compat


class GraphOperation(NamedTuple):
    """One operation of a `Graph`."""

    reads: Sequence[Hashable]  # the names of the values that it takes
    writes: Sequence[Hashable]  # the names of the values that it gives


class Graph(NamedTuple):
    """A traced function. Its values go by names that the backend chooses."""

    inputs: Sequence[Hashable]  # the names of the function's arguments
    operations: Sequence[GraphOperation]  # in an order in which they can run
    outputs: Sequence[Hashable]  # the names of the function's results

    def dependencies(self) -> list[set[int]]:
        """List, for each output, the indices of the inputs that it is computed from."""
        sources_by_name = {name: {index} for index, name in enumerate(self.inputs)}
        for operation in self.operations:
            sources: set[int] = set()
            for name in operation.reads:
                sources.update(sources_by_name.get(name, ()))
            for name in operation.writes:
                sources_by_name[name] = sources
        return [sources_by_name.get(name, set()) for name in self.outputs]


class Backend(Protocol):
    """What `keras.ops` lacks, or does differently on TensorFlow and JAX."""

    HAS_GRAPH_MODE: bool  # whether a step still runs as one program without XLA
    WITHOUT_TF32: str  # the line of code by which a user turns TF32 off, for messages

    # Variables and derivatives.

    def read(self, variables: Tree) -> Tree:
        """Return the variables' present values, which later assignments do not change."""

    def descend(
        self, optimizer: keras.Optimizer, variables: State, state: State, gradients: list[Tensor]
    ) -> State:
        """Return `state` after one update by the optimizer. `variables` keep their values."""

    def gradient(
        self, function: Callable[[list[Tensor]], tuple[Tensor, Tree]], weights: list[Tensor]
    ) -> tuple[list[Tensor], Tree]:
        """Differentiate `function(weights)`, which returns a scalar and an auxiliary tree.

        Return the scalar's gradient for each weight, and the auxiliary tree.
        """

    # Loops.

    def map_rows(self, function: Callable[[Tree], Tree], stack: Tree) -> Tree:
        """Call `function` on each row in turn, and stack the results. It is traced once."""

    def vectorized_map(self, function: Callable[[Tree], Tree], stack: Tree) -> Tree:
        """Call `function` on all rows side by side, and stack the results.

        A function that cannot be vectorised falls back on `map_rows`.
        """

    def loop(
        self, start: int, stop: int, body: Callable[[Tensor, Tree], Tree], first: Tree
    ) -> Tree:
        """Run `value = body(index, value)` from `first`, as `keras.ops.fori_loop` does.

        No turn begins before the previous one has freed its memory.
        """

    # Compiling and tracing.

    def fused(self, function: Callable[[], Tree]) -> Tree:
        """Return `function()`, compiled by XLA even inside a step that runs in graph mode."""

    def compile_pure(self, function: Callable[..., Tree]) -> Callable[..., Tree]:
        """Compile a function of tensors alone. It runs compiled even inside an eager step."""

    def compile_policy(
        self, function: Callable[[Tree, Tree], Tree], jit_compile: bool | None
    ) -> Callable[[Tree], Callable[[Tree], Tree]]:
        """Compile `function(constants, x)` for the CPU, as `bind(constants)(x)`.

        The second call takes and returns NumPy arrays, with little overhead. Where `jit_compile`
        is None, XLA is used if it can be.
        """

    def can_use_xla(self, function: Callable[[Tree], Tree], arguments: Tree) -> bool:
        """Whether XLA compiles `function`, and only once for any values of the arguments."""

    def trace(
        self, function: Callable[[list[Tensor]], list[Tensor]], arguments: list[Tensor]
    ) -> Graph:
        """Trace `function(arguments)` without running it."""

    def trace_paths(
        self, function: Callable[[list[Tensor]], list[Tensor]], arguments: list[Tensor]
    ) -> list[Paths]:
        """Trace `function(arguments)`, and tell how the arguments reach each result."""

    def eagerly(self) -> compat.Context:
        """Within the block, operations run at once, even while a function is being traced."""

    def current_trace(self) -> object:
        """Return a token that is equal throughout one trace, and another in each of its loops."""

    def lacks_values(self, error: BaseException) -> bool:
        """Whether the error says that some code has asked a traced tensor for its numbers."""

    # NumPy.

    def call_on_host(
        self,
        function: Callable[[list[np.ndarray]], np.ndarray],
        stacks: list[Tensor],
        shape: tuple[int, ...],
        dtype: str,
    ) -> Tensor:
        """Call a NumPy function on copies of a batch, from inside a step.

        The first stack has the shape (copies, examples, ...), and the result has the shape
        (copies, examples, *shape). Under `vectorized_map`, the function gets the copies of all rows
        in one call.
        """

    def row_by_row(self, rows: np.ndarray) -> object:
        """Wrap data for `fit` with a `batch_size` of 1, in the form whose epochs start soonest."""

    # Devices and single operations.

    def on_accelerator(self) -> bool:
        """Whether the step runs on a device other than the CPU."""

    def rounds_products(self) -> bool:
        """Whether the device keeps only ten bits of each float32 factor, as a GPU does in TF32."""

    def solve_cholesky_factors(self, matrices: Tensor, values: Tensor) -> Tensor:
        """`L^-1 values` for each matrix `L L^T`. Those are (count, n, n) and (count, n, any)."""

    def exact_matmul(self, a: Tensor, b: Tensor) -> Tensor:
        """Return `a @ b` in full precision, even on a device that `rounds_products`."""

    def look_up(self, table: np.ndarray, indices: Tensor) -> Tensor:
        """Return the table's rows at these indices, which must all be in range."""

    def correlate(self, x: Tensor, output_gradients: Tensor, layer: keras.Layer) -> Tensor | None:
        """Return the gradient of a 2D convolution's kernel, from the gradients at its outputs.

        That is the sum, over examples and positions, of each input patch times `output_gradients`
        there. Both tensors have the shape (examples, height, width, channels), and the result has
        the kernel's. The result is None where the backend has no single operation for it.
        """
