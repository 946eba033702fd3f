"""The default, OpenES and what a user would do instead, on each job."""

import dataclasses
import functools
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from benchmarks.common.case import SEEDS, Case, Result, Seeds
from benchmarks.common.data import ENERGY, SP500
from benchmarks.common.job import Job
from benchmarks.common.tables import Results, markdown, with_seconds
from benchmarks.common.tuning import HIGHER, LOWER, Run, grid, tune
from benchmarks.experiments.breadth import architectures, hard_layers, hard_scores

METHODS = {"default": "auto", "open_es": "open_es", "rival": None}
RIVAL_RATES = (1 / 3, 1, 3)  # times the job's, which is the only one that we get


class Entry(NamedTuple):
    make: Callable[..., Job]
    score: str
    sign: int
    rival: str
    files: tuple[str, ...] = ()


JOBS = {
    entry.make.__name__: entry
    for entry in [
        Entry(architectures.two_towers, "accuracy", HIGHER, "backprop"),
        Entry(architectures.siamese, "accuracy", HIGHER, "backprop"),
        Entry(architectures.lookup, "accuracy", HIGHER, "backprop"),
        Entry(architectures.u_net, "accuracy", HIGHER, "backprop"),
        Entry(architectures.gated_mixture, "squared error", LOWER, "backprop"),
        Entry(architectures.graph, "accuracy", HIGHER, "backprop"),
        Entry(architectures.tokens, "accuracy", HIGHER, "backprop"),
        Entry(architectures.convolutions, "accuracy", HIGHER, "backprop"),
        Entry(architectures.recurrent, "accuracy", HIGHER, "backprop"),
        Entry(hard_layers.ternary, "accuracy", HIGHER, "straight-through"),
        Entry(hard_layers.quantised_codes, "squared error", LOWER, "straight-through"),
        Entry(hard_layers.silent_spikes, "accuracy", HIGHER, "surrogate gradient"),
        Entry(hard_layers.noisy_chip, "accuracy", HIGHER, "straight-through"),
        Entry(hard_layers.inventory, "cost", LOWER, "straight-through"),
        Entry(hard_scores.infeasible, "amount shipped", HIGHER, "quantile loss"),
        Entry(hard_scores.huge_penalty, "amount shipped", HIGHER, "quantile loss"),
        Entry(hard_scores.unlike_units, "error", LOWER, "absolute error"),
        Entry(hard_scores.newsvendor, "cost", LOWER, "quantile loss"),
        Entry(hard_scores.ranker, "reciprocal rank", HIGHER, "cross-entropy"),
        Entry(hard_scores.rare_class, "F1", HIGHER, "cross-entropy"),
        Entry(hard_scores.right_class, "accuracy", HIGHER, "cross-entropy"),
        Entry(hard_scores.spelling, "edit distance", LOWER, "CTC"),
        Entry(hard_scores.battery, "profit", HIGHER, "least squares", (ENERGY,)),
        Entry(hard_scores.sharpe, "Sharpe ratio", HIGHER, "tanh relaxation", (SP500,)),
    ]
}


def measure(entry: Entry, strategy: str | None, seeds: Seeds, *paths: Path) -> Result:
    job = entry.make(*paths)

    def trial(seed: int, rate: float) -> Run:
        return dataclasses.replace(job, rate=rate).run(strategy)

    factors = RIVAL_RATES if strategy is None else (1,)
    return tune(trial, grid(rate=[factor * job.rate for factor in factors]), seeds, entry.sign)


def table(results: Results, split: str = "test") -> str:
    rows = []
    for name, entry in JOBS.items():
        score = f"{entry.score} {'↑' if entry.sign == HIGHER else '↓'}"
        cells = [with_seconds(results[f"breadth/{name}/{way}"], split, ".3g") for way in METHODS]
        rows.append([f"`{name}`", score, *cells, entry.rival])
    return markdown(["job", "score", "the default", "`OpenES`", "the rival", "which is"], rows)


CASES = [
    Case(
        f"breadth/{name}/{method}",
        functools.partial(measure, entry, strategy),
        entry.files,
        seeds=SEEDS[:1] if method == "open_es" else SEEDS,
    )
    for name, entry in JOBS.items()
    for method, strategy in METHODS.items()
]
TABLES = {"breadth": table, "breadth_validation": functools.partial(table, split="validation")}
