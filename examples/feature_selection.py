"""Find CartPole's 4 real inputs among 40 of pure noise, by keeping a policy sparse.

    python examples/feature_selection.py

Needs `pip install ".[gym]"`.
"""

import argparse
from typing import Any

import gymnasium
import keras
import numpy as np

import keras_es

REAL, NOISE = 4, 40


class Padded(gymnasium.ObservationWrapper[Any, Any, Any]):
    def __init__(self) -> None:
        super().__init__(gymnasium.make("CartPole-v1"))
        self.observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (REAL + NOISE,))

    def observation(self, observation: np.ndarray) -> np.ndarray:
        return np.concatenate([observation, self.np_random.standard_normal(NOISE, np.float32)])


def train(sparsity: keras_es.Sparsity | None, seed: int, steps: int) -> tuple[float, float]:
    """The mean return, and the share of the absolute weight that is on the real inputs."""
    keras.utils.set_random_seed(seed)
    layer = keras.layers.Dense(2, kernel_initializer="zeros")
    network = keras.Sequential([keras.Input((REAL + NOISE,)), layer])
    model = keras_es.ESModel(network, fitness=keras_es.fitness.Gym(Padded), sparsity=sparsity)
    model.compile(optimizer=keras.optimizers.Adam(0.03))
    model.fit(steps_per_epoch=steps, verbose=0)
    weights = np.abs(layer.kernel.numpy())
    return model.evaluate(steps=100, verbose=0), weights[:REAL].sum() / weights.sum()


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Select a policy's inputs by hard thresholding.")
    parser.add_argument("--seeds", type=int, default=1, help="how many runs of each")
    parser.add_argument("--steps", type=int, default=50)
    args = parser.parse_args(argv)
    print("Device:", keras.ops.zeros(()).device)
    if min(args.seeds, args.steps) < 1:
        parser.error("--seeds and --steps must be at least 1")
    for seed in range(args.seeds):
        for name, sparsity in (("dense", None), ("sparse", keras_es.Sparsity(0.93))):
            score, share = train(sparsity, seed, args.steps)
            print(
                f"seed {seed}, {name}: return {score:.1f}, {share:.0%} on real inputs", flush=True
            )


if __name__ == "__main__":
    main()
