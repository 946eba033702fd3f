"""The comparison of examples/f1.py. Each seed has a split of its own."""

import f1

from benchmarks.common.case import Case, Result, Seeds
from benchmarks.common.tables import Results, markdown, spread
from benchmarks.common.tuning import repeat


def measure(seeds: Seeds) -> Result:
    return repeat(f1.compare, seeds, epochs=20)


def table(results: Results) -> str:
    result = results["scores/f1"]
    rows = [[method, spread(result, method, ".3f")] for method in sorted(result["runs"][0])]
    return markdown(["method", "F1"], rows)


CASES = [Case("scores/f1", measure, seeds=tuple(range(5)))]
TABLES = {"f1": table}
