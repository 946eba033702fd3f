"""Layers that backprop cannot pass, for networks that an `ESModel` trains."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, Self

import keras
import numpy as np
from keras import ops

from keras_es.backends import backend
from keras_es.backends.host import Host
from keras_es.core import Tensor, Tree, compat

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

    A file holds the function's name, and never its code. Loading finds a function that is
    registered with `keras.saving.register_keras_serializable`, or is among the `custom_objects`.
    For any other, set the loaded layer's `fn`.

    Args:
        fn: A function of a batch, which is a NumPy array, or a list or dict of them where the layer
            has several inputs. It returns one array with a row for each example.
        output_shape: The shape of one such row, without the batch's axis.
        **kwargs: As for any Keras layer, such as `name`.
    """

    def __init__(
        self, fn: Callable[[Any], Any], output_shape: int | Sequence[int], **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        try:
            self._row_shape = tuple(map(operator.index, np.ravel(output_shape).tolist()))
        except TypeError:
            raise ValueError(
                "`output_shape` must be whole numbers: the shape of one example's output, without "
                f"the batch's axis. Received: output_shape={output_shape!r}"
            ) from None
        self.supports_jit = not backend.HAS_GRAPH_MODE  # XLA calls Python only under JAX
        self._host = Host(f"The function of the layer {self.name!r}", fn, self._checked)
        self.fn = fn

    @property
    def fn(self) -> Callable[[Any], Any]:
        """The function. Set it after loading a file that could not name it."""
        return self._host.function

    @fn.setter
    def fn(self, fn: Callable[[Any], Any]) -> None:
        if not callable(fn):
            raise TypeError(f"`fn` must be a function of a batch. Received: fn={fn!r}")
        is_named = getattr(fn, "__name__", "<lambda>") != "<lambda>"
        self._fn_name = keras.saving.get_registered_name(fn) if is_named else None
        self._host.replace(fn)

    def __setattr__(self, name: str, value: Any) -> None:
        # Keras would take a callable model for a new part of the layer.
        (object.__setattr__ if name == "fn" else keras.layers.Layer.__setattr__)(self, name, value)

    def compute_output_shape(self, input_shape: Tree) -> tuple[int | None, ...]:
        while not isinstance(input_shape, tuple) or isinstance(input_shape[0], tuple | list | dict):
            input_shape = next(
                iter(input_shape.values() if isinstance(input_shape, dict) else input_shape)
            )
        return (input_shape[0], *self._row_shape)

    def call(self, inputs: Tree) -> Tensor:
        dtype = keras.backend.result_type(self.compute_dtype, "float32")

        def stack(x: Tensor) -> Tensor:
            is_float = keras.backend.is_float_dtype(x.dtype)
            return ops.expand_dims(ops.cast(x, dtype) if is_float else x, 0)

        outputs = self._host(keras.tree.map_structure(stack, inputs), self._row_shape, dtype)
        return ops.cast(ops.squeeze(outputs, 0), self.compute_dtype)

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"fn": self._fn_name, "output_shape": self._row_shape}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        config = dict(config)
        name = config.pop("fn")
        layer = cls((name and keras.saving.get_registered_object(name)) or _lost, **config)
        layer._fn_name = name  # so that saving it again loses nothing
        return layer

    def _checked(self, result: Any, inputs: Tree) -> np.ndarray:
        wanted = (len(keras.tree.flatten(inputs)[0]), *self._row_shape)
        try:
            values = np.asarray(result)
        except ValueError:  # rows of unlike shapes
            values = np.asarray(None)
        if values.shape != wanted or values.dtype.kind not in "biuf":
            given = f"shape {values.shape}" if values.dtype.kind in "biuf" else f"{result!r:.200}"
            raise ValueError(
                f"The function of the layer {self.name!r} must return numbers of shape {wanted}: "
                f"a row for each example, in the layer's `output_shape`. Received: {given}"
            )
        return values


def _lost(inputs: Tree) -> None:
    raise ValueError(
        "The file could not hold this layer's function, or this process lacks it. Set "
        "`network.get_layer(name).fn = ...`, or register the function before you save and load."
    )


def within(network: keras.Model) -> list[NumPy]:
    """For this package's own use, as the next two are."""
    return [layer for layer in compat.layers_of(network) if isinstance(layer, NumPy)]


def hosts_of(network: keras.Model) -> list[Host]:
    return [layer._host for layer in within(network)]


def named(layer: NumPy, name: str) -> compat.Context:
    """Meanwhile, its config has this name for its function."""
    return compat.overriding(layer, _fn_name=name)
