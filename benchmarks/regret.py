"""The regret of decisions, after training by the default and by what users would use instead.

    python benchmarks/regret.py energy.npz [PROBLEM ...] [--hidden UNITS]
    python benchmarks/regret.py energy.npz --milp

Every method gets 20 epochs of Adam in batches of 32, on a cosine decay. Its rate, and any other
setting, is chosen for each seed on the validation data. It needs TensorFlow.
"""

import argparse
import functools
import math
import runpy
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import keras
import numpy as np
import problems
import tensorflow as tf
from problems import Problem

import keras_es

EPOCHS, BATCH = 20, 32
RATES, OUR_RATES = (0.03, 0.1, 0.3), (0.02, 0.05)
HIDDEN_RATES = (0.01, 0.05)
WARM = "ours, from least squares"
TIMED = ("SPO+", "ours")  # these run as a plain `fit` does
SAMPLES, SIGMAS = 16, (0.3, 1.0)  # of the Fenchel-Young loss
MARGINS = np.linspace(1, 1.6, 31)  # by which least squares may overstate unknown weights
NAMES = ("electricity_60", "electricity_120", "electricity_180", "paths", "weights")
Slopes = Callable[[np.ndarray, np.ndarray], np.ndarray]


def spo_plus(problem: Problem, true: np.ndarray, predicted: np.ndarray) -> np.ndarray:
    """A subgradient of the loss of Elmachtoub and Grigas 2022."""
    return 2 * (problem.plan(2 * predicted - true) - problem.plan(true))


def fenchel_young(
    problem: Problem, sigma: float, true: np.ndarray, predicted: np.ndarray
) -> np.ndarray:
    """The gradient of the perturbed loss of Berthet et al. 2020."""
    moved = predicted + sigma * np.random.normal(size=(SAMPLES, *true.shape)).astype("float32")
    return problem.plan(np.vstack(moved)).reshape(moved.shape).mean(0) - problem.plan(true)


def loss_with(slopes: Slopes) -> Callable[..., tf.Tensor]:
    def loss(true: tf.Tensor, predicted: tf.Tensor) -> tf.Tensor:
        given = tf.numpy_function(slopes, [true, tf.stop_gradient(predicted)], "float32")
        return tf.reduce_sum(tf.ensure_shape(given, predicted.shape) * predicted, 1)

    return loss


def methods(problem: Problem) -> Iterator[tuple[str, object]]:
    """Each one's name and loss. A name comes again for each of its settings."""
    yield "least squares", "mse"
    if problem.is_linear:
        yield "SPO+", loss_with(functools.partial(spo_plus, problem))
        for sigma in SIGMAS:
            yield "Fenchel-Young", loss_with(functools.partial(fenchel_young, problem, sigma))
    yield "ours", None
    if not problem.is_linear:
        yield WARM, None


def trained(
    problem: Problem, method: str, loss: object, rate: float, seed: int, hidden: int
) -> keras.Model:
    keras.utils.set_random_seed(seed)
    x, y = problem.splits[0]
    body = [keras.layers.Dense(hidden, "relu")] if hidden else []
    body += [keras.layers.Dense(1 if x.ndim == 3 else y.shape[1]), keras.layers.Flatten()]
    network = keras.Sequential([keras.Input(x.shape[1:]), *body])
    if method == WARM:  # the weights of least squares cost no solve, and need a lower rate
        network, rate = trained(problem, "least squares", "mse", rate, seed, hidden), rate / 5
    fitness = keras_es.fitness.NumPy(problem.value)
    model = network if loss else keras_es.ESModel(network, fitness=fitness)
    steps = EPOCHS * math.ceil(len(x) / BATCH)
    optimizer = keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(rate, steps))
    model.compile(optimizer, loss, steps_per_execution=1 if method in TIMED else 32)
    model.fit(x, y, BATCH, EPOCHS, verbose=0)
    return network


def regrets(problem: Problem, network: keras.Model, margins: list[float]) -> tuple[float, ...]:
    """On the validation data, and then on the test data, under the margin that suits the first."""
    pairs = [(y, np.asarray(network(x))) for x, y in problem.splits[1:]]
    margin = min(margins, key=lambda margin: problem.regret(pairs[0][0], margin * pairs[0][1]))
    return tuple(problem.regret(y, margin * predicted) for y, predicted in pairs)


def compare(name: str, path: Path, seeds: range, hidden: int, rivals: bool) -> Iterator[str]:
    found, seconds = dict[str, dict[int, tuple[float, ...]]](), dict[str, list[float]]()
    for seed in seeds:
        kind, _, capacity = name.partition("_")
        problem: Problem = getattr(problems, kind.title())(
            seed, *[path, int(capacity)] if capacity else []
        )
        for method, loss in methods(problem):
            if loss and not rivals:
                continue
            margins = list(MARGINS) if loss == "mse" and not problem.is_linear else [1.0]
            for rate in HIDDEN_RATES if hidden else RATES if loss else OUR_RATES:
                start = time.perf_counter()
                network = trained(problem, method, loss, rate, seed, hidden)
                seconds.setdefault(method, []).append(time.perf_counter() - start)
                best, new = found.setdefault(method, {}), regrets(problem, network, margins)
                best[seed] = min(best.get(seed, new), new)
    for method, best in found.items():
        tests = [test for _, test in best.values()]
        each = ", ".join(f"{test:.1f}" for test in tests)
        took = f", {np.median(seconds[method]):.1f} s a run" if method in TIMED else ""
        yield f"{name}, {method}: {np.mean(tests):.2f}% ({each}){took}"


def milp_speed(path: Path) -> str:
    """A step of the example with two workers, over one with none. They take turns."""
    example = runpy.run_path(str(Path(__file__).parents[1] / "examples/decisions.py"))
    x, days = example["electricity"](path)
    x, days, times = x[:16], {name: v[:16] for name, v in days.items()}, dict[int, list[float]]()
    for workers in (1, 2) * 2:
        keras.utils.set_random_seed(0)
        network = keras.Sequential([keras.layers.Dense(1), keras.layers.Flatten()])
        fitness = keras_es.fitness.NumPy(example["earnings"], workers=workers)
        model, ends = keras_es.ESModel(network, fitness=fitness), list[float]()
        model.compile("adam")
        note = keras.callbacks.LambdaCallback(
            on_epoch_end=lambda *_, ends=ends: ends.append(time.perf_counter())
        )
        model.fit(x, days, epochs=4, verbose=0, callbacks=[note])
        times.setdefault(workers, []).append((ends[-1] - ends[0]) / 3)
    one, two = map(np.mean, times.values())
    return f"a step takes {one:.2f} s in one process, and {two:.2f} s on two: {one / two:.2f} x"


def main() -> None:
    parser = argparse.ArgumentParser(description="The regret of decisions, beside three rivals.")
    parser.add_argument("energy", type=Path, help="the prices, as docs/decisions.md describes them")
    parser.add_argument("problems", nargs="*", help=f"any of {', '.join(NAMES)}; by default, all")
    parser.add_argument("--hidden", type=int, default=0, help="the units of a hidden layer")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--ours", action="store_true", help="leave the rivals out")
    parser.add_argument("--milp", action="store_true", help="time two workers instead")
    args = parser.parse_intermixed_args()
    if unknown := set(args.problems) - set(NAMES):
        parser.error(f"unknown problems {sorted(unknown)}")
    if args.milp:
        return print(milp_speed(args.energy))
    for name in args.problems or NAMES:
        lines = compare(name, args.energy, range(args.seeds), args.hidden, rivals=not args.ours)
        print(*lines, sep="\n", flush=True)


if __name__ == "__main__":
    main()
