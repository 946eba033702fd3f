import numpy as np
import pytest
from keras import ops

from keras_es.strategies.credits import own_credit, regression_sums
from tests.helpers import assert_close, numbers

PAIRS, EXAMPLES, UNITS = 64, 3, 20


def credits(movements, gains):
    sums = regression_sums(ops.array(movements, "float32"), ops.array(gains, "float32"))
    return numbers([own_credit(sums, PAIRS), sums.cross])


@pytest.mark.parametrize("scale", [1e-6, 1e8])
def test_linear_gains_give_each_unit_its_own_slope(scale):
    rng = np.random.default_rng(0)
    movements = rng.normal(size=(PAIRS, EXAMPLES, UNITS)) * np.logspace(-2, 2, UNITS)
    movements[..., 0] = 0  # a unit that no pair changes
    slopes = scale * rng.normal(size=(EXAMPLES, UNITS, 2)) / np.logspace(-2, 2, UNITS)[:, None]
    fitted, plain = credits(movements, np.einsum("pbu,buo->pob", movements, slopes))
    wanted = np.sum(movements**2, 0)[..., None] * slopes
    assert_close([fitted], [wanted], 0.003)
    assert np.abs(plain - wanted).max() > 0.1 * np.abs(wanted).max()


def test_gains_that_the_units_do_not_explain_keep_the_plain_credit():
    rng = np.random.default_rng(0)
    gains = rng.normal(size=(PAIRS, 1, EXAMPLES)) * [0, 1, 1]
    np.testing.assert_array_equal(*credits(rng.normal(size=(PAIRS, EXAMPLES, UNITS)), gains))
