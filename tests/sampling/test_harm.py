import numpy as np
import pytest
from keras import ops

from keras_es.sampling.adaptation import harm_sums, judge_harm, population_harm

NOISE = np.random.default_rng(0).choice([-1.0, 1.0], (16, 1, 50)) * np.array([[1], [-1]])


def judged(score, sigma, error=1.0):
    """Each of 50 examples is off by `error`, and each candidate moves it by sigma."""
    return judge_harm(harm_sums(score(error + sigma * NOISE), score(np.full(50, error))))


@pytest.mark.parametrize(("offset", "scale"), [(0, 1), (100, 1), (-100, 1), (0, 1e-9), (0, 1e9)])
@pytest.mark.parametrize("sigma", [0.5, 3, 30])
def test_on_a_square_the_excess_is_half_the_noise_over_the_error(sigma, offset, scale):
    """Both lose sigma^2 on average, and they differ from that by 2 sigma times the error."""
    found = judged(lambda z: scale * (offset - z**2), sigma)
    assert float(found.excess) == pytest.approx(sigma / 2, rel=1e-3) and not found.score_has_jumps


def test_a_score_in_steps_is_harmed_once_both_candidates_leave_its_window():
    def hit(z):
        return np.float32(np.abs(z) < 1.5)

    within, one_out, both_out = (judged(hit, sigma) for sigma in (0.1, 1, 3))
    assert within.excess == 0 and both_out.excess > 1000
    assert one_out.excess == 1 and one_out.score_has_jumps


def test_noise_that_helps_does_no_harm():
    assert judged(lambda z: z**2, 30).excess < 0


@pytest.mark.parametrize("mirrored", [True, False])
def test_candidates_that_are_not_finite_count_as_the_worst(mirrored):
    found = population_harm(ops.array([np.nan, np.inf, 0.5, np.nan]), 1.0, mirrored)
    assert found.excess > 1
