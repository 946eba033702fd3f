"""The type aliases that the whole package uses."""

from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any, TypeAlias

import keras

# A tensor of whichever backend Keras runs on.
Tensor: TypeAlias = Any
# Tensors nested in lists, tuples and dicts.
Tree: TypeAlias = Any
# The figures that a step hands to Keras's progress bar and callbacks, by name.
Logs: TypeAlias = dict[str, Tensor]
# For some layers, the function that replaces the layer's `call` during one pass.
Calls: TypeAlias = Mapping[keras.Layer, Callable[..., Tensor]]
# `restore(name, initial)` returns the entry of that name which an earlier run left in a state's
# extras, or `initial` if there is none.
Restore: TypeAlias = Callable[[str, Tree], Tree]

# An empty mapping that cannot be changed, and so is safe as a default.
NOTHING: Mapping[str, Tree] = MappingProxyType({})
