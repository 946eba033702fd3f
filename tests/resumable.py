"""A run with every kind of state. As a script, it is the other process in the tests of saving.

python -m tests.resumable fixtures     # writes the files of the present format version
"""

import os
import signal
import sys
from pathlib import Path

import keras
import numpy as np
from keras import layers

import keras_es
from keras_es.saving import FORMAT_VERSION
from keras_es.schedules import FlooredExponentialDecay
from keras_es.strategies import OpenES, PerExampleES
from tests.helpers import class_data

FIXTURES = Path(__file__).parent / "fixtures"


def make(make_strategy=PerExampleES, seed=None, fitness=None, dropout=0.3):
    body = [layers.Dense(4, "tanh"), layers.BatchNormalization(), layers.Dropout(dropout)]
    network = keras.Sequential([keras.Input((4,)), *body, layers.Dense(3, "softmax")])
    strategy = make_strategy(population_size=8, sigma=FlooredExponentialDecay(0.2, 0.9, 0.01))
    model = keras_es.ESModel(network, strategy, fitness=fitness, seed=seed)
    model.compile(keras.optimizers.Adam(0.01), "sparse_categorical_crossentropy")
    return model


def train(model, epochs=2, callbacks=()):
    halve = keras_es.callbacks.SigmaScheduler(lambda epoch, sigma: sigma / 2)
    options = {"batch_size": 8, "shuffle": False, "verbose": 0}
    return model.fit(*class_data(), epochs=epochs, callbacks=[halve, *callbacks], **options)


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
    elif task == "killed":
        train(make(), 4, [keras.callbacks.BackupAndRestore(paths[0]), Kill()])
    elif task == "fixtures":
        for name, make_strategy, fitness in (
            ("per_example_es", PerExampleES, None),
            (
                "open_es",
                OpenES,
                keras_es.fitness.Minimize(keras.losses.get("SparseCategoricalCrossentropy")),
            ),
        ):
            # No dropout: Keras draws other masks on each backend.
            model, stem = make(make_strategy, 7, fitness, 0), FIXTURES / f"v{FORMAT_VERSION}_{name}"
            train(model)
            model.save(f"{stem}.keras")
            model.save_weights(f"{stem}.weights.h5")
            train(model)
            np.savez_compressed(f"{stem}_resumed.npz", *model.network.get_weights())


if __name__ == "__main__":
    main(*sys.argv[1:])
