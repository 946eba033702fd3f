"""Layers that backprop cannot pass, for networks that an `ESModel` trains."""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, Self

import keras
import numpy as np
from keras import ops

from keras_es.backends import backend
from keras_es.backends.host import Host, takes_argument
from keras_es.core import Tensor, Tree, compat
from keras_es.sampling.seeds import draw_row_seeds, key_of_state

__all__ = ["NumPy"]


@keras.saving.register_keras_serializable("keras_es")
class NumPy(keras.layers.Layer):
    """A NumPy function inside a network, such as a solver, a lookup or a physical model.

    If the first batch shows that the function treats each row apart, it gets the rows of all of a
    step's candidates in one call. Otherwise it gets one batch at a time.

    ```python
    sort = keras_es.layers.NumPy(lambda x: np.sort(x, axis=1), output_shape=(8,))
    network = keras.Sequential([keras.layers.Dense(8), sort, keras.layers.Dense(3)])
    model = keras_es.ESModel(network)
    model.compile("adam", "mse")
    model.fit(x, y)
    ```

    The function may be random. If it has a parameter named `seed`, it is given an integer array
    with a seed for each row. All candidates of a step share an example's seed, as they share its
    dropout mask, so they are compared under the same noise and the run can be repeated.

    A file holds the function's name, and never its code. Loading finds a function that is
    registered with `keras.saving.register_keras_serializable`, or is among the `custom_objects`
    under its own name or the layer's. Of different functions with one name, only the first is
    found by that name. For any other, set the loaded layer's `fn`.

    Args:
        fn: A function of a batch, which is a NumPy array, or a list or dict of them where the layer
            has several inputs. It returns an array with a row for each example, or a list, tuple or
            dict of such arrays.
        output_shape: The shape of one such row, without the batch's axis; for several outputs, a
            list or dict of shapes, such as `[(3,), (1,)]`. A side that is `None` is as long as that
            side of the first input, and `None` alone is that input's whole shape. A shape with more
            sides than that input's rows may start with `None` for the batch's axis.
        **kwargs: As for any Keras layer, such as `name`.
    """

    def __init__(self, fn: Callable[[Any], Any], output_shape: Any, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._outputs = _Outputs(output_shape)
        self.supports_jit = not backend.HAS_GRAPH_MODE  # XLA calls Python only under JAX
        self._host = Host(f"The function of the layer {self.name!r}", fn, self._to_rows)
        self._generator: keras.random.SeedGenerator | None = None
        self.fn = fn

    @property
    def fn(self) -> Callable[[Any], Any]:
        """The function. Set it after loading a file that could not name it."""
        return self._function

    @fn.setter
    def fn(self, fn: Callable[[Any], Any]) -> None:
        if not callable(fn):
            raise TypeError(f"`fn` must be a function of a batch. Received: fn={fn!r}")
        is_named = getattr(fn, "__name__", "<lambda>") != "<lambda>"
        self._function = fn
        self._fn_name = keras.saving.get_registered_name(fn) if is_named else None
        takes_seed = takes_argument(fn, "seed")
        if takes_seed and self._generator is None:
            self._generator = keras.random.SeedGenerator()
            compat.list_as_state(self, [self._generator.state])
        self._host.replace(functools.partial(_call_function, fn, takes_seed))

    def __setattr__(self, name: str, value: Any) -> None:
        # Keras would take a callable model for a new part, and a built layer takes no new state.
        if name in ("fn", "_function", "_generator"):
            object.__setattr__(self, name, value)
        else:
            super().__setattr__(name, value)

    def compute_output_shape(self, input_shape: Tree) -> Tree:
        while not isinstance(input_shape, tuple) or isinstance(input_shape[0], tuple | list | dict):
            is_dict = isinstance(input_shape, dict)
            input_shape = input_shape[min(input_shape) if is_dict else 0]
        return self._outputs.pack(self._outputs.resolve_shapes(input_shape))

    def call(self, inputs: Tree) -> Tree:
        dtype = keras.backend.result_type(self.compute_dtype, "float32")
        input_shape = ops.shape(_first_input(inputs))
        seeds = None
        if self._generator is not None:
            seeds = draw_row_seeds(key_of_state(self._generator.next()), input_shape[0])

        def stack(x: Tensor | None) -> Tensor | None:
            if x is None:
                return None
            is_float = keras.backend.is_float_dtype(x.dtype)
            return ops.expand_dims(ops.cast(x, dtype) if is_float else x, 0)

        # The host gives all outputs of an example end to end, as one row.
        shapes = self._outputs.resolve_shapes(input_shape)
        edges = [0, *itertools.accumulate(math.prod(shape[1:]) for shape in shapes)]
        rows = self._host(keras.tree.map_structure(stack, (inputs, seeds)), edges[-1], dtype)
        rows = ops.cast(ops.squeeze(rows, 0), self.compute_dtype)
        outputs = []
        for shape, (start, end) in zip(shapes, itertools.pairwise(edges), strict=True):
            outputs.append(ops.reshape(rows[:, start:end], shape))
        return self._outputs.pack(outputs)

    def get_config(self) -> dict[str, Any]:
        name = self._fn_name
        if name and self.fn is not _lost:
            first_with_name = compat.notes_of_this_save().setdefault(name, self.fn)
            name = name if first_with_name == self.fn else None
        own = {"fn": _FunctionName(name or "", self.fn), "output_shape": self._outputs.given}
        return super().get_config() | own

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        config = dict(config)
        name = config.pop("fn")
        if isinstance(name, _FunctionName):
            fn = name.function
        else:
            found = map(
                keras.saving.get_registered_object, filter(None, (name, config.get("name")))
            )
            fn = next(filter(callable, found), _lost)
        layer = cls(fn, **config)
        layer._fn_name = str(name) if name else None  # so that saving it again loses nothing
        return layer

    def _to_rows(self, result: Any, arguments: Tree) -> np.ndarray:
        """The function's outputs end to end, as (examples, numbers)."""
        shapes = self._outputs.resolve_shapes(_first_input(arguments[0]).shape)
        parts = self._outputs.unpack(result)
        arrays = list(map(_as_numbers, parts))
        found = [None if array is None else array.shape for array in arrays]
        if found != shapes:
            given = f"{result!r:.200}"
            if found and None not in found:
                given = f"shape {self._outputs.pack(found)}"
            raise ValueError(
                f"The function of the layer {self.name!r} must return numbers of shape "
                f"{self._outputs.pack(shapes)}: a row for each example, in the layer's "
                f"`output_shape`. Received: {given}"
            )
        return np.hstack([np.reshape(part, (len(part), -1)) for part in parts])


class _Outputs:
    """A layer's `output_shape`, for one output or several.

    Attributes:
        given: That argument, with each shape as a tuple.
    """

    def __init__(self, output_shape: Any) -> None:
        self._keys = list(output_shape) if isinstance(output_shape, dict) else None
        is_sequence = isinstance(output_shape, list | tuple)
        self._is_list = is_sequence and any(isinstance(s, list | tuple) for s in output_shape)
        try:
            self._shapes = list(map(_read_shape, self.unpack(output_shape)))
        except TypeError:
            raise ValueError(
                "`output_shape` must be whole numbers or None: the shape of one example's output, "
                "without the batch's axis, or a list or dict of such shapes. "
                f"Received: output_shape={output_shape!r}"
            ) from None
        self.given = self.pack(self._shapes)

    def pack(self, parts: list[Any]) -> Tree:
        """From a part for each output to the structure of the layer's outputs."""
        if self._keys is not None:
            return dict(zip(self._keys, parts, strict=True))
        return list(parts) if self._is_list else parts[0]

    def unpack(self, tree: Tree) -> list[Any]:
        """The reverse of `pack`. It gives no parts for a tree of another structure."""
        if self._keys is not None:
            has_keys = isinstance(tree, dict) and tree.keys() == set(self._keys)
            return [tree[key] for key in self._keys] if has_keys else []
        if self._is_list:
            return list(tree) if isinstance(tree, list | tuple) else []
        return [tree]

    def resolve_shapes(self, input_shape: Sequence[Any]) -> list[tuple[Any, ...]]:
        """Each output's shape, with the batch's axis, where the first input has this one."""
        resolved = []
        for shape in self._shapes:
            if shape is None:
                resolved.append(tuple(input_shape))
                continue
            has_batch_axis = shape[:1] == (None,) and len(shape) >= len(input_shape)
            sides = list(shape) if has_batch_axis else [None, *shape]
            if None in sides[len(input_shape) :]:
                raise ValueError(
                    "A None in `output_shape` stands for the input's side at that place, and the "
                    f"input of shape {tuple(input_shape)} has none there. Give that side as a "
                    f"number. Received: output_shape={self.given}"
                )
            resolved.append(
                tuple(
                    input_shape[axis] if side is None else side for axis, side in enumerate(sides)
                )
            )
        return resolved


def _read_shape(shape: Any) -> tuple[int | None, ...] | None:
    if shape is None:
        return None
    sides = shape if np.iterable(shape) else [shape]
    return tuple(None if side is None else operator.index(side) for side in sides)


def _first_input(inputs: Tree) -> Any:
    """In a dict, that of the least key."""
    while isinstance(inputs, dict | list | tuple):
        inputs = inputs[min(inputs) if isinstance(inputs, dict) else 0]
    return inputs


def _as_numbers(result: Any) -> np.ndarray | None:
    try:
        values = np.asarray(result)
    except ValueError:  # rows of unlike shapes
        return None
    return values if values.dtype.kind in "biuf" else None


def _call_function(fn: Callable[..., Any], takes_seed: bool, arguments: Tree) -> Any:
    inputs, seeds = arguments
    return fn(inputs, seed=seeds.astype("int64")) if takes_seed else fn(inputs)


class _FunctionName(str):
    """A config's name for a function. Within this process, as in `clone_model`, it holds it too."""

    function: Callable[[Any], Any]

    def __new__(cls, name: str, function: Callable[[Any], Any]) -> Self:
        self = super().__new__(cls, name)
        self.function = function
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return str, (str(self),)


def _lost(inputs: Tree) -> None:
    raise ValueError(
        "The file could not hold this layer's function, or this process lacks it, or another "
        "function had the same name. Set `network.get_layer(name).fn = ...`, pass it among the "
        "`custom_objects` under the layer's name, or register it before you save and load."
    )


def within(network: keras.Model) -> list[NumPy]:
    """For this package's own use, as the next two are."""
    return [layer for layer in compat.layers_of(network) if isinstance(layer, NumPy)]


def hosts_of(network: keras.Model) -> list[Host]:
    return [layer._host for layer in within(network)]


def named(layer: NumPy, name: str) -> compat.Context:
    """Meanwhile, its config has this name for its function."""
    return compat.overriding(layer, _fn_name=name)
