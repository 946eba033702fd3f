"""`smoothed`: a function in `keras.ops`, with a gradient from mirrored noise."""

import contextlib
import contextvars
import functools
import inspect
import types
from collections.abc import Callable, Iterator
from typing import Any, Self

import keras
import numpy as np
from keras import ops

from keras_es.backends import backend
from keras_es.core import Key, Tensor, Tree, checks
from keras_es.core.compat import Scope
from keras_es.core.trees import zero_non_finite
from keras_es.sampling import noise
from keras_es.smoothing.blocks import Blocks, choose_draw, draw_at_scales, find_blocks
from keras_es.smoothing.floats import is_float_tensor, list_floats, replace_floats, to_float32_array
from keras_es.smoothing.jacobian import (
    PAIRS,
    WEIGHT_WIDTH_FACTOR,
    WIDTH,
    Probing,
    add_gradient,
    add_probed_gradient,
    estimate_jacobian,
)

_UNKNOWN_SIDE = 7  # in a trial, for a side that the trace does not know


class NoiseStreams:
    """Hands out a key to each set of probes in a pass that is being differentiated.

    Attributes:
        served: How each `smoothed` function has been probed, by its name.
    """

    _active: contextvars.ContextVar["NoiseStreams | None"] = contextvars.ContextVar(
        "noise_streams", default=None
    )

    def __init__(self, key: Key) -> None:
        self._key = key
        self._count = 0
        self.served: list[tuple[str, Probing]] = []

    def next_key(self) -> Key:
        self._count += 1
        return noise.fold_in(self._key, self._count)

    @contextlib.contextmanager
    def serving_smoothed(self) -> Iterator[None]:
        """Within the block, `smoothed` functions probe at once, with keys from these streams."""
        token = self._active.set(self)
        try:
            yield
        finally:
            self._active.reset(token)

    @classmethod
    def active(cls) -> "NoiseStreams | None":
        return cls._active.get()


def smoothed(
    fn: Callable[..., Tree], *, width: float = WIDTH, pairs: int = PAIRS
) -> Callable[..., Tree]:
    """Gives a function without a useful derivative a gradient, from mirrored noise on its inputs.

    The result computes just what `fn` does. Only when it is differentiated, by `Hybrid` or by a
    plain `keras.Model`, is `fn` also run on probes around its arguments. Use it within a layer of
    your own, on the smallest piece that has no derivative:

    ```python
    sign = keras_es.smoothed(keras.ops.sign)


    class BinaryDense(keras.layers.Dense):
        def call(self, inputs):
            return inputs @ sign(self.kernel) + self.bias


    model = keras.Sequential([BinaryDense(3)])
    model.compile("adam", "mse")
    model.fit(x, y)
    ```

    Args:
        fn: A function in `keras.ops`. Each floating-point tensor among its arguments gets a
            gradient, and any tensor that it needs must be among them.
        width: How far a probe moves an argument, relative to that argument's standard deviation.
            A variable, such as a kernel, is moved further, and probes that hardly change the result
            are widened until they do. Defaults to `0.5`.
        pairs: The most mirrored pairs of probes. A function that acts on each unit alone needs
            only one. Defaults to `8`.

    Returns:
        A function with the arguments and the results of `fn`. It can be saved as a layer's
        activation or in a `Lambda`, wherever `fn` can.
    """
    return Smoothed(fn, width, pairs)


@keras.saving.register_keras_serializable("keras_es")
class Smoothed:
    """What `smoothed` returns."""

    def __init__(self, fn: Callable[..., Tree], width: float, pairs: int) -> None:
        if not callable(fn):
            raise TypeError(f"`fn` must be a function in `keras.ops`. Received: fn={fn!r}")
        self.name = getattr(fn, "__name__", type(fn).__name__)
        self._function = fn
        self._width = checks.positive("width", width)
        self._pairs = checks.integer("pairs", pairs, minimum=1)
        self._blocks: dict[
            object, Blocks
        ] = {}  # by the arguments' shapes, the input and the output

    def __call__(self, *args: Tree, **kwargs: Tree) -> Tree:
        if len(args) == 1 and isinstance(args[0], keras.KerasTensor):
            return keras.layers.Lambda(self, arguments=kwargs)(*args)
        arguments = keras.tree.map_structure(_read_variable, (args, kwargs))
        inputs = list_floats(arguments)
        widths = self._list_widths((args, kwargs), arguments)
        constants = [ops.stop_gradient(x) for x in inputs]
        results = self._run(arguments, constants)
        outputs = list_floats(results)
        for output_index in range(len(outputs)):
            for input_index, x in enumerate(inputs):
                link = _Link(self, arguments, input_index, output_index, widths[input_index])
                outputs[output_index] = link.add_gradient(x, outputs[output_index], constants)
        return replace_floats(results, outputs)

    @property
    def __signature__(self) -> inspect.Signature:
        """With a `__get__`, Python would take this for a built-in function without a signature."""
        return inspect.signature(self.__call__)

    def __get__(self, instance: object, owner: type | None = None) -> Callable[..., Tree]:
        """Lets it decorate a method."""
        return self if instance is None else types.MethodType(self, instance)

    def get_config(self) -> dict[str, Any]:
        function = keras.saving.serialize_keras_object(self._function)
        return {"fn": function, "width": self._width, "pairs": self._pairs}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        function = keras.saving.deserialize_keras_object(config["fn"])
        return cls(function, config["width"], config["pairs"])

    def _list_widths(self, given: Tree, arguments: Tree) -> list[float]:
        """The width for each floating-point tensor in `arguments`, which were read from `given`."""
        widths = []
        for leaf, read in zip(
            keras.tree.flatten(given), keras.tree.flatten(arguments), strict=True
        ):
            if isinstance(leaf, keras.Variable) and is_float_tensor(read):
                widths.append(WEIGHT_WIDTH_FACTOR * self._width)
            elif is_float_tensor(read):
                widths.append(self._width)
        return widths

    def _run(self, arguments: Tree, inputs: list[Tensor]) -> Tree:
        """Calls the function with other values for the floating-point tensors in `arguments`."""
        args, kwargs = replace_floats(arguments, inputs)
        return self._function(*args, **kwargs)


