"""What the swarm learns and what it costs. Run nothing else meanwhile.

python benchmarks/swarm.py MNIST.npz CIFAR10.npz [RUN ...]
"""

import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import keras
import numpy as np
import runs
from keras import ops
from networks import Split, accuracy, cross_entropy, held_out, lenet, linear, load, mlp
from speed import fitting, medians

import keras_es
from keras_es import Swarm
from keras_es.strategies import OpenES, PerExampleES, RandomWalk

SEEDS = range(5)
WALKERS = 8
POPULATION, BATCH, STEPS = 32, 128, 1656  # of the single walker that the swarm is measured against
RATES = np.geomspace(1e-4, 0.3, WALKERS)
TUNED_RATE = 0.01  # the best start for its cosine decay, as the run `tune` finds


def batches(split: Split, size: int, steps: int) -> dict[str, Any]:
    """The arguments of `fit` for this many steps."""
    epochs = -(-size * steps // len(split[0]))
    x, y = (part[: size * (steps // epochs)] for part in split)
    return {"x": x, "y": y, "batch_size": size, "epochs": epochs, "verbose": 0}


def random_walk(path: str) -> Iterator[str]:
    """A linear classifier on centred pixels, with accuracy as the only signal."""
    train, test = load(path)
    mean = train[0].mean(0)
    train, test = ((x - mean, y) for x, y in (train, test))
    for label, every, steps in (("cloning", 1, 2320), ("cloning off", None, 580)):
        keras.utils.set_random_seed(0)
        start, swarm = time.perf_counter(), Swarm(walkers=32, clone_every=every, balance=10)
        model = keras_es.ESModel(linear(), RandomWalk(), fitness="accuracy", swarm=swarm)
        model.compile()
        model.fit(**batches(train, 1024, steps))
        yield f"{label}: {accuracy(model.network, test):.2%} in {time.perf_counter() - start:.0f} s"


def step_times(make: Callable[[], keras.Model]) -> list[float]:
    """Of a single network and of `Swarm()`, both at their defaults."""
    return medians(*(fitting(make(), "auto", BATCH, 12, swarm=swarm) for swarm in (None, Swarm())))


def cost(path: str) -> Iterator[str]:
    for make in (mlp, lenet):
        single, swarm = step_times(make)
        yield f"{make.__name__}: {swarm:.0f} ms, which is {swarm / single:.2f} single steps"


class Rastrigin(keras.Model):
    """Its prediction is the function's value at its 10 weights. Only their origin gives 0."""

    def __init__(self) -> None:
        super().__init__()
        self.point = self.add_weight((10,), keras.initializers.RandomUniform(-5.12, 5.12))

    def call(self, x: Any) -> Any:
        point = self.point
        return 0 * x + ops.sum(ops.square(point) + 10 - 10 * ops.cos(2 * np.pi * point))


def variants(distance: str) -> dict[str, Swarm | None]:
    return {
        "one walker": None,
        "restarts": Swarm(walkers=WALKERS, clone_every=None),
        "cloning by reward": Swarm(walkers=WALKERS, distance=None),
        "fractal cloning": Swarm(walkers=WALKERS, distance=distance),
        "the same, copying only": Swarm(walkers=WALKERS, distance=distance, cloning="copy"),
    }


def over_seeds(
    label: str, trial: Callable[..., float], *arguments: Any, seeds: range = SEEDS
) -> str:
    scores = []
    for seed in seeds:
        keras.utils.set_random_seed(seed)
        scores.append(trial(*arguments))
        keras.backend.clear_session()
    return f"{label}: {np.round(scores, 2)}, mean {np.mean(scores):.2f}"


def steps_within(evaluations: int, population: int, swarm: Swarm | None) -> int:
    """The evaluations are for each example, and the scoring of walkers counts among them."""
    if swarm is None:
        return evaluations // population
    blends = swarm.cloning != "copy" and swarm.clone_every
    judging = 1 + (WALKERS + 1) / 10 if blends else WALKERS + 1
    return int(evaluations / (WALKERS * population + judging))


def trained(model: keras_es.ESModel, data: tuple[Split, Split], rate: float, steps: int) -> float:
    """Accuracy in percent. A single walker gets a cosine decay, and a swarm a constant rate."""
    decay = keras.optimizers.schedules.CosineDecay(rate, steps)
    model.compile(keras.optimizers.Adam(rate if model.swarm else decay), cross_entropy())
    epochs = range(steps * BATCH // len(data[0][0]) + 1)
    rows = np.concatenate([np.random.permutation(len(data[0][0])) for _ in epochs])
    x, y = (part[rows[: steps * BATCH]] for part in data[0])
    model.fit(x, y, BATCH, shuffle=False, verbose=0)
    return 100 * accuracy(model.network, data[1])


def on_digits(
    data: tuple[Split, Split], rate: float, population: int, swarm: Swarm | None, share: float = 1
) -> float:
    steps = steps_within(round(share * STEPS * POPULATION), population, swarm)
    strategy = PerExampleES(population_size=population, noise_rank=4)
    return trained(keras_es.ESModel(mlp(64), strategy, swarm=swarm), data, rate, steps)


def at_defaults(make: Callable[[], keras.Model], path: str, steps: int) -> Iterator[str]:
    """Equal steps. The search over eight rates gets the swarm's time, and sees the test set."""
    whole, seeds = load(path), range(3)

    def trial(
        rate: float, swarm: Swarm | None = None, steps: int = steps, data: Any = whole
    ) -> float:
        return trained(keras_es.ESModel(make(), swarm=swarm), data, rate, steps)

    tuned = max((2e-3, 5e-3, 1e-2), key=lambda rate: trial(rate, data=held_out(path)))
    yield over_seeds(f"one walker from {tuned}", trial, tuned, seeds=seeds)
    for rate in (tuned, tuned * 30, tuned / 30):
        yield over_seeds(f"the swarm from {rate:.2g}", trial, rate, Swarm(), seeds=seeds)
    single, swarm = step_times(make)
    short = round(steps * swarm / single / len(RATES))
    label = f"the best of eight runs of {short} steps"
    yield over_seeds(label, lambda: max(trial(rate, None, short) for rate in RATES), seeds=seeds)


def tune(path: str) -> Iterator[str]:
    """Single walkers on held-out training images: with all evaluations, and with an eighth."""
    data = held_out(path)
    for share, rates in ((1, (3e-3, 1e-2, 2e-2)), (1 / WALKERS, RATES)):
        scores = {f"{r:.2g}": round(on_digits(data, r, POPULATION, None, share), 2) for r in rates}
        yield f"{share:.0%} of the evaluations: {scores}"


def mnist(path: str) -> Iterator[str]:
    """Test accuracy at equal evaluations. The walkers share one walker's population among them."""
    data, small = load(path), POPULATION // WALKERS
    yield over_seeds("one walker", on_digits, data, TUNED_RATE, POPULATION, None)
    for label, population, swarm in (
        ("the swarm", small, Swarm()),
        ("by reward alone", small, Swarm(distance=None)),
        ("copying only", small, Swarm(cloning="copy")),
        ("with the whole population each", POPULATION, Swarm()),
    ):
        yield over_seeds(label, on_digits, data, TUNED_RATE, population, swarm)


def rates(path: str) -> Iterator[str]:
    """A swarm that is compiled with a wrong rate, beside a search over eight rates."""
    data = load(path)

    def search() -> float:  # it may even choose by the test set
        return max(on_digits(data, rate, POPULATION, None, 1 / WALKERS) for rate in RATES)

    for rate in (TUNED_RATE * 30, TUNED_RATE / 30):
        yield over_seeds(f"from {rate:.2g}", on_digits, data, rate, POPULATION // WALKERS, Swarm())
    yield over_seeds("the best of eight single runs", search)


def rastrigin(path: str) -> Iterator[str]:
    """The lowest value found, at equal evaluations."""
    blank = np.zeros((20_000, 1), "float32")

    def trial(swarm: Swarm | None) -> float:
        model = keras_es.ESModel(Rastrigin(), OpenES(population_size=8, sigma=0.1), swarm=swarm)
        model.compile(keras.optimizers.Adam(0.3), "mae", jit_compile=False)
        best = _Best()
        model.fit(**batches((blank, blank), 1, steps_within(29_200, 8, swarm)), callbacks=[best])
        return best.loss

    for label, swarm in variants("weights").items():
        yield over_seeds(label, trial, swarm)


def trap(path: str) -> Iterator[str]:
    """The highest return in the task of examples/trap.py. Above -730, a policy has escaped."""
    sys.path.append(str(Path(__file__).parents[1] / "examples"))
    from trap import make_model

    def trial(swarm: Swarm | None) -> float:
        population = 96 // WALKERS if swarm else 96
        model = make_model(population, swarm=swarm)
        history = model.fit(epochs=steps_within(96 * 90, population, swarm), verbose=0).history
        return float(max(history["fitness"]))

    for label, swarm in variants("auto").items():
        yield over_seeds(label, trial, swarm)


class _Best(keras.callbacks.Callback):
    """Every method is credited with its best step."""

    loss = np.inf

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self.loss = min(self.loss, float(logs["loss"]))
        self.model.reset_metrics()


def on_mnist(run: Callable[[str], Iterator[str]]) -> Callable[[str, str], Iterator[str]]:
    return lambda mnist, cifar10: run(mnist)


RUNS = {
    **{r.__name__: on_mnist(r) for r in (random_walk, cost, tune, mnist, rates, rastrigin, trap)},
    "mlp": lambda mnist, cifar10: at_defaults(mlp, mnist, 900),
    "lenet": lambda mnist, cifar10: at_defaults(lenet, cifar10, 390),
}

if __name__ == "__main__":
    runs.main(__doc__, RUNS, "mnist", "cifar10")
