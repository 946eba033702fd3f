"""`fitness.Rollout`, against plain NumPy and against a `Gym` with the same physics."""

import gymnasium
import keras
import numpy as np
import pytest
from keras import layers, ops

import keras_es
from keras_es import ESModel, Novelty, Sparsity, Swarm
from keras_es.fitness import Gym, Minimize, Rollout
from keras_es.strategies import OpenES, RandomWalk, SepCMA
from tests.helpers import BACKEND, assert_close, assert_identical, jax_only, numbers, sized
from tests.simulation.toys import linear, simulated

START = np.float32([10, -3])
LIMIT = 5
EDGE = 11.5


@keras.saving.register_keras_serializable("tests")
def reset(episodes, seed):
    position = ops.tile(START[None], (episodes, 1))
    return position, position


@keras.saving.register_keras_serializable("tests")
def random_reset(episodes, seed):
    position = START + keras.random.normal((episodes, 2), stddev=0.3, seed=seed)
    return position, position


@keras.saving.register_keras_serializable("tests")
def step(position, outputs, seed):
    position = position + ops.tanh(outputs)
    return position, position, position[:, 0] + position[:, 1], position[:, 0] > EDGE


class Twin(gymnasium.Env):
    """`reset` and `step` in NumPy."""

    observation_space = action_space = gymnasium.spaces.Box(-np.inf, np.inf, (2,))

    def reset(self, *, seed=None, options=None):
        self.position = START
        return self.position, {}

    def step(self, action):
        self.position = self.position + np.tanh(action)
        return self.position, float(self.position.sum()), self.position[0] > EDGE, False, {}


def small():
    return keras.initializers.RandomNormal(stddev=0.03, seed=1)


def penalized():
    hidden = layers.Dense(3, "tanh", kernel_initializer=small(), kernel_regularizer="l2")
    head = layers.Dense(
        2, kernel_initializer=small(), kernel_constraint="max_norm", activity_regularizer="l2"
    )
    return keras.Sequential([keras.Input((2,)), hidden, head])


def recurrent():
    seeded = {"kernel_initializer": small(), "recurrent_initializer": small()}
    memory = layers.GRU(2, stateful=True, **seeded)
    return keras.Sequential([keras.Input((1, 2), batch_size=1), memory])


def trained():
    network = linear(kernel_initializer=small())
    network.set_weights([np.float32([[0.02, 0], [0.01, -0.1]]), np.float32([0.1, 0])])
    return network


slow = pytest.mark.slow


@pytest.mark.parametrize(
    ("make_network", "behavior", "features"),
    [
        (penalized, "final_state", {"novelty": Novelty(0.3)}),
        pytest.param(
            recurrent, "reward_to_go", {"novelty": Novelty(0.3, score="wasserstein")}, marks=slow
        ),
        pytest.param(trained, "final_state", {"sparsity": Sparsity(0.25, every=2)}, marks=slow),
    ],
)
def test_it_trains_as_a_gym_with_the_same_physics(make_network, behavior, features):
    results = []
    for fitness in (
        Gym(Twin, max_steps=LIMIT, behavior=behavior),
        Rollout(reset, step, max_steps=LIMIT, episodes=1, behavior=behavior),
    ):
        # So few observations are not searched for outliers.
        strategy = OpenES(population_size=6, sigma=0.05, chunk_size=4, shaping="z_score")
        optimizer = keras.optimizers.SGD(0.001)
        model = simulated(Minimize(fitness), make_network(), strategy, optimizer, **features)
        logs = model.fit(epochs=3, validation_steps=2, verbose=0).history
        statistics = [model._run.extras.array(f"observations.{x}") for x in ("mean", "variance")]
        results.append((logs, statistics, model.network.get_weights()))
    (wanted_logs, *wanted), (logs, *found) = results
    assert logs.keys() == wanted_logs.keys()
    for name, values in logs.items():
        np.testing.assert_allclose(values, wanted_logs[name], rtol=2e-3, err_msg=name)
    for arrays, wanted_arrays in zip(found, wanted, strict=True):
        assert_close(arrays, wanted_arrays, 2e-3)


