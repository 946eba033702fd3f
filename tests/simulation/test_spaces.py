"""Spaces and kinds of policy, against what each environment records of its own play."""

import keras
import numpy as np
import pytest
from gymnasium import spaces
from keras import layers, ops

from keras_es import Swarm
from keras_es.fitness import Gym
from keras_es.simulation.perceptron import Perceptron
from keras_es.strategies import OpenES, RandomWalk
from tests.helpers import extras_of
from tests.simulation.toys import Drift, linear, recording, simulated

BOX, IMAGE = spaces.Box(-9, 9, (2,)), spaces.Box(0, 255, (4, 4, 3), "uint8")
PARTS = spaces.Dict(
    {"view": IMAGE, "arm": spaces.Tuple([BOX, spaces.Discrete(3, start=-1)])}, sort_keys=False
)


def batch_of(observations):
    return keras.tree.map_structure(lambda *rows: np.array(rows), *observations)


def apart(units):
    inputs = {
        "view": keras.Input((4, 4, 3), name="view"),
        "arm": [keras.Input((2,)), keras.Input((3,))],
    }
    seen = layers.Flatten()(layers.Conv2D(2, 3)(inputs["view"]))
    return keras.Model(inputs, layers.Dense(units)(ops.concatenate([seen, *inputs["arm"]], 1)))


@pytest.mark.parametrize(
    ("observations", "actions", "make"),
    [
        (spaces.Discrete(5, start=2), spaces.MultiBinary((2, 2)), lambda: linear(5, 4)),
        (spaces.MultiDiscrete([2, 3]), spaces.Discrete(4), lambda: linear(5, 4)),
        (BOX, spaces.MultiBinary(3), lambda: linear(2, 3, activation="sigmoid")),
        (spaces.MultiBinary(6), spaces.MultiDiscrete([3, 2], start=[-1, 4]), lambda: linear(6, 5)),
        (PARTS, BOX, lambda: apart(2)),
        (PARTS, BOX, lambda: keras.Sequential([layers.Dense(2)])),
    ],
)
def test_the_exported_policy_takes_raw_observations(observations, actions, make, tmp_path):
    keras.utils.set_random_seed(0)
    log = []
    model = simulated(Gym(recording(observations, actions, log)), make(), optimizer="adam")
    model.train_on_batch()
    log.clear()
    model.evaluate(steps=8, verbose=0)
    seen, played = zip(*(pair for pairs in log for pair in pairs), strict=True)
    model.export_policy().save(tmp_path / "policy.keras")
    got = keras.saving.load_model(tmp_path / "policy.keras").predict_on_batch(batch_of(seen))
    np.testing.assert_allclose(got, played, atol=1e-4)
    assert all(actions.contains(action) for action in got)
    assert len(np.unique(got, axis=0)) > 1


def test_numbers_are_standardised_and_images_and_choices_keep_a_fixed_scale():
    log, network = [], apart(2)
    start = network.get_weights()
    model = simulated(Gym(recording(PARTS, BOX, log)), network, optimizer=keras.optimizers.SGD(0.0))
    model.train_on_batch()
    numbers = np.array([seen["arm"][0] for pairs in log[:6] for seen, _ in pairs])
    model.evaluate(steps=1, verbose=0)
    seen, played = zip(*log[-1], strict=True)
    x = batch_of(seen)
    arm = [(x["arm"][0] - numbers.mean(0)) / numbers.std(0), np.eye(3)[x["arm"][1] + 1]]
    network.set_weights(start)
    wanted = network.predict_on_batch({"view": x["view"] / 255, "arm": arm})
    np.testing.assert_allclose(played, wanted.clip(-9, 9), atol=1e-4)


def test_each_group_of_outputs_makes_one_choice():
    log, actions = [], spaces.MultiDiscrete([3, 2], start=[-1, 4])
    network = linear(2, 5)
    network.set_weights([np.zeros((2, 5)), np.array([0, 1, 2, 9, 8])])
    simulated(Gym(recording(BOX, actions, log)), network).evaluate(steps=1, verbose=0)
    assert log[0][0][1].tolist() == [1, 4]


