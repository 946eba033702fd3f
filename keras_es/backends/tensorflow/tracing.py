"""How TensorFlow traces a step: once for all shapes of batch, and with XLA for the usual one."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import tensorflow as tf

from keras_es.core import Tensor, Tree, compat

ConcreteFunction: TypeAlias = Any  # one trace of a `tf.function`


def make_tf_function(
    function: Callable[..., Tree], jit_compile: bool | None, **options: bool
) -> Any:
    """Make a `tf.function` without AutoGraph, whose traces hold each small constant once."""

    @functools.wraps(function)
    def with_shared_constants(*args: Tree) -> Tree:
        with compat.sharing_tf_constants():
            return function(*args)

    return tf.function(with_shared_constants, jit_compile=jit_compile, autograph=False, **options)


class TracedStep:
    """A step whose trace leaves unknown each dimension of a batch that the data does not fix.

    XLA would compile that trace anew for each shape. So it gets only batches of the usual shape,
    and graph mode runs the others, such as an epoch's last, or sequences of any length.

    A batch's signature is a text that gives its structure, shapes and dtypes.
    """

    def __init__(self, step: Callable[[Tree], Tree], uses_xla: Callable[[], bool]) -> None:
        self._python_step = step
        self._uses_xla = uses_xla
        self._tf_function = make_tf_function(step, jit_compile=None, reduce_retracing=True)
        self._trace_by_signature: dict[str, ConcreteFunction] = {}
        self._xla_function_by_trace: dict[ConcreteFunction, Callable[[Tree], Tree]] = {}
        # The iterator that the batches come from, and the signature of its first batch. The
        # signature is None where no shape is usual, because examples differ in shape.
        self._iterator: weakref.ref[Iterator[Tree]] | None = None
        self._usual_signature: str | None = None

    def __call__(self, data: Tree, iterator: Iterator[Tree]) -> Tree:
        """Run the step on the batch `data`, which has come from `iterator`."""
        signature = repr(tf.nest.map_structure(_describe_tensor, data))
        specs = getattr(iterator, "element_spec", None)  # that of `train_on_batch` has none
        if signature not in self._trace_by_signature:
            self._trace_by_signature[signature] = self._trace(data, specs)
        trace = self._trace_by_signature[signature]

        is_new_iterator = self._iterator is None or self._iterator() is not iterator
        if is_new_iterator:
            self._iterator = None if specs is None else weakref.ref(iterator)
            self._usual_signature = signature if _has_fixed_example_shapes(trace) else None

        if self._uses_xla() and signature == self._usual_signature:
            return self._run_with_xla(trace, data)
        return trace(data)

    def _trace(self, data: Tree, specs: Tree) -> ConcreteFunction:
        """Trace for any batch that the iterator's `specs` allow, or failing that for this one."""

        def relax(x: Tensor, spec: Tree) -> Tree:
            if isinstance(spec, tf.TensorSpec) and spec.shape.rank:
                return spec
            return x

        if specs is not None:
            # A layer may need to know a dimension that is in fact the same in all batches. Any
            # other error comes again in the second trace.
            with contextlib.suppress(Exception):
                relaxed = tf.nest.map_structure(relax, data, specs)
                return self._tf_function.get_concrete_function(relaxed)
        return self._tf_function.get_concrete_function(data)

    def _run_with_xla(self, trace: ConcreteFunction, data: Tree) -> Tree:
        if trace in self._xla_function_by_trace:
            return self._xla_function_by_trace[trace](data)
        # Compiling the trace that exists saves tracing the step again.
        xla_function = make_tf_function(lambda data: trace(data), jit_compile=True)
        self._xla_function_by_trace[trace] = xla_function
        with contextlib.suppress(tf.errors.InvalidArgumentError):
            return xla_function(data)
        # XLA compiles the derivative of a loop only from a trace that was made for XLA.
        xla_function = make_tf_function(self._python_step, jit_compile=True)
        self._xla_function_by_trace[trace] = xla_function
        return xla_function(data)


def _describe_tensor(x: Tensor | None) -> object:
    return None if x is None else (x.shape, x.dtype)


def _has_fixed_example_shapes(trace: ConcreteFunction) -> bool:
    """Whether the trace knows every dimension of its batch, except the number of examples."""
    argument_count = len(trace.inputs) - len(trace.captured_inputs)
    return all(x.shape[1:].is_fully_defined() for x in trace.inputs[:argument_count])
