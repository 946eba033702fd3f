"""How the walkers share a step's work: the examples of the batch, and the device."""

import contextlib
from collections.abc import Callable
from typing import NamedTuple

import keras
from keras import ops

from keras_es.backends import backend
from keras_es.core import Batch, Tensor, Tree, compat, trees

# With fewer examples, a step takes hardly less time, and a BatchNorm's statistics are poor.
_FEWEST_EXAMPLES = 32


class WalkerLayout(NamedTuple):
    """By default, the walkers take turns, and each learns from the whole batch."""

    batch_parts: int = 1  # a walker learns from one of so many parts of the batch
    group_size: int = 1  # how many walkers run side by side; it divides their number
    # Makes the context in which a walker's step assigns no variable, and so can be vectorised.
    statelessly: Callable[[], compat.Context] = contextlib.nullcontext

    @property
    def remarks(self) -> list[str]:
        """Sentences for the summary."""
        remarks = []
        if self.batch_parts > 1:
            remarks.append(
                f"Each walker learns from 1/{self.batch_parts} of a batch, but from no fewer than "
                f"{_FEWEST_EXAMPLES} examples."
            )
        if self.group_size > 1:
            remarks.append(f"Walkers run side by side, up to {self.group_size} at once.")
        return remarks

    def take_part(self, batch: Batch, turn: Tensor) -> Batch:
        """The examples for one walker. Successive turns go round the batch."""
        if self.batch_parts == 1:
            return batch
        size = self._count_examples(batch)
        rows = (turn * size + ops.arange(size, dtype="int32")) % batch.size
        return trees.take(batch, rows)

    def measure_share(self, batch: Batch) -> Tensor:
        """The share of the batch's examples that are in one part."""
        return ops.cast(self._count_examples(batch), "float32") / ops.cast(batch.size, "float32")

    def count_whole_passes(self, passes: Tensor, batch: Batch) -> Tensor:
        """Turns a count of passes over a part into the nearest count of passes over the batch."""
        if self.batch_parts == 1:
            return passes
        whole_passes = self.measure_share(batch) * ops.cast(passes, "float32")
        return ops.cast(ops.round(whole_passes), "uint32")

    def map(self, function: Callable[[Tree], Tree], stack: Tree) -> Tree:
        """Calls `function` on each walker's row of the stack, and stacks the results."""
        if self.group_size == 1:
            return backend.map_rows(function, stack)

        def run_walker(row: Tree) -> Tree:
            with self.statelessly():
                return function(row)

        def run_group(group: Tree) -> Tree:
            return backend.vectorized_map(run_walker, group)

        walkers = keras.tree.flatten(stack)[0].shape[0]
        if walkers == self.group_size:
            return run_group(stack)
        group_shape = (walkers // self.group_size, self.group_size)
        groups = trees.map_present(lambda x: ops.reshape(x, (*group_shape, *x.shape[1:])), stack)
        results = backend.map_rows(run_group, groups)
        return trees.map_present(lambda x: ops.reshape(x, (walkers, *ops.shape(x)[2:])), results)

    def _count_examples(self, batch: Batch) -> Tensor:
        """The size of a part: an int, or a scalar tensor where the trace does not know it."""
        even_part = (batch.size + self.batch_parts - 1) // self.batch_parts
        if isinstance(batch.size, int):
            return min(max(even_part, _FEWEST_EXAMPLES), batch.size)
        return ops.minimum(ops.maximum(even_part, _FEWEST_EXAMPLES), batch.size)