def test_the_default_learns_in_one_program_and_resumes_exactly(tmp_path):
    calls = []

    def counted_step(*arguments):
        calls.append(None)
        return step(*arguments)

    fitness = Rollout(random_reset, counted_step, max_steps=LIMIT, episodes=4)
    model = ESModel(linear(kernel_initializer="zeros"), fitness=fitness, seed=0)
    model.compile(keras.optimizers.Adam(0.1))
    first = model.fit(steps_per_epoch=2, verbose=0).history
    assert model.jit_compile
    model.save_weights(tmp_path / "early.weights.h5")
    traced_calls = len(calls)
    last = model.fit(epochs=2, steps_per_epoch=10, verbose=0).history
    assert len(calls) == traced_calls
    assert last["fitness"][-1] > first["fitness"][0] + 10
    weights = model.network.get_weights()

    model.load_weights(tmp_path / "early.weights.h5")
    model.fit(steps_per_epoch=20, verbose=0)
    assert_identical(model.network.get_weights(), weights)

    # The exported policy, on raw observations and in NumPy, earns what `evaluate` says.
    kernel, bias = model.export_policy().get_weights()
    position = START + np.random.default_rng(0).normal(0, 0.3, (4000, 2))
    is_live, returns = True, 0
    for _ in range(LIMIT):
        position = position + np.tanh(position @ kernel + bias)
        returns += is_live * position.sum(1)
        is_live &= position[:, 0] <= EDGE
    assert model.evaluate(steps=1024, verbose=0) == pytest.approx(returns.mean(), rel=0.03)


def test_candidates_share_random_numbers_and_a_changed_value_is_followed():
    level = {"offset": 0.0}

    def gamble(state, outputs, seed):
        first, second = (keras.random.normal((state.shape[0],), seed=seed) for _ in range(2))
        return state, state, level["offset"] + first - second, False

    fitness = Rollout(reset, gamble, max_steps=50, episodes=1, normalize=False)
    model = simulated(fitness)
    with pytest.warns(RuntimeWarning, match="same score"):
        logs = model.fit(epochs=40, verbose=0).history
    np.testing.assert_allclose(logs["population_std"], 0, atol=1e-4)
    np.testing.assert_allclose(logs["population_mean"], logs["fitness"], atol=1e-4)
    # Two independent draws in each of 50 time steps. Repeated draws would give 0 or 70.
    assert 6 < np.std(logs["fitness"]) < 14
    assert logs["environment_steps"][-1] == 40 * 50 * (6 + 1)
    level["offset"] = 100.0
    assert model.train_on_batch(return_dict=True)["fitness"] == pytest.approx(5000, abs=60)


def test_an_episode_that_turns_to_nan_fails_and_an_ended_one_does_not():
    def reset_parts(episodes, seed):
        state = {"time": ops.zeros((episodes,), "int32"), "unused": None}
        return state, {"a": ops.ones((episodes,)), "b": ops.ones((episodes, 1), "bool")}

    def cliff(state, outputs, seed):
        """Going on after the end would earn NaN. A positive output spoils the observation."""
        reward = ops.where(state["time"] > 0, np.nan, outputs[:, 0])
        _, observation = reset_parts(outputs.shape[0], seed)
        observation["a"] = ops.where(outputs[:, 0] > 0, np.nan, 1.0)
        return state | {"time": state["time"] + 1}, observation, reward, True

    network = linear(2, 1, kernel_initializer="zeros")
    strategy = OpenES(population_size=16, sigma=0.1, distribution="gaussian")
    model = simulated(Rollout(reset_parts, cliff, max_steps=3, episodes=2), network, strategy)
    logs = model.train_on_batch(return_dict=True)
    assert logs["fitness"] == 0 > logs["population_best"]
    # The reward rises with the output, but the network has backed away from the failures.
    assert numbers([network(np.ones((1, 2)))])[0] < 0


