"""The tables and the plot of bench.py's results.

    python benchmarks/report.py

This measures nothing: it writes the tables of docs/results.md from docs/bench.json.
"""

import itertools
import json
import math
import statistics
import textwrap
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from contenders import CONTENDERS, NETWORKS
from matplotlib.figure import Figure

Run = dict[str, Any]
Cell = Callable[[list[Run], str], str]  # from a contender's runs on a network, and that network
OURS, PEERS = ("layerwise", "per_example_es", "open_es"), ("evosax_open_es", "evosax_pgpe", "pygad")
LEARNERS = ("backprop", *OURS, *PEERS)
# duels.py measures the time to a goal on `mlp`, with runs of the length that it takes.
_GOALS = {"sign": 0.97, "cnn": 0.9822, "lenet": 0.52}
_START = "<!-- benchmarks/report.py writes the tables from here on. -->"
_END = "<!-- The written tables end here. -->"


class Table(NamedTuple):
    title: str
    caption: str
    contenders: tuple[str, ...]
    cell: Cell
    networks: tuple[str, ...] = tuple(NETWORKS)


def ticks_to(accuracy: float, runs: list[Run]) -> float:
    """The median over the runs. A curve is taken to be straight between its points."""

    def one(curve: list[list[float]]) -> float:
        if curve[0][1] >= accuracy:
            return curve[0][0]
        for (start, low), (end, high) in itertools.pairwise(curve):
            if high >= accuracy:
                return start + (end - start) * (accuracy - low) / (high - low)
        return math.inf

    return statistics.median(one(run["curve"]) for run in runs)


