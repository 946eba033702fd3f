import keras
import numpy as np
from cmaes import SepCMA as Peer
from keras import ops

from keras_es.core import State
from keras_es.fitness import BlackBox, Minimize
from keras_es.sampling import noise
from keras_es.strategies import SepCMA
from tests.helpers import assert_close, compiled, flat, numbers
from tests.strategies.fakes import SHAPES, NumPyPass, built


def ellipsoid(x):
    return np.square(x) @ np.geomspace(1, 1e4, np.shape(x)[-1])


def test_the_steps_are_those_of_the_papers_equations():
    n, size, sigma = 9, 10, 0.01
    w = np.log(6) - np.log(np.arange(1, 6))
    w /= w.sum()
    mu = 1 / np.sum(w**2)
    cs, cc = (mu + 2) / (n + mu + 3), 4 / (n + 4)
    ccov = (
        (2 / (n + 2**0.5) ** 2 + (mu - 1) * (2 * mu - 1) / ((n + 2) ** 2 + mu)) / mu * (n + 2) / 3
    )
    chi = n**0.5 * (1 - 1 / (4 * n) + 1 / (21 * n * n))
    mean, c, ps, pc, seen, waits = np.ones(n), np.ones(n), 0, 0, [], set()

    strategy = SepCMA(population_size=size, initial_sigma=sigma)
    estimator, state = built(strategy, list(map(ops.ones, SHAPES)))
    for g in range(1, 9):
        clean = NumPyPass(lambda rows: seen.append(rows) or -ellipsoid(rows), state)
        told = estimator.estimate(clean, noise.key_of(g), ops.array(0.01))
        weights = [a - b for a, b in zip(state.weights, told.gradients, strict=True)]
        state = State(weights, [], [], told.extras)

        y = (seen[-1][np.argsort(ellipsoid(seen[-1]))[:5]] - mean) / sigma
        mean = mean + sigma * w @ y
        ps = (1 - cs) * ps + (cs * (2 - cs) * mu) ** 0.5 * (w @ y) / c**0.5
        h = np.linalg.norm(ps) / (1 - (1 - cs) ** (2 * g)) ** 0.5 < (1.4 + 2 / (n + 1)) * chi
        pc = (1 - cc) * pc + h * (cc * (2 - cc) * mu) ** 0.5 * (w @ y)
        c = (1 - ccov) * c + ccov / mu * pc**2 + ccov * (1 - 1 / mu) * (w @ y**2)
        sigma *= np.exp(cs / (1 + cs) * (np.linalg.norm(ps) / chi - 1))
        scales = flat(numbers(strategy.ask(told.extras["strategy"]).scales))
        assert_close([flat(numbers(weights)), 0.01 * scales], [mean, sigma * c**0.5])
        waits.add(bool(h))
    assert waits == {True, False}


def test_it_solves_an_ellipsoid_within_twice_the_evaluations_of_the_cmaes_package():
    peer, theirs, best = Peer(np.ones(20), 0.5, seed=0), 0, np.inf
    while best > 1e-6:
        points = [peer.ask() for _ in range(peer.population_size)]
        peer.tell([(point, ellipsoid(point)) for point in points])
        theirs, best = theirs + len(points), ellipsoid(points).min()

    values, network = (
        [],
        keras.Sequential([keras.Input((20,)), keras.layers.Dense(1, use_bias=False)]),
    )
    network.set_weights([np.ones((20, 1))])

    def score(policy, seed):
        values.append(ellipsoid(policy.weights[0].ravel()))
        model.stop_training |= values[-1] <= 1e-6
        return values[-1]

    strategy = SepCMA(population_size=peer.population_size, initial_sigma=0.5, chunk_size=12)
    fitness, optimizer = Minimize(BlackBox(score)), keras.optimizers.SGD(1.0)
    model = compiled(network, strategy, optimizer=optimizer, loss=None, fitness=fitness)
    model.fit(steps_per_epoch=2 * theirs // (strategy.population_size + 1), verbose=0)
    print(len(values), theirs)
    assert min(values) <= 1e-6
    assert len(values) <= 2 * theirs
