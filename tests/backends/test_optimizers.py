"""Every Keras optimizer, as a pure function, makes the updates that it makes by itself."""

import functools

import keras
import numpy as np
import pytest
from keras import ops, optimizers

from keras_es import Sparsity, Swarm
from keras_es.backends import backend, descent
from keras_es.core import State
from keras_es.optimizers import ClipUp
from keras_es.strategies import OpenES
from tests.helpers import (
    assert_close,
    assert_identical,
    compiled,
    extras_of,
    numbers,
    regression_data,
)


def several(rate, **options):
    biases = {".*bias": optimizers.Adam(rate / 2, **options)}
    return optimizers.MultiOptimizer(optimizers.OptimizerMap(optimizers.SGD(rate), biases))


def scaled(inner):
    """Its scale would overflow in its second step."""
    return optimizers.LossScaleOptimizer(inner, initial_scale=2.0**127, dynamic_growth_steps=1)


WRAPPERS = (optimizers.Optimizer, optimizers.LossScaleOptimizer, optimizers.MultiOptimizer)
PLAIN = {
    name: kind
    for name, kind in vars(optimizers).items()
    if isinstance(kind, type) and issubclass(kind, optimizers.Optimizer) and kind not in WRAPPERS
} | {
    "ClipUp": ClipUp,
    "several": several,
    "ema": functools.partial(optimizers.SGD, use_ema=True, ema_overwrite_frequency=2),
    "accumulation": functools.partial(optimizers.Adam, gradient_accumulation_steps=2),
    "fixed_scale": functools.partial(optimizers.SGD, loss_scale_factor=8.0, clipnorm=0.5),
    "schedule": lambda rate: optimizers.SGD(optimizers.schedules.CosineDecay(rate, 4)),
}
CASES = {name: (make, make) for name, make in PLAIN.items()} | {
    f"scaled_{name}": (lambda rate, name=name: scaled(PLAIN[name](rate)), PLAIN[name])
    for name in ("SGD", "several")
}


def new_weights():
    return [
        keras.Variable(np.full((2, 2), 0.5), dtype="float32", name="kernel"),
        keras.Variable(np.ones(2), dtype="float32", name="bias"),
    ]


@pytest.mark.parametrize("name", CASES)
def test_a_walker_with_twice_the_rate_steps_as_the_optimizer_with_that_rate(name):
    optimizer, reference = CASES[name][0](0.05), CASES[name][1](0.1)
    weights, wanted = new_weights(), new_weights()
    optimizer.build(weights)
    reference.build(wanted)
    variables = State(weights, [], list(optimizer.variables), {})
    state = start = backend.read(variables)
    rng = np.random.default_rng(0)
    for _ in range(3):
        gradients = [ops.array(rng.uniform(-0.5, 0.5, w.shape), "float32") for w in weights]
        state = descent.descend(optimizer, weights, state, gradients, ops.array(2.0))
        reference.apply(list(map(reference.scale_loss, gradients)), wanted)
    assert_close(numbers(state.weights), numbers(wanted), 1e-5)
    assert all(np.isfinite(slot).all() for slot in numbers(state.slots))
    assert_identical(numbers(weights + variables.slots), numbers(start.weights + start.slots))
    assert float(descent.learning_rate(optimizer)) == pytest.approx(0.05)


def test_wrapped_optimizers_train_a_compiled_swarm():
    optimizer = scaled(several(0.02, gradient_accumulation_steps=2, use_ema=True))
    swarm = Swarm(walkers=2, clone_every=None, learning_rate_range=(0.01, 0.04))
    model = compiled(strategy=OpenES(population_size=2), swarm=swarm, optimizer=optimizer)
    history = model.fit(*regression_data(), epochs=8, verbose=0).history
    assert history["loss"][-1] < history["loss"][0]
    assert min(abs(history["swarm_learning_rate"][-1] - rate) for rate in (0.01, 0.04)) < 1e-6
    counters = [i for i, slot in enumerate(optimizer.variables) if slot.name == "iteration"]
    for index in counters[1:]:  # the first is the scale's, which Keras never advances
        assert extras_of(model).array(f"swarm.walkers.slots.{index}").tolist() == [8, 8]


def test_a_moving_average_does_not_erase_an_elite_that_is_never_beaten():
    optimizer = optimizers.SGD(1e4, use_ema=True)
    options = {
        "swarm": Swarm(walkers=2, cloning="copy"),
        "optimizer": optimizer,
        "run_eagerly": True,
    }
    model = compiled(strategy=OpenES(population_size=2), **options)
    before = model.network.get_weights()
    model.fit(*regression_data(), verbose=0)
    assert_identical(model.network.get_weights(), before)


def test_sparsity_finds_a_moving_average_inside_wrappers():
    model = compiled(optimizer=scaled(several(0.1, use_ema=True)), sparsity=Sparsity(0.5))
    with pytest.raises(ValueError, match="`Sparsity` cannot go with `use_ema=True`"):
        model.train_on_batch(*regression_data())
