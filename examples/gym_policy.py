"""Train a policy in a Gymnasium environment.

    python examples/gym_policy.py --env Acrobot-v1
    python examples/gym_policy.py --env Hopper-v5 --gif

Needs `pip install ".[gym]"`, or `".[mujoco]"` for the second. Writes policy.keras and log.csv to
--out. The saved policy is plain Keras: it takes a batch of raw observations and returns their
actions.

Swimmer-v5, Hopper-v5 and HalfCheetah-v5 get a linear policy, which augmented random search (Mania
et al. 2018, arXiv 1803.07055) trains until it reaches the return that the paper aims at.
"""

import argparse
import functools
import sys
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium
import keras
import numpy as np

import keras_es

STEPS_PER_EPOCH, EPISODES, HORIZON = 10, 100, 1000
EPOCHS = {"CartPole-v1": 4, "Acrobot-v1": 10, "Pendulum-v1": 36}
MOST_FRAMES, FRAMES_PER_SECOND, FRAME_SIDE = 300, 25, 320


class Recipe(NamedTuple):
    rate: float
    sigma: float
    pairs: int
    top_pairs: int
    goal: float  # a mean return
    most_steps: int  # of the environment
    horizon: int = HORIZON  # the steps of an episode in training
    bonus: float = 0.0  # what a whole episode earns just by staying upright
    bias: bool = True  # which lets the observations be centred


# Swimmer's settings are our own: with the paper's, a million steps were not enough.
RECIPES = {
    "Swimmer-v5": Recipe(0.1, 0.2, 4, 2, 325, 1_000_000, horizon=250, bias=False),
    "Hopper-v5": Recipe(0.01, 0.025, 8, 4, 3120, 7_000_000, bonus=1000),
    "HalfCheetah-v5": Recipe(0.02, 0.03, 32, 4, 3430, 6_000_000),
}


def make_network(env_id: str, recipe: Recipe | None = None) -> keras.Model:
    with gymnasium.make(env_id) as environment:
        units = gymnasium.spaces.flatdim(environment.action_space)
    if recipe:
        return keras.Sequential([keras.layers.Dense(units, None, recipe.bias, "zeros")])
    hidden = [keras.layers.Flatten(), keras.layers.Dense(32, "relu")]
    return keras.Sequential([*hidden, keras.layers.Dense(units)])


def make_model(args: argparse.Namespace, recipe: Recipe | None) -> keras_es.ESModel:
    if recipe is None:
        gym = keras_es.fitness.Gym(args.env, workers=args.workers)
        model = keras_es.ESModel(make_network(args.env), args.strategy or "auto", fitness=gym)
        model.compile(optimizer=keras.optimizers.Adam(0.03))
        return model
    # With the bonus, a policy would learn to stand still.
    options: dict[str, Any] = {"healthy_reward": 0} if recipe.bonus else {}
    make = functools.partial(gymnasium.make, args.env, **options)
    gym = keras_es.fitness.Gym(make, max_steps=recipe.horizon, workers=args.workers)
    strategy = keras_es.strategies.ARS(
        population_size=2 * recipe.pairs, sigma=recipe.sigma, top_pairs=recipe.top_pairs
    )
    model = keras_es.ESModel(make_network(args.env, recipe), strategy, fitness=gym)
    model.compile(optimizer=keras.optimizers.SGD(recipe.rate))
    return model


def mean_return(model: keras_es.ESModel, env_id: str, recipe: Recipe | None) -> float:
    """In fresh episodes, with the environment's usual rewards and length."""
    if recipe and (recipe.bonus or recipe.horizon != HORIZON):
        gym = keras_es.fitness.Gym(env_id, normalize=False)
        model = keras_es.ESModel(model.export_policy(), fitness=gym)
        model.compile()
    return float(model.evaluate(steps=EPISODES, verbose=0))


