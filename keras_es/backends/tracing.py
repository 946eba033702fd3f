"""How TensorFlow traces a step: once for all shapes of batch, and with candidates side by side."""

import contextlib
import functools
import logging
import weakref
from collections.abc import Callable, Iterator

import keras
import tensorflow as tf

from keras_es.core import Tensor, Tree, compat

ON_COPIES = "on_copies"  # the name of the operation that `call_on_host` makes


def traced(function: Callable[..., Tree], jit_compile: bool | None, **options: bool) -> Tree:
    @functools.wraps(function)
    def sharing(*args: Tree) -> Tree:
        with compat.sharing_tf_constants():
            return function(*args)

    return tf.function(sharing, jit_compile=jit_compile, autograph=False, **options)


class TracedStep:
    """A step whose trace leaves unknown each side of a batch that the data does not fix.

    XLA would compile that trace anew for each shape. So it gets only batches of the usual shape,
    and graph mode runs the others, such as an epoch's last, or sequences of any length.
    """

    def __init__(self, step: Callable[[Tree], Tree], uses_xla: Callable[[], bool]) -> None:
        self._traced, self._uses_xla = traced(step, None, reduce_retracing=True), uses_xla
        self._traces: dict[str, Tree] = {}  # by the form of a batch
        self._step, self._compiled = step, dict[Tree, Tree]()
        self._iterator: Callable[[], object] = object
        self._usual = ""  # the form of that iterator's first batch

    def __call__(self, data: Tree, iterator: Iterator[Tree]) -> Tree:
        form = repr(tf.nest.map_structure(lambda x: x if x is None else (x.shape, x.dtype), data))
        specs = getattr(iterator, "element_spec", None)  # `train_on_batch` has none
        if form not in self._traces:
            self._traces[form] = self._trace(data, specs)
        trace = self._traces[form]
        if self._iterator() is not iterator:
            sides = (
                x.shape[1:] for x in trace.inputs[: len(trace.inputs) - len(trace.captured_inputs)]
            )
            is_fixed = all(shape.is_fully_defined() for shape in sides)
            self._iterator = object if specs is None else weakref.ref(iterator)
            self._usual = form if is_fixed else ""
        if not (self._uses_xla() and form == self._usual):
            return trace(data)
        if trace not in self._compiled:
            self._compiled[trace] = traced(lambda data: trace(data), True)
            # XLA compiles the derivative of a loop only from a trace that was made for it.
            with contextlib.suppress(tf.errors.InvalidArgumentError):
                return self._compiled[trace](data)
            self._compiled[trace] = traced(self._step, True)
        return self._compiled[trace](data)

    def _trace(self, data: Tree, specs: Tree) -> Tree:
        def relaxed(x: Tensor, spec: Tree) -> Tree:
            return spec if isinstance(spec, tf.TensorSpec) and spec.shape.rank else x

        # A layer may need a side that is in fact the same in all batches. Other errors come again.
        with contextlib.suppress(Exception):
            if specs is not None:
                return self._traced.get_concrete_function(
                    tf.nest.map_structure(relaxed, data, specs)
                )
        return self._traced.get_concrete_function(data)


@contextlib.contextmanager
def errors_unlogged() -> Iterator[None]:
    """TensorFlow logs a failure to vectorise at great length, even where it is handled."""

    def is_kept(record: logging.LogRecord) -> bool:
        return record.levelno < logging.ERROR

    tf.get_logger().addFilter(is_kept)
    try:
        yield
    finally:
        tf.get_logger().removeFilter(is_kept)


def side_by_side(on_accelerator: bool) -> compat.Context:
    """Meanwhile, `vectorized_map` joins the candidates' convolutions, and their calls of NumPy."""
    kinds = ["Conv2D", "DepthwiseConv2dNative"] + ["Conv3D"] * on_accelerator  # a CPU lacks that
    return compat.converting_tf_operations(
        dict.fromkeys(kinds, _grouped) | {"PyFuncStateless": _joined}
    )


def _grouped(
    op: tf.Operation, inputs: list[Tensor], stacked: list[bool], count: int
) -> Tensor | None:
    """Each candidate has a group of channels. An input that they share needs no groups."""
    if not stacked[1]:
        return None
    names = ("strides", "padding", "data_format", "dilations", "explicit_paddings")
    options = {name: op.get_attr(name) for name in names if name in op.node_def.attr}
    (x, kernels), is_depthwise = inputs, op.type.startswith("Depthwise")
    axis = 1 if options["data_format"].startswith(b"NC") else op.inputs[0].shape.rank - 1
    if not stacked[0] and (is_depthwise or x.shape[axis] != kernels.shape[-2]):
        x = tf.concat([x] * count, axis)
    x = _merged(x, axis) if stacked[0] else x
    kernel = _merged(kernels, op.inputs[1].shape.rank - 1 - is_depthwise)
    maps = getattr(tf.raw_ops, op.type)(input=x, filter=kernel, **options)
    sides = keras.ops.shape(maps)
    parts = tf.reshape(maps, [*sides[:axis], count, sides[axis] // count, *sides[axis + 1 :]])
    return keras.ops.moveaxis(parts, axis, 0)


def _merged(stack: Tensor, axis: int) -> Tensor:
    """Its rows, end to end along one of their axes."""
    count, *sides = keras.ops.shape(stack)
    sides[axis] *= count
    return tf.reshape(keras.ops.moveaxis(stack, 0, axis) if axis else stack, sides)


def _tiled(x: Tensor, count: int | Tensor) -> Tensor:
    """`count` copies, end to end along the first axis. After a call of NumPy, that is a tensor."""
    return tf.tile(x, [count] + [1] * (x.shape.rank - 1))


def _joined(
    op: tf.Operation, inputs: list[Tensor], stacked: list[bool], count: int
) -> Tensor | None:
    """The function takes any number of copies of a batch, so it can take all at once."""
    if ON_COPIES not in op.name:
        return None
    pairs = zip(inputs, stacked, strict=True)
    copies = [_merged(x, 0) if is_stack else _tiled(x, count) for x, is_stack in pairs]
    options = {name: op.get_attr(name) for name in ("token", "Tout")}
    return tf.reshape(
        tf.raw_ops.PyFuncStateless(input=copies, name=ON_COPIES, **options)[0], (count, -1)
    )
