import re

from tests.helpers import ROOT, run_python, tensorflow_only


@tensorflow_only
def test_peak_memory_does_not_grow_with_the_population():
    # Through the benchmark's own small process: a child inherits its parent's peak.
    table = run_python(ROOT / "benchmarks" / "memory.py", "population", PYTHONPATH=str(ROOT))
    growth = [float(percent) for percent in re.findall(r"(\S+)%", table)]
    assert len(growth) == 2
    assert max(growth) < 10
