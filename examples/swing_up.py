"""A cart learns to swing a pole up and balance it. The physics runs inside the compiled step.

    python examples/swing_up.py

The task is the easy cart-pole swing-up of EvoJAX (arXiv 2202.05008). Each of its 1,000 time steps
earns up to 1. Needs `pip install ".[plot]"`. Writes the policy and a picture to --out.
"""

import argparse
import math
from pathlib import Path
from typing import Any

import keras
import numpy as np
from keras import ops
from matplotlib.figure import Figure

import keras_es

CART_MASS = 0.5
POLE_MASS = 0.5
POLE_LENGTH = 0.6
GRAVITY = 9.82
FRICTION = 0.1
MOST_FORCE = 10.0
TRACK_END = 2.4
SECONDS = 0.01  # of one time step
TIME_STEPS = 1000
STEPS_PER_EPOCH = 50


def observe(state: Any) -> Any:
    position, speed, angle, spin = state
    return ops.stack([position, speed, ops.cos(angle), ops.sin(angle), spin], axis=1)


def reset(episodes: int, seed: keras.random.SeedGenerator) -> tuple[Any, Any]:
    """The pole hangs down, roughly. An angle of zero is upright."""
    position, speed, angle, spin = ops.unstack(
        keras.random.normal((4, episodes), 0, 0.2, seed=seed)
    )
    state = (position, speed, angle + math.pi, spin)
    return state, observe(state)


def step(state: Any, outputs: Any, seed: Any = None) -> tuple[Any, Any, Any, Any]:
    position, speed, angle, spin = state
    sin = ops.sin(angle)
    cos = ops.cos(angle)
    force = MOST_FORCE * ops.clip(outputs[:, 0], -1, 1) - FRICTION * speed
    push = force - POLE_MASS * POLE_LENGTH / 2 * spin**2 * sin
    mass = CART_MASS + POLE_MASS * (1 - 0.75 * cos**2)
    acceleration = (push + 0.75 * POLE_MASS * GRAVITY * sin * cos) / mass
    turning = 1.5 * (GRAVITY * sin + acceleration * cos) / POLE_LENGTH

    position = position + SECONDS * speed
    angle = angle + SECONDS * spin
    state = (position, speed + SECONDS * acceleration, angle, spin + SECONDS * turning)
    height = (1 + ops.cos(angle)) / 2
    centrality = ops.cos(math.pi / 2 * position / TRACK_END)
    return state, observe(state), height * centrality, ops.abs(position) > TRACK_END


def draw_episode(policy: keras.Model, path: Path) -> None:
    """Draws the pole 20 times a second, for the first two and a half seconds."""
    figure = Figure(figsize=(9, 3), layout="constrained")
    axes = figure.subplots()
    state, observation = reset(1, keras.random.SeedGenerator(0))
    for time in range(250):
        if time % 5 == 0:
            position, _, angle, _ = ops.convert_to_numpy(ops.concatenate(state))
            tip = (position - POLE_LENGTH * np.sin(angle), POLE_LENGTH * np.cos(angle))
            color = (time / 250, 0.3, 1 - time / 250)
            axes.plot((position, tip[0]), (0, tip[1]), "o-", color=color, markevery=[1])
        state, observation, _, _ = step(state, policy(observation))
    axes.axhline(0, color="gray")
    axes.set(xlim=(-TRACK_END, TRACK_END), aspect="equal", title="From blue to red")
    figure.savefig(path)


def make_model(steps: int) -> keras_es.ESModel:
    hidden = [keras.layers.Dense(16, "tanh"), keras.layers.Dense(16, "tanh")]
    policy = keras.Sequential([keras.Input((5,)), *hidden, keras.layers.Dense(1)])
    swing_up = keras_es.fitness.Rollout(reset, step, max_steps=TIME_STEPS)
    model = keras_es.ESModel(policy, fitness=swing_up)
    model.compile(keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(0.1, steps)))
    return model


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--epochs", type=int, default=8, help=f"of {STEPS_PER_EPOCH} steps each")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=Path("runs/swing_up"))
    args = parser.parse_args(argv)
    args.out.mkdir(parents=True, exist_ok=True)

    keras.utils.set_random_seed(args.seed)
    model = make_model(args.epochs * STEPS_PER_EPOCH)
    model.fit(epochs=args.epochs, steps_per_epoch=STEPS_PER_EPOCH, verbose=2)
    model.network.save(args.out / "policy.keras")
    draw_episode(model.network, args.out / "episode.png")
    print(f"Mean return in 100 new episodes: {model.evaluate(steps=100, verbose=0):.1f}")


if __name__ == "__main__":
    main()
