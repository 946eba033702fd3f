"""Private parts of Keras's variables, and the scope in which they read as other values."""

from collections.abc import Callable, Mapping

import keras

from keras_es.core import Tensor
from keras_es.core.compat.overrides import Context, overriding


class Scope(keras.StatelessScope):
    """A scope in which a variable reads as `lookup(variable)`, and assignments stay inside.

    Where `lookup` returns None, the variable reads as it does outside, even in an enclosing scope.
    Keras's own scopes inherit nothing from an enclosing one.
    """

    def __init__(self, lookup: Callable[[keras.Variable], Tensor | None] = lambda _: None) -> None:
        super().__init__(collect_losses=True)
        self._lookup = lookup

    @classmethod
    def of(cls, values: Mapping[int, Tensor]) -> "Scope":
        """Make a scope from the values of some variables, keyed by each variable's `id`."""
        return cls(lambda variable: values.get(id(variable)))

    def get_current_value(self, variable: keras.Variable) -> Tensor | None:
        value = super().get_current_value(variable)  # what has been assigned inside this scope
        if value is None:
            value = self._lookup(variable)
        if value is None and self.original_scope is not None:
            value = self.original_scope.get_current_value(variable)
        if value is None:
            value = stored_value(variable)  # Keras would pass None on to a regulariser
        return value


def is_seed(variable: keras.Variable) -> bool:
    """Whether the variable is the state of a `SeedGenerator`."""
    return bool(variable.name == "seed_generator_state")


def stored_value(variable: keras.Variable) -> Tensor:
    """Return the value that the variable itself holds, ignoring any scope."""
    return variable._value


def storing(variable: keras.Variable, value: Tensor) -> Context:
    """Make the variable itself hold `value` within the block."""
    return overriding(variable, _value=value)
