"""A swarm that starts from a wrong learning rate, and a swarm among local optima."""

import functools
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

import keras_es
from benchmarks.common import networks
from benchmarks.common.case import WITH_ONEDNN, Case, Result, Seeds
from benchmarks.common.data import CIFAR10, MNIST, Splits, as_one_epoch, load_images
from benchmarks.common.job import cross_entropy, held_out_accuracies
from benchmarks.common.tables import Results, markdown, mean, spread
from benchmarks.common.timing import fitting, medians
from benchmarks.common.tuning import Run, grid, repeat, tune
from keras_es import Swarm

BATCH_SIZE = 128
WALKERS = 8
GOOD_RATES = (0.002, 0.005, 0.01)
SEARCHED_RATES = np.geomspace(1e-4, 0.3, WALKERS).tolist()
RASTRIGIN_EVALUATIONS = 29_200
RASTRIGIN_POPULATION = 8


class Task(NamedTuple):
    label: str
    network: Callable[[], keras.Model]
    file: str
    steps: int


class Method(NamedTuple):
    label: str
    rates: list[float]
    has_swarm: bool = False
    share_of_steps: float = 1


TASKS = {
    "lenet": Task("CIFAR-10, LeNet", networks.lenet, CIFAR10, 390),
    "mlp": Task("MNIST, a layer of 256", networks.mlp, MNIST, 900),
}
METHODS = {
    "too_low": Method("`Swarm()`, from a rate 30 times too low", [0.01 / 30], has_swarm=True),
    "too_high": Method("`Swarm()`, from a rate 30 times too high", [0.01 * 30], has_swarm=True),
    "search": Method("a search over eight rates, in runs half as long", SEARCHED_RATES, False, 0.5),
    "tuned": Method("one network, with the best of three good rates", list(GOOD_RATES)),
}
VARIANTS = {
    "single": ("one network", None),
    "restarts": ("restarts", Swarm(walkers=WALKERS, clone_every=None)),
    "reward": ("cloning by reward alone", Swarm(walkers=WALKERS, distance=None)),
    "fractal": ("fractal cloning", Swarm(walkers=WALKERS, distance="weights")),
}


def train(task: Task, method: Method, data: Splits, seed: int, rate: float) -> Run:
    """A single network gets a cosine decay, and a swarm a constant rate."""
    steps = round(method.share_of_steps * task.steps)
    x, y = as_one_epoch(data.train, steps * BATCH_SIZE)
    start = time.process_time()
    model = keras_es.ESModel(task.network(), swarm=Swarm() if method.has_swarm else None)
    decay = keras.optimizers.schedules.CosineDecay(rate, steps)
    model.compile(keras.optimizers.Adam(rate if method.has_swarm else decay), cross_entropy())
    model.fit(x, y, BATCH_SIZE, shuffle=False, verbose=0)
    seconds = time.process_time() - start
    return held_out_accuracies(model.network.predict_on_batch, data) | {"seconds": seconds}


def from_rates(task: Task, method: Method, seeds: Seeds, path: Path) -> Result:
    trial = functools.partial(train, task, method, load_images(path))
    return tune(trial, grid(rate=method.rates), seeds)


def step_times(task: Task, seeds: Seeds) -> Result:
    def trial(seed: int) -> Run:
        single, swarm = medians(
            fitting(task.network(), "auto", BATCH_SIZE, 12),
            fitting(task.network(), "auto", BATCH_SIZE, 12, swarm=Swarm()),
        )
        return {"single_ms": single, "swarm_ms": swarm}

    return repeat(trial, seeds)


class Rastrigin(keras.Model):
    """Its prediction is the function's value at its 10 weights. Only their origin gives 0."""

    def __init__(self) -> None:
        super().__init__()
        self.point = self.add_weight((10,), keras.initializers.RandomUniform(-5.12, 5.12))

    def call(self, x: Any) -> Any:
        point = self.point
        return 0 * x + ops.sum(ops.square(point) + 10 - 10 * ops.cos(2 * np.pi * point))


class LowestLoss(keras.callbacks.Callback):
    """Every method is credited with its best step."""

    loss = np.inf

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self.loss = min(self.loss, float(logs["loss"]))
        self.model.reset_metrics()


def evaluations_in_a_step(swarm: Swarm | None) -> float:
    """The judging of the walkers counts too. A swarm that clones does it every tenth step."""
    if swarm is None:
        return RASTRIGIN_POPULATION
    judging = 1 + (WALKERS + 1) / 10 if swarm.clone_every else WALKERS + 1
    return WALKERS * RASTRIGIN_POPULATION + judging


def on_rastrigin(swarm: Swarm | None, seeds: Seeds) -> Result:
    blank = np.zeros((int(RASTRIGIN_EVALUATIONS / evaluations_in_a_step(swarm)), 1), "float32")

    def trial(seed: int) -> Run:
        strategy = keras_es.strategies.OpenES(population_size=RASTRIGIN_POPULATION, sigma=0.1)
        model = keras_es.ESModel(Rastrigin(), strategy, swarm=swarm)
        model.compile(keras.optimizers.Adam(0.3), "mae", jit_compile=False)
        lowest = LowestLoss()
        model.fit(blank, blank, batch_size=1, callbacks=[lowest], verbose=0)
        return {"lowest": lowest.loss}

    return repeat(trial, seeds)


def rates_table(results: Results) -> str:
    rows = []
    for name, method in METHODS.items():
        rows.append([method.label, *(spread(results[f"swarm/{task}/{name}"]) for task in TASKS)])
    times = [results[f"swarm/{task}/step"] for task in TASKS]
    costs = [f"{mean(one, 'swarm_ms') / mean(one, 'single_ms'):.1f}" for one in times]
    rows.append(["the time of a swarm's step over one network's", *costs])
    return markdown(["", *(f"{task.label}, {task.steps} steps" for task in TASKS.values())], rows)


def rastrigin_table(results: Results) -> str:
    cells = [spread(results[f"swarm/rastrigin/{name}"], "lowest") for name in VARIANTS]
    return markdown([label for label, _ in VARIANTS.values()], [cells])


def make_cases() -> list[Case]:
    cases = []
    for task_name, task in TASKS.items():
        for name, method in METHODS.items():
            measure = functools.partial(from_rates, task, method)
            cases.append(
                Case(f"swarm/{task_name}/{name}", measure, (task.file,), environment=WITH_ONEDNN)
            )
        measure = functools.partial(step_times, task)
        name = f"swarm/{task_name}/step"
        cases.append(Case(name, measure, seeds=(0,), is_timed=True, environment=WITH_ONEDNN))
    for name, (_, swarm) in VARIANTS.items():
        measure = functools.partial(on_rastrigin, swarm)
        cases.append(Case(f"swarm/rastrigin/{name}", measure, seeds=tuple(range(5))))
    return cases


CASES = make_cases()
TABLES = {"swarm_rates": rates_table, "rastrigin": rastrigin_table}
