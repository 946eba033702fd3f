"""Writes the tables of the README and the manual from the results. It measures nothing."""

import argparse
import re
import sys
from collections.abc import Callable
from pathlib import Path

from benchmarks import GPU_RESULTS, RESULTS, ROOT, experiments, gpu, headline
from benchmarks.common.store import Entry, read_entries
from benchmarks.common.tables import Results

PAGES = ("README.md", "docs/results.md")
GPU_PAGE = "docs/gpu.md"
# A page marks each table's place as `<!-- table: NAME -->`, and further down `<!-- end -->`.
PLACE = re.compile(r"(<!-- table: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)
LIBRARIES = {"keras": "Keras", "tensorflow": "TensorFlow", "jax": "JAX"}


def all_tables() -> dict[str, Callable[[Results], str]]:
    tables: dict[str, Callable[[Results], str]] = {"headline": headline.table, **gpu.TABLES}
    for name in experiments.NAMES:
        tables.update(experiments.load(name).TABLES)
    return tables


def describe_source(entries: dict[str, Entry]) -> str:
    """The commit, the devices and the libraries that the results come from."""

    def join(key: str) -> str:
        found = {entry["machine"].get(key) for entry in entries.values()}
        return " or ".join(sorted(found - {None}))

    commit = next(iter(entries.values()))["commit"]
    libraries = ", ".join(f"{label} {join(key)}" for key, label in LIBRARIES.items() if join(key))
    return f"All figures are from commit {commit}, on one {join('device')},\nwith {libraries}."


def render(name: str, entries: dict[str, Entry]) -> str:
    commits = sorted({entry["commit"] for entry in entries.values()})
    if len(commits) > 1:
        sys.exit(
            f"The results come from several commits: {', '.join(commits)}. "
            "Run `python -m benchmarks` to measure the older ones anew."
        )
    if name == "source":
        return describe_source(entries)
    table = all_tables()[name]
    try:
        return table({case: entry["result"] for case, entry in entries.items()})
    except KeyError as error:
        sys.exit(f"The table {name} needs the result {error}. Run `python -m benchmarks`.")


def with_tables(page: str, entries: dict[str, Entry]) -> str:
    return PLACE.sub(lambda place: f"{place[1]}{render(place[2], entries)}\n{place[3]}", page)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.report", description=__doc__)
    parser.add_argument("--results", type=Path, default=RESULTS)
    parser.add_argument("--table", choices=all_tables(), help="print this one, and write nothing")
    args = parser.parse_args(argv)
    entries = read_entries(args.results)
    if not entries:
        sys.exit(f"There are no results in {args.results}. Run `python -m benchmarks`.")
    if args.table:
        print(render(args.table, entries))
        return
    entries_by_page = dict.fromkeys(PAGES, entries) | {GPU_PAGE: read_entries(GPU_RESULTS)}
    pages = {
        name: with_tables((ROOT / name).read_text("utf-8"), page_entries)
        for name, page_entries in entries_by_page.items()
    }
    for name, page in pages.items():
        (ROOT / name).write_text(page, "utf-8")


if __name__ == "__main__":
    main()
