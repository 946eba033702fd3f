"""From results to Markdown."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from benchmarks.common.case import Result

Results = Mapping[str, Result]  # by the name of the case


def markdown(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def values(result: Result, key: str = "test") -> list[float]:
    return [run[key] for run in result["runs"]]


def mean(result: Result, key: str = "test") -> float:
    return float(np.mean(values(result, key)))


def median(result: Result, key: str) -> float:
    return float(np.median(values(result, key)))


def spread(result: Result, key: str = "test", form: str = ".1f") -> str:
    """The mean over the seeds, and their range if there are several."""
    each = values(result, key)
    if len(each) == 1:
        return f"{each[0]:{form}}"
    return f"{np.mean(each):{form}} ({min(each):{form}} to {max(each):{form}})"


def with_seconds(result: Result, key: str = "test", form: str = ".1f") -> str:
    return f"{spread(result, key, form)}, {median(result, 'seconds'):.0f} s"
