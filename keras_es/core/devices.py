"""How a step deals its passes out among devices."""

import dataclasses
import functools
import itertools
from collections.abc import Callable

from keras_es.core.types import Tree


def _here(place: int, function: Callable[[], Tree]) -> Tree:
    return function()


@dataclasses.dataclass(frozen=True)
class Devices:
    count: int = 1
    run: Callable[[int, Callable[[], Tree]], Tree] = _here  # calls a function on one of them

    def deal(self, size: int, function: Callable[[range], Tree], first: int = 0) -> list[Tree]:
        """`function` on each device's part of `range(size)`, starting at the device `first`."""
        parts = min(size, self.count)
        edges = itertools.pairwise(size * part // parts for part in range(parts + 1))
        return [
            self.run(place % self.count, functools.partial(function, range(*pair)))
            for place, pair in enumerate(edges, first)
        ]
