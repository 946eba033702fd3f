"""The tables and the plot of bench.py's results."""

import itertools
import math
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from contenders import CONTENDERS, NETWORKS
from matplotlib.figure import Figure

Run = dict[str, Any]
Cell = Callable[[list[Run], str], str]  # from a contender's runs on a network, and that network
OURS, PEERS = ("layerwise", "per_example_es", "open_es"), ("evosax_open_es", "evosax_pgpe", "pygad")
LEARNERS = ("backprop", *OURS, *PEERS)
_GOALS = {"mlp": 0.98, "sign": 0.97, "cnn": 0.9822, "lenet": 0.52}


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
        goals = ", ".join(f"`{network}` {goal:.2%}" for network, goal in _GOALS.items())
        tables: list[tuple[str, tuple[str, ...], Cell]] = [
            ("Test accuracy at T, in %: the mean, and each seed", LEARNERS, self._final),
            ("Test accuracy at T/2, in %", LEARNERS, self._halfway),
            ("How much sooner than T the best peer's accuracy at T is reached", OURS, self._sooner),
            (f"Time to a goal, as a share of T: {goals}", LEARNERS[:3], self._to_goal),
            (
                "Candidates times examples, each second",
                ("inference", *LEARNERS[2:]),
                self._throughput,
            ),
            ("Seconds until the first step has ended, at the median tick", LEARNERS, self._wait),
        ]
        lines = [
            "# Benchmark tables\n",
            "`make bench` writes this page. [benchmarks.md](benchmarks.md) has the method.\n",
            f"T is {self._t:,.0f} ticks, or {self._t * self._tick:.0f} s at the median tick.",
        ]
        for title, contenders, cell in tables:
            lines += [f"\n## {title}\n", _row("", *(f"`{n}`" for n in NETWORKS))]
            lines.append(_row(*["---"] * (len(NETWORKS) + 1)))
            for contender in contenders:
                cells = (cell(r, n) if (r := self.runs(contender, n)) else "" for n in NETWORKS)
                lines.append(_row(CONTENDERS[contender].label, *cells))
        return "\n".join(lines) + "\n"

    def figure(self) -> Figure:
        figure = Figure(figsize=(12, 3.6), layout="constrained")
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


def write(results: dict[str, Any], folder: Path) -> None:
    report = Report(results)
    (folder / "bench.md").write_text(report.text(), encoding="utf-8")
    report.figure().savefig(folder / "bench.png", dpi=100)
    print(f"Wrote bench.md and bench.png to {folder}")
