import numpy as np
from keras import ops

from keras_es.core import momentum
from tests.helpers import assert_close, cosine, numbers

SIZE = 200
DAMPING = np.r_[np.full(SIZE // 2, 0.01), np.full(SIZE // 2, 0.5)].astype("float32")


def after_many_steps(signals, outputs, noisy=True):
    """The last plain, damped and followed estimates of layers with these means and unit noise."""
    rng, layers = np.random.default_rng(0), {(i,): fed for i, fed in enumerate(outputs)}
    held = momentum.first_means([ops.zeros(SIZE)] * len(layers), layers)
    for _ in range(60):
        plain = [np.float32(signal + rng.normal(size=SIZE)) for signal in signals]
        damped = [DAMPING * part for part in plain]
        given = dict(enumerate(map(ops.array, plain))), list(map(ops.array, damped))
        followed, held = momentum.followed(*given, held, layers, layers if noisy else ())
    return plain, damped, numbers(followed)


def test_estimates_that_disagree_stay_decorrelated():
    _, damped, followed = after_many_steps([0], [(0,)])
    assert_close(followed, damped, 1e-6)


def test_estimates_that_agree_give_their_mean_at_half_the_decorrelated_size():
    plain, _, (followed,) = after_many_steps([1], [(0,)])
    assert cosine(followed, np.ones(SIZE)) > 0.97 > 0.8 > cosine(plain[0], np.ones(SIZE))
    np.testing.assert_allclose(followed.mean(), np.sqrt(np.mean(DAMPING**2)) / 2, rtol=0.1)


def test_an_estimate_with_little_noise_is_not_averaged():
    plain, _, followed = after_many_steps([1], [(0,)], noisy=False)
    assert cosine(followed[0], plain[0]) > 0.9999


def test_a_layer_follows_only_those_that_feed_the_same_outputs():
    _, damped, followed = after_many_steps([1, 0, 0], [(0,), (0,), (1,)])
    assert cosine(followed[1], damped[1]) < 0.5
    assert_close(followed[2:], damped[2:], 1e-6)
