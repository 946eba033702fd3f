import gymnasium
import keras
import numpy as np
import pytest
from gymnasium.spaces import Box

from keras_es import ESModel, Swarm
from keras_es.fitness import Gym
from keras_es.strategies import OpenES
from tests import reference
from tests.helpers import assert_identical, strategy_of
from tests.simulation.toys import Drift, linear, simulated


def episode(weights, seed, mean=0, deviation=1):
    """The return of a linear policy, in the usual loop."""
    environment, total, over = Drift(), 0, False
    observation, _ = environment.reset(seed=seed)
    while not over:
        action = np.clip((observation - mean) / deviation @ weights[0] + weights[1], -1, [2, 1])
        observation, reward, *ends, _ = environment.step(action.astype("float32"))
        total, over = total + reward, any(ends)
    return total


def test_steps_equal_a_plain_loop_that_normalises_the_observations(tmp_path):
    log = []
    model = simulated(Gym(lambda: Drift(log), episodes=2))
    seen, steps, mean, deviation, used = [], 0, 0, 1, set()
    for step in range(3):
        kernel, bias = map(np.float64, model.network.get_weights())
        weights = [kernel * np.reshape(deviation, (-1, 1)), bias + (mean + np.zeros(2)) @ kernel]
        log.clear()
        logs = model.train_on_batch(return_dict=True)
        seeds = {seed for seed, _ in log}
        assert len(log) == 7 * len(seeds) == 14
        assert not seeds & used
        used |= seeds
        candidates = [
            [
                w + sign * 0.5 * e
                for w, e in zip(weights, reference.direction(1, step, k, weights), strict=True)
            ]
            for k in range(3)
            for sign in (1, -1)
        ]
        clean, *scores = (
            np.mean([episode(c, seed, mean, deviation) for seed in seeds])
            for c in (weights, *candidates)
        )
        steps += sum(len(path) for _, path in log)
        wanted = {
            "fitness": clean,
            "population_mean": np.mean(scores),
            "population_best": max(scores),
            "environment_steps": steps,
            "evaluations": 6 * (step + 1),
        }
        assert {key: logs[key] for key in wanted} == pytest.approx(wanted, rel=1e-4)
        seen += [observation for _, path in log[:12] for observation, _ in path]
        mean, deviation = np.mean(seen, 0), np.std(np.float64(seen), 0)

    model.export_policy().save(tmp_path / "policy.keras")
    kernel, bias = model.network.get_weights()
    wanted = np.clip(seen @ kernel + bias, -1, [2, 1])
    got = keras.saving.load_model(tmp_path / "policy.keras").predict_on_batch(np.array(seen))
    np.testing.assert_allclose(got, wanted, atol=1e-3)


@pytest.mark.parametrize(
    ("observations", "actions", "policy"),
    [
        (Box(0, 255, (2, 3), "uint8"), Box(-4, 5, (2, 2), "int64"), "float32"),
        (Box(99, 101, (), "float64"), Box(-0.1, 0.1, (), "float64"), "float32"),
        (Box(99, 101, (2,)), Box(0, 9, (3,), "uint8"), "mixed_float16"),
        (Box(-1, 1, (2,)), gymnasium.spaces.Discrete(3, start=-1), "float32"),
    ],
)
def test_the_exported_policy_acts_as_the_trained_one(
    observations, actions, policy, request, tmp_path
):
    keras.config.set_dtype_policy(policy)
    request.addfinalizer(lambda: keras.config.set_dtype_policy("float32"))
    seen, played = [], []
    observations.seed(0)

    class Watched(gymnasium.Env):
        observation_space, action_space = observations, actions

        def reset(self, *, seed=None, options=None):
            self.observation = observations.sample()
            return self.observation, {}

        def step(self, action):
            seen.append(self.observation)
            played.append(action)
            return self.observation, 0.0, True, False, {}

    units = getattr(actions, "n", None) or np.prod(actions.shape)
    body = [keras.layers.Flatten(), keras.layers.Dense(int(units)), keras.layers.Rescaling(4)]
    model = simulated(Gym(Watched), keras.Sequential([keras.Input(observations.shape), *body]))
    model.train_on_batch()  # which gathers the statistics
    model.evaluate(steps=16, verbose=0)
    model.export_policy().save(tmp_path / "policy.keras")
    exported = keras.saving.load_model(tmp_path / "policy.keras")
    got = keras.ops.convert_to_numpy(exported(np.array(seen[-16:])))
    np.testing.assert_allclose(got, played[-16:], atol=1e-6)
    assert all(actions.contains(np.asarray(action)) for action in got)
    assert len(np.unique(got)) > 1


def test_evaluate_plays_fresh_episodes_and_changes_nothing():
    log = []
    model = simulated(Gym(lambda: Drift(log), normalize=False), linear(kernel_initializer="zeros"))
    before = model.get_weights()
    for _ in range(2):
        got = model.evaluate(steps=35, verbose=0)
        weights = model.network.get_weights()
        assert got == pytest.approx(np.mean([episode(weights, seed) for seed, _ in log[-35:]]))
    assert len({seed for seed, _ in log}) == len(log) == 70
    assert_identical(before, model.get_weights())


def test_the_defaults_learn_cart_pole_with_the_usual_callbacks():
    model = ESModel(
        keras.Sequential([keras.layers.Dense(2)]), fitness=Gym("CartPole-v1", max_steps=60)
    )
    model.compile(keras.optimizers.Adam(0.1), steps_per_execution=2)
    stop = keras.callbacks.EarlyStopping("val_fitness", patience=1, restore_best_weights=True)
    history = model.fit(epochs=3, steps_per_epoch=3, validation_steps=10, callbacks=[stop]).history
    assert max(history["val_fitness"]) > 55
    assert history["evaluations"][0] == 3 * 64
    policy, environment = model.export_policy(), gymnasium.make("CartPole-v1")
    observation, _ = environment.reset(seed=0)
    for _ in range(40):
        observation, _, fell, *_ = environment.step(policy.predict_on_batch(observation[None])[0])
        assert not fell


