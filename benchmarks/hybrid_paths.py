"""The path across a picture, of examples/paths.py: `Hybrid`, the default, least squares and SPO+.

    python -m benchmarks.hybrid_paths MNIST.npz [METHOD ...]

The pictures are of MNIST's digits at half their size. Rates are chosen as in benchmarks/hybrid.py.
"""

import argparse
import sys
import time
from pathlib import Path
from typing import Any

import keras
import numpy as np
from keras import ops

import keras_es
from benchmarks.breadth.job import Split
from benchmarks.hybrid import SEEDS, TUNING_SEED, Result, describe, load_digits

sys.path.append(str(Path(__file__).parents[1] / "examples"))
import paths

STEPS = 600
RATES = (0.003, 0.01)
METHODS = ("hybrid", "auto", "mse", "spo+")
SOLVER = keras_es.layers.NumPy(paths.solve, None)


def spo_plus(costs: Any, predicted: Any) -> Any:
    """A loss with the subgradient of Elmachtoub and Grigas 2022."""
    subgradient = 2 * (SOLVER(costs) - SOLVER(2 * predicted - costs))
    return ops.sum(ops.stop_gradient(subgradient) * predicted, (1, 2))


def draw(split: Split, count: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    digits = split.x.reshape(-1, 14, 14)
    return paths.make_pictures(digits, split.y, count, np.random.default_rng(seed))


def run(method: str, rate: float, seed: int, train: Split, scored: Split) -> Result:
    keras.utils.set_random_seed(seed)
    x, y = draw(train, STEPS * paths.BATCH_SIZE, seed)
    start = time.process_time()
    network = paths.make_network(14)
    optimizer = keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(rate, STEPS))
    if method in ("mse", "spo+"):
        model = network
        model.compile(optimizer, "mse" if method == "mse" else spo_plus)
    else:
        fitness = keras_es.fitness.Minimize(keras_es.fitness.NumPy(paths.path_cost))
        model = keras_es.ESModel(network, method, fitness=fitness)
        model.compile(optimizer)
    model.fit(x, y, paths.BATCH_SIZE, verbose=0)
    seconds = time.process_time() - start
    pictures, costs = draw(scored, 1000, 0)
    return Result(paths.regret(costs, network.predict(pictures, verbose=0)), seconds)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.hybrid_paths", description=__doc__)
    parser.add_argument("mnist", type=Path)
    parser.add_argument("methods", nargs="*", choices=[*METHODS, []], help="by default, all")
    args = parser.parse_args()
    data = load_digits(args.mnist)
    print("| method | regret in % |\n| --- | --- |")
    for method in args.methods or METHODS:
        tuning = {
            rate: run(method, rate, TUNING_SEED, data.train, data.validation) for rate in RATES
        }
        rate = min(RATES, key=lambda rate: tuning[rate].score)
        results = [run(method, rate, seed, data.train, data.test) for seed in SEEDS]
        print(f"| {method} | {describe(results)}; rate {rate} |", flush=True)


if __name__ == "__main__":
    main()
