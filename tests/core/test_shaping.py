import numpy as np
import pytest
from keras import ops
from scipy import stats

from keras_es.core.shaping import SHAPERS, demote_non_finite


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
