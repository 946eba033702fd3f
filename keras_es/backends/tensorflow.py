"""The step on TensorFlow, where a compiled function reads and assigns variables itself."""

import contextlib
import itertools
import operator
import re
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_es.backends.base import BaseTrainer, Graph, announcing_wait
from keras_es.backends.tracing import ON_COPIES, TracedStep, errors_unlogged, side_by_side, traced
from keras_es.core import Devices, Logs, State, Tensor, Tree, compat
from keras_es.core.compat import StepFunction, updaters
from keras_es.core.trees import to_tensors

# Without XLA, TensorFlow still runs a graph, and that is the faster for convolutions on a CPU.
HAS_GRAPH_MODE = True
WITHOUT_TF32 = "tf.config.experimental.enable_tensor_float_32_execution(False)"


@contextlib.contextmanager
def _unscoped() -> Iterator[None]:
    """Leave the scope of any strategy for a while."""
    graph, is_scoped = tf.compat.v1.get_default_graph(), tf.distribute.has_strategy()
    with compat.without_tf_strategy(graph) if is_scoped else contextlib.nullcontext():
        yield


class Trainer(BaseTrainer):
    fit = _unscoped()(keras.Model.fit)
    evaluate = _unscoped()(keras.Model.evaluate)
    predict = _unscoped()(keras.Model.predict)
    train_on_batch = _unscoped()(keras.Model.train_on_batch)
    test_on_batch = _unscoped()(keras.Model.test_on_batch)
    predict_on_batch = _unscoped()(keras.Model.predict_on_batch)

    def __init__(self, network: keras.Model, **options: Any) -> None:
        super().__init__(**options)
        strategy = compat.take_tf_strategy(self, network)  # so Keras leaves the batch whole
        object.__setattr__(self, "_device_names", _devices_of(strategy))  # untracked

    @contextlib.contextmanager
    def _stepping(self, *args: Tree) -> Iterator[tuple[Tree, Callable[[Logs], Tree]]]:
        data = _whole_batch(*args)
        if tf.executing_eagerly():
            data = to_tensors(data)
            self._prepare(data)
        with self._undistributed():
            yield data, lambda logs: logs

    def test_step(self, data: Tree) -> dict[str, Tensor]:
        data = _whole_batch(data)
        returns = None if self._has_data else self._play(data)
        with self._undistributed(writes=False):
            return super().test_step(data) if returns is None else self._count(returns)

    def make_train_function(self, force: bool = False) -> None:
        if self.train_function is not None and not force and self._is_prepared():
            return

        def first_step(iterator: Iterator[Tree]) -> dict[str, Tensor]:
            # The batch is put back, not peeked at: a generator could not give it twice.
            data = next(iterator)
            with announcing_wait(self, not self._has_data, HAS_GRAPH_MODE):
                self._prepare(self._tensors(data))
                super(Trainer, self).make_train_function(force=True)
                assert self.train_function
                return self.train_function(iterator, data)

        self.train_function = first_step

    def make_test_function(self, force: bool = False) -> None:
        with self._stock_jit_compile():
            super().make_test_function(force)

    def make_predict_function(self, force: bool = False) -> None:
        with self._stock_jit_compile():
            super().make_predict_function(force)

    def _make_loop(
        self, step: StepFunction, stock: Callable[[StepFunction], StepFunction], **options: Any
    ) -> StepFunction:
        """Keras's loop over `steps_per_execution` is a second graph, with a second compilation.

        This one is in Python, so that every batch meets the same traced step.
        """
        with compat.with_jit_compile(self, self._compiles_whole_steps):
            plain = stock(step)
        is_training = step == self.train_step and not self.run_eagerly
        training = TracedStep(step, self._uses_xla)

        def steps(iterator: Iterator[Tree], first: Tree = None) -> Tree:
            rest = itertools.islice(iterator, self.steps_per_execution - 1)
            for data in itertools.chain([next(iterator) if first is None else first], rest):
                if not self._has_data:
                    logs = step(data)
                else:
                    logs = training(self._tensors(data), iterator) if is_training else plain([data])
            return logs

        return steps

    def _tensors(self, data: Tree) -> Tree:
        return compat.taking_tf_optionals(self, to_tensors)(_whole_batch(data))

    def _uses_xla(self) -> bool:
        self._settle_xla()
        return self._compiles_whole_steps

    @property
    def _compiles_whole_steps(self) -> bool:
        """XLA would put it all on one device, so with several it gets each device's part alone."""
        return bool(self.jit_compile) and len(self._device_names) < 2

    def _compile_function(self, function: StepFunction) -> StepFunction:
        if self._has_data and not self.run_eagerly:
            function = traced(function, self._compiles_whole_steps, reduce_retracing=True)

        def call(*args: Tree) -> Tree:
            with self._undistributed(writes=False):
                return function(*args)

        return call

    def _devices(self, jit_compile: bool) -> Devices:
        return _dealer(self._device_names, fused if jit_compile else operator.call)

    def _undistributed(self, writes: bool = True) -> compat.Context:
        if not self._device_names:
            return _unscoped()
        return _on_first_copies(self, self._device_names, writes)

    def _stock_jit_compile(self) -> compat.Context:
        """The automatic choice is about training. Plain passes run as Keras would run them."""
        if not self._jit_is_automatic:
            return contextlib.nullcontext()
        return compat.with_jit_compile(self, compat.stock_jit_compile(self) and self.jit_compile)


