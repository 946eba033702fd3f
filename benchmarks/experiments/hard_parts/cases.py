"""All methods make the same steps. A rival tunes its surrogate and its width, besides its rate."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import keras
import numpy as np

from benchmarks.common.case import Case, Result, Seeds
from benchmarks.common.data import MNIST, Split, Splits, load_small_digits
from benchmarks.common.job import Job, accuracy, cross_entropy
from benchmarks.common.tables import Results, markdown, median, spread
from benchmarks.common.tuning import Run, grid, tune
from benchmarks.experiments.hard_parts import networks
from benchmarks.experiments.hard_parts.networks import Method

SIDE = 14
STEPS = 1500
BATCH_SIZE = 64
RATES = (0.003, 0.01, 0.03)
WIDTHS = (0.5, 1.0, 2.0)


class Entry(NamedTuple):
    label: str
    body: Callable[[Method], list[keras.Layer]]
    surrogates: tuple[str, ...]
    widths: tuple[float, ...] = WIDTHS


JOBS = {
    entry.body.__name__: entry
    for entry in [
        Entry("three layers of signs", networks.signs, ("clipped",)),
        Entry("spiking neurons in an RNN", networks.spikes, ("arctan",)),
        Entry("ternary weights, with `smoothed`", networks.ternary, ("identity",), (1.0,)),
        Entry("the same without `smoothed`", networks.ternary_unmarked, ("identity",), (1.0,)),
        Entry("top-1 routing", networks.routing, ("softmax", "switch")),
        Entry("eight choices of one in eight", networks.choices, ("clipped", "softmax")),
        Entry("a vector-quantised autoencoder", networks.codes, ("identity",)),
    ]
}


def explained_variance(x: np.ndarray, rebuilt: np.ndarray) -> float:
    return float(100 * (1 - np.mean(np.square(x - rebuilt)) / x.var(0).mean()))


def measure(entry: Entry, is_rival: bool, seeds: Seeds, mnist: Path) -> Result:
    data = load_small_digits(mnist, SIDE)
    task: dict[str, Any] = {"data": data, "loss": cross_entropy(), "score": accuracy}
    if entry.body is networks.codes:
        images = Splits(*(Split(split.x, split.x) for split in data))
        task = {"data": images, "loss": "mse", "score": explained_variance}

    def trial(seed: int, rate: float, **rival: Any) -> Run:
        def network() -> keras.Model:
            return keras.Sequential([keras.Input((SIDE**2,)), *entry.body(Method(**rival))])

        job = Job(network=network, steps=STEPS, batch_size=BATCH_SIZE, rate=rate, **task)
        return job.run(None if is_rival else "hybrid")

    if is_rival:
        return tune(trial, grid(rate=RATES, surrogate=entry.surrogates, width=entry.widths), seeds)
    return tune(trial, grid(rate=RATES), seeds)


def table(results: Results) -> str:
    rows = []
    for name, entry in JOBS.items():
        ours = results[f"hard_parts/{name}/hybrid"]
        rival = results[f"hard_parts/{name}/rival"]
        cost = median(ours, "seconds") / median(rival, "seconds")
        surrogate = rival["settings"]["surrogate"]
        rows.append([entry.label, spread(ours), spread(rival), surrogate, f"{cost:.1f}"])
    header = ["hard part", "`Hybrid`", "the best rival", "its surrogate", "our time over its"]
    return markdown(header, rows)


CASES = [
    Case(
        f"hard_parts/{name}/{method}",
        functools.partial(measure, entry, method == "rival"),
        (MNIST,),
    )
    for name, entry in JOBS.items()
    for method in ("hybrid", "rival")
]
TABLES = {"hard_parts": table}
