"""The fractal rule and the distances, against cases worked by hand, NumPy and SciPy."""

import numpy as np
import pytest
from keras import ops
from scipy import special, stats

from keras_es.backends import backend
from keras_es.core.trees import to_numpy, to_tensors
from keras_es.sampling import noise
from keras_es.swarm import cloning

# 1, 2 and 3 have the z-scores -1.2247, 0 and 1.2247.
LOW, HIGH = 0.29383, 1.79964


def tensor(values, dtype="float32"):
    return ops.convert_to_tensor(np.array(values, dtype))


@pytest.mark.parametrize(
    ("values", "wanted"),
    [
        ([1, 2, 3], [LOW, 1, HIGH]),
        ([3e30, 1e30, 2e30], [HIGH, LOW, 1]),
        ([0.1, 0.1, 0.1], [1, 1, 1]),
        ([1, np.nan, 2, 3], [LOW, 1, 1, HIGH]),
    ],
)
def test_relativize(values, wanted):
    got = cloning.relativize(tensor(values), tensor(np.isfinite(values), bool))
    np.testing.assert_allclose(got, wanted, rtol=1e-4)


def test_virtual_reward_and_clone_probability():
    alive = tensor([True] * 3, bool)
    logs = cloning.log_virtual_reward(tensor([1, 2, 3]), [tensor([30, 20, 10])], alive, 2.0)
    np.testing.assert_allclose(np.exp(logs), [HIGH * LOW**2, 1, LOW * HIGH**2], rtol=1e-4)
    chances = cloning.clone_probability(ops.log(tensor([2, 2, 2])), ops.log(tensor([1, 2.5, 9])))
    np.testing.assert_allclose(chances, [0, 0.25, 1], rtol=1e-5)


def test_clone_frequencies_match_their_probabilities():
    virtual, alive = np.array([1, 1.3, 50, 2.2, 1.6]), np.array([1, 1, 0, 1, 1], bool)
    keys = noise.fold_in(noise.key_of(0), np.arange(4000))

    def draws(keys):
        logs, living = tensor(np.log(virtual)), tensor(alive, bool)
        return backend.map_rows(lambda key: cloning.draw_sources(key, logs, living), keys)

    sources = to_numpy(backend.compile_pure(draws)(keys))
    for walker in range(4):
        others = alive & (np.arange(5) != walker)
        chance = np.clip(virtual / virtual[walker] - 1, 0, 1) if alive[walker] else 1
        wanted = others * chance / others.sum()
        wanted[walker] = 1 - wanted.sum()
        found = np.bincount(sources[:, walker], minlength=5) / 4000
        np.testing.assert_allclose(found, wanted, atol=0.025)
        assert not found[wanted < 1e-9].any()
    # Each walker has a draw of its own.
    assert abs(np.corrcoef(sources[:, 0] != 0, sources[:, 1] != 1)[0, 1]) < 0.05


@pytest.mark.parametrize("living", [[], [1], [4], [0, 3], [0, 2, 3, 4], range(5)])
def test_a_companion_is_another_living_walker_by_an_even_draw_or_else_the_elite(living):
    for key in map(noise.key_of, range(4)):
        draws = to_numpy(noise.uniform(key, (5,)))
        others = [[other for other in living if other != own] or [4] for own in range(5)]
        wanted = [rows[int(draw * len(rows))] for rows, draw in zip(others, draws, strict=True)]
        found = cloning.draw_companions(key, tensor(np.isin(range(5), living), bool))
        assert to_numpy(found).tolist() == wanted


def entropy(p, q):
    return max(np.mean(1 + np.log(2 - a**b).sum(1)) for a, b in ((p, q), (q, p)))


def wasserstein(p, q):
    classes = np.arange(p.shape[1])
    return np.mean(
        [stats.wasserstein_distance(classes, classes, a, b) for a, b in zip(p, q, strict=True)]
    )


@pytest.mark.parametrize("in_numpy", [entropy, wasserstein])
@pytest.mark.parametrize("classes", [1, 4])
def test_distances_between_distributions_take_logits_or_probabilities(in_numpy, classes):
    logits = np.random.default_rng(0).normal(0, 2, (2, 3, 5, classes)).astype("float32")
    given = full = special.softmax(logits, -1)
    if classes == 1:
        given = special.expit(logits)
        full = np.concatenate([1 - given, given], -1)
    wanted = list(map(in_numpy, *full))
    for outputs in (logits, given):
        got = cloning.DISTANCES[in_numpy.__name__].between(*map(tensor, outputs))
        np.testing.assert_allclose(got, wanted, rtol=1e-4)


def test_euclidean_distances_and_a_users_own():
    rng = np.random.default_rng(0)
    first, second = ([rng.random((3, *s), "float32") for s in ((4, 2), (5,))] for _ in range(2))
    norms = [
        np.linalg.norm((a - b).reshape(3, -1), axis=1) for a, b in zip(first, second, strict=True)
    ]
    pair = to_tensors((first, second))
    np.testing.assert_allclose(cloning.euclidean(*pair), np.hypot(*norms), rtol=1e-5)
    np.testing.assert_allclose(cloning.mean_euclidean(*pair), np.mean(norms, 0), rtol=1e-5)
    own = cloning.wrap_distance(lambda a, b: ops.max(a[1] - b[1]))
    np.testing.assert_allclose(own.between(*pair), (first[1] - second[1]).max(1), rtol=1e-5)
    with pytest.raises(ValueError, match="one number for two walkers"):
        cloning.wrap_distance(lambda a, b: a[1] - b[1]).between(*pair)
