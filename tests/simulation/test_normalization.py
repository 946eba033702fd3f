"""The network is the policy: whatever is kept of it acts on raw observations as it was played."""

import warnings

import keras
import numpy as np
import pytest
from gymnasium import spaces
from keras import layers

import keras_es
from keras_es import Sparsity, Swarm
from keras_es.fitness import Gym
from keras_es.graph.config import copy_network
from keras_es.model import run_of
from keras_es.strategies import OpenES, RandomWalk
from tests.helpers import assert_close, assert_identical, extras_of, flat, tensorflow_only
from tests.resumable import FIXTURES
from tests.saving.runs_69cb5a3 import outputs_of
from tests.simulation.toys import Drift, linear, recording, simulated

FAR = spaces.Box(np.float32([[90, -0.02]] * 3), np.float32([[110, 0.03]] * 3))
WIDE = spaces.Box(-1e6, 1e6, (2,))


def stack(*body, **options):
    return keras.Sequential([keras.Input((3, 2), **options), *body, layers.Dense(2)])


def played(model, log):
    """The observations of some fresh episodes, and the actions that the environment got."""
    log.clear()
    model.evaluate(steps=4, verbose=0)
    return map(np.array, zip(*(pair for pairs in log for pair in pairs), strict=True))


def two_readers():
    x = keras.Input((3, 2))
    first, rest = layers.Dense(2, "tanh")(x[:, 0]), layers.Dense(2)(layers.Flatten()(x[:, 1:]))
    return keras.Model(x, first + rest)


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (lambda: stack(layers.Flatten()), {}),
        (lambda: stack(layers.Flatten(), layers.Dense(3, "tanh", use_bias=False)), {}),
        (lambda: stack(layers.Conv1D(2, 2, padding="same"), layers.Flatten()), {}),
        (lambda: stack(layers.Rescaling(0.01), layers.Flatten()), {}),
        (lambda: stack(layers.Flatten(), layers.Dense(2, kernel_constraint="non_neg")), {}),
        (two_readers, {}),
        (two_readers, {"optimizer": keras.optimizers.Adam(0.1, use_ema=True, ema_momentum=0.5)}),
        (two_readers, {"swarm": Swarm(walkers=2, clone_every=2)}),
        (two_readers, {"sparsity": Sparsity(0.5, every=2)}),
    ],
)
def test_the_network_and_its_file_give_the_actions_that_are_played(make, options, tmp_path):
    log, looks = [], []
    model = simulated(Gym(recording(FAR, WIDE, log)), make(), **options)
    look = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda *_: looks.append(model.network.get_weights())
    )
    model.fit(epochs=2, steps_per_epoch=2, callbacks=[look], verbose=0)
    x, actions = played(model, log)
    model.network.save(tmp_path / "network.keras")
    network = keras.saving.load_model(tmp_path / "network.keras")
    for kept in (network, model, model.export_policy()):
        assert_close([kept.predict_on_batch(x)], [actions], 1e-4)
    if "optimizer" not in options:  # which ends by copying its averages into the network
        assert_identical(looks[-1], network.get_weights())
    else:
        network.set_weights(looks[-1])
        assert np.abs(network(x) - actions).max() < 10

    again = simulated(Gym(recording(FAR, WIDE, log)), model.network)
    x, actions = played(again, log)
    assert_close([model.predict_on_batch(x)], [actions], 1e-4)


@pytest.mark.parametrize(
    "first",
    [
        lambda: [layers.Flatten(), layers.Dense(2)],
        lambda: [layers.Conv1D(2, 2), layers.Flatten()],
        lambda: [layers.GRU(2, stateful=True)],
        lambda: [layers.LSTM(2, stateful=True)],
    ],
)
def test_an_untrained_network_acts_as_it_would_on_standardised_observations(first):
    log, network = [], stack(*first(), batch_size=1)
    start = network.get_weights()
    gym = Gym(recording(FAR, WIDE, log, steps=1), episodes=8)
    model = simulated(gym, network, optimizer=keras.optimizers.SGD(0.0))
    model.train_on_batch()
    seen = np.array([pairs[0][0] for pairs in log[:8]], "float64")
    x, actions = played(model, log)
    axes = 0 if isinstance(network.layers[0], layers.Flatten) else (0, 1)
    network.set_weights(start)
    for observation, action in zip((x - seen.mean(axes)) / seen.std(axes), actions, strict=True):
        getattr(network.layers[0], "reset_state", list)()
        np.testing.assert_allclose(network(observation[None])[0], action, atol=1e-3)


