"""What other tests rest on: the check of an estimate can fail, and the tiers name real tests."""

import numpy as np
import pytest

from tests import tiers
from tests.helpers import ROOT, assert_unbiased

KERNEL, BIAS = np.ones((5, 4)), np.full(2, 0.2)


def noisy(arrays, spread):
    rng = np.random.default_rng(0)
    return lambda step: [rng.normal(array, spread) for array in arrays]


@pytest.mark.parametrize("spread", [0.0, 0.5])
def test_noise_passes_and_bias_fails(spread):
    assert_unbiased(noisy([KERNEL, BIAS], spread), [KERNEL, BIAS])
    turned = KERNEL + 0.3 * np.array([1, -1, 1, -1])  # its cosine with the kernel is 0.96
    for biased in ([0.75 * KERNEL, BIAS], [turned, BIAS], [KERNEL, 0 * BIAS]):
        with pytest.raises(AssertionError, match="are off by"):
            assert_unbiased(noisy(biased, spread), [KERNEL, BIAS])


def test_noise_that_could_hide_a_bias_fails():
    with pytest.raises(AssertionError, match="too noisy"):
        assert_unbiased(noisy([KERNEL, BIAS], 100.0), [KERNEL, BIAS])


@pytest.mark.parametrize(
    "name", ["SLOW", "LONGEST_FIRST", "NOT_ON_JAX", "CASES_ON_JAX", "ONE_CASE_ON_JAX"]
)
def test_the_tiers_name_only_tests_that_exist(name):
    for entry in getattr(tiers, name):
        file, _, function = entry.partition("::")
        path = ROOT / "tests" / file
        assert path.exists(), entry
        if function:
            assert f"def {function}" in path.read_text(encoding="utf-8"), entry
