"""Frozen weights cost no more in training than in inference."""

import keras
import numpy as np
import pytest
from keras import layers, ops

import keras_es
from keras_es.simulation.messages import Job
from keras_es.strategies import Layerwise, OpenES
from tests.helpers import (
    ROOT,
    assert_identical,
    compiled,
    every_evaluator,
    extras_of,
    fit_steps,
    jax_only,
    numbers,
    regression_data,
    sized,
    small_network,
)

FIXTURES = ROOT / "tests" / "fixtures"


class Counted(layers.Dense):
    calls = 0

    def call(self, x):
        type(self).calls += 1
        return super().call(x)


class Noisy(layers.Layer):
    def __init__(self, generator):
        super().__init__()
        self.generator = generator

    def call(self, x):
        return x + keras.random.normal(ops.shape(x), seed=self.generator)


@every_evaluator
def test_what_precedes_the_trainable_layers_runs_once_and_changes_no_result(
    make_strategy, monkeypatch
):
    def second_step():
        keras.utils.set_random_seed(0)
        shared = keras.random.SeedGenerator(1)
        body = [Counted(4, trainable=False), Noisy(shared), layers.Dense(4), Noisy(shared)]
        network = keras.Sequential([keras.Input((4,)), *body, layers.Dense(3)])
        model = compiled(network, sized(make_strategy, population_size=4), run_eagerly=True)
        model.train_on_batch(*regression_data())
        Counted.calls = 0
        return numbers(model.estimate_gradient(*regression_data(), step=1)), Counted.calls

    estimate, calls = second_step()
    monkeypatch.setattr("keras_es.graph.analysis.Analysis._find_prefix", lambda _: [])
    wanted, plain_calls = second_step()
    assert_identical(estimate, wanted)
    # `Layerwise` makes a second clean pass, over the examples that it has chosen.
    assert calls == 1 + (make_strategy is Layerwise) and plain_calls > 4


class Branching(keras.Model):
    def __init__(self):
        super().__init__()
        self.frozen, self.head = layers.Dense(4, trainable=False), layers.Dense(3)
        self.frozen.build((None, 4))

    def call(self, x):
        return self.head(ops.cond(ops.sum(x * x) > 0, lambda: self.frozen(x), lambda: x))


def test_a_frozen_layer_within_a_branch_is_run_again():
    model = compiled(Branching(), OpenES(population_size=16), optimizer=keras.optimizers.Adam(0.05))
    data = regression_data()
    before = model.evaluate(*data, verbose=0)
    fit_steps(model, 40, *data)
    assert model.evaluate(*data, verbose=0) < before / 2


def partly_frozen():
    network = small_network()
    network.layers[0].trainable = False
    return network


def test_a_swarm_shares_the_frozen_weights_and_sees_when_they_are_set():
    model = compiled(partly_frozen(), OpenES(population_size=4), swarm=keras_es.Swarm(walkers=2))
    frozen, (x, y) = model.network.layers[0], regression_data()
    model.train_on_batch(x, y)
    assert not [name for name in extras_of(model).variables if "buffers" in name]
    assert_identical(model.export_walker(0).layers[0].get_weights(), frozen.get_weights())
    frozen.kernel.assign(2 * frozen.kernel)
    wanted = np.mean((numbers([model.network(x)])[0] - y) ** 2)
    model.reset_metrics()
    assert model.train_on_batch(x, y) == pytest.approx(wanted, 1e-4)


def test_a_swarm_of_the_first_release_goes_on_without_its_copies():
    model = keras.saving.load_model(FIXTURES / "v1_frozen.keras")
    frozen = model.network.layers[0].get_weights()
    assert_identical(model.export_walker(0).layers[0].get_weights(), frozen)
    before = model.network.get_weights()[-1]
    fit_steps(model, 3, *regression_data())
    assert_identical(model.network.layers[0].get_weights(), frozen)
    assert 0 < np.abs(model.network.get_weights()[-1] - before).max() < 1
    assert len(extras_of(model).arrays("swarm.walkers.buffers")) == 2  # of its BatchNorm


def test_a_frozen_weight_that_its_layer_assigns_is_kept():
    class Counting(layers.Layer):
        def build(self, shape):
            self.count = self.add_weight((), "zeros")

        def call(self, x, training=False):
            if training:
                self.count.assign(self.count + 1)
            return x

    counting = Counting(trainable=False)
    model = compiled(keras.Sequential([keras.Input((4,)), counting, layers.Dense(3)]), "open_es")
    fit_steps(model, 3, *regression_data())
    assert counting.count.numpy() == 3


def test_a_worker_is_sent_only_the_weights_that_have_changed():
    held, job = [np.ones(3), np.ones(2)], Job([np.ones(3), np.zeros(2)], None)
    assert job.without_known_weights(held).weights[0] is None
    assert_identical(job.without_known_weights(held).with_known_weights(held).weights, job.weights)


@jax_only
def test_a_compiled_step_does_not_copy_them():
    model = compiled(partly_frozen(), OpenES(population_size=4))
    kernel = model.network.layers[0].kernel
    address = kernel.value.unsafe_buffer_pointer()
    held = kernel.value  # so that a copy cannot get its address
    fit_steps(model, 2, *regression_data())
    assert kernel.value.unsafe_buffer_pointer() == address and not held.is_deleted()