@pytest.mark.parametrize("loaded_later", [False, True])
def test_new_statistics_do_not_change_a_trained_policy(loaded_later):
    log, network = [], stack(layers.Flatten())
    trained = [np.random.normal(size=weight.shape) for weight in network.weights]
    model = simulated(Gym(recording(FAR, WIDE, log)), network, optimizer=keras.optimizers.SGD(0.0))
    if loaded_later:
        model.train_on_batch()
    network.set_weights(trained)
    model.fit(steps_per_epoch=3, verbose=0)
    x, actions = played(model, log)
    assert_close([actions], [x.reshape(-1, 6) @ trained[0] + trained[1]], 1e-4)


def test_an_estimate_is_for_the_networks_own_weights():
    log, network = [], linear(2, 1)
    box = spaces.Box(np.float32([90, -2]), np.float32([110, 3]))
    gym = Gym(recording(box, spaces.Box(-1e6, 1e6, (1,)), log))
    model = simulated(gym, network, OpenES(population_size=512, sigma=0.1, shaping=None))
    model.train_on_batch()
    kernel, bias = model.estimate_gradient()
    x = np.array([seen for seen, _ in log[-1]])  # the return is the sum of x @ kernel + bias
    np.testing.assert_allclose(np.ravel(kernel)[0], -x[:, 0].sum(), rtol=0.3)
    np.testing.assert_allclose(bias, -len(x), rtol=0.3)


@pytest.mark.parametrize("initial_seed", [None, 3])
def test_a_chain_rebuilds_the_policy(initial_seed, tmp_path):
    log, strategy = [], RandomWalk(sigma=0.3, initial_seed=initial_seed)
    gym = Gym(recording(FAR, WIDE, log))
    model = simulated(gym, stack(layers.Flatten()), strategy, swarm=Swarm(walkers=4))
    model.fit(steps_per_epoch=6, verbose=0)
    keras_es.save_chain(model, tmp_path / "best.chain")
    rebuilt = keras_es.load_chain(stack(layers.Flatten()), tmp_path / "best.chain")
    assert_identical(rebuilt.get_weights(), model.network.get_weights())
    assert_identical(model.export_walker(4).get_weights(), model.network.get_weights())
    x, actions = played(model, log)
    assert_close([rebuilt(x)], [actions], 1e-4)
    assert np.abs(model.export_walker(0)(x)).max() < 30  # as on inputs of size 1, and not 100


class Follow(Drift):
    """The action should equal the observation, less its offset."""

    observation_space = spaces.Box(-np.inf, np.inf, (1,), "float64")
    action_space = spaces.Box(-9, 9, (1,))

    def __init__(self, offset=0.0, glitches=()):
        self.offset, self.glitches = offset, iter(glitches)

    def reset(self, *, seed=None, options=None):
        self.rng = np.random.default_rng(seed)
        return self.look(), {}

    def look(self):
        self.state = self.rng.normal(size=1)
        return self.state + self.offset + next(self.glitches, 0)

    def step(self, action):
        reward = -((action - self.state) ** 2)  # an array, as some environments give
        return self.look(), reward, False, False, {}


def error_after_training(make, network):
    """It is 1 for a policy that ignores the observation."""
    strategy, optimizer = OpenES(population_size=16, sigma=0.2), keras.optimizers.Adam(0.1)
    model = simulated(Gym(make, max_steps=10), network, strategy, optimizer)
    model.fit(steps_per_epoch=40, verbose=0)
    x = np.array([[-1.0], [1.0]])
    return np.mean((model.network.predict_on_batch(x + make().offset) - x) ** 2)


@pytest.mark.parametrize("at", [3, 100])
def test_one_stray_observation_does_not_end_the_learning(at):
    assert error_after_training(lambda: Follow(glitches=[0] * at + [1e6]), linear(1, 1)) < 0.1