class _Link:
    """One input and one output of one call of a smoothed function."""

    def __init__(
        self, smoothed: Smoothed, arguments: Tree, input_index: int, output_index: int, width: float
    ) -> None:
        self._smoothed = smoothed
        self._arguments = arguments
        self._input_index = input_index
        self._output_index = output_index
        self._width = width

    def add_gradient(self, x: Tensor, output: Tensor, inputs: list[Tensor]) -> Tensor:
        """`inputs` are all the call's floating-point arguments, without their gradients."""
        streams = NoiseStreams.active()
        if streams is None:  # there may never be a backward pass, so the probes wait for one
            return add_gradient(output, x, self._probe_and_pull_back, *inputs)
        function = functools.partial(self._run, self._arguments, inputs)
        probing = self._plan()
        streams.served.append((self._smoothed.name, probing))
        return add_probed_gradient(function, x, output, probing, streams.next_key())

    def _probe_and_pull_back(self, upstream: Tensor, *inputs: Tensor) -> Tensor:
        x = inputs[self._input_index]
        probing = self._plan()
        function = functools.partial(self._run, self._arguments, list(inputs))
        jacobian = estimate_jacobian(function, x, upstream, probing, _hash_values(x, upstream))
        return jacobian.pull_back(upstream, probing.blocks)

    def _run(self, arguments: Tree, inputs: list[Tensor], x: Tensor) -> Tensor:
        """The output, with `x` in place of the input."""
        inputs = list(inputs)
        inputs[self._input_index] = x
        with Scope():
            return list_floats(self._smoothed._run(arguments, inputs))[self._output_index]

    def _plan(self) -> Probing:
        tensors = [leaf for leaf in keras.tree.flatten(self._arguments) if ops.is_tensor(leaf)]
        shapes = tuple(_shape_for_trial(tensor) for tensor in tensors)
        signature = (shapes, self._input_index, self._output_index)
        known = self._smoothed._blocks
        if signature not in known:
            known[signature] = self._find_blocks()
        return Probing(known[signature], self._width, self._smoothed._pairs)

    def _find_blocks(self) -> Blocks:
        """Tries the function eagerly, on random arguments and random variables."""
        rng = np.random.default_rng(0)

        def make_up(leaf: Tree) -> Tree:
            if not (ops.is_tensor(leaf) or isinstance(leaf, keras.Variable)):
                return leaf
            shape = _shape_for_trial(leaf)
            if keras.backend.is_float_dtype(leaf.dtype):
                return ops.cast(rng.standard_normal(shape, "float32"), leaf.dtype)
            return ops.full(shape, leaf.dtype == "bool", leaf.dtype)

        made_up_variables: dict[int, Tensor] = {}

        def read(variable: keras.Variable) -> Tensor:
            return made_up_variables.setdefault(id(variable), make_up(variable))

        with backend.eagerly(), Scope(read), self._explaining_failure():
            arguments = keras.tree.map_structure(make_up, self._arguments)
            inputs = list_floats(arguments)
            like = inputs[self._input_index]

            def function(x: np.ndarray) -> np.ndarray:
                return to_float32_array(self._run(arguments, inputs, ops.cast(x, like.dtype)))

            draw = choose_draw(function, draw_at_scales(tuple(like.shape), rng))
            return find_blocks(function, draw, has_rows=True)

    @contextlib.contextmanager
    def _explaining_failure(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            raise ValueError(
                "`smoothed` could not try its function on random arguments. If the function reads "
                "a tensor from the code around it, pass that tensor as an argument. "
                f"Received: fn={self._smoothed._function!r}"
            ) from error


def _read_variable(leaf: Tree) -> Tree:
    if isinstance(leaf, keras.Variable | np.ndarray):
        return ops.convert_to_tensor(leaf)
    return leaf


def _shape_for_trial(tensor: Tensor) -> tuple[int, ...]:
    return tuple(side if isinstance(side, int) else _UNKNOWN_SIDE for side in tensor.shape)


def _hash_values(*tensors: Tensor) -> Key:
    """A key that changes with these tensors' values, since a plain model has no seed to offer."""
    words = []
    for tensor in tensors:
        total = ops.sum(ops.abs(zero_non_finite(ops.cast(tensor, "float32"))))
        logarithm = ops.log2(ops.clip(total, 2.0**-120, 2.0**120))
        words.append(ops.cast((logarithm + 120) * 2.0**23, "uint32"))
    return noise.fold_in(Key(*words), 0)
