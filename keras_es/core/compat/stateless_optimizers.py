"""Lets TensorFlow's optimizers update values in a scope, as those of JAX do."""

import contextlib
import types
from collections.abc import Callable, Iterator
from typing import Any

import keras
from keras.src.optimizers.base_optimizer import BaseOptimizer

from keras_es.core.compat.optimizers import updaters, without_loss_scaling
from keras_es.core.compat.overrides import overriding
from keras_es.core.compat.variables import Scope, stored_value


@contextlib.contextmanager
def updating_in_scope(optimizer: keras.Optimizer) -> Iterator[None]:
    """The block is a `Scope`, and what the optimizer assigns stays inside it.

    An update that branches, as under gradient accumulation, cannot be traced so on TensorFlow.
    """
    with contextlib.ExitStack() as stack:
        for part in {without_loss_scaling(optimizer), *updaters(optimizer)}:
            stack.enter_context(overriding(part, **_find_generic_methods(part)))
        stack.enter_context(Scope())
        yield


def _find_generic_methods(optimizer: keras.Optimizer) -> dict[str, Callable[..., Any]]:
    """Keras's generic methods, for those that TensorFlow replaces with ones on `tf.Variable`s."""
    methods: dict[str, Callable[..., Any]] = {}
    for name, generic in vars(BaseOptimizer).items():
        in_use = getattr(type(optimizer), name)
        if getattr(in_use, "__qualname__", "").startswith("TFOptimizer."):
            methods[name] = types.MethodType(generic, optimizer)
    if methods:  # the slots were filed under the keys of the `tf.Variable`s
        find_key = optimizer._var_key
        methods["_var_key"] = lambda variable: find_key(stored_value(variable))
    return methods
