import numpy as np
import pytest
from keras import ops

from keras_es.preconditioning import ROWS, LayerInputs, Preconditioner, damp_main_directions
from tests.helpers import assert_close, assert_identical, cosine, numbers


@pytest.mark.parametrize("has_bias", [False, True])
def test_it_equals_a_solve_in_numpy(has_bias):
    rng = np.random.default_rng(0)
    rows, kernel, bias = (rng.normal(1, 1, s).astype("f") for s in [(ROWS, 50), (5, 10, 3), (3,)])
    sample, whole = rows, kernel.reshape(50, 3)
    if has_bias:
        sample, whole = np.c_[rows, np.ones(ROWS, "f")], np.vstack([whole, bias])
    layer = LayerInputs((0, 1) if has_bias else (0,), ops.array(sample))
    got = numbers(damp_main_directions([ops.array(kernel), ops.array(bias)], [layer]))

    sample = sample / np.linalg.norm(sample)
    wanted = np.linalg.solve(np.eye(len(whole)) + sample.T @ sample / 0.01, whole)
    assert_close(got, [wanted[:50].reshape(kernel.shape), wanted[50] if has_bias else bias], 0.01)


@pytest.mark.parametrize("value", [0.0, np.nan])
def test_inputs_that_say_nothing_change_nothing(value):
    gradients = [ops.ones((4, 2))]
    got = damp_main_directions(gradients, [LayerInputs((0,), ops.full((ROWS, 4), value))])
    assert_identical(numbers(got), numbers(gradients))


SIZE = 200
DAMPING = np.r_[np.full(SIZE // 2, 0.01), np.full(SIZE // 2, 0.5)].astype("float32")


def after_many_steps(signals, outputs, noisy=True):
    """The last plain, damped and followed estimates of layers with these means and unit noise."""
    rng, layers = np.random.default_rng(0), {(i,): fed for i, fed in enumerate(outputs)}
    preconditioner = Preconditioner(layers)
    state = preconditioner.init([ops.zeros(SIZE)] * len(layers))
    for _ in range(60):
        plain = [np.float32(signal + rng.normal(size=SIZE)) for signal in signals]
        damped = [DAMPING * part for part in plain]
        given = list(map(ops.array, plain)), list(map(ops.array, damped))
        followed, state = preconditioner.blend(*given, state, layers if noisy else ())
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
