import numpy as np
import pytest
from keras import ops

from keras_es.core.decorrelation import ROWS, Inputs, decorrelated
from tests.helpers import assert_close, assert_identical, numbers


@pytest.mark.parametrize("has_bias", [False, True])
def test_it_equals_a_solve_in_numpy(has_bias):
    rng = np.random.default_rng(0)
    rows, kernel, bias = (rng.normal(1, 1, s).astype("f") for s in [(ROWS, 50), (5, 10, 3), (3,)])
    sample, whole = rows, kernel.reshape(50, 3)
    if has_bias:
        sample, whole = np.c_[rows, np.ones(ROWS, "f")], np.vstack([whole, bias])
    layer = Inputs((0, 1) if has_bias else (0,), ops.array(sample))
    got = numbers(decorrelated([ops.array(kernel), ops.array(bias)], [layer]))

    sample = sample / np.linalg.norm(sample)
    wanted = np.linalg.solve(np.eye(len(whole)) + sample.T @ sample / 0.01, whole)
    assert_close(got, [wanted[:50].reshape(kernel.shape), wanted[50] if has_bias else bias], 0.01)


@pytest.mark.parametrize("value", [0.0, np.nan])
def test_inputs_that_say_nothing_change_nothing(value):
    gradients = [ops.ones((4, 2))]
    got = decorrelated(gradients, [Inputs((0,), ops.full((ROWS, 4), value))])
    assert_identical(numbers(got), numbers(gradients))