@slow
@pytest.mark.parametrize(
    ("make_strategy", "swarm"),
    [
        (SepCMA, None),  # it has scales, and no mirrored pairs
        (OpenES, Swarm(walkers=2, clone_every=2)),
        (RandomWalk, Swarm(walkers=4)),
    ],
)
def test_other_strategies_and_the_swarm_learn(make_strategy, swarm, tmp_path):
    strategy = RandomWalk(sigma=0.1)
    if make_strategy is not RandomWalk:
        strategy = sized(make_strategy, population_size=8, sigma=0.1)
    fitness = Rollout(random_reset, step, max_steps=LIMIT, behavior=lambda state: state[:, 1])
    network = linear(kernel_initializer="zeros")
    model = simulated(fitness, network, strategy, keras.optimizers.Adam(0.05), swarm=swarm)
    logs = model.fit(epochs=3, steps_per_epoch=10, verbose=0).history
    assert logs["fitness"][-1] > LIMIT * START.sum() + 4
    if swarm:
        assert_close(model.export_walker(swarm.walkers).get_weights(), network.get_weights())
    if make_strategy is RandomWalk:
        keras_es.chains.save_chain(model, tmp_path / "walk.chain")
        rebuilt = linear()
        keras_es.chains.load_chain(rebuilt, tmp_path / "walk.chain")
        assert_close(rebuilt.get_weights(), network.get_weights(), 1e-4)


@slow
def test_a_file_holds_registered_functions_and_the_estimate_is_that_of_a_gym(tmp_path):
    model = simulated(Rollout(reset, step, max_steps=LIMIT, episodes=1), trained())
    model.fit(epochs=2, verbose=0)
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert loaded.fitness == model.fitness
    estimate = numbers(loaded.estimate_gradient(step=5))
    model.fitness = Gym(Twin, max_steps=LIMIT)
    assert_close(estimate, numbers(model.estimate_gradient(step=5)), 1e-3)

    model.fitness = Rollout(reset, lambda *arguments: step(*arguments), max_steps=LIMIT)
    model.save(tmp_path / "model.keras")
    with pytest.raises(ValueError, match=r"Set `model\.fitness"):
        keras.saving.load_model(tmp_path / "model.keras").fit()


def with_named_inputs():
    inputs = {"far": keras.Input((1,), name="far"), "near": keras.Input((), name="near")}
    joined = ops.concatenate([inputs["far"], inputs["near"][:, None]], 1)
    network = keras.Model(inputs, layers.Dense(2, kernel_initializer="zeros")(joined))
    return network, lambda position: {"near": position[:, 0], "far": position[:, 1:]}


def on_images():
    body = [layers.Conv2D(2, 2, kernel_initializer="zeros"), layers.Flatten()]  # not built yet

    def draw(position):
        pixels = ops.cast(ops.tile(ops.abs(position), (1, 2)), "uint8")
        return ops.reshape(pixels, (-1, 2, 2, 1))

    return keras.Sequential(body), draw


def with_other_layers():
    frozen = layers.Dense(9, "tanh", trainable=False)
    head = layers.Dense(2, kernel_initializer="zeros", dtype="mixed_float16")
    body = [layers.BatchNormalization(), frozen, layers.Dropout(0.5), head]
    return keras.Sequential([keras.Input((2,)), *body]), lambda position: position


@slow
@pytest.mark.parametrize("make", [with_named_inputs, on_images, with_other_layers])
def test_other_networks_learn_and_follow_a_variable(make):
    network, observe = make()
    bonus = keras.Variable(0.0)

    def first(episodes, seed):
        position, _ = reset(episodes, seed)
        return position, observe(position)

    def later(position, outputs, seed):
        position, _, reward, _ = step(position, outputs, seed)
        return position, observe(position), reward + bonus, False

    optimizer = keras.optimizers.Adam(0.1, use_ema=True, ema_momentum=0.5)
    model = simulated(Rollout(first, later, max_steps=LIMIT, episodes=2), network, None, optimizer)
    logs = model.fit(epochs=2, steps_per_epoch=8, validation_steps=3, verbose=0).history
    assert logs["val_fitness"][-1] > LIMIT * START.sum() + 4
    before = model.evaluate(steps=3, verbose=0)
    bonus.assign(100.0)
    assert model.evaluate(steps=3, verbose=0) == pytest.approx(before + 100 * LIMIT)
    assert model.train_on_batch(return_dict=True)["fitness"] > 100 * LIMIT


