"""Trains with the copy of keras_es that is installed in the given folder, and with no other."""

import sys
from pathlib import Path

import keras
import numpy as np

import keras_es

target = Path(sys.argv[1]).resolve()
x = np.random.default_rng(0).normal(size=(64, 3))
model = keras_es.ESModel(keras.Sequential([keras.layers.Dense(1)]))
model.compile(keras.optimizers.SGD(0.1), "mse")
model.fit(x, x @ [1.0, 2.0, 3.0], epochs=30, verbose=0)
np.testing.assert_allclose(model.network.get_weights()[0].ravel(), [1, 2, 3], atol=0.05)

assert (target / "keras_es" / "py.typed").exists()
for name, module in list(sys.modules.items()):
    if name.partition(".")[0] == "keras_es":
        assert Path(module.__file__).resolve().is_relative_to(target), module.__file__
print(f"trained with the copy in {target}")
