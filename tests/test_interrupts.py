import os
import signal
import threading

import keras
import numpy as np
import pytest
from keras import layers

from tests.helpers import (
    assert_identical,
    compiled,
    every_evaluator,
    regression_data,
    small_network,
)


def attributes(network):
    return [(vars(layer).get("call"), vars(layer).get("activation")) for layer in network.layers]


@every_evaluator
def test_ctrl_c_while_a_candidate_is_traced_leaves_the_layers_as_they_were(make_strategy):
    network, data = small_network(), regression_data()

    class Interrupt(layers.Layer):
        armed = True

        def call(self, x):
            patch = getattr(vars(network.layers[0]).get("call"), "__qualname__", "")
            if self.armed and ("candidate_calls" in patch or "clean_call" in patch):
                raise KeyboardInterrupt
            return x

    network.add(Interrupt())
    weights, before = network.get_weights(), attributes(network)
    model = compiled(network, make_strategy())
    with pytest.raises(KeyboardInterrupt):
        model.fit(*data, verbose=0)
    assert attributes(network) == before
    assert_identical(network.get_weights(), weights)
    network.layers[-1].armed = False
    assert np.isfinite(model.train_on_batch(*data))


@pytest.fixture
def interruptible():
    """A process that a shell starts in the background ignores Ctrl-C."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def test_ctrl_c_at_any_moment_leaves_the_unperturbed_weights(interruptible):
    model, data = compiled(optimizer=keras.optimizers.SGD(0.0)), regression_data(64)
    options = {"batch_size": 8, "validation_data": data, "verbose": 0}
    model.fit(*data, **options)
    weights = model.network.get_weights()

    class Arm(keras.callbacks.Callback):
        def on_train_begin(self, logs=None):
            # It repeats, since Python drops an interrupt that lands inside a destructor.
            self.timers = [
                threading.Timer(delay + again, os.kill, (os.getpid(), signal.SIGINT))
                for again in (0, 2, 4)
            ]
            for timer in self.timers:
                timer.start()

    for delay in np.linspace(0.05, 0.3, 12):  # noqa: B007
        arm = Arm()
        with pytest.raises(KeyboardInterrupt):
            model.fit(*data, epochs=2000, callbacks=[arm], **options)
        for timer in arm.timers:
            timer.cancel()
        assert_identical(model.network.get_weights(), weights)
