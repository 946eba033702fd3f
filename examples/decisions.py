"""Train a forecast of prices for the plan that a solver makes from it, beside least squares.

    python examples/decisions.py
    python examples/decisions.py --data energy.npz --workers 8

Each day, `scipy.optimize.milp` picks the items that are worth the most at the predicted prices and
fit the day's capacity. The regret is what that plan earns less than the best one in hindsight.
Needs `pip install ".[examples]"`. docs/decisions.md describes the file of electricity prices.
"""

import argparse
import math
import sys
import zipfile
from pathlib import Path

import keras
import numpy as np
from matplotlib.figure import Figure
from scipy.optimize import LinearConstraint, milp

import keras_es

Days = dict[str, np.ndarray]  # "prices" and "sizes" of each item, and the "capacity"


def plan(prices: np.ndarray, sizes: np.ndarray, capacity: float) -> np.ndarray:
    """For one day: 1 for each item that is taken."""
    fits = LinearConstraint(sizes, ub=capacity)
    return milp(-prices, constraints=fits, integrality=1, bounds=(0, 1)).x.round()


def earnings(days: Days, predicted: np.ndarray) -> np.ndarray:
    """What each day's plan earns at the true prices."""
    plans = list(map(plan, predicted, days["sizes"], days["capacity"]))
    return np.sum(plans * days["prices"], axis=1)


def made_up(rng: np.random.Generator) -> tuple[np.ndarray, Days]:
    """The first feature tells how dear a day is, which least squares minds and a plan does not."""
    season, x = rng.normal(size=(180, 1)), rng.normal(size=(180, 10, 2))
    prices = np.exp(0.7 * season + 0.3 * x[..., 1] + rng.normal(0, 0.05, x.shape[:2]))
    x[..., 0] = season + 0.7 * x[..., 0]
    sizes, capacity = rng.integers(2, 5, prices.shape), rng.integers(8, 16, len(x))
    return x, {"prices": prices, "sizes": sizes, "capacity": capacity}


def electricity(path: Path) -> tuple[np.ndarray, Days]:
    """A day's 48 half hours are the items. The first column of the features numbers the day."""
    with path.open("rb") as stream, np.lib.npyio.NpzFile(stream) as file:
        x, sizes = np.vstack([file["X_1gtrain"], file["X_1gtest"]])[:, 1:], file["weights"].ravel()
        prices = np.concatenate([file["y_train"], file["y_test"]]).reshape(-1, len(sizes))
    x = ((x - x.mean(0)) / x.std(0)).reshape(*prices.shape, -1)
    days = {"sizes": np.tile(sizes, (len(x), 1)), "capacity": np.full(len(x), 60)}
    return x, days | {"prices": prices / prices.mean()}


def draw(days: Days, forecasts: dict[str, np.ndarray], path: Path) -> None:
    """Each method's plan, on the day on which their earnings differ most."""
    day = np.ptp([earnings(days, predicted) for predicted in forecasts.values()], axis=0).argmax()
    prices, figure = days["prices"][day], Figure((7, 4.5), layout="constrained")
    for axes, (method, predicted) in zip(figure.subplots(2), forecasts.items(), strict=True):
        taken = plan(predicted[day], days["sizes"][day], days["capacity"][day])
        axes.bar(np.arange(len(prices)), prices, color=np.where(taken, "tab:blue", "lightgrey"))
        axes.set(title=f"{method}: the blue items earn {taken @ prices:.2f}", ylabel="true price")
    figure.savefig(path)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Train a forecast for the plan made from it.")
    parser.add_argument("--data", type=Path, help="the electricity prices; default: made-up days")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--workers", type=int, default=1, help="processes that run the solver")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default="runs/decisions", help="the folder to write to")
    args = parser.parse_args(argv)
    print("Device:", keras.ops.zeros(()).device)
    if args.epochs < 1 or args.seed < 0:
        parser.error("--epochs must be at least 1, and --seed at least 0")
    rng = np.random.default_rng(args.seed)
    try:
        x, days = electricity(args.data) if args.data else made_up(rng)
        fitness = keras_es.fitness.NumPy(earnings, workers=args.workers)
        args.out.mkdir(parents=True, exist_ok=True)
    except (KeyError, ValueError, OSError, zipfile.BadZipFile) as error:
        sys.exit(f"error: {error}")
    parts = np.split(rng.permutation(len(x)), [2 * len(x) // 3])
    (x, train), (x_test, test) = ((x[i], {k: v[i] for k, v in days.items()}) for i in parts)

    keras.utils.set_random_seed(args.seed)
    body = [keras.Input(x.shape[1:]), keras.layers.Dense(1), keras.layers.Flatten()]
    network = keras.Sequential(body)
    rows = np.c_[x.reshape(-1, x.shape[-1]), np.ones(train["prices"].size)]
    line = np.linalg.lstsq(rows, train["prices"].ravel())[0]
    network.set_weights([line[:-1, None], line[-1:]])
    forecasts = {"least squares": network.predict(x_test, verbose=0)}

    model = keras_es.ESModel(network, fitness=fitness)  # it goes on from least squares
    rate = keras.optimizers.schedules.CosineDecay(0.1, args.epochs * math.ceil(len(x) / 8))
    model.compile(keras.optimizers.Adam(rate))
    model.fit(x, train, batch_size=8, epochs=args.epochs, verbose=1 if sys.stdout.isatty() else 2)
    forecasts["trained for the plan"] = network.predict(x_test, verbose=0)

    draw(test, forecasts, args.out / "plans.png")
    print(f"Wrote plans.png to {args.out}")
    best = earnings(test, test["prices"]).sum()
    for method, predicted in forecasts.items():
        print(f"{method}: test regret {1 - earnings(test, predicted).sum() / best:.2%}")


if __name__ == "__main__":
    main()