def read(variables: Tree) -> Tree:
    return keras.tree.map_structure(lambda v: tf.convert_to_tensor(v.value), variables)


def descend(
    optimizer: keras.Optimizer, variables: State, state: State, gradients: list[Tensor]
) -> State:
    # TensorFlow's optimizers work only in their own variables.
    held = variables.weights + variables.slots
    before = read(held)
    try:
        # Weight decay needs no gradient, so it could run even in a step whose fitness then raises.
        with tf.control_dependencies([tf.group(gradients)]):
            _assign(held, state.weights + state.slots)
        optimizer.apply([optimizer.scale_loss(g) for g in gradients], variables.weights)
        return state._replace(weights=read(variables.weights), slots=read(variables.slots))
    finally:
        _assign(held, before)


def gradient(
    function: Callable[[list[Tensor]], tuple[Tensor, Tree]], weights: list[Tensor]
) -> tuple[list[Tensor], Tree]:
    with tf.GradientTape(watch_accessed_variables=False) as tape:
        tape.watch(weights)
        value, rest = function(weights)
    gradients = tape.gradient(value, weights, unconnected_gradients="zero")
    return list(map(tf.convert_to_tensor, gradients)), rest


def map_rows(function: Callable[[Tree], Tree], stack: Tree) -> Tree:
    leaves = tf.nest.flatten(stack)

    def row(index: Tensor) -> Tree:
        return tf.nest.pack_sequence_as(stack, [leaf[index] for leaf in leaves])

    if tf.executing_eagerly():
        results = [function(row(index)) for index in range(len(leaves[0]))]
        return tf.nest.map_structure(lambda *rows: tf.stack(rows), *results)
    body = traced(lambda index: function(row(index)), None).get_concrete_function(
        tf.TensorSpec((), tf.int32)
    )
    signature = tf.nest.map_structure(tf.TensorSpec.from_tensor, body.structured_outputs)
    indices = tf.range(leaves[0].shape[0])
    return tf.map_fn(body, indices, parallel_iterations=1, fn_output_signature=signature)


def loop(start: int, stop: int, body: Callable[[Tensor, Tree], Tree], first: Tree) -> Tree:
    return tf.while_loop(
        lambda turn, _: turn < stop,
        lambda turn, held: (turn + 1, body(turn, held)),
        (start, first),
        parallel_iterations=1,
    )[1]


def vectorized_map(function: Callable[[Tree], Tree], stack: Tree) -> Tree:
    # It is a function of its own, so that an attempt that fails leaves nothing in the step. An
    # error that is the user's own comes again in the loop.
    attempt = None
    with contextlib.suppress(Exception), errors_unlogged(), side_by_side(on_accelerator()):
        attempt = traced(lambda: tf.vectorized_map(function, stack), None).get_concrete_function()
    return map_rows(function, stack) if attempt is None else attempt()


