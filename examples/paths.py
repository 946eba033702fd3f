"""A convolutional network before a solver: find the cheapest path across a picture of digits.

    python examples/paths.py

A picture has 4 x 4 handwritten digits, and it costs a digit's value plus 1 to cross its cell. The
network predicts the costs, and a solver plans a path from one corner to the opposite one. Only
the true cost of each plan is trained on. The digits are by Alpaydin and Kaynak, from scikit-learn.
"""

import argparse

import keras
import numpy as np
from keras import layers

import keras_es

SIDE = 4  # cells
BATCH_SIZE = 16


def solve(costs: np.ndarray) -> np.ndarray:
    """For costs of (pictures, SIDE, SIDE), marks the cheapest path that goes down or right."""
    count = len(costs)
    totals = np.full((count, SIDE + 1, SIDE + 1), np.inf)  # to reach a cell, inside a margin
    totals[:, 0, 1] = 0
    for row, column in np.ndindex(SIDE, SIDE):
        before = np.minimum(totals[:, row, column + 1], totals[:, row + 1, column])
        totals[:, row + 1, column + 1] = before + costs[:, row, column]

    paths = np.zeros_like(costs)
    pictures = np.arange(count)
    rows = np.full(count, SIDE - 1)
    columns = np.full(count, SIDE - 1)
    for _ in range(2 * SIDE - 1):
        paths[pictures, rows, columns] = 1
        from_above = totals[pictures, rows, columns + 1] < totals[pictures, rows + 1, columns]
        rows -= from_above
        columns -= ~from_above
    return paths


def path_cost(costs: np.ndarray, predicted: np.ndarray) -> np.ndarray:
    """What each path really costs, if it is planned on the predictions."""
    return np.sum(solve(predicted) * costs, (1, 2))


def regret(costs: np.ndarray, predicted: np.ndarray) -> float:
    """How much dearer the planned paths are than the best ones, in %."""
    return float(100 * (path_cost(costs, predicted).sum() / path_cost(costs, costs).sum() - 1))


def make_pictures(
    digits: np.ndarray, values: np.ndarray, count: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Pictures of randomly chosen digits, and the costs of their cells."""
    chosen = rng.integers(len(digits), size=(count, SIDE, SIDE))
    pixels = SIDE * digits.shape[1]
    pictures = digits[chosen].transpose(0, 1, 3, 2, 4).reshape(count, pixels, pixels, 1)
    return pictures.astype("float32"), 1 + values[chosen].astype("float32")


def make_network(digit_side: int) -> keras.Model:
    half = digit_side // 2
    return keras.Sequential(
        [
            keras.Input((SIDE * digit_side, SIDE * digit_side, 1)),
            layers.Conv2D(16, 3, 2, "same", activation="relu"),
            layers.Conv2D(32, 3, padding="same", activation="relu"),
            layers.Conv2D(64, half, half, activation="relu"),
            layers.Conv2D(1, 1),
            layers.Reshape((SIDE, SIDE)),
        ]
    )


def main(argv: list[str] | None = None) -> None:
    from sklearn.datasets import load_digits

    parser = argparse.ArgumentParser(description="Train a network on the cost of a solver's paths.")
    parser.add_argument("--strategy", default="hybrid", type=str.lower, choices=["hybrid", "auto"])
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args(argv)
    if args.steps < 1 or not 0 <= args.seed < 2**32:
        parser.error("--steps must be at least 1, and --seed from 0 to 2**32 - 1")
    keras.utils.set_random_seed(args.seed)
    rng = np.random.default_rng(args.seed)

    data = load_digits()
    digits = data.images / 16
    x, y = make_pictures(digits[:1400], data.target[:1400], args.steps * BATCH_SIZE, rng)
    held_out_x, held_out_y = make_pictures(digits[1400:], data.target[1400:], 1000, rng)

    network = make_network(digit_side=8)
    print(
        f"Held-out regret before training: {regret(held_out_y, np.array(network(held_out_x))):.1f}%"
    )

    fitness = keras_es.fitness.Minimize(keras_es.fitness.NumPy(path_cost))
    model = keras_es.ESModel(network, args.strategy, fitness=fitness)
    model.compile(keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(0.003, args.steps)))
    model.fit(x, y, BATCH_SIZE, verbose=2)
    print(
        f"Held-out regret after training: {regret(held_out_y, np.array(network(held_out_x))):.1f}%"
    )


if __name__ == "__main__":
    main()
