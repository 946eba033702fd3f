"""What the traced step is made of."""

import keras
import numpy as np
import pytest
from keras import layers

from keras_es.strategies import Layerwise, OpenES, PerExampleES
from tests.helpers import (
    compiled,
    prepare,
    regression_data,
    small_network,
    tensorflow_only,
    whole_model,
)

tf = pytest.importorskip("tensorflow")
from tensorflow.python.framework.kernels import get_registered_kernels_for_op  # noqa: E402

pytestmark = tensorflow_only


def operations(model, data):
    """Every operation of the step, those in loops too."""
    prepare(model, *data)

    def walk(graph):
        for op in graph.get_operations():
            yield op
            for name in {"body", "f"} & set(op.node_def.attr):
                yield from walk(graph._get_function(op.get_attr(name).name).graph)

    step = tf.function(model.train_step, autograph=False).get_concrete_function(data)
    return list(walk(step.graph))


def runs_on_a_gpu(op):
    def admits(kernel):
        return all(
            op.get_attr(rule.name).as_datatype_enum in rule.allowed_values.list.type
            for rule in kernel.constraint
        )

    kernels = get_registered_kernels_for_op(op.type).kernel
    return any(kernel.device_type in ("GPU", "DEFAULT") and admits(kernel) for kernel in kernels)


def sizes(op):
    return [tensor.shape.num_elements() or 0 for tensor in op.outputs if tensor.shape.rank]


@pytest.mark.parametrize(
    "strategy",
    [
        OpenES(population_size=8, chunk_size=4),
        PerExampleES(population_size=8, chunk_size=4, distribution="gaussian", noise_rank=1),
        Layerwise(probes=2),
    ],
)
def test_the_step_takes_no_derivative_and_can_stay_on_a_gpu(strategy, monkeypatch):
    for name in ("GradientTape", "gradients"):
        monkeypatch.setattr(tf, name, None)
    network = keras.Sequential([keras.Input((4,)), layers.Dense(4096, "relu"), layers.Dense(3)])
    model = compiled(network, strategy)
    found = operations(model, regression_data())
    assert not [op.name for op in found if "grad" in op.type.lower()]
    assert not {op.type for op in found} & {"PyFunc", "EagerPyFunc", "PyFuncStateless"}
    large = [op for op in found if max(sizes(op), default=0) >= 256]
    assert any(op.type == "BitwiseXor" for op in large)
    if tf.test.is_built_with_cuda():  # other builds list no GPU kernels
        assert not {op.type for op in large if not runs_on_a_gpu(op)}
    integers = [t for op in large for t in op.outputs if t.dtype == tf.int32 and t.shape.rank]
    assert all(t.shape.num_elements() < 256 for t in integers)
    assert not any(variable.dtype == "int32" for variable in model.variables)


@whole_model
def test_low_rank_candidates_never_have_kernels_of_their_own(make_strategy):
    network = keras.Sequential(
        [keras.Input((4,)), layers.Dense(200, "relu"), layers.Dense(300, "relu"), layers.Dense(3)]
    )
    model = compiled(network, make_strategy(population_size=32, noise_rank=1, chunk_size=16))
    found = operations(model, regression_data(4))
    assert max(size for op in found for size in sizes(op)) < 2 * 200 * 300
    products = [tuple(op.outputs[0].shape) for op in found if op.type == "MatMul"]
    assert (8 * 4, 300) in products  # one product for a chunk's eight candidates of each sign


def test_a_layer_that_xla_lacks_runs_in_graph_mode(monkeypatch):
    monkeypatch.setattr("keras_es.sources.planning._STEPS_FOR_XLA", 0)

    class OnTheHost(layers.Layer):
        def call(self, x):
            return tf.ensure_shape(tf.numpy_function(np.round, [x], x.dtype), x.shape)

    network = keras.Sequential([small_network(), OnTheHost()])
    model = compiled(network, OpenES(population_size=2), jit_compile="auto")
    data = regression_data()
    loss = model.evaluate(*data, verbose=0)
    assert model.train_on_batch(*data) == pytest.approx(loss)
    assert not model.jit_compile


def test_an_attempt_to_vectorise_that_fails_logs_no_error(caplog, monkeypatch):
    monkeypatch.setattr(tf.get_logger(), "propagate", True)
    body = [layers.Conv2D(4, 3, padding="same"), layers.SeparableConv2D(4, 3, 2), layers.Flatten()]
    network = keras.Sequential([keras.Input((8, 8, 1)), *body, layers.Dense(2)])
    model = compiled(network, Layerwise())
    model.fit(np.random.normal(size=(12, 8, 8, 1)), np.ones((12, 2)), batch_size=8, verbose=0)
    assert [record.message for record in caplog.records if record.levelname == "ERROR"] == []
    tf.get_logger().error("of the user's own")
    assert "of the user's own" in caplog.text