def look_up(table: np.ndarray, places: Tensor) -> Tensor:
    return tf.gather(table, places)


def fused(function: Callable[[], Tree]) -> Tree:
    return traced(function, jit_compile=True)()


def compile_pure(function: Callable[..., Tree]) -> Callable[..., Tree]:
    return traced(function, jit_compile=False)


def compile_policy(
    function: Callable[[Tree, Tree], Tree], jit_compile: bool | None
) -> Callable[[Tree], Callable[[Tree], Tree]]:
    traces: dict[Any, Any] = {}

    def first_call(*arguments: Tree) -> Any:
        # XLA runs a small policy on one thread. Graph mode spends longer on waking the others.
        with tf.device("CPU"):
            xla = jit_compile
            if xla is None:
                xla = can_use_xla(lambda both: function(*both), arguments)
            return traced(function, xla).get_concrete_function(*arguments)

    def bind(constants: Tree) -> Callable[[Tree], Tree]:
        with tf.device("CPU"):
            constants = to_tensors(constants)
        leaves = tf.nest.flatten(constants)
        shapes = tuple(tuple(leaf.shape) for leaf in leaves)

        def call(x: Tree) -> Tree:
            arrays = tf.nest.flatten(x)
            form = (shapes, *((array.shape, array.dtype) for array in arrays))
            if form not in traces:
                traces[form] = first_call(constants, to_tensors(x))
            with tf.device("CPU"):
                outputs = compat.call_tf_function(
                    traces[form], [*leaves, *map(tf.constant, arrays)]
                )
            return tf.nest.map_structure(lambda output: output.numpy(), outputs)

        return call

    return bind


def call_on_host(
    function: Callable[[list[np.ndarray]], np.ndarray],
    stacks: list[Tensor],
    shape: tuple[int, ...],
    dtype: str,
) -> Tensor:
    def on_arrays(*arrays: Tensor) -> np.ndarray:
        return function(list(map(np.array, arrays)))

    if tf.executing_eagerly():
        return tf.convert_to_tensor(on_arrays(*stacks))
    result = tf.numpy_function(on_arrays, stacks, dtype, stateful=False, name=ON_COPIES)
    return tf.reshape(result, (*keras.ops.shape(stacks[0])[:2], *shape))


def trace(function: Callable[[list[Tensor]], list[Tensor]], arguments: list[Tensor]) -> Graph:
    graph = traced(function, jit_compile=False).get_concrete_function(arguments).graph
    operations = [
        ([x.op.name for x in op.inputs], [op.name]) for op in graph.get_operations() if op.inputs
    ]
    inputs = [x.op.name for x in graph.inputs[: len(arguments)]]
    return Graph(inputs, operations, [x.op.name for x in graph.outputs])


def exact_matmul(a: Tensor, b: Tensor) -> Tensor:
    if not (a.dtype == tf.float32 and rounds_products()):
        return tf.matmul(a, b)
    # Each factor is the sum of its first ten bits and of the rest, and both survive the rounding.
    first = [tf.bitcast(tf.bitcast(x, tf.uint32) & np.uint32(0xFFFFE000), x.dtype) for x in (a, b)]
    return tf.matmul(*first) + (tf.matmul(a - first[0], b) + tf.matmul(first[0], b - first[1]))


def rounds_products() -> bool:
    gpus = map(tf.config.experimental.get_device_details, tf.config.get_visible_devices("GPU"))
    is_recent = all(gpu.get("compute_capability", (0,)) >= (8,) for gpu in gpus)
    return (
        on_accelerator()
        and is_recent
        and tf.config.experimental.tensor_float_32_execution_enabled()
    )


def correlate(x: Tensor, maps: Tensor, layer: keras.Layer) -> Tensor | None:
    if tuple(layer.dilation_rate) != (1, 1):
        return None
    # The operation is named after its usual caller.
    shape, strides = layer.kernel.shape, (1, *layer.strides, 1)
    return tf.compat.v1.nn.conv2d_backprop_filter(x, shape, maps, strides, layer.padding.upper())


def row_by_row(rows: np.ndarray) -> object:
    return tf.data.Dataset.from_tensor_slices(rows[:, None])


