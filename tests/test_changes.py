"""What a callback changes in a fitness or a loss acts from the next epoch on."""

import functools
import os
import pickle
import types

import cloudpickle
import gymnasium
import keras
import numpy as np
import pytest
from keras import ops

from keras_es.core.closures import Watch
from keras_es.fitness import BlackBox, Gym, NumPy
from keras_es.simulation.policy import Compiling
from keras_es.simulation.runner import Setup
from keras_es.strategies import OpenES
from keras_es.workers.shipping import Shipper
from tests.helpers import compiled, regression_data
from tests.simulation import toys
from tests.simulation.toys import linear, simulated

X, Y = regression_data(4)
GOALS = [1.0, 1.0, 3.0]
OFFSET = 0.0


def in_each_epoch(change):
    return keras.callbacks.LambdaCallback(on_epoch_begin=lambda epoch, _: change(GOALS[epoch]))


def still_model(**options):
    """Its outputs stay zero."""
    network = linear(4, 3, kernel_initializer="zeros")
    strategy = OpenES(population_size=2, sigma=0.1)
    return compiled(network, strategy, optimizer=keras.optimizers.SGD(0.0), **options)


def test_a_watch_sees_what_the_code_reads_and_nothing_else(monkeypatch):
    class Penalty:
        __slots__ = ("log", "rate")
        power = 1

        def __call__(self, calls=[]):  # noqa: B006
            calls.append(None)
            return self.rate * self.power + settings.table[0] + stage["goal"] + OFFSET

    penalty = Penalty()
    penalty.rate = float("nan")
    settings = types.SimpleNamespace(table=np.zeros(2))
    stage = {"goal": 0}
    watch = Watch(lambda: [penalty], reads_variables=False)
    assert not watch.has_changed()
    with watch.calling():
        penalty()
    changes = [
        lambda: setattr(penalty, "rate", 2.0),
        lambda: setattr(Penalty, "power", 2),
        lambda: settings.table.fill(1),
        lambda: stage.update(goal=1),
        lambda: monkeypatch.setitem(globals(), "OFFSET", 1.0),
    ]
    for number, change in enumerate(changes):
        penalty()
        penalty.log = settings.unread = number
        assert not watch.has_changed()
        change()
        assert watch.has_changed()


@pytest.mark.slow
def test_a_variable_acts_with_no_new_trace_and_a_number_with_one():
    multiplier = keras.Variable(1.0, trainable=False)
    stage = {"goal": 1.0, "traces": 0}

    def loss(y_true, y_pred):
        stage["traces"] += 1
        return multiplier * ops.mean(ops.abs(y_pred - stage["goal"]), -1)

    model = still_model(loss=loss)
    traces = []
    count = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: traces.append(stage["traces"]))
    options = {"epochs": 3, "validation_data": (X, Y), "verbose": 0}
    history = model.fit(
        X, Y, callbacks=[in_each_epoch(multiplier.assign), count], **options
    ).history
    assert history["loss"] == history["val_loss"] == GOALS
    assert len(set(traces)) == 1

    move = in_each_epoch(lambda goal: stage.update(goal=goal))
    history = model.fit(X, Y, callbacks=[move, count], **options).history
    assert history["loss"] == history["val_loss"] == [3.0, 3.0, 9.0]
    assert traces[0] == traces[4] < traces[5]


@pytest.mark.slow
def test_single_batches_and_estimates_follow_an_attribute_and_a_variable():
    class Score:
        sign = 1.0
        factor = keras.Variable(1.0, trainable=False)

        def __call__(self, y_true, y_pred):
            return self.sign * self.factor * (1 + ops.sum(y_pred, -1))

    score = Score()
    model = still_model(loss=None, fitness=score)
    for sign, factor in [(1.0, 1.0), (-1.0, 1.0), (-1.0, -2.0)]:
        score.sign = sign
        score.factor.assign(factor)
        assert model.train_on_batch(X, Y, return_dict=True)["fitness"] == sign * factor
        assert model.evaluate(X, Y, verbose=0, return_dict=True)["fitness"] == sign * factor
        estimate = np.sign(model.estimate_gradient(X, Y, step=0)[1]) * np.sign(sign * factor)
        if sign > 0:
            first = estimate
        np.testing.assert_array_equal(estimate, first)


