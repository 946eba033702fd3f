"""A traced function as a graph, which tells what each of its results depends on."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple


class Graph(NamedTuple):
    """Values go by names that the backend chooses."""

    inputs: Sequence[Hashable]
    # What each operation reads and writes, in an order in which they can run.
    operations: Sequence[tuple[Sequence[Hashable], Sequence[Hashable]]]
    outputs: Sequence[Hashable]

    def dependencies(self) -> list[set[int]]:
        """For each output, the positions of the inputs that it is computed from."""
        sources = {name: {position} for position, name in enumerate(self.inputs)}
        for reads, writes in self.operations:
            found = set[int]().union(*(sources.get(name, ()) for name in reads))
            sources |= dict.fromkeys(writes, found)
        return [sources.get(name, set()) for name in self.outputs]
