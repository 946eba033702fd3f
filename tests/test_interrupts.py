import os
import signal
import threading

import keras
import numpy as np
import pytest
from keras import layers

from keras_es.strategies import OpenES
from tests.helpers import (
    assert_identical,
    compiled,
    every_evaluator,
    jax_only,
    prepare,
    regression_data,
    sized,
    small_network,
)
from tests.resumable import state


def attributes(network):
    return [(vars(layer).get("call"), vars(layer).get("activation")) for layer in network.layers]


@every_evaluator
def test_ctrl_c_while_a_candidate_is_traced_leaves_the_layers_as_they_were(make_strategy):
    network, data = small_network(), regression_data()

    class Interrupt(layers.Layer):
        armed = False

        def call(self, x):
            if self.armed and "call" in vars(network.layers[0]):
                raise KeyboardInterrupt
            return x

    network.add(Interrupt())
    weights, before = network.get_weights(), attributes(network)
    model = compiled(network, sized(make_strategy, population_size=2))
    prepare(model, *data).test_on_batch(*data)
    network.layers[-1].armed = True
    with pytest.raises(KeyboardInterrupt):
        model.fit(*data, verbose=0)
    assert attributes(network) == before
    assert_identical(network.get_weights(), weights)
    network.layers[-1].armed = False
    assert np.isfinite(model.train_on_batch(*data))


@jax_only
@pytest.mark.parametrize("method", ["fit", "train_on_batch"])
def test_ctrl_c_while_keras_waits_for_the_logs_of_a_step_arrives(method, monkeypatch):
    import jax

    model, data = compiled(strategy=OpenES(population_size=4)), regression_data(8)
    model.train_on_batch(*data)

    def interrupt(array):
        monkeypatch.undo()
        raise KeyboardInterrupt

    def step(state, batches, stock=model.train_function):
        logs, state = stock(state, batches)
        # Whichever of the two first reads a log has to wait for the step.
        monkeypatch.setattr(jax, "device_get", interrupt)
        monkeypatch.setattr(keras.src.backend.ops, "convert_to_numpy", interrupt)
        return logs, state

    model.train_function = step
    callback = keras.callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: None)
    options = {"callbacks": [callback], "verbose": 0} if method == "fit" else {}
    with pytest.raises(KeyboardInterrupt):
        getattr(model, method)(*data, **options)


@pytest.fixture
def interruptible():
    """A process that a shell starts in the background ignores Ctrl-C."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def test_ctrl_c_at_any_moment_leaves_the_state_of_a_finished_step(interruptible, tmp_path):
    """Every batch is the same, so a run that nothing interrupts must pass through those states."""
    model, (x, y) = compiled(strategy=OpenES(population_size=4)), regression_data(8)
    model.optimizer.build(model.trainable_variables)
    model.save_weights(tmp_path / "first.weights.h5")

    def fit(steps, epochs, on_train_batch_end):
        callback = keras.callbacks.LambdaCallback(on_train_batch_end=on_train_batch_end)
        data = np.tile(x, (steps, 1)), np.tile(y, (steps, 1))
        model.fit(*data, 8, epochs, 0, [callback], validation_data=(x, y), shuffle=False)

    def arm(batch, logs):
        if not timers:  # It repeats, since Python drops an interrupt that lands in a destructor.
            for again in (0, 2, 4):
                timers.append(threading.Timer(delay + again, os.kill, (os.getpid(), signal.SIGINT)))
                timers[-1].start()

    fit(8, 1, lambda batch, logs: None)
    left = {}
    for delay in np.linspace(0.01, 0.12, 12):  # noqa: B007
        timers = []
        with pytest.raises(KeyboardInterrupt):
            fit(8, 2000, arm)
        for timer in timers:
            timer.cancel()
        left[int(model.optimizer.iterations.numpy())] = state(model)
    assert len({arrays[-1].tobytes() for arrays in left.values()}) == 12

    def compare(batch, logs):
        if batch + 1 in left:
            assert_identical(left.pop(batch + 1), state(model.history.model))  # which syncs JAX

    model.load_weights(tmp_path / "first.weights.h5")
    fit(max(left), 1, compare)
    assert not left
