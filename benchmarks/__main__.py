"""Measures every case that has no result for this commit of keras_es. Run nothing else meanwhile.

A case is named like `breadth/ranker/default`. Each result is saved as it comes, so the same command
resumes. `python -m benchmarks.report` then writes the tables.
"""

import argparse
import fnmatch
import sys
from pathlib import Path

from benchmarks import RESULTS, experiments
from benchmarks.common import data, runner
from benchmarks.common.case import Case
from benchmarks.common.store import Store, package_commit


def select(patterns: list[str]) -> list[Case]:
    """The cases that the patterns name. A pattern also names all that lies below it."""
    first_parts = [pattern.split("/")[0] for pattern in patterns]
    cases = []
    for name in experiments.NAMES:
        if any(fnmatch.fnmatch(name, part) for part in first_parts):
            cases += experiments.load(name).CASES

    def matches(case: Case, pattern: str) -> bool:
        return fnmatch.fnmatch(f"{case.name}/", f"{pattern.rstrip('/')}/*")

    for pattern in patterns:
        if not any(matches(case, pattern) for case in cases):
            sys.exit(
                f"No case is named {pattern!r}. A name starts with one of "
                f"{', '.join(experiments.NAMES)}, and --list shows them all."
            )
    return [case for case in cases if any(matches(case, pattern) for pattern in patterns)]


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    option = parser.add_argument
    option("patterns", nargs="*", default=["*"], help="such as images or 'breadth/*/default'")
    option("--data", type=Path, default="data", help="the folder with the data sets")
    option("--results", type=Path, default=RESULTS, help="the JSON file to add to")
    option("--hub-python", default=sys.executable, help="a Python with the extra `hub`")
    option("--list", action="store_true", help="name the cases that are left, and measure nothing")
    args = parser.parse_intermixed_args(argv)

    store = Store(args.results, package_commit())
    measured = store.measured()
    cases = [case for case in select(args.patterns) if case.name not in measured]
    if args.list:
        print(*(case.name for case in cases), sep="\n")
        return
    needed = {file for case in cases for file in case.files}
    if advice := data.describe_missing(needed, args.data):
        sys.exit(f"{advice}\nOr pass --data FOLDER. The results in {args.results} are kept.")
    if failed := runner.measure_all(cases, args.data, store, args.hub_python):
        sys.exit(f"These cases failed: {', '.join(failed)}. The other results are kept.")


if __name__ == "__main__":
    main()