@pytest.mark.slow
def test_validation_reads_the_networks_present_weights():
    model = still_model(loss=None, fitness=lambda y_true, y_pred: 0 * y_pred[:, 0] + bias[0])
    bias = model.network.layers[0].bias
    move = in_each_epoch(lambda goal: bias.assign(np.full(3, goal)))
    history = model.fit(X, Y, epochs=3, validation_data=(X, Y), callbacks=[move], verbose=0).history
    assert history["fitness"] == history["val_fitness"] == GOALS
    replace = keras.callbacks.LambdaCallback(
        on_train_begin=lambda _: setattr(model, "fitness", None)
    )
    with pytest.raises(ValueError, match="`fitness` cannot be replaced during `fit`"):
        model.fit(X, Y, callbacks=[replace], verbose=0)


def paying(reward):
    class Paying(gymnasium.Env):
        observation_space = action_space = gymnasium.spaces.Box(-1, 1, (2,))

        def reset(self, *, seed=None, options=None):
            return np.zeros(2, "float32"), {}

        def step(self, action):
            return np.zeros(2, "float32"), reward, True, False, {}

    return Paying()


def test_environments_are_made_anew_only_when_their_factory_has_changed():
    stage = {"goal": 1.0}
    made = []

    def make():
        made.append(stage["goal"])
        return paying(stage["goal"])

    model = simulated(Gym(make))
    move = in_each_epoch(lambda goal: stage.update(goal=goal))
    assert model.fit(epochs=3, callbacks=[move], verbose=0).history["fitness"] == GOALS
    assert made == [1.0] * 5 + [3.0] * 4  # one for its spaces, and then a chunk's


def test_a_shipment_is_replaced_only_after_a_change(monkeypatch):
    monkeypatch.setattr(toys, "BONUS", 5.0)
    stage = {"goal": 1.0}
    gym = Gym(lambda: paying(stage["goal"] + toys.bonus()))
    describe = functools.partial(Setup.of, linear(), gym, Compiling(False, None))
    shipper = Shipper(describe, cloudpickle)
    first = shipper.latest
    assert pickle.loads(first.globals[toys.__name__, "", "BONUS"]) == 5.0
    shipper.refresh()
    assert shipper.latest is first
    stage["goal"] = 2.0
    shipper.refresh()
    assert shipper.latest is not first


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["numpy", "black_box", "gym"])
def test_a_worker_takes_over_a_closure_and_a_module_and_is_not_restarted(kind, tmp_path):
    stage = {"goal": 0.0}
    parent = os.getpid()

    def value():
        if os.getpid() != parent:
            (tmp_path / str(os.getpid())).touch()
        return stage["goal"] + toys.bonus()

    def change(goal):
        stage["goal"] = goal
        toys.BONUS = 10 * goal

    options = {"epochs": 3, "callbacks": [in_each_epoch(change)], "verbose": 0}
    if kind == "numpy":
        fitness = NumPy(lambda y_true, y_pred: np.full(len(y_pred), value()), timeout=60)
        history = still_model(loss=None, fitness=fitness).fit(X, Y, **options)
    elif kind == "black_box":
        history = simulated(BlackBox(lambda *_: value(), timeout=60)).fit(**options)
    else:
        history = simulated(Gym(lambda: paying(value()), timeout=60)).fit(**options)
    toys.BONUS = 0.0
    assert history.history["fitness"] == [11.0, 11.0, 33.0]
    assert len(list(tmp_path.iterdir())) == 1
