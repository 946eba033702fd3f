"""How TensorFlow traces a step: once for all shapes of batch, and with candidates side by side."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator

import tensorflow as tf

from keras_es.core import Tensor, Tree, compat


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
        self._compiled = functools.cache(lambda trace: traced(lambda data: trace(data), True))
        self._iterator: Callable[[], object] = object
        self._usual = ""  # the form of that iterator's first batch

    def __call__(self, data: Tree, iterator: Iterator[Tree]) -> Tree:
        form = repr(tf.nest.map_structure(lambda x: x if x is None else (x.shape, x.dtype), data))
        if form not in self._traces:
            self._traces[form] = self._trace(data, getattr(iterator, "element_spec", None))
        trace = self._traces[form]
        if self._iterator() is not iterator:
            sides = (
                x.shape[1:] for x in trace.inputs[: len(trace.inputs) - len(trace.captured_inputs)]
            )
            is_fixed = all(shape.is_fully_defined() for shape in sides)
            self._iterator, self._usual = weakref.ref(iterator), form if is_fixed else ""
        return (self._compiled(trace) if self._uses_xla() and form == self._usual else trace)(data)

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


def side_by_side(groups: bool) -> compat.Context:
    """Meanwhile, `vectorized_map` never loops. With `groups`, it joins candidates' convolutions."""
    kinds = ("Conv2D", "Conv3D", "DepthwiseConv2dNative") if groups else ()
    return compat.converting_tf_operations(dict.fromkeys(kinds, _grouped))


def _grouped(op: tf.Operation, x: Tensor, kernels: Tensor, is_stacked: bool) -> Tensor:
    """Each candidate has a group of channels. An input that they share needs no groups."""
    names = ("strides", "padding", "data_format", "dilations", "explicit_paddings")
    options = {name: op.get_attr(name) for name in names if name in op.node_def.attr}
    axis = 1 if options["data_format"].startswith(b"NC") else x.shape.rank - 1 - is_stacked
    count, is_depthwise = kernels.shape[0], op.type.startswith("Depthwise")
    if not is_stacked and (is_depthwise or x.shape[axis] != kernels.shape[-2]):
        x, is_stacked = tf.stack([x] * count), True
    kernel = tf.concat(tf.unstack(kernels), -2 if is_depthwise else -1)
    x = tf.concat(tf.unstack(x, count), axis) if is_stacked else x
    return tf.stack(
        tf.split(getattr(tf.raw_ops, op.type)(input=x, filter=kernel, **options), count, axis)
    )