def test_an_offset_that_float32_cannot_resolve_is_refused():
    with pytest.raises(ValueError, match=r"entry 0 .* near 1e\+09.*Subtract that offset"):
        error_after_training(lambda: Follow(1e9), linear(1, 1))


@tensorflow_only
def test_a_network_in_float64_learns_despite_that_offset():
    body = [keras.Input((1,), dtype="float64"), layers.Dense(1, dtype="float64")]
    assert error_after_training(lambda: Follow(1e9), keras.Sequential(body)) < 0.1


@pytest.fixture(scope="module")
def released():
    """What the released version gave for some observations of Pendulum."""
    with np.load(FIXTURES / "4fd658f_gym_actions.npz") as file:
        return dict(file)


@pytest.mark.parametrize("name", ["v1_gym", "swarm", "random_walk"])
def test_a_released_file_opens_with_its_statistics_in_the_network(name, released, tmp_path):
    x, stem = released["observations"], name if name == "v1_gym" else f"4fd658f_gym_{name}"
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*format 1")
        model = keras.saving.load_model(FIXTURES / f"{stem}.keras")
    model.save(tmp_path / "again.keras")
    again = keras.saving.load_model(tmp_path / "again.keras")
    for kept in (model.network, model.export_policy(), again.network):
        np.testing.assert_allclose(np.clip(kept(x), -2, 2), released[name], atol=1e-4)
    if name == "swarm":
        np.testing.assert_allclose(model.export_walker(0)(x), released["walker_0"], atol=1e-4)
    model.fit(steps_per_epoch=2, verbose=0)
    if name == "random_walk":
        keras_es.save_chain(model, tmp_path / "best.chain")
        rebuilt = keras_es.load_chain(linear(3, 1), tmp_path / "best.chain")
        assert_identical(rebuilt.get_weights(), model.network.get_weights())


def test_a_released_chain_rebuilds_the_very_weights(released):
    network = keras_es.load_chain(linear(3, 1), FIXTURES / "4fd658f.chain")
    np.testing.assert_array_equal(flat(network.get_weights()), released["chain"])


def test_a_released_network_that_cannot_hold_its_statistics_keeps_them_beside_it(released):
    with pytest.warns(UserWarning, match="format 1.*export_policy"):
        model = keras.saving.load_model(FIXTURES / "4fd658f_gym_no_bias.keras")
    model.fit(verbose=0)
    with pytest.warns(UserWarning, match="format 1"):
        model.load_weights(FIXTURES / "4fd658f_gym_no_bias.weights.h5")
    actions = model.export_policy()(released["observations"])
    np.testing.assert_allclose(actions, released["no_bias"], atol=1e-4)


@pytest.mark.filterwarnings("ignore:This file of format 1", "error:.*does not fit")
@pytest.mark.parametrize("release", ["4fd658f", "69cb5a3"])
def test_a_swarm_with_statistics_beside_it_acts_as_it_did_and_trains_on(
    release, released, tmp_path
):
    name = "gym_no_bias_swarm"
    model = keras.saving.load_model(FIXTURES / f"{release}_{name}.keras")
    x = released["observations"]
    if release == "4fd658f":
        with np.load(FIXTURES / f"4fd658f_{name}_actions.npz") as file:
            np.testing.assert_allclose(model.export_policy()(x), file["actions"], atol=1e-5)
    else:
        with np.load(FIXTURES / "69cb5a3_outputs.npz") as file:
            np.testing.assert_allclose(outputs_of(model, name), file[name], atol=1e-5)
    mean = extras_of(model).array("observations.mean")
    deviation = np.sqrt(extras_of(model).array("observations.variance"))

    model.train_on_batch()
    model.save(tmp_path / "again.keras")
    again = keras.saving.load_model(tmp_path / "again.keras")
    for kept in (model, again):
        kept.train_on_batch()
        actions = np.clip((x - mean) / deviation @ kept.network.get_weights()[0], -2, 2)
        np.testing.assert_allclose(kept.export_policy()(x), actions, atol=1e-5)
        with pytest.raises(ValueError, match="cannot hold the statistics"):
            keras_es.save_chain(kept, tmp_path / "best.chain")
    assert_identical(again.get_weights(), model.get_weights())


