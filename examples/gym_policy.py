"""Train a policy in a Gymnasium environment.

    python examples/gym_policy.py --env Acrobot-v1

Needs `pip install ".[gym]"`. Writes policy.keras and log.csv to --out. The saved policy is
plain Keras: it takes a batch of raw observations and returns their actions.
"""

import argparse
import sys
from pathlib import Path

import gymnasium
import keras
import numpy as np

import keras_es

STEPS_PER_EPOCH = 10
EPOCHS = {"CartPole-v1": 4, "Acrobot-v1": 10, "Pendulum-v1": 36}


def make_network(env_id: str) -> keras.Model:
    with gymnasium.make(env_id) as environment:
        observations, actions = environment.observation_space, environment.action_space
    outputs = getattr(actions, "n", None) or np.prod(actions.shape or 1)
    hidden = [keras.layers.Flatten(), keras.layers.Dense(32, "relu")]
    return keras.Sequential(
        [keras.Input(observations.shape), *hidden, keras.layers.Dense(int(outputs))]
    )


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Train a policy in a Gymnasium environment.")
    parser.add_argument("--env", default="CartPole-v1")
    parser.add_argument("--strategy", default="auto", help="or pgpe, snes, ars, open_es")
    parser.add_argument("--epochs", type=int, help=f"of {STEPS_PER_EPOCH} steps each")
    parser.add_argument("--workers", type=int, default=1)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default="runs/gym", help="the folder to write to")
    args = parser.parse_args(argv)

    try:
        keras.utils.set_random_seed(args.seed)
        gym = keras_es.fitness.Gym(args.env, workers=args.workers)
        model = keras_es.ESModel(make_network(args.env), args.strategy, fitness=gym)
        args.out.mkdir(parents=True, exist_ok=True)
    except (ValueError, OSError, gymnasium.error.Error) as error:
        sys.exit(f"error: {error}")
    model.compile(optimizer=keras.optimizers.Adam(0.03))
    model.fit(
        epochs=args.epochs or EPOCHS.get(args.env, 20),
        steps_per_epoch=STEPS_PER_EPOCH,
        callbacks=[keras.callbacks.CSVLogger(args.out / "log.csv")],
        verbose=1 if sys.stdout.isatty() else 2,
    )
    model.export_policy().save(args.out / "policy.keras")
    print(f"mean return over 100 fresh episodes: {model.evaluate(steps=100, verbose=0):.1f}")


if __name__ == "__main__":
    main()
