"""Runs the README's program on the digits of a CSV file, which has the label in its last column."""

import re
import sys
from pathlib import Path
from typing import Any
from unittest import mock

import keras
import numpy as np

rows = np.random.default_rng(0).permutation(np.loadtxt(sys.argv[1], "uint8", delimiter=","))
x = rows[:, :-1].reshape(-1, 28, 28)
y = rows[:, -1]
sample = (x[:4000], y[:4000]), (x[4000:], y[4000:])

readme = (Path(__file__).parents[1] / "README.md").read_text(encoding="utf-8")
(program,) = re.findall(r"^```python\n(.*?)^```", readme, re.DOTALL | re.MULTILINE)
names: dict[str, Any] = {}
keras.utils.set_random_seed(0)
with mock.patch.object(keras.datasets.mnist, "load_data", return_value=sample):
    exec(program, names)

# Keras 3.13 does not find an activation from `keras.ops` by its name.
network = keras.saving.load_model("network.keras", custom_objects={"sign": keras.ops.sign})
predictions = network.predict(x[4000:], verbose=0)
accuracy = np.mean(predictions.argmax(1) == y[4000:])
assert accuracy > 0.8, accuracy
print(f"the README's program reached {accuracy:.1%}")
