import keras
import numpy as np
import pytest
from keras import layers, ops

from keras_es import Swarm
from keras_es.core import Harm, Report, StepInfo
from keras_es.fitness import BlackBox
from keras_es.sampling import noise
from keras_es.sampling.adaptation import SigmaRule, init_adaptation, limit_harm, update_adaptation
from keras_es.sampling.shaping import are_flat
from keras_es.strategies import OpenES
from tests.helpers import assert_identical, compiled
from tests.simulation.toys import linear, simulated

# Each step is its excess of harm, and then its candidates' scores.
FLAT, RUINED = [0, 1, 1], [100, 1, 1]
HELPED, USUAL, HARMED = ([excess, 1, 2] for excess in (-0.7, 0.1, 0.7))


@pytest.mark.parametrize(
    ("steps", "wanted", "held"),
    [
        ([USUAL] * 3, 1, 0),
        ([FLAT] * 3, 8, 0),
        ([FLAT] * 20, 4096, 0),
        ([FLAT, USUAL], 2 * 0.95, 0),
        ([FLAT, *[USUAL] * 15], 1, 0),
        ([RUINED] * 3, 4**-3, 3),
        ([RUINED] * 9, 2**-16, 8),
        ([[1.5, 1, 2]], 0.4 / 1.5, 1),
        ([USUAL, HARMED, HARMED], 0.95**2, 0),
        ([USUAL, HARMED, USUAL], 1, 0),
        ([USUAL, *[RUINED] * 4], 0.95**3 / 4, 1),
        ([HARMED] * 20, 0.95**20, 0),  # it was trained already
        ([USUAL] * 16 + [HARMED] * 4, 1, 0),  # it has learnt under this noise
        ([HELPED, HARMED] * 8 + [HARMED] * 4, 1, 0),
    ],
)
def test_the_factor_follows_the_scores(steps, wanted, held):
    state, unmoved = init_adaptation(SigmaRule()), 0
    for excess, *scores in steps:
        info = limit_harm(StepInfo(0, noise.key_of(0), 0.1), state, SigmaRule())
        scores = ops.array(scores, "float32")
        report = Report([], scores, ops.array(True), 0, harm=Harm(excess), is_flat=are_flat(scores))
        state = update_adaptation(state, info, report, SigmaRule())
        unmoved += bool(excess > info.max_excess)
    assert (float(state["factor"]), unmoved) == (pytest.approx(wanted), held)


X = np.random.default_rng(0).uniform(-1, 1, (96 * 32, 3)).astype("float32")


def hit(y, p):
    return ops.cast(ops.abs(y - p) < 0.02, "float32")


def trained():
    """A network, and targets that it misses by about 0.005."""
    network = keras.Sequential([keras.Input((3,)), layers.Dense(16, "tanh"), layers.Dense(1)])
    return network, np.array(network(X)) + np.random.normal(0, 0.005, (len(X), 1))


@pytest.mark.parametrize(
    ("options", "fitness"),
    [
        ({}, hit),
        ({}, lambda y, p: 1e-3 * hit(y, p) - 1),
        ({}, lambda y, p: ops.mean(hit(y, p)) ** 2),
        ({}, lambda y, p: 5 + ops.exp(-(((y - p) / 0.02) ** 2))),
        ({"strategy": "layerwise"}, hit),
        ({"strategy": "local_heads"}, hit),
        ({"strategy": "open_es"}, hit),
        ({"strategy": "ars"}, hit),
        ({"swarm": Swarm(walkers=2)}, hit),
    ],
    ids=["share", "negative", "batch", "smooth", "layerwise", "heads", "open_es", "ars", "swarm"],
)
def test_fine_tuning_keeps_a_trained_network(options, fitness):
    network, y = trained()
    model = compiled(network, fitness=fitness, loss=None, **options)
    model.fit(X, y, verbose=0)
    # A swarm tries higher rates too.
    assert np.mean(hit(y, network(X))) > (0.9 if "swarm" in options else 0.95)


def test_a_sigma_that_was_given_stays_and_a_default_one_is_found_before_any_weight_moves():
    network, y = trained()
    before = network.get_weights()
    model = compiled(network, fitness=hit, loss=None)
    sigmas = [model.train_on_batch(X[:32], y[:32], return_dict=True)["sigma"] for _ in range(2)]
    assert_identical(network.get_weights(), before)
    assert sigmas[1] < sigmas[0] / 2

    model = compiled(network, OpenES(sigma=0.3), fitness=hit, loss=None)
    sigmas = [model.train_on_batch(X[:32], y[:32], return_dict=True)["sigma"] for _ in range(2)]
    assert sigmas == pytest.approx([0.3, 0.3])


def test_the_sigma_of_a_simulator_falls_to_the_size_of_a_narrow_peak():
    network = linear()
    peak = network.get_weights()[0] + 0.002

    def closeness(policy, seed):
        return np.exp(-np.sum((policy.weights[0] - peak) ** 2) / 0.01**2)

    model = simulated(BlackBox(closeness), network, "auto", keras.optimizers.Adam(3e-4))
    before = model.evaluate(steps=1, verbose=0)
    history = model.fit(steps_per_epoch=15, verbose=0).history
    assert history["sigma"][-1] < 0.02
    assert model.evaluate(steps=1, verbose=0) > 0.95 > before
