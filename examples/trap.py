"""A point that runs straight for its goal is caught by a wall. Novelty gets it round.

    python examples/trap.py

The task and the Toeplitz policy are those of Pacchiano et al. 2020 (arXiv 1906.04349). Needs
`pip install ".[gym,plot]"`. Writes a picture of the paths to --out.
"""

import argparse
import math
from pathlib import Path
from typing import Any

import gymnasium
import keras
import numpy as np
from keras import ops
from matplotlib.figure import Figure

import keras_es

GOAL, STEPS, SECONDS, ACCELERATION = (25.0, 0.0), 50, 0.04, 35.0
MOUTH, BACK, SIDE = 12.0, 14.0, 2.0  # of a U that opens toward the start


class Trap(gymnasium.Env[np.ndarray, np.ndarray]):
    """The observation is the position, the velocity and the way to the goal."""

    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (6,))
    action_space = gymnasium.spaces.Box(-1, 1, (2,))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, Any]:
        self.x = self.y = self.vx = self.vy = 0.0
        return self.observe(), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, Any]:
        push_x, push_y = action.tolist()
        self.vx += ACCELERATION * SECONDS * push_x
        self.vy += ACCELERATION * SECONDS * push_y
        x, y = self.x + SECONDS * self.vx, self.y + SECONDS * self.vy
        hits_back = abs(y) <= SIDE and (self.x < BACK) != (x < BACK)
        hits_arm = MOUTH <= x <= BACK and (abs(self.y) < SIDE) != (abs(y) < SIDE)
        if hits_back or hits_arm:
            self.vx = self.vy = 0.0  # the wall is rough: it stops the point dead
        else:
            self.x, self.y = x, y
        return self.observe(), -math.dist((self.x, self.y), GOAL), False, False, {}

    def observe(self) -> np.ndarray:
        way = (GOAL[0] - self.x, GOAL[1] - self.y)
        return np.array((self.x, self.y, self.vx, self.vy, *way), "float32")


class Toeplitz(keras.Layer):
    """A dense layer whose matrix is constant along diagonals: m + n - 1 numbers for m x n."""

    def __init__(self, units: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.units = units

    def build(self, shape: tuple[int, ...]) -> None:
        start = keras.initializers.RandomNormal(stddev=0.05)
        self.kernel = self.add_weight((shape[-1] + self.units - 1,), start, name="kernel")
        self.bias = self.add_weight((self.units,), "zeros", name="bias")

    def call(self, x: Any) -> Any:
        diagonals = np.add.outer(np.arange(x.shape[-1])[::-1], np.arange(self.units))
        return ops.tanh(ops.matmul(x, ops.take(self.kernel, diagonals)) + self.bias)


def path_of(policy: keras.Model) -> np.ndarray:
    trap = Trap()
    observations = [trap.reset()[0]]
    for _ in range(STEPS):
        observations.append(trap.step(policy.predict_on_batch(observations[-1][None])[0])[0])
    return np.array(observations)[:, :2]


def escapes(path: np.ndarray) -> bool:
    """Whether it goes round the wall and gains by it. No path into the trap returns above -745."""
    return bool(-np.linalg.norm(path[1:] - GOAL, axis=1).sum() > -730)


def make_model(population: int = 100, **features: Any) -> keras_es.ESModel:
    body = [keras.layers.Rescaling(0.1), Toeplitz(16), Toeplitz(16), Toeplitz(2)]
    network = keras.Sequential([keras.Input((6,)), *body])
    gym = keras_es.fitness.Gym(
        Trap, max_steps=STEPS, normalize=False, behavior=lambda states, *_: states[-1, :2]
    )
    strategy = keras_es.strategies.OpenES(
        population_size=population,
        sigma=0.005,
        shaping="z_score",
        distribution="gaussian",
        chunk_size=population,
    )
    model = keras_es.ESModel(network, strategy, fitness=gym, **features)
    model.compile(optimizer=keras.optimizers.SGD(4e-4))
    return model


def train(novelty: keras_es.Novelty | None, seed: int, steps: int) -> list[np.ndarray]:
    """The policy's path after every five steps, until it escapes."""
    keras.utils.set_random_seed(seed)
    model, paths = make_model(novelty=novelty), list[np.ndarray]()

    def watch(epoch: int, logs: Any) -> None:
        paths.append(path_of(model.network))
        model.stop_training = escapes(paths[-1])

    callbacks = [keras.callbacks.LambdaCallback(on_epoch_end=watch)]
    model.fit(epochs=math.ceil(steps / 5), steps_per_epoch=5, callbacks=callbacks, verbose=0)
    return paths


def draw(axes: Any, title: str, runs: list[list[np.ndarray]]) -> None:
    for paths in runs:
        for path in paths[:-1]:
            axes.plot(*path.T, color="0.8", linewidth=0.5)
    for paths in runs:
        axes.plot(*paths[-1].T, color="tab:blue", linewidth=1, marker="o", markevery=[-1])
    axes.plot([MOUTH, BACK, BACK, MOUTH], [SIDE, SIDE, -SIDE, -SIDE], color="black", linewidth=3)
    axes.plot(*GOAL, "*", color="tab:red", markersize=14)
    axes.set(title=title, aspect="equal", xlim=(-3, 37), ylim=(-14, 14))


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Plain ES and Novelty on a deceptive task.")
    parser.add_argument(
        "--scores",
        nargs="+",
        default=["none", "density"],
        choices=["none", "density", "wasserstein"],
    )
    parser.add_argument("--seeds", type=int, default=3, help="how many runs of each")
    parser.add_argument("--steps", type=int, default=120)
    parser.add_argument("--out", type=Path, default="runs/trap.png")
    args = parser.parse_args(argv)
    print("Device:", keras.ops.zeros(()).device)
    if min(args.seeds, args.steps) < 1:
        parser.error("--seeds and --steps must be at least 1")

    figure = Figure(figsize=(4.5 * len(args.scores), 3.6), layout="constrained")
    panels = figure.subplots(1, len(args.scores), squeeze=False)[0]
    for axes, score in zip(panels, args.scores, strict=True):
        novelty = None if score == "none" else keras_es.Novelty(score=score, bandwidth=3.0)
        runs = [train(novelty, seed, args.steps) for seed in range(args.seeds)]
        escaped = sum(escapes(paths[-1]) for paths in runs)
        name = f"Novelty, {score}" if novelty else "plain ES"
        title = f"{name}: {escaped} of {args.seeds} escape"
        print(f"{title}; steps made {[5 * len(paths) for paths in runs]}", flush=True)
        draw(axes, title, runs)
    args.out.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(args.out)


if __name__ == "__main__":
    main()
