"""What the swarm learns and what it costs. Run nothing else meanwhile.

python benchmarks/swarm.py MNIST.npz [RUN ...]
"""

import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
import runs
from keras import ops
from networks import Split, accuracy, cross_entropy, held_out, linear, load, mlp

import keras_es
from keras_es import Swarm
from keras_es.strategies import OpenES, PerExampleES, RandomWalk

SEEDS = range(3)
WALKERS = 8
FAST = PerExampleES(population_size=32, noise_rank=4)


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


def rates(path: str) -> Iterator[str]:
    """A swarm that must find its learning rate, beside a single run on its best cosine decay."""

    def run(rate: float, swarm: Swarm | None, validate: bool) -> tuple[float, dict[str, Any]]:
        train, report = (held_out if validate else load)(path)
        keras.utils.set_random_seed(0)
        model = keras_es.ESModel(mlp(), FAST, swarm=swarm)
        decay = keras.optimizers.schedules.CosineDecay(rate, 1200)
        model.compile(keras.optimizers.Adam(rate if swarm else decay), cross_entropy())
        history = model.fit(**batches(train, 128, 1200)).history
        return accuracy(model.network, report), history

    best = max((3e-3, 1e-2, 3e-2), key=lambda rate: run(rate, None, True)[0])
    yield f"one walker, decaying from {best}: {run(best, None, False)[0]:.2%}"
    score, history = run(1e-3, Swarm(walkers=WALKERS, learning_rate_range=(1e-5, 1)), False)
    yield f"swarm: {score:.2%}; rate by epoch {np.round(history['swarm_learning_rate'], 5)}"


def cost(path: str) -> Iterator[str]:
    """The time of a step and the wait for the first, by the number of walkers."""
    train, _ = load(path)
    models, waits = {}, {}
    for count in (1, 2, 16):
        model = keras_es.ESModel(mlp(), swarm=Swarm(walkers=count) if count > 1 else None)
        model.compile("adam", cross_entropy())
        start = time.perf_counter()
        model.fit(**batches(train, 128, 1))
        models[count], waits[count] = model, time.perf_counter() - start
    times: dict[int, list[float]] = {count: [] for count in models}
    for _ in range(3):
        for count, model in models.items():
            start = time.perf_counter()
            model.fit(**batches(train, 128, 32 // count))
            times[count].append((time.perf_counter() - start) / 32)
    for count, rounds in times.items():
        ratio = statistics.median(rounds) / statistics.median(times[1])
        yield f"{count} walker(s): {ratio:.2f} x W single steps; first step {waits[count]:.1f} s"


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
        "independent walkers": Swarm(walkers=WALKERS, clone_every=None),
        "cloning by reward": Swarm(walkers=WALKERS, distance=None),
        "fractal cloning": Swarm(walkers=WALKERS, distance=distance),
    }


def compared(trial: Callable[[Swarm | None], float], distance: str) -> Iterator[str]:
    for label, swarm in variants(distance).items():
        scores = []
        for seed in SEEDS:
            keras.utils.set_random_seed(seed)
            scores.append(trial(swarm))
        yield f"{label}: {np.round(scores, 2)}, mean {np.mean(scores):.2f}"


def equal_steps(model: keras_es.ESModel, steps: int) -> int:
    """Without a swarm: as many as make the same evaluations, the scoring of walkers included."""
    share = WALKERS + (WALKERS + 1) / vars(model.strategy)["population_size"]
    return steps if model.swarm else round(steps * share)


def mnist(path: str) -> Iterator[str]:
    """Test accuracy in percent, at equal evaluations."""
    train, test = load(path)

    def trial(swarm: Swarm | None) -> float:
        model = keras_es.ESModel(mlp(64), FAST, swarm=swarm)
        model.compile(keras.optimizers.Adam(3e-3), cross_entropy())
        model.fit(**batches(train, 128, equal_steps(model, 200)))
        return 100 * accuracy(model.network, test)

    return compared(trial, "predictions")


def rastrigin(path: str) -> Iterator[str]:
    """The lowest value found, at equal evaluations."""
    blank = np.zeros((20_000, 1), "float32")

    def trial(swarm: Swarm | None) -> float:
        model = keras_es.ESModel(Rastrigin(), OpenES(population_size=8, sigma=0.1), swarm=swarm)
        model.compile(keras.optimizers.Adam(0.3), "mae", jit_compile=False)
        best = _Best()
        model.fit(**batches((blank, blank), 1, equal_steps(model, 400)), callbacks=[best])
        return best.loss

    return compared(trial, "weights")


class _Best(keras.callbacks.Callback):
    """A swarm keeps its best walker, so a single walker is credited with its best step too."""

    loss = np.inf

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self.loss = min(self.loss, float(logs["loss"]))
        self.model.reset_metrics()


RUNS = {run.__name__: run for run in (random_walk, rates, cost, mnist, rastrigin)}

if __name__ == "__main__":
    runs.main(__doc__, RUNS, "mnist")
