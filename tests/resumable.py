"""A run with every kind of state. As a script, it is the other process in the tests of saving.

python -m tests.resumable fixtures RELEASE NAME ...    # writes the files of a new release

The fixtures of 69cb5a3 are of other runs: see saving/runs_69cb5a3.py.
"""

import os
import signal
import sys
from pathlib import Path

import keras
import numpy as np
from keras import layers

import keras_es
from keras_es.fitness import Gym, Minimize
from keras_es.schedules import FlooredExponentialDecay
from keras_es.strategies import (
    ARS,
    PGPE,
    SNES,
    Layerwise,
    LocalHeads,
    NoisyBackprop,
    OpenES,
    PerExampleES,
    RandomWalk,
    SepCMA,
)
from tests.helpers import BACKEND, class_data

FIXTURES = Path(__file__).parent / "fixtures"
SIGMA = FlooredExponentialDecay(0.2, 0.9, 0.01)
# Between them, these use every entry of the file format.
RUNS = {
    "per_example_es": {"strategy": PerExampleES(population_size=8, sigma=SIGMA)},
    "open_es": {
        "strategy": OpenES(population_size=8, sigma=SIGMA),
        "fitness": Minimize(keras.losses.SparseCategoricalCrossentropy()),
    },
    "swarm": {
        "strategy": Layerwise(probes=1),
        "swarm": keras_es.Swarm(
            walkers=3, clone_every=3, memory=1, learning_rate_range=(1e-3, 0.1)
        ),
        "sparsity": keras_es.Sparsity(0.5, every=3),
    },
    "random_walk": {
        "strategy": RandomWalk(sigma=SIGMA, capacity=20, initial_seed=3),
        "swarm": keras_es.Swarm(walkers=4, sigma_range=(0.05, 0.3)),
    },
    # The optional entries: running means, and a sigma that is left to us.
    "defaults": {},
    "gym": {
        "strategy": PGPE(population_size=4, initial_sigma=0.5),
        "fitness": Gym("Pendulum-v1", max_steps=4),
        "novelty": keras_es.Novelty(),
    },
}
# With these, every strategy and both kinds of swarm.
MORE_RUNS = {
    "layerwise": {"strategy": Layerwise(probes=2, sigma=SIGMA)},
    "local_heads": {"strategy": LocalHeads(sigma=SIGMA)},
    "noisy_backprop": {"strategy": NoisyBackprop(steps=2)},
    "ars": {"strategy": ARS(population_size=8, sigma=SIGMA)},
    "pgpe": {"strategy": PGPE(population_size=8, initial_sigma=0.1)},
    "snes": {"strategy": SNES(population_size=8, initial_sigma=0.1)},
    "sep_cma": {"strategy": SepCMA(population_size=8, initial_sigma=0.1)},
    "copying_swarm": {
        "strategy": OpenES(population_size=4, sigma=SIGMA),
        "swarm": keras_es.Swarm(walkers=3, clone_every=3, cloning="copy"),
    },
}


def make(name="per_example_es", seed=None, dropout=0.3):
    if name == "gym":
        network = keras.Sequential([keras.Input((3,)), layers.Dense(1)])
        model = keras_es.ESModel(network, **RUNS[name], seed=seed)
        model.compile(keras_es.optimizers.ClipUp())
        return model
    body = [layers.Dense(4, "tanh"), layers.BatchNormalization(), layers.Dropout(dropout)]
    network = keras.Sequential([keras.Input((4,)), *body, layers.Dense(3, "softmax")])
    model = keras_es.ESModel(network, **(RUNS | MORE_RUNS)[name], seed=seed)
    jit_compile = "auto" if name == "per_example_es" else BACKEND == "jax"
    model.compile(
        keras.optimizers.Adam(0.01), "sparse_categorical_crossentropy", jit_compile=jit_compile
    )
    return model


def train(model, epochs=2, callbacks=()):
    halve = keras_es.callbacks.SigmaScheduler(lambda epoch, sigma: sigma / 2)
    x, y = class_data()
    data = {"x": x, "y": y, "batch_size": 8, "shuffle": False}
    if isinstance(model.fitness, Gym):
        data = {"steps_per_epoch": 2}
    return model.fit(**data, epochs=epochs, callbacks=[halve, *callbacks], verbose=0)


def state(model):
    return [variable.numpy() for variable in model.weights + model.optimizer.variables]


class Kill(keras.callbacks.Callback):
    def on_epoch_begin(self, epoch, logs=None):
        self.epoch = epoch

    def on_train_batch_end(self, batch, logs=None):
        if self.epoch == 2:
            os.kill(os.getpid(), signal.SIGKILL)


def main(task, *paths):
    keras.utils.set_random_seed(0 if task == "killed" else 99)
    if task == "resume":
        for path in paths:
            model = keras.saving.load_model(path)
            train(model)
            np.savez(f"{path}.npz", *state(model))
        network = keras_es.load_chain(make().network, Path(paths[0]).parent / "best.chain")
        np.savez(Path(paths[0]).parent / "chain.npz", *network.get_weights())
    elif task == "killed":
        train(make("open_es"), 4, [keras.callbacks.BackupAndRestore(paths[0]), Kill()])
    elif task == "fixtures":
        release, *names = paths
        for name in names:
            # No dropout: Keras draws other masks on each backend.
            model, stem = make(name, 7, 0), FIXTURES / f"{release}_{name}"
            train(model)
            model.save(f"{stem}.keras")
            model.save_weights(f"{stem}.weights.h5")
            train(model)
            np.savez_compressed(f"{stem}_resumed.npz", *model.network.get_weights())
            if name == "random_walk":
                keras_es.save_chain(model, f"{stem}.chain")


if __name__ == "__main__":
    main(*sys.argv[1:])