@slow
def test_eager_steps_and_shared_devices_give_the_same_weights():
    def train(**options):
        strategy = OpenES(population_size=4, sigma=0.1, chunk_size=2)
        fitness = Rollout(random_reset, step, max_steps=2, episodes=2)
        model = ESModel(trained(), strategy, fitness=fitness, seed=0)
        model.compile("sgd", **options)
        model.fit(steps_per_epoch=2, verbose=0)
        return model.network.get_weights()

    eager = train(run_eagerly=True)
    if BACKEND == "jax":
        assert_close(train(steps_per_execution=2), eager)
        return
    import tensorflow as tf

    with tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]).scope():
        assert_close(train(jit_compile=False), eager)


@jax_only
def test_pure_jax_functions_keep_their_own_containers_and_keys():
    import dataclasses

    import jax

    @jax.tree_util.register_dataclass
    @dataclasses.dataclass
    class Walker:
        position: jax.Array
        key: jax.Array

    def reset_walkers(episodes, seed):
        keys = jax.random.split(jax.random.wrap_key_data(seed.next()), episodes)
        return Walker(jax.numpy.zeros((episodes, 2)), keys), jax.numpy.ones((episodes, 2))

    def walk(walker, outputs):
        key, draw_key = jax.random.split(walker.key)
        position = walker.position + outputs + jax.random.uniform(draw_key, (2,))
        return Walker(position, key), position, position[0], False

    fitness = Rollout(reset_walkers, lambda *a: jax.vmap(walk)(*a[:2]), max_steps=3)
    model = simulated(fitness, linear(kernel_initializer="zeros"))
    assert model.evaluate(steps=256, verbose=0) == pytest.approx(0.5 + 1 + 1.5, abs=0.2)


def in_numpy(state, outputs, seed):
    return state, state, np.linalg.norm(np.asarray(outputs), axis=1), False


def branching(state, outputs, seed):
    return state, state, outputs[:, 0], bool(outputs[0, 0] > 0)


def growing(state, outputs, seed):
    return ops.concatenate([state, outputs], 1), state, outputs[:, 0], False


@pytest.mark.parametrize(
    ("first", "later", "message"),
    [
        (reset, in_numpy, r"`step` of the `Rollout`, 'in_numpy', failed .*Gym.*BlackBox"),
        (reset, branching, r"'branching', failed as it was traced.*Gym.*BlackBox"),
        (reset, growing, r"'growing', changes the form of its state.*Gym.*BlackBox.*\(8, 4\)"),
        (reset, lambda s, o, _: ([s], s, o[:, 0], False), r"changes the form.*state\[0\]"),
        (reset, lambda s, o, _: (s > 0, s, o[:, 0], False), "changes the form.*bool"),
        (reset, lambda s, o, _: (s, s[:, 0], o[:, 0], False), "form of its observation"),
        (reset, lambda s, o, _: (s, s, o, False), r"one `reward` for each.*\(8, 2\)"),
        (reset, lambda s, o, _: (s, o[:, 0], False), "must return `.state, obs.*3 values"),
        (lambda n, _: ops.zeros((n, 2)), step, r"`reset`.*must return `\(state, observation\)`"),
        (lambda n, _: (0.0, ops.zeros((n, 2))), step, "a row for each of the 8 episodes"),
        (lambda n, _: (object(), ops.zeros((n, 2))), step, "must return tensors"),
        (lambda n, _: ((), ops.zeros((n, 3))), step, r"Start it with `keras.Input\(\(3,\)\)`"),
    ],
)
def test_a_wrong_function_is_refused_by_name(first, later, message):
    with pytest.raises(ValueError, match=message) as caught:
        simulated(Rollout(first, later, max_steps=3)).fit(verbose=0)
    assert "fitness.NumPy" not in "".join(getattr(caught.value, "__notes__", []))


def test_wrong_settings_are_refused():
    with pytest.raises(TypeError, match=r"`step` must be a function \(state, outputs, seed\)"):
        Rollout(reset, None, max_steps=3)
    with pytest.raises(ValueError, match="max_steps"):
        Rollout(reset, step, max_steps=0)
    fitness = Rollout(reset, step, max_steps=3)
    with pytest.raises(ValueError, match="both be a `Rollout`"):
        ESModel(linear(), fitness=fitness, swarm=Swarm(reward=Gym(Twin)))
    with pytest.raises(ValueError, match="brings its own data"):
        simulated(fitness).fit(np.zeros((4, 2)))
