"""Layers that backprop cannot pass, for networks that an `ESModel` trains."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, Self, TypeAlias

import keras
import numpy as np
from keras import ops

from keras_es.backends import backend
from keras_es.backends.host import Host, takes_argument
from keras_es.core import Tensor, Tree, compat
from keras_es.sampling.seeds import draw_row_seeds, key_of_state

__all__ = ["NumPy"]

_Shape: TypeAlias = tuple[int | None, ...]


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
        self._function = fn
        is_named = getattr(fn, "__name__", "<lambda>") != "<lambda>"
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
        shapes = self._outputs.resolve_shapes(_first_shape(input_shape))
        return self._outputs.pack(shapes)

    def call(self, inputs: Tree) -> Tree:
        dtype = keras.backend.result_type(self.compute_dtype, "float32")
        input_shape = ops.shape(_first_input(inputs))
        seeds = None
        if self._generator is not None:
            seeds = draw_row_seeds(key_of_state(self._generator.next()), input_shape[0])

        def as_one_batch(x: Tensor | None) -> Tensor | None:
            """From (examples, ...) to (1, examples, ...): the host takes a stack of batches."""
            if x is None:
                return None
            if keras.backend.is_float_dtype(x.dtype):
                x = ops.cast(x, dtype)
            return ops.expand_dims(x, 0)

        # The host gives all outputs of an example end to end, as one row.
        shapes = self._outputs.resolve_shapes(input_shape)
        widths = [math.prod(shape[1:]) for shape in shapes]
        arguments = keras.tree.map_structure(as_one_batch, (inputs, seeds))
        rows = ops.squeeze(self._host(arguments, sum(widths), dtype), 0)
        rows = ops.cast(rows, self.compute_dtype)
        outputs = []
        start = 0
        for shape, width in zip(shapes, widths, strict=True):
            outputs.append(ops.reshape(rows[:, start : start + width], shape))
            start += width
        return self._outputs.pack(outputs)

    def get_config(self) -> dict[str, Any]:
        name = self._fn_name
        if name and self.fn is not _missing_function:
            first_with_name = compat.notes_of_this_save().setdefault(name, self.fn)
            if first_with_name != self.fn:  # loading would find the other function
                name = None
        config = {"fn": _FunctionName(name or "", self.fn), "output_shape": self._outputs.given}
        return super().get_config() | config

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        config = dict(config)
        name = config.pop("fn")
        if isinstance(name, _FunctionName):
            fn = name.function
        else:
            fn = _find_function(function_name=name, layer_name=config.get("name"))
        layer = cls(fn, **config)
        layer._fn_name = str(name) if name else None  # so that saving it again loses nothing
        return layer

    def _to_rows(self, result: Any, arguments: Tree) -> np.ndarray:
        """Checks what the function returned, and puts it end to end, as (examples, numbers)."""
        inputs, _ = arguments
        shapes = self._outputs.resolve_shapes(_first_input(inputs).shape)
        outputs = self._outputs.unpack(result)
        returned_shapes = [_shape_of_numbers(output) for output in outputs]
        if returned_shapes != shapes:
            given = f"{result!r:.200}"
            if returned_shapes and None not in returned_shapes:
                given = f"shape {self._outputs.pack(returned_shapes)}"
            raise ValueError(
                f"The function of the layer {self.name!r} must return numbers of shape "
                f"{self._outputs.pack(shapes)}: a row for each example, in the layer's "
                f"`output_shape`. Received: {given}"
            )
        return np.hstack([np.reshape(output, (len(output), -1)) for output in outputs])


class _Outputs:
    """A layer's `output_shape`, for one output or several.

    Attributes:
        given: That argument, with each shape as a tuple.
    """

    def __init__(self, output_shape: Any) -> None:
        self._keys = list(output_shape) if isinstance(output_shape, dict) else None
        is_sequence = isinstance(output_shape, list | tuple)
        self._is_list = is_sequence and any(isinstance(item, list | tuple) for item in output_shape)
        try:
            self._shapes = [_read_shape(shape) for shape in self.unpack(output_shape)]
        except TypeError:
            raise ValueError(
                "`output_shape` must be whole numbers or None: the shape of one example's output, "
                "without the batch's axis, or a list or dict of such shapes. "
                f"Received: output_shape={output_shape!r}"
            ) from None
        self.given = self.pack(self._shapes)

    def pack(self, items: list[Any]) -> Tree:
        """From a list with an item for each output, to the structure of the layer's outputs."""
        if self._keys is not None:
            return dict(zip(self._keys, items, strict=True))
        if self._is_list:
            return list(items)
        return items[0]

    def unpack(self, tree: Tree) -> list[Any]:
        """The reverse of `pack`. A tree of another structure gives an empty list."""
        if self._keys is not None:
            has_keys = isinstance(tree, dict) and tree.keys() == set(self._keys)
            return [tree[key] for key in self._keys] if has_keys else []
        if self._is_list:
            return list(tree) if isinstance(tree, list | tuple) else []
        return [tree]

    def resolve_shapes(self, input_shape: Sequence[Any]) -> list[tuple[Any, ...]]:
        """Each output's shape, with the batch's axis, where the first input has this one."""
        return [self._resolve_shape(shape, input_shape) for shape in self._shapes]

    def _resolve_shape(self, shape: _Shape | None, input_shape: Sequence[Any]) -> tuple[Any, ...]:
        if shape is None:
            return tuple(input_shape)
        has_batch_axis = shape[:1] == (None,) and len(shape) >= len(input_shape)
        sides = list(shape) if has_batch_axis else [None, *shape]
        if None in sides[len(input_shape) :]:
            raise ValueError(
                "A None in `output_shape` stands for the input's side at that place, and the "
                f"input of shape {tuple(input_shape)} has none there. Give that side as a "
                f"number. Received: output_shape={self.given}"
            )
        for axis, side in enumerate(sides):
            if side is None:
                sides[axis] = input_shape[axis]
        return tuple(sides)


