import pytest

from tests.helpers import ROOT, run_python


@pytest.mark.parametrize("strategy", ["open_es", "per_example_es"])
def test_peak_memory_does_not_grow_with_the_population(strategy):
    script = ROOT / "benchmarks" / "memory.py"
    small, large = (float(run_python(script, strategy, size)) for size in (256, 2560))
    assert large < 1.1 * small
