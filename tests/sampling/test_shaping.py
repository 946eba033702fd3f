import numpy as np
import pytest
from keras import ops
from scipy import stats

from keras_es.backends import backend
from keras_es.sampling.failures import demote, find_successes
from keras_es.sampling.shaping import SHAPERS, clipped_z_score, count_ranks, demote_non_finite


def apply(function, scores, **options):
    return ops.convert_to_numpy(function(ops.convert_to_tensor(scores, "float32"), **options))


@pytest.mark.parametrize("seed", range(5))
def test_shapers_match_scipy_with_ties(seed):
    scores = np.random.default_rng(seed).integers(-4, 5, 30) / 4
    ranks = (stats.rankdata(scores) - 1) / 29 - 0.5
    wanted = {
        "centered_rank": ranks,
        "z_score": stats.zscore(scores),
        "centered_rank_z_score": stats.zscore(ranks),
        None: scores - scores.mean(),
    }
    for name, utilities in wanted.items():
        np.testing.assert_allclose(apply(SHAPERS[name], scores), utilities, atol=1e-5)


@pytest.mark.parametrize("scores", [[5], [2, 2], [0.0, -0.0, np.inf, -np.inf, 1, 0.0, np.inf, -1]])
def test_ranks_count_the_lower_and_the_higher(scores):
    below, above = map(ops.convert_to_numpy, count_ranks(ops.convert_to_tensor(scores, "float32")))
    assert below.tolist() == [sum(other < score for other in scores) for score in scores]
    assert above.tolist() == [sum(other > score for other in scores) for score in scores]


def test_ranking_compiles_for_a_population_whose_pairs_would_fit_no_memory():
    scores = np.random.default_rng(0).integers(-(10**5), 10**5, 300_000).astype("float32")
    below, above = backend.compile_policy(lambda _, x: count_ranks(x), jit_compile=True)([])(scores)
    np.testing.assert_array_equal(below, stats.rankdata(scores, "min") - 1)
    np.testing.assert_array_equal(above, stats.rankdata(-scores, "min") - 1)


@pytest.mark.parametrize("mark", [-100, -1e9, -1e30])
@pytest.mark.parametrize("failures", [1, 20])
def test_a_clipped_z_score_puts_any_mark_one_range_below_the_rest(mark, failures):
    good = [3, 9, 4, 6, 5, 5]
    wanted = stats.zscore(good + [-3] * failures)
    for failed in (mark, np.nan):
        scores = apply(demote_non_finite, good + [failed] * failures)
        np.testing.assert_allclose(apply(clipped_z_score, scores), wanted, atol=1e-5)


def test_a_clipped_z_score_keeps_a_rare_lead_and_the_order_of_the_marks():
    for scores in ([0, 1, 1000, 2, 1, 3], [0, 0, 0, 0, 0, 1], [1, 1, 1, 1, 1, 0]):
        np.testing.assert_allclose(apply(clipped_z_score, scores), stats.zscore(scores), atol=1e-5)
    got = apply(clipped_z_score, [4, 3, 2, 0, -1e20, -1e9, -1e9, -1e30])
    np.testing.assert_allclose(got, stats.zscore([4, 3, 2, 0, -5, -4, -4, -5.5]), atol=1e-5)


@pytest.mark.parametrize("name", SHAPERS)
def test_equal_scores_give_exactly_zero(name):
    assert not apply(SHAPERS[name], np.full(7, 0.1)).any()


@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_z_score_does_not_depend_on_the_scale(scale):
    scores = np.array([1.0, 2.0, 4.0])
    np.testing.assert_allclose(
        apply(SHAPERS["z_score"], scale * scores), stats.zscore(scores), 1e-5
    )


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_a_score_that_is_not_finite_becomes_the_worst(bad):
    assert apply(demote_non_finite, [3, bad, 1]).tolist() == [3, -1, 1]
    assert apply(demote_non_finite, [0, bad, 0]).tolist() == [0, -1, 0]
    assert apply(demote_non_finite, [[bad, bad], [bad, 2]], axis=1).tolist() == [[0, 0], [-1, 2]]


@pytest.mark.parametrize(
    ("scores", "failed"),
    [
        ([1, 3, np.nan, np.inf], [2, 3]),
        ([1, 3, -1e6, -1e6 + 2], [2, 3]),  # a penalty, also on top of a score
        ([-1, -3, -1e6, -0.9e6], []),  # a large error, which the noise changes
        ([-1e6, -1e6, -1e6, -1e6], []),
        ([0, 0, -1e3, -1e3], []),  # a score of two values
        ([1e-6, 0, -1, -1], []),
    ],
)
def test_a_failure_lies_below_the_worst_success_by_the_range_of_successes(scores, failed):
    scores = np.array(scores, "float32")
    found = demote(ops.array(scores), find_successes(ops.array(scores)))
    scores[failed] = -1
    np.testing.assert_array_equal(found, scores)