@pytest.mark.filterwarnings("ignore:This file of format 1")
def test_such_weights_train_in_the_users_own_network_until_another_file_is_loaded(tmp_path):
    log = []
    network = linear(3, 1, use_bias=False)
    gym = Gym(recording(spaces.Box(-2, 2, (3,)), spaces.Box(-1e6, 1e6, (1,)), log))
    optimizer = keras.saving.load_model(FIXTURES / "4fd658f_gym_no_bias.keras").optimizer
    model = simulated(gym, network, optimizer=type(optimizer).from_config(optimizer.get_config()))
    model.train_on_batch()
    model.save_weights(tmp_path / "folded.weights.h5")

    model.load_weights(FIXTURES / "4fd658f_gym_no_bias.weights.h5")
    (loaded,) = network.get_weights()
    mean = extras_of(model).array("observations.mean")
    deviation = np.sqrt(extras_of(model).array("observations.variance"))
    model.train_on_batch()
    (trained,) = network.get_weights()
    assert model.network is network and not np.array_equal(trained, loaded)
    x, actions = played(model, log)
    assert_close([actions], [(x - mean) / deviation @ trained], 1e-4)
    model.save_weights(tmp_path / "beside.weights.h5")

    model.load_weights(tmp_path / "folded.weights.h5")
    x, actions = played(model, log)
    assert_close([actions], [x @ network.get_weights()[0]], 1e-4)

    model.load_weights(tmp_path / "beside.weights.h5")
    model.fitness = Gym(gym.env_id, normalize=False)
    with pytest.warns(UserWarning, match="statistics of the observations are dropped"):
        x, actions = played(model, log)
    assert_close([actions], [x @ trained], 1e-4)


def with_named_parts():
    inputs = {"speed": keras.Input((1,), name="speed"), "gear": keras.Input((2,), name="gear")}
    joined = layers.Concatenate()([inputs["speed"], inputs["gear"]])
    return keras.Model(inputs, layers.Dense(2)(joined))


def with_memory():
    return keras.Sequential([keras.Input((1, 3), 1), layers.GRU(2, stateful=True)])


@pytest.mark.parametrize("make", [with_named_parts, with_memory])
def test_statistics_can_stand_beside_any_kind_of_policy(make):
    log = []
    parts = {"speed": spaces.Box(90, 110, (1,)), "gear": spaces.Discrete(2)}
    space = spaces.Dict(parts, sort_keys=False)
    model = simulated(Gym(recording(space, WIDE, log, steps=1)), make())
    for mean in (100, 95):  # the second stands for another file, of the same shapes
        extras_of(model).load({"input_statistics": np.float32([[mean, 0, 0], [5, 1, 1]])})
        model.fit(verbose=0)
        observations, actions = played(model, log)
        speed = np.array([observation["speed"] for observation in observations])
        gear = np.array([observation["gear"] for observation in observations])
        rows = np.hstack([(speed - mean) / 5, np.eye(2)[gear]]).astype("float32")
        for index, row in enumerate(rows[:, None]):
            x = row[None] if make is with_memory else {"speed": row[:, :1], "gear": row[:, 1:]}
            assert_close([actions[index]], [copy_network(model.network)(x)[0]], 1e-4)

    raw = {"speed": speed[:1], "gear": gear[:1]}
    assert_close([model.export_policy()(raw)], [actions[:1]], 1e-4)
    copy_network(run_of(model).step.source.pure.network)  # as a worker does


def test_a_released_network_with_several_inputs_is_folded_once_its_environment_is_known(released):
    parts = {"speed": spaces.Box(-8, 8, (1,)), "angle": spaces.Box(-1, 1, (2,))}
    with pytest.warns(UserWarning, match="format 1"):
        model = keras.saving.load_model(FIXTURES / "4fd658f_gym_parts.keras")
    space = spaces.Dict(parts, sort_keys=False)
    model.fitness = Gym(recording(space, spaces.Box(-2, 2, (1,)), []))
    x = released["observations"]
    outputs = model.network.predict_on_batch({"speed": x[:, 2:], "angle": x[:, :2]})
    np.testing.assert_allclose(outputs.clip(-2, 2), released["parts"], atol=1e-4)
