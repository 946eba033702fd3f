"""The command line of a benchmark that is a set of named runs."""

import argparse
import time
from collections.abc import Callable, Iterator, Mapping

import keras


def main(
    about: str | None, runs: Mapping[str, Callable[..., str | Iterator[str]]], *files: str
) -> None:
    """Each run gets the path of each of `files`, and returns a line or yields several."""
    parser = argparse.ArgumentParser(
        description=about, formatter_class=argparse.RawTextHelpFormatter
    )
    for file in files:
        parser.add_argument(file, help="the data, as docs/results.md describes it")
    parser.add_argument("runs", nargs="*", help=f"any of {', '.join(runs)}; by default, all")
    args = parser.parse_args()
    if unknown := set(args.runs) - set(runs):
        parser.error(f"unknown runs {sorted(unknown)}; choose from {', '.join(runs)}")
    for name in args.runs or runs:
        keras.utils.set_random_seed(0)
        start = time.perf_counter()
        result = runs[name](*(getattr(args, file) for file in files))
        for line in [result] if isinstance(result, str) else result:
            print(f"{name}: {line} ({time.perf_counter() - start:.0f} s)", flush=True)
