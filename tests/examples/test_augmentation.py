"""The augmentation of the deep CIFAR-10 example."""

import cifar10
import keras
import numpy as np
from keras import layers

from tests.helpers import Noting, compiled, jax_only


@jax_only
def test_jax_compiles_the_step_and_each_step_shifts_the_images_anew():
    body = keras.Sequential([keras.Input(cifar10.SHAPE), layers.Flatten(), layers.Dense(1)])
    model = compiled(cifar10.augmented(body), optimizer=Noting(), jit_compile="auto")
    x = np.random.default_rng(0).normal(size=(4, *cifar10.SHAPE)).astype("float32")
    x += x[:, :, ::-1]  # so that mirroring changes nothing
    losses = set()
    for _ in range(3):
        model.reset_metrics()
        losses.add(float(model.train_on_batch(x, np.zeros((4, 1)))))
    assert model.jit_compile and len(losses) == 3