@pytest.mark.parametrize(
    ("behavior", "in_numpy"),
    [
        ("final_state", lambda states, actions: states[-1]),
        ("reward_to_go", lambda states, actions: [states[t:, 0].sum() for t in range(1, 8)]),
        (lambda o, a, r: [len(o), *a[-1], r[0]], lambda s, a: [6, *a[-1], s[1, 0]]),
    ],
)
def test_behaviours(behavior, in_numpy):
    log = []
    gym = Gym(lambda: Drift(log), max_steps=7, behavior=behavior)
    model = simulated(
        gym, linear(kernel_initializer="zeros", bias_initializer=keras.initializers.Constant(-0.5))
    )
    model.evaluate(steps=1, verbose=0)
    behavior = strategy_of(model).source.behavior
    states, actions = map(np.array, zip(*log[-1][1], strict=True))
    wanted = in_numpy(np.vstack([states, states[-1] + actions[-1]]), actions)
    np.testing.assert_allclose(behavior, wanted, rtol=1e-5)


def test_action_noise_is_shared_by_the_candidates_and_spares_the_clean_policy():
    log = []
    network = linear(kernel_initializer="zeros")
    network.layers[0].kernel.trainable = False
    simulated(Gym(lambda: Drift(log), action_noise=0.05), network).train_on_batch()
    *candidates, clean = (np.array([action for _, action in path]) for _, path in log)
    assert not clean.any()
    jitters = [actions - np.round(actions * 2) / 2 for actions in candidates]
    assert 0.02 < np.std(jitters[0]) < 0.1
    for jitter in jitters:
        np.testing.assert_allclose(jitter, jitters[0], atol=1e-6)


def test_a_policy_with_a_loop_and_a_convolution_plays_alike_in_a_block_and_alone():
    body = [keras.layers.Reshape((2, 1)), keras.layers.Conv1D(2, 1), keras.layers.SimpleRNN(2)]
    network = keras.Sequential([keras.Input((2,)), keras.layers.Rescaling(0.01), *body])
    model = simulated(Gym(Drift), network, OpenES(population_size=4, sigma=1e-6))
    logs = model.train_on_batch(return_dict=True)
    assert logs["population_mean"] == pytest.approx(logs["fitness"], rel=1e-5)


def test_a_policy_that_gives_nan_scores_worst_and_nothing_moves():
    model = simulated(Gym(Drift), linear(activation=lambda z: z * np.nan))
    before = model.network.get_weights()
    with pytest.warns(RuntimeWarning, match="Skipped 1 step"):
        assert model.train_on_batch() == -np.inf
    assert_identical(before, model.network.get_weights())


@pytest.mark.parametrize(
    ("gym", "network", "message"),
    [
        (Gym("CartPole-v1"), lambda: linear(3, 2), r"observations, of shape \(4,\)"),
        (Gym("CartPole-v1"), lambda: linear(4, 1), r"Discrete\(2\).*`Dense\(2\)`"),
        (Gym(Drift), lambda: linear(2, 1), r"Box.*`Dense\(2\)`"),
        (Gym("FrozenLake-v1"), linear, r"Discrete\(16\).*`keras.Input\(\(16,\)\)`"),
        (Gym("CartPole-v1", action_noise=0.1), linear, "for `Box` actions"),
        (Gym(Drift, behavior="reward_to_go"), linear, "Pass `max_steps`"),
        (Gym(Drift, behavior="reward_to_go", max_steps=10**9), linear, "1,000,000 or fewer"),
        (Gym(lambda one=Drift(): one), linear, "a new environment at each call"),  # noqa: B008
    ],
)
def test_what_does_not_fit_is_refused(gym, network, message):
    with pytest.raises(ValueError, match=message):
        simulated(gym, network()).fit(verbose=0)


def test_absurd_sizes_are_refused():
    model = simulated(Gym(Drift))
    for call, names in [
        (lambda **size: Gym(Drift, **size), ("workers", "episodes", "max_steps")),
        (lambda **size: Gym(Drift, engine="ray", **size), ("workers",)),
        (model.fit, ("steps_per_epoch", "validation_steps")),
        (model.evaluate, ("steps",)),
    ]:
        for name in names:
            with pytest.raises(ValueError, match=f"`{name}` can be at most"):
                call(**{name: 10**12})
    with pytest.raises(ValueError, match="environments can run side by side"):
        simulated(Gym(Drift, episodes=10**4), strategy=OpenES(chunk_size=128)).fit(verbose=0)


def test_misuse_is_named():
    model = simulated(Gym(Drift))
    with pytest.raises(ValueError, match=r"brings its own data.*Received: `x`"):
        model.fit(np.zeros((4, 2)))
    with pytest.raises(ValueError, match=r"`evaluate\(steps=100\)`"):
        model.evaluate()
    model.compile("adam", "mse")
    with pytest.raises(ValueError, match="no labels for a `loss`"):
        model.fit()
    with pytest.raises(TypeError, match="function that makes a new"):
        Gym(Drift())
    with pytest.raises(ValueError, match="both be simulators"):
        model.swarm = Swarm(reward="accuracy")
    with pytest.raises(ValueError, match="predictions cannot be compared"):
        model.swarm = Swarm(distance="entropy")
    model.fitness = None
    with pytest.raises(ValueError, match="`fit` needs inputs"):
        model.fit()
    with pytest.raises(ValueError, match="`export_policy` is for"):
        model.export_policy()
