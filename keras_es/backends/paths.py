"""How each output of a traced function depends on the inputs: by derivatives, or across steps."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple


class Edge(NamedTuple):
    """How an operation makes one of its results. With neither flag, it stops the gradient."""

    reads: Sequence[Hashable]  # the names of the values that it takes
    result: Hashable
    has_derivative: bool
    has_steps: bool  # whether the result can change in a way that no derivative shows


class Paths(NamedTuple):
    """The indices of the inputs from which some path leads to a value. No `stop_gradient` is on it.

    Attributes:
        connected: By any path.
        differentiable: By a path on which every operation has a derivative.
        stepped: By a path across an operation with steps, such as a sign, a comparison or a call of
            NumPy. The value may still be continuous, as `where(x > 0, x, 0)` is.
    """

    connected: frozenset[int] = frozenset()
    differentiable: frozenset[int] = frozenset()
    stepped: frozenset[int] = frozenset()


def follow_paths(
    inputs: Sequence[Hashable], edges: Sequence[Edge], outputs: Sequence[Hashable]
) -> list[Paths]:
    """The paths to each output. The edges are in an order in which they can run."""
    paths = {}
    for index, name in enumerate(inputs):
        itself = frozenset([index])
        paths[name] = Paths(connected=itself, differentiable=itself)
    for edge in edges:
        arriving = [paths[name] for name in edge.reads if name in paths]
        if not arriving or not (edge.has_derivative or edge.has_steps):
            continue
        joined = join_paths(arriving)
        if not edge.has_derivative:
            joined = joined._replace(differentiable=frozenset())
        if edge.has_steps:
            joined = joined._replace(stepped=joined.connected)
        paths[edge.result] = joined
    return [paths.get(name, Paths()) for name in outputs]


def join_paths(several: Sequence[Paths]) -> Paths:
    """The paths to any of several values."""
    none = frozenset[int]()
    return Paths(
        connected=none.union(*[paths.connected for paths in several]),
        differentiable=none.union(*[paths.differentiable for paths in several]),
        stepped=none.union(*[paths.stepped for paths in several]),
    )


def edge_of_body(reads: Sequence[Hashable], result: Hashable, body: Sequence[Paths]) -> Edge:
    """The edge of a call, a loop or a branch: it can do whatever any path in its `body` does."""
    joined = join_paths(body)
    return Edge(reads, result, bool(joined.differentiable), bool(joined.stepped))
