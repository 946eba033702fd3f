"""The runs behind the fixtures `69cb5a3_*`, in format 2. That release ran this file to write them.

`69cb5a3_outputs.npz` has each network's outputs for `inputs_for(name)`, and under `NAME.chain` the
weights that each chain must rebuild.
"""

from pathlib import Path

import keras
import numpy as np
from keras import layers

import keras_es
from keras_es.fitness import Gym, NumPy
from keras_es.strategies import SNES, LocalHeads, OpenES, PerExampleES, RandomWalk

FIXTURES = Path(__file__).parents[1] / "fixtures"


@keras.saving.register_keras_serializable("tests")
def best_price(prices, predicted):
    return np.take_along_axis(prices, predicted.argmax(1)[:, None], 1)[:, 0]


@keras.saving.register_keras_serializable("tests")
def sort_rows(x):
    return np.sort(x, axis=1)


def dense():
    return keras.Sequential([keras.Input((4,)), layers.Dense(4, "tanh"), layers.Dense(3)])


def convolutional():
    body = [layers.Conv2D(12, 3, activation="relu"), layers.MaxPooling2D(2), layers.Flatten()]
    return keras.Sequential([keras.Input((8, 8, 1)), *body, layers.Dense(3)])


def sorting():
    body = [layers.Dense(4), keras_es.layers.NumPy(sort_rows, (4,)), layers.Dense(3)]
    return keras.Sequential([keras.Input((4,)), *body])


def policy():
    return keras.Sequential([keras.Input((3,)), layers.Dense(4, "tanh"), layers.Dense(1)])


PENDULUM = Gym("Pendulum-v1", max_steps=4)
# For each run, the function that makes its network, and the other arguments of its `ESModel`.
RUNS = {
    "maps": (convolutional, {}),
    "solver": (dense, {"strategy": PerExampleES(population_size=4), "fitness": NumPy(best_price)}),
    "numpy_layer": (sorting, {"strategy": PerExampleES(population_size=4)}),
    "local_heads": (dense, {"strategy": LocalHeads()}),
    "swarm": (
        dense,
        {
            "strategy": PerExampleES(population_size=2),
            "swarm": keras_es.Swarm(walkers=2, clone_every=2),
        },
    ),
    "left_open": (dense, {"strategy": PerExampleES()}),
    # The very numbers that the defaults had.
    "given": (dense, {"strategy": PerExampleES(population_size=128, sigma=0.3)}),
    "open_es": (dense, {"strategy": OpenES(population_size=4)}),
    "snes": (dense, {"strategy": SNES(population_size=4)}),
    "snes_given": (dense, {"strategy": SNES(population_size=4, initial_sigma=0.1)}),
    "random_walk": (
        dense,
        {"strategy": RandomWalk(capacity=20, initial_seed=3), "swarm": keras_es.Swarm(walkers=3)},
    ),
    "gym": (policy, {"fitness": PENDULUM}),
    "gym_random_walk": (
        policy,
        {
            "strategy": RandomWalk(sigma=0.3, capacity=20),
            "swarm": keras_es.Swarm(walkers=3),
            "fitness": PENDULUM,
        },
    ),
}
WITH_WEIGHTS = ("maps", "solver", "gym")  # also saved as .weights.h5
WITH_CHAINS = ("random_walk", "gym_random_walk")


def make(name):
    make_network, arguments = RUNS[name]
    model = keras_es.ESModel(make_network(), **arguments, seed=7)
    loss = None if "fitness" in arguments else "mse"
    model.compile(keras.optimizers.Adam(0.01), loss, run_eagerly=True)
    return model


def inputs_for(name):
    shape = (3,) if name.startswith("gym") else (8, 8, 1) if name == "maps" else (4,)
    return np.random.default_rng(0).normal(size=(8, *shape)).astype("float32")


def train(model, name, steps):
    """Returns the logs of the last step."""
    targets = np.random.default_rng(1).normal(size=(8, 3)).astype("float32")
    batch = () if name.startswith("gym") else (inputs_for(name), targets)
    for _ in range(steps):
        logs = model.train_on_batch(*batch, return_dict=True)
    return logs


def outputs_of(model, name):
    """A policy's actions, or else the predictions."""
    network = model.export_policy() if name.startswith("gym") else model.network
    return keras.ops.convert_to_numpy(network(inputs_for(name)))


def main():
    outputs = {}
    for name in RUNS:
        keras.utils.set_random_seed(0)
        model = make(name)
        train(model, name, 6 if name in WITH_CHAINS else 2)
        stem = FIXTURES / f"69cb5a3_{name}"
        model.save(f"{stem}.keras")
        outputs[name] = outputs_of(model, name)
        if name in WITH_WEIGHTS:
            model.save_weights(f"{stem}.weights.h5")
        if name in WITH_CHAINS:
            keras_es.save_chain(model, f"{stem}.chain")
            weights = model.network.get_weights()
            outputs[f"{name}.chain"] = np.concatenate([weight.ravel() for weight in weights])

    # A policy of format 1 whose network cannot hold its statistics, trained on and saved again.
    name = "gym_no_bias_swarm"
    model = keras.saving.load_model(FIXTURES / f"4fd658f_{name}.keras")
    train(model, name, 2)
    model.save(FIXTURES / f"69cb5a3_{name}.keras")
    outputs[name] = outputs_of(model, name)
    np.savez_compressed(FIXTURES / "69cb5a3_outputs.npz", **outputs)


if __name__ == "__main__":
    main()
