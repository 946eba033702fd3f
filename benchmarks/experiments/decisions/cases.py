"""Every method gets the same steps, and chooses its settings on validation data."""

import dataclasses
import functools
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

import keras_es
from benchmarks.common.case import Case, Result, Seeds
from benchmarks.common.data import ENERGY, MNIST
from benchmarks.common.job import Job
from benchmarks.common.tables import Results, markdown, spread, with_seconds
from benchmarks.common.tuning import LOWER, Run, grid, tune
from benchmarks.experiments.decisions.problems import Electricity, Grid, Picture, Problem, Weights
from benchmarks.rivals.decision_losses import fenchel_young, spo_plus

METHODS = {
    "least_squares": "least squares",
    "spo_plus": "SPO+",
    "fenchel_young": "Fenchel-Young",
    "default": "the default",
    "from_least_squares": "the default, from least squares",
    "hybrid": "`Hybrid`",
}
RIVALS = ("least_squares", "spo_plus", "fenchel_young")
LINEAR = (*RIVALS, "default")
NONLINEAR = ("least_squares", "default", "from_least_squares")
SIGMAS = (0.3, 1.0)  # of the Fenchel-Young loss
MARGINS = np.linspace(1, 1.6, 31)  # by which least squares may overstate unknown weights


class Entry(NamedTuple):
    label: str
    make: Callable[..., Problem]
    files: tuple[str, ...] = ()
    methods: tuple[str, ...] = LINEAR
    hidden_units: int = 0
    rates: tuple[float, ...] = (0.02, 0.05)
    rival_rates: tuple[float, ...] = (0.03, 0.1, 0.3)


def electricity(capacity: int) -> Entry:
    make = functools.partial(Electricity, capacity=capacity)
    return Entry(f"electricity, capacity {capacity}", make, (ENERGY,))


def with_hidden_layer(entry: Entry) -> Entry:
    rates = (0.01, 0.05)
    label = "the same, with a hidden layer"
    return entry._replace(label=label, hidden_units=32, rates=rates, rival_rates=rates)


GRID = Entry("shortest paths", Grid)
WEIGHTS = Entry("unknown weights", Weights, methods=NONLINEAR)
PROBLEMS = {
    "electricity_60": electricity(60),
    "electricity_120": electricity(120),
    "electricity_120_hidden": with_hidden_layer(electricity(120)),
    "electricity_180": electricity(180),
    "grid": GRID,
    "grid_hidden": with_hidden_layer(GRID),
    "weights": WEIGHTS,
    "weights_hidden": with_hidden_layer(WEIGHTS),
}
PICTURE = Entry(
    "a path across a picture",
    Picture,
    (MNIST,),
    ("hybrid", "default", "least_squares", "spo_plus"),
    rates=(0.003, 0.01),
    rival_rates=(0.003, 0.01),
)


def with_best_margin(job: Job) -> Run:
    """Least squares, whose predictions are scaled by the margin that suits the validation data."""
    network = job.train(None)

    def regret(margin: float, split: str) -> float:
        x, y = getattr(job.data, split)
        return float(job.score(y, margin * np.asarray(network(x))))

    margin = min(MARGINS, key=lambda margin: regret(margin, "validation"))
    return {split: regret(margin, split) for split in ("validation", "test")}


def run(problem: Problem, method: str, hidden_units: int, rate: float, sigma: float = 0) -> Run:
    job = Job(
        data=problem.data,
        network=lambda: problem.network(hidden_units),
        fitness=keras_es.fitness.NumPy(problem.value),
        loss="mse",
        score=problem.regret,
        steps=problem.steps,
        batch_size=problem.batch_size,
        rate=rate,
    )
    match method:
        case "least_squares":
            return with_best_margin(job) if isinstance(problem, Weights) else job.run(None)
        case "spo_plus":
            return dataclasses.replace(job, loss=spo_plus(problem.plan)).run(None)
        case "fenchel_young":
            return dataclasses.replace(job, loss=fenchel_young(problem.plan, sigma)).run(None)
        case "from_least_squares":  # trained weights need a lower rate
            start = functools.partial(job.train, None)
            return dataclasses.replace(job, network=start, rate=rate / 5).run("auto")
    return job.run("hybrid" if method == "hybrid" else "auto")


def measure(entry: Entry, method: str, seeds: Seeds, *paths: Path) -> Result:
    def trial(seed: int, **settings: float) -> Run:
        return run(entry.make(seed, *paths), method, entry.hidden_units, **settings)

    rates = entry.rival_rates if method in RIVALS else entry.rates
    candidates = grid(rate=rates, sigma=SIGMAS) if method == "fenchel_young" else grid(rate=rates)
    return tune(trial, candidates, seeds, LOWER)


def regret_table(results: Results) -> str:
    methods = [*LINEAR, "from_least_squares"]
    rows = []
    for name, entry in PROBLEMS.items():
        cells = {way: spread(results[f"decisions/{name}/{way}"]) for way in entry.methods}
        rows.append([entry.label, *(cells.get(method, "") for method in methods)])
    return markdown(["problem", *(METHODS[method] for method in methods)], rows)


def picture_table(results: Results) -> str:
    cells = [with_seconds(results[f"decisions/picture/{method}"]) for method in PICTURE.methods]
    return markdown([METHODS[method] for method in PICTURE.methods], [cells])


CASES = [
    Case(f"decisions/{name}/{method}", functools.partial(measure, entry, method), entry.files)
    for name, entry in {"picture": PICTURE, **PROBLEMS}.items()
    for method in entry.methods
]
TABLES = {"regret": regret_table, "picture": picture_table}
