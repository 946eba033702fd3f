"""`trace_paths` of `interface.Backend`, on JAX."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params

from keras_es.backends.paths import Edge, Paths, edge_of_body, follow_paths
from keras_es.core import Tensor

_CALLBACKS = frozenset({"pure_callback", "io_callback"})
# These have a derivative of zero, or none.
_FLAT = frozenset({"sign", "round", "floor", "ceil", *_CALLBACKS})
# These have a derivative that someone wrote, whatever their bodies do.
_CUSTOM = frozenset({"custom_jvp_call", "custom_vjp_call"})


def trace_paths(
    function: Callable[[list[Tensor]], list[Tensor]], arguments: list[Tensor]
) -> list[Paths]:
    return _follow_jaxpr(jax.make_jaxpr(function)(arguments).jaxpr)


def _follow_jaxpr(jaxpr: Jaxpr) -> list[Paths]:
    """Each value goes by the `id` of its variable."""
    edges: list[Edge] = []
    before_stop = {}
    for equation in jaxpr.eqns:
        reads = [id(x) for x in equation.invars]
        if equation.primitive.name == "stop_gradient":
            before_stop[id(equation.outvars[0])] = reads[0]
            continue
        if equation.primitive.name in _CALLBACKS:  # such a stop only keeps JAX from raising
            reads = [before_stop.get(name, name) for name in reads]
        edges.extend(_list_edges(equation, reads))
    return follow_paths([id(x) for x in jaxpr.invars], edges, [id(x) for x in jaxpr.outvars])


def _list_edges(equation: JaxprEqn, reads: list[int]) -> Iterator[Edge]:
    name = equation.primitive.name
    inner_paths = []
    if name not in _CUSTOM:
        for body in jaxprs_in_params(equation.params):
            inner_paths += _follow_jaxpr(body)
    takes_floats = any(_is_inexact(x) for x in equation.invars)

    for result in equation.outvars:
        if inner_paths:
            yield edge_of_body(reads, id(result), inner_paths)
        else:
            is_flat = takes_floats and (name in _FLAT or not _is_inexact(result))
            yield Edge(reads, id(result), has_derivative=not is_flat, has_steps=is_flat)


def _is_inexact(variable: Any) -> bool:
    dtype = getattr(variable.aval, "dtype", bool)  # a token has none
    return bool(jax.dtypes.issubdtype(dtype, jax.numpy.inexact))