class StopAtGoal(keras.callbacks.Callback):
    """Many episodes take long, so it plays them only once training looks close to the goal."""

    def __init__(self, env_id: str, recipe: Recipe) -> None:
        super().__init__()
        self.env_id, self.recipe = env_id, recipe

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        recipe, steps = self.recipe, int(logs["environment_steps"])
        is_close = logs["fitness"] * HORIZON / recipe.horizon + recipe.bonus > 0.9 * recipe.goal
        if is_close and mean_return(self.model, self.env_id, recipe) >= recipe.goal:
            print(f"Reached a mean return of {recipe.goal} after {steps:,} environment steps.")
            self.model.stop_training = True
        elif steps >= recipe.most_steps:
            print(f"Did not reach a mean return of {recipe.goal} in {steps:,} environment steps.")
            self.model.stop_training = True


def check_renderer(env_id: str) -> None:
    try:
        with gymnasium.make(env_id, render_mode="rgb_array") as environment:
            environment.reset(seed=0)
            if environment.render() is None:
                raise ValueError("it gives no picture")
    except Exception as error:
        raise ValueError(
            f"--gif needs a renderer, and that of {env_id} failed: {error}. Without a display, "
            "MuJoCo needs MUJOCO_GL=egl or MUJOCO_GL=osmesa. Or leave --gif out."
        ) from error


def record(policy: keras.Model, env_id: str, seed: int, path: Path) -> None:
    from PIL import Image

    with gymnasium.make(env_id, render_mode="rgb_array") as environment:
        rate = environment.metadata.get("render_fps", FRAMES_PER_SECOND)
        stride, frames = max(1, round(rate / FRAMES_PER_SECOND)), []
        observation, _ = environment.reset(seed=seed)
        for step in range(stride * MOST_FRAMES):
            if step % stride == 0:
                frames.append(Image.fromarray(np.asarray(environment.render())))
                frames[-1].thumbnail((FRAME_SIDE, FRAME_SIDE))
            batch = keras.tree.map_structure(lambda part: np.array([part]), observation)
            observation, _, *ends, _ = environment.step(policy.predict_on_batch(batch)[0])
            if any(ends):
                break
    frames[0].save(
        path, save_all=True, append_images=frames[1:], duration=1000 * stride / rate, loop=0
    )


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Train a policy in a Gymnasium environment.")
    parser.add_argument("--env", default="CartPole-v1")
    parser.add_argument("--strategy", help="auto, pgpe, snes, ars or open_es, with a hidden layer")
    parser.add_argument("--epochs", type=int, help=f"of {STEPS_PER_EPOCH} steps each")
    parser.add_argument("--workers", type=int, default=1)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--gif", action="store_true", help="record an episode as policy.gif")
    parser.add_argument("--out", type=Path, default="runs/gym", help="the folder to write to")
    args = parser.parse_args(argv)
    print("Device:", keras.ops.zeros(()).device)
    recipe = None if args.strategy else RECIPES.get(args.env)

    try:
        keras.utils.set_random_seed(args.seed)
        model = make_model(args, recipe)
        model.evaluate(steps=1, verbose=0)  # which refuses a space that cannot be served
        if args.gif:
            check_renderer(args.env)
        args.out.mkdir(parents=True, exist_ok=True)
    except (ValueError, OSError, gymnasium.error.Error) as error:
        sys.exit(f"error: {error}")
    callbacks = [keras.callbacks.CSVLogger(args.out / "log.csv")]
    if recipe:
        callbacks.append(StopAtGoal(args.env, recipe))
    model.fit(
        epochs=args.epochs or (recipe.most_steps if recipe else EPOCHS.get(args.env, 20)),
        steps_per_epoch=STEPS_PER_EPOCH,
        callbacks=callbacks,
        verbose=1 if sys.stdout.isatty() else 2,
    )
    (policy := model.export_policy()).save(args.out / "policy.keras")
    if args.gif:
        record(policy, args.env, args.seed, args.out / "policy.gif")
    print(f"mean return over {EPISODES} fresh episodes: {mean_return(model, args.env, recipe):.1f}")


if __name__ == "__main__":
    main()