def current_trace() -> object:
    return tf.compat.v1.get_default_graph()


def lacks_values(error: BaseException) -> bool:
    return bool(re.search("symbolic tf.Tensor|symbolic `tf.Tensor|SymbolicTensor", str(error)))


def on_accelerator() -> bool:
    return any(device.device_type != "CPU" for device in tf.config.get_visible_devices())


def can_use_xla(function: Callable[[Tree], Tree], arguments: Tree) -> bool:
    # Where a shape depends on an argument's value, XLA takes that argument for a constant, and
    # compiles again for each new value: in training, at every step. A branch comes to the same once
    # candidates are vectorised.
    compiled = traced(function, jit_compile=True)
    try:
        graph = compiled.get_concrete_function(arguments).graph
        if _operations(graph) & {"If", "StatelessIf"}:
            return False
        program = compiled.experimental_get_compiler_ir(arguments)(stage="hlo")
    except Exception:  # as above
        return False
    parameters = re.findall(r" parameter\(\d+\)", program[program.index("\nENTRY ") :])
    return len(parameters) == len(graph.inputs)


def _operations(graph: tf.Graph) -> set[str]:
    whole = graph.as_graph_def()
    bodies = [whole.node, *(function.node_def for function in whole.library.function)]
    return {node.op for body in bodies for node in body}


def _assign(variables: list[keras.Variable], values: list[Tensor]) -> None:
    for variable, value in zip(variables, values, strict=True):
        variable.assign(value)


# Several devices. `MirroredStrategy.run` would split the batch, and candidates that are ranked
# together would meet different data. So the step runs once, outside the strategy's scope, on the
# whole batch and on the first copy of each variable. It deals its passes out to the devices, and
# then sets the other copies.


def _devices_of(strategy: tf.distribute.Strategy | None) -> tuple[str, ...]:
    if strategy is None:
        return ()
    if not isinstance(strategy, tf.distribute.MirroredStrategy | tf.distribute.OneDeviceStrategy):
        raise ValueError(
            "On TensorFlow, keras_es runs under `MirroredStrategy` only, on one machine: Keras's "
            "own `fit` fails under `MultiWorkerMirroredStrategy`. For several machines, use "
            "`keras.distribution.DataParallel` with KERAS_BACKEND=jax on data, or `engine='ray'` "
            f"on a simulator. Received: {type(strategy).__name__}"
        )
    return tuple(strategy.extended.worker_devices)


def _dealer(names: tuple[str, ...], call: Callable[[Callable[[], Tree]], Tree]) -> Devices:
    def run(place: int, function: Callable[[], Tree]) -> Tree:
        with tf.device(names[place]):
            return call(function)

    return Devices(len(names), run) if len(names) > 1 else Devices()


def _whole_batch(data: Tree) -> Tree:
    """The batch, put together again if it comes from a distributed dataset."""
    return keras.tree.map_structure(
        lambda part: tf.concat(part.values, 0) if _is_distributed(part) else part, data
    )


@contextlib.contextmanager
def _on_first_copies(model: keras.Model, names: tuple[str, ...], writes: bool) -> Iterator[None]:
    """Each variable stands for its first copy. If `writes`, the others then take its value."""
    optimizer = getattr(model, "optimizer", None)
    state = [*model.variables, *(optimizer.variables if optimizer else [])]
    mirrored = list(filter(_is_distributed, map(compat.stored_value, state)))
    with _unscoped(), tf.device(names[0]):
        with contextlib.ExitStack() as stack:
            # A metric's copies are summed when they are read, so only the first may count.
            for variable in state + model.metrics_variables:
                if _is_distributed(copies := compat.stored_value(variable)):
                    stack.enter_context(compat.storing(variable, copies.values[0]))
            for part in updaters(optimizer) if optimizer else []:
                stack.enter_context(compat.with_tf_strategy(part, tf.distribute.get_strategy()))
            yield
        for first, *others in (variable.values for variable in mirrored if writes):
            for other in others:
                other.assign(first)


def _is_distributed(value: object) -> bool:
    return isinstance(value, tf.distribute.DistributedValues)