@pytest.mark.parametrize(
    "body",
    [
        lambda: [keras.Input((2,), 1), layers.Reshape((1, 2)), layers.GRU(3, stateful=True)],
        lambda: [keras.Input((None, 2), 1), layers.LSTM(3, stateful=True)],
    ],
)
def test_a_recurrent_policy_remembers_within_an_episode_and_no_longer(body, tmp_path):
    log, network = [], keras.Sequential([*body(), layers.Dense(2)])
    gym = Gym(recording(BOX, BOX, log, steps=4), episodes=2, normalize=False)
    model = simulated(
        gym, network, OpenES(population_size=4, sigma=1e-6), keras.optimizers.SGD(0.0)
    )
    model.fit(steps_per_epoch=2, verbose=0)
    assert len(log) == 2 * 5 * 2
    cell = network.layers[-2].cell
    for pairs in log:
        states = cell.get_initial_state(1)
        for seen, played in pairs:
            output, states = cell(ops.array(seen[None]), states)
            np.testing.assert_allclose(played, network.layers[-1](output)[0], atol=1e-3)

    model.export_policy().save(tmp_path / "policy.keras")
    policy = keras.saving.load_model(tmp_path / "policy.keras")
    for pairs in log[:2]:
        policy.get_layer(network.name).layers[-2].reset_state()
        for seen, played in pairs:
            np.testing.assert_allclose(policy(seen[None])[0], played, atol=1e-3)


def test_an_rnn_that_would_forget_each_step_is_pointed_out():
    network = keras.Sequential([keras.Input((2,)), layers.Reshape((1, 2)), layers.SimpleRNN(2)])
    with pytest.warns(UserWarning, match="stateful=True"):
        simulated(Gym(Drift), network).evaluate(steps=1, verbose=0)


@pytest.mark.parametrize("activation", ["relu", "tanh", "sigmoid", "softmax"])
def test_dense_layers_in_numpy_equal_those_of_keras(activation):
    body = [layers.Flatten(), layers.Dense(4, activation), layers.Dense(2, use_bias=False)]
    network, rng = keras.Sequential([keras.Input((2, 3)), *body]), np.random.default_rng(0)
    kernels, biases, last, x = (
        rng.normal(size=shape).astype("float32")
        for shape in [(5, 6, 4), (5, 4), (4, 2), (5, 7, 2, 3)]
    )
    got = Perceptron.of(network).bind([kernels, biases, last])(x)
    for candidate in range(5):
        network.set_weights([kernels[candidate], biases[candidate], last])
        np.testing.assert_allclose(got[candidate], network(x[candidate]), atol=1e-5)


def test_other_networks_are_left_to_the_backend():
    with_lora = linear()
    with_lora.layers[0].enable_lora(1)
    on_rows = keras.Sequential([keras.Input((3, 2)), layers.Dense(2)])
    for network in (with_lora, on_rows, linear(activation="elu"), linear(dtype="mixed_float16")):
        assert Perceptron.of(network) is None


def test_statistics_advance_under_random_walk():
    log, swarm = [], Swarm(walkers=2, clone_every=None)
    model = simulated(Gym(lambda: Drift(log)), None, RandomWalk(), swarm=swarm)
    model.train_on_batch()
    means = extras_of(model).array("swarm.walkers.extras.observations.mean")
    wanted = [np.mean([seen for seen, _ in path], 0) for _, path in log[-2:]]
    np.testing.assert_allclose(means, wanted, rtol=1e-5)


def misnamed():
    inputs = {name: keras.Input((2,), name=name) for name in "ac"}
    return keras.Model(inputs, inputs["a"] + layers.Dense(2)(inputs["c"]))


@pytest.mark.parametrize(
    ("observations", "actions", "make", "message"),
    [
        (spaces.Dict(a=BOX, b=spaces.Text(3)), BOX, linear, "TransformObservation.*Text"),
        (BOX, spaces.Tuple([BOX, spaces.Text(3)]), linear, "ActionWrapper.*Text"),
        (BOX, spaces.Tuple([BOX, BOX]), linear, r"`Dense\(4\)`, or give it an output for each"),
        (PARTS, BOX, linear, r"Input\(\(53,\)\).*'view': \(4, 4, 3\), 'arm': \[\(2,\), \(3,\)\]"),
        (spaces.Dict(a=BOX, b=BOX), BOX, misnamed, r"its inputs are \['a', 'c'\]"),
        (BOX, spaces.MultiDiscrete([3, 4]), linear, r"`Dense\(7\)`"),
    ],
)
def test_what_does_not_fit_is_refused_before_any_episode(observations, actions, make, message):
    log = []
    with pytest.raises(ValueError, match=message):
        simulated(Gym(recording(observations, actions, log)), make()).fit(verbose=0)
    assert not log


def test_an_exported_choice_has_the_dtype_of_its_space():
    actions = spaces.Discrete(3, start=-1, dtype=np.int8)
    gym = Gym(recording(spaces.Box(-1, 1, (2,)), actions, []))
    policy = simulated(gym, linear(2, 3)).export_policy()
    assert actions.contains(np.asarray(policy(np.zeros((1, 2), "float32")))[0])