def _read_shape(shape: Any) -> _Shape | None:
    """One output's shape as a tuple. Raises `TypeError` for a side that is no integer or None."""
    if shape is None:
        return None
    sides = shape if np.iterable(shape) else [shape]
    return tuple(None if side is None else operator.index(side) for side in sides)


def _first_input(inputs: Tree) -> Any:
    """The first array in a tree of them."""
    while isinstance(inputs, dict | list | tuple):
        inputs = _first_item(inputs)
    return inputs


def _first_shape(shapes: Tree) -> _Shape:
    """The first shape in a tree of them. A shape is a tuple that holds no further containers."""
    while not isinstance(shapes, tuple) or isinstance(shapes[0], dict | list | tuple):
        shapes = _first_item(shapes)
    return shapes


def _first_item(container: Tree) -> Tree:
    """The first item of a list or a tuple; of a dict, the item with the least key."""
    if isinstance(container, dict):
        return container[min(container)]
    return container[0]


def _shape_of_numbers(output: Any) -> tuple[int, ...] | None:
    """The shape of one of a function's outputs; or None, if that is no array of real numbers."""
    try:
        values = np.asarray(output)
    except ValueError:  # rows of unlike shapes
        return None
    return values.shape if values.dtype.kind in "biuf" else None


def _call_function(fn: Callable[..., Any], takes_seed: bool, arguments: Tree) -> Any:
    inputs, seeds = arguments
    if takes_seed:
        return fn(inputs, seed=seeds.astype("int64"))
    return fn(inputs)


def _find_function(function_name: str | None, layer_name: str | None) -> Callable[[Any], Any]:
    """The function that Keras knows by either name, or else one that raises when it is called."""
    for name in (function_name, layer_name):
        if name:
            function = keras.saving.get_registered_object(name)
            if callable(function):
                return function
    return _missing_function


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


def _missing_function(inputs: Tree) -> None:
    """Stands in for a function that loading has not found."""
    raise ValueError(
        "The file could not hold this layer's function, or this process lacks it, or another "
        "function had the same name. Set `network.get_layer(name).fn = ...`, pass it among the "
        "`custom_objects` under the layer's name, or register it before you save and load."
    )


# For this package's own use.


def within(network: keras.Model) -> list[NumPy]:
    """The network's `NumPy` layers, at any depth."""
    return [layer for layer in compat.layers_of(network) if isinstance(layer, NumPy)]


def hosts_of(network: keras.Model) -> list[Host]:
    """What calls the function of each of the network's `NumPy` layers."""
    return [layer._host for layer in within(network)]


def named(layer: NumPy, name: str) -> compat.Context:
    """A context in which the layer's config has this name for its function."""
    return compat.overriding(layer, _fn_name=name)
