"""A step compiles once for each shape, and a slow first step explains itself."""

import logging
import threading

import keras
import numpy as np
import pytest
from keras import layers, ops

from keras_es.core import trees
from keras_es.strategies import OpenES
from tests.helpers import BACKEND, compiled, prepare, regression_data, strategy_of


class Counting(layers.Layer):
    """Notes the size of the batch in every trace."""

    def __init__(self, sizes):
        super().__init__()
        self.note = sizes.append

    def call(self, x):
        self.note(x.shape[0])
        return x


def test_further_executions_epochs_and_fits_compile_nothing(caplog):
    sizes = []
    network = keras.Sequential([keras.Input((4,)), layers.Dense(3), Counting(sizes)])
    model = compiled(network, OpenES(population_size=2), optimizer="sgd", steps_per_execution=2)
    if BACKEND == "jax":
        caplog.set_level(logging.DEBUG, "jax._src.dispatch")

    def counts():
        return len(sizes), caplog.text.count("XLA compilation of jit(train_step)")

    seen = []
    note = keras.callbacks.LambdaCallback(on_train_batch_end=lambda *_, **__: seen.append(counts()))
    for _ in range(2):
        model.fit(*regression_data(20), batch_size=4, epochs=2, callbacks=[note], verbose=0)
    assert seen == [(len(sizes), int(BACKEND == "jax"))] * 12
    assert model.optimizer.iterations.numpy() == 20


def test_the_program_does_not_grow_with_the_square_of_the_variables():
    def step(leaves):
        return trees.select(trees.all_finite(leaves), leaves, [-leaf for leaf in leaves])

    leaves = [ops.ones((3,)) for _ in range(20)]
    if BACKEND == "jax":
        import jax

        program = jax.jit(step).lower(leaves).compile().as_text()
    else:
        import tensorflow as tf

        traced = tf.function(step, jit_compile=True, autograph=False)
        program = traced.experimental_get_compiler_ir(leaves)(stage="optimized_hlo")
    assert 20 <= program.count(" and(") < 100


def test_a_slow_first_step_names_the_wait_and_the_way_out(monkeypatch, caplog):
    told = threading.Event()
    monkeypatch.setattr("keras_es.backends.waiting._SECONDS_BEFORE_WARNING", 0.0)
    monkeypatch.setattr(caplog.handler, "flush", told.set)

    def prepare(data):
        told.wait(60)
        raise KeyboardInterrupt

    model = compiled(jit_compile=True)
    monkeypatch.setattr(model, "_prepare", prepare)
    with pytest.raises(KeyboardInterrupt):
        model.train_on_batch(*regression_data())
    assert "compiled by XLA" in caplog.text
    assert ("run_eagerly=True" if BACKEND == "jax" else "jit_compile=False") in caplog.text


class Branching(layers.Dense):
    def call(self, x):
        kernel = ops.convert_to_tensor(self.kernel)
        return x @ ops.cond(ops.all(kernel == 0), lambda: kernel, lambda: kernel / ops.norm(kernel))


def planned(layer, strategy="open_es", **options):
    """The automatic choices for a network that ends in `layer`. No step is compiled."""
    network = keras.Sequential([keras.Input((4,)), layers.Dense(3), layer])
    model = compiled(network, strategy, **{"jit_compile": "auto"} | options)
    prepare(model, *regression_data())
    return strategy_of(model)


def ramp(x):
    """The length of its range depends on the values of `x`."""
    return x * ops.mean(ops.cast(ops.arange(ops.cast(2 + ops.max(ops.abs(x)), "int32")), x.dtype))


def shifted(x):
    """So does where its slice begins."""
    start = ops.cast(ops.max(x) > 0, "int32")
    return ops.reshape(ops.concatenate([x, x], 1)[:, start : start + 3], (-1, 3))


@pytest.mark.skipif(BACKEND != "tensorflow", reason="JAX refuses shapes that depend on values")
class TestTheChoiceOfXla:
    @pytest.fixture(autouse=True)
    def at_once(self, monkeypatch):
        monkeypatch.setattr("keras_es.sources.planning._STEPS_FOR_XLA", 0)

    def test_it_is_chosen_for_plain_layers(self):
        plain = [layers.Dropout(0.1), layers.BatchNormalization(), layers.Dense(3, trainable=False)]
        assert planned(keras.Sequential(plain)).source.choices.jit_compile

    @pytest.mark.parametrize("function", [ramp, shifted])
    def test_it_is_not_where_each_step_would_compile_again(self, function):
        assert not planned(layers.Lambda(function, output_shape=(3,))).source.choices.jit_compile

    def test_nor_for_a_branch_on_weights(self):
        assert planned(Branching(3)).source.choices.jit_compile is False

    def test_a_network_of_many_variables_starts_without_it_on_a_cpu(self, monkeypatch):
        monkeypatch.setattr("keras_es.sources.planning._MOST_XLA_VARIABLES", 3)
        strategy = planned(layers.Dense(3), "layerwise")
        assert not (
            strategy.source.choices.jit_compile or any(stage.fused for stage in strategy.stages)
        )

    @pytest.mark.parametrize("deterministic", [False, True])
    def test_stages_follow_op_determinism(self, deterministic, monkeypatch):
        from tensorflow.python.framework import config

        monkeypatch.setattr(config, "is_op_determinism_enabled", lambda: deterministic)
        monkeypatch.setattr("keras_es.sources.planning.prefers_xla", lambda *_: False)
        fused = [stage.fused for stage in planned(layers.Dense(3), "layerwise").stages]
        np.testing.assert_array_equal(fused, [not deterministic] * 2)
