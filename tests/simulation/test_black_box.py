import keras
import numpy as np
import pytest

from keras_es import Sparsity, Swarm
from keras_es.fitness import BlackBox, Minimize
from keras_es.strategies import ARS, PGPE, SNES, OpenES, RandomWalk
from tests.helpers import assert_identical, cosine, numbers, sized
from tests.simulation.toys import JointError, linear, simulated

TARGET = np.array([[1.0, -2.0], [0.5, 3.0]])
every_strategy = pytest.mark.parametrize("make_strategy", [OpenES, PGPE, SNES, ARS])


def gap(policy, seed):
    return np.sum((policy.weights[0] - TARGET) ** 2)


def test_a_policy_is_its_weights_and_candidates_share_a_seed():
    seeds = []

    def score(policy, seed):
        x = np.random.default_rng(seed).normal(size=(3, 2))
        kernel, bias = policy.weights
        np.testing.assert_allclose(policy(x), np.tanh(x @ kernel + bias), atol=1e-5)
        kernel[:] = np.nan  # its own copy
        np.testing.assert_array_equal(policy(x.tolist()), policy(x))
        seeds.append(seed)
        return np.float32(bias[0])

    model = simulated(BlackBox(score), linear(activation="tanh"))
    history = model.fit(steps_per_epoch=2, verbose=0).history
    assert seeds == [seeds[0]] * 7 + [seeds[7]] * 7 != seeds[:1] * 14
    assert "environment_steps" not in history
    assert np.isfinite(model.network.get_weights()[0]).all()


@every_strategy
def test_the_estimate_follows_the_gradient_with_the_regulariser_and_nan_as_the_worst(make_strategy):
    def score(policy, seed):
        return np.nan if policy.weights[1][0] > 0.05 else gap(policy, seed)

    network = linear(kernel_regularizer=keras.regularizers.L2(3.0))
    strategy = sized(make_strategy, population_size=2048, sigma=0.1, chunk_size=2048)
    model = simulated(Minimize(BlackBox(score)), network, strategy)
    kernel = network.get_weights()[0]
    estimate = numbers(model.estimate_gradient())
    assert cosine(estimate[0], 2 * (kernel - TARGET) + 6 * kernel) > 0.9  # half of them are NaN
    assert estimate[1][0] > abs(estimate[1][1])
    assert model.train_on_batch() == pytest.approx(-np.sum((kernel - TARGET) ** 2))


@every_strategy
def test_a_constant_score_moves_nothing(make_strategy):
    model = simulated(
        BlackBox(lambda *_: 3), strategy=make_strategy(population_size=6, chunk_size=4)
    )
    before = model.network.get_weights()
    model.train_on_batch()
    assert_identical(before, model.network.get_weights())


@pytest.mark.parametrize(
    ("strategy", "features"),
    [
        (
            RandomWalk(sigma=0.3),
            {
                "swarm": Swarm(
                    walkers=3, reward=BlackBox(lambda p, s: -2 * gap(p, s)), cloning="copy"
                )
            },
        ),
        (
            PGPE(population_size=4),
            {"swarm": Swarm(walkers=2, clone_every=2, cloning="copy"), "sparsity": Sparsity(0.25)},
        ),
    ],
)
def test_a_swarm_keeps_the_best_walker(strategy, features):
    model = simulated(Minimize(BlackBox(gap)), None, strategy, "adam", **features)
    history = model.fit(epochs=3, verbose=0).history
    rewards, kernel = history["swarm_best_reward"], model.network.get_weights()[0]
    assert rewards == sorted(rewards)
    if "sparsity" in features:
        assert np.sum(kernel == 0) == 1
    else:
        assert rewards[-1] == pytest.approx(-2 * np.sum((kernel - TARGET) ** 2), rel=1e-5)


@pytest.mark.parametrize("error", [JointError(7, "joint limit"), StopIteration()])
def test_an_error_arrives_as_itself_and_leaves_the_last_good_weights(error, request):
    keras.config.enable_traceback_filtering()  # as users have it: it drops an error's cause
    request.addfinalizer(keras.config.disable_traceback_filtering)
    calls, cause = [], KeyError("missing")

    def fragile(policy, seed):
        calls.append(seed)
        if len(calls) > 10:
            raise error from cause
        return gap(policy, seed)

    model, good = simulated(BlackBox(fragile)), []
    watch = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: good.extend(model.get_weights()))
    for call in (lambda: model.fit(epochs=3, callbacks=[watch], verbose=0), model.train_on_batch):
        with pytest.raises(type(error)) as caught:
            call()
        assert caught.value is error
        assert error.__cause__ is cause
        assert caught.traceback[-1].name == "fragile"
    assert_identical(model.get_weights(), good)


@pytest.mark.parametrize("result", [None, "high", np.ones(3), (1, 2, 3), ([1, 2], 3)])
def test_a_result_that_is_no_score_is_refused(result):
    with pytest.raises(ValueError, match="must return one number, or a pair"):
        simulated(BlackBox(lambda *_: result)).train_on_batch()


def test_a_network_that_is_not_built_is_refused():
    with pytest.raises(ValueError, match=r"`keras\.Input`"):
        simulated(BlackBox(gap), keras.Sequential([keras.layers.Dense(2)])).fit()