class Report:
    def __init__(self, results: dict[str, Any]) -> None:
        self._results, self._t = results, results["T"]["ticks"]
        runs = [run for name in CONTENDERS for net in NETWORKS for run in self.runs(name, net)]
        self._tick = statistics.median(run["seconds"] / run["ticks"] for run in runs)

    def runs(self, contender: str, network: str) -> list[Run]:
        prefix = f"{contender}/{network}/"
        return [run for name, run in self._results.items() if name.startswith(prefix)]

    def text(self) -> str:
        lines = [f"T is {self._t:,.0f} ticks, or {self._t * self._tick:.0f} s at the median tick."]
        for title, caption, contenders, cell, networks in self._tables():
            lines += [f"\n#### {title}\n", textwrap.fill(caption, 100), ""]
            lines += [_row("", *(f"`{n}`" for n in networks)), _row(*["---"] * (len(networks) + 1))]
            for contender in contenders:
                cells = (cell(r, n) if (r := self.runs(contender, n)) else "" for n in networks)
                lines.append(_row(CONTENDERS[contender].label, *cells))
        return "\n".join(lines) + "\n"

    def _tables(self) -> list[Table]:
        goals = ", ".join(f"{goal:.2%} on `{network}`" for network, goal in _GOALS.items())
        return [
            Table(
                "Accuracy at T",
                "Each cell has the mean test accuracy in %, and then that of each seed.",
                LEARNERS,
                self._final,
            ),
            Table(
                "Accuracy at T/2",
                "Each cell has the mean test accuracy in %, halfway through the same runs.",
                LEARNERS,
                self._halfway,
            ),
            Table(
                "Time to match the best peer",
                "Each cell says how much sooner than T a strategy reaches the accuracy that the "
                "best peer has at T.",
                OURS,
                self._sooner,
            ),
            Table(
                "Time to a goal",
                f"These are the goals: {goals}. Each time is a share of T, and is read from the "
                "curves of the same runs. A run whose learning rate was planned to end sooner "
                "would get there sooner.",
                LEARNERS[:3],
                self._to_goal,
                tuple(_GOALS),
            ),
            Table(
                "Evaluations in a second",
                "An evaluation is one candidate on one example. The rate can exceed that of plain "
                "inference, because under low-rank noise the candidates share one product with "
                "the clean kernel.",
                ("inference", *LEARNERS[2:]),
                self._throughput,
            ),
            Table(
                "Wait for the first step",
                "Each cell has the seconds until the first step has ended, at the median tick.",
                LEARNERS,
                self._wait,
            ),
        ]

    def figure(self) -> Figure:
        figure = Figure(figsize=(15, 3.6), layout="constrained")
        lines = {}
        for axes, network in zip(figure.subplots(1, len(NETWORKS)), NETWORKS, strict=True):
            for number, contender in enumerate(LEARNERS):
                if runs := self.runs(contender, network):
                    ticks = np.array(runs[0]["curve"])[:, 0]
                    (lines[CONTENDERS[contender].label],) = axes.semilogx(
                        ticks * self._tick,
                        100 * np.mean([_at(ticks, run) for run in runs], 0),
                        "-" if contender in OURS else "--" if contender in PEERS else ":",
                        color=f"C{number - 1}" if number else "black",
                    )
            axes.set(title=f"{network} on {NETWORKS[network].upper()}", xlabel="training seconds")
            axes.grid(alpha=0.3)
        figure.axes[0].set_ylabel("test accuracy, %")
        figure.legend(lines.values(), lines, loc="outside lower center", ncols=7, frameon=False)
        return figure

    def _final(self, runs: list[Run], network: str) -> str:
        each = [100 * run["curve"][-1][1] for run in runs]
        seeds = f" ({', '.join(f'{value:.2f}' for value in each)})" if len(each) > 1 else ""
        return f"{np.mean(each):.2f}{seeds}"

    def _halfway(self, runs: list[Run], network: str) -> str:
        return f"{100 * np.mean([_at(self._t / 2, run) for run in runs]):.2f}"

    def _sooner(self, runs: list[Run], network: str) -> str:
        ends = [run["curve"][-1][1] for peer in PEERS for run in self.runs(peer, network)]
        if not ends:
            return ""
        ticks = ticks_to(max(ends), runs)
        return "not by T" if math.isinf(ticks) else f"{self._t / ticks:.1f} times"

    def _to_goal(self, runs: list[Run], network: str) -> str:
        ticks = ticks_to(_GOALS[network], runs)
        return "not by T" if math.isinf(ticks) else f"{ticks / self._t:.2f}"

    def _throughput(self, runs: list[Run], network: str) -> str:
        size = runs[0]["settings"]["batch"] * runs[0]["settings"].get("population_size", 1)
        steps = statistics.median(run["steps"] / run["ticks"] for run in runs)
        return f"{size * steps / self._tick / 1000:,.0f}k"

    def _wait(self, runs: list[Run], network: str) -> str:
        ticks = statistics.median(run["wait"] * run["ticks"] / run["seconds"] for run in runs)
        return f"{ticks * self._tick:.1f}"


def _at(ticks: Any, run: Run) -> Any:
    return np.interp(ticks, *np.transpose(run["curve"]))


def _row(*cells: str) -> str:
    return f"| {' | '.join(cells)} |"


def with_tables(page: str, results: dict[str, Any]) -> str:
    """The page, with the tables of these results between its two marks."""
    before, _, rest = page.partition(_START)
    _, end, after = rest.partition(_END)
    if not end:
        raise ValueError(f"results.md needs the line {_START} and, below it, the line {_END}")
    return f"{before}{_START}\n\n{Report(results).text()}\n{_END}{after}"


def _write_tables(results: dict[str, Any], path: Path) -> None:
    """A page that does not exist yet gets the tables alone."""
    page = path.read_text(encoding="utf-8") if path.exists() else f"{_START}\n{_END}\n"
    path.write_text(with_tables(page, results), encoding="utf-8")


def write(results: dict[str, Any], folder: Path) -> None:
    _write_tables(results, folder / "results.md")
    Report(results).figure().savefig(folder / "bench.png", dpi=100)
    print(f"Wrote the tables of results.md, and bench.png, to {folder}")


if __name__ == "__main__":
    docs = Path(__file__).parents[1] / "docs"
    _write_tables(json.loads((docs / "bench.json").read_text()), docs / "results.md")
