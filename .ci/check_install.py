"""In a new environment with no extras, outside the checkout: keras_es trains, and names extras."""

import sys
from pathlib import Path

import keras
import numpy as np

import keras_es
from keras_es.fitness import BlackBox, Gym


def model_with(fitness: object = None) -> keras_es.ESModel:
    network = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1)])
    model = keras_es.ESModel(network, fitness=fitness)
    model.compile(keras.optimizers.SGD(0.1), None if fitness else "mse")
    return model


package = Path(keras_es.__file__).parent
assert package.is_relative_to(sys.prefix), package
assert (package / "py.typed").exists()

x, model = np.random.default_rng(0).normal(size=(64, 3)), model_with()
model.fit(x, x @ [1.0, 2.0, 3.0], epochs=30, verbose=0)
np.testing.assert_allclose(model.network.get_weights()[0].ravel(), [1, 2, 3], atol=0.05)

USES = {
    "plot": lambda: keras_es.callbacks.PlotHistory("run.png"),
    "gym": lambda: model_with(Gym("Pendulum-v1")).fit(verbose=0),
    "workers": lambda: model_with(BlackBox(lambda *_: 0.0, workers=2)).fit(verbose=0),
    "ray": lambda: model_with(BlackBox(lambda *_: 0.0, engine="ray")).fit(verbose=0),
}
for extra, use in USES.items():
    try:
        use()
    except ImportError as error:
        assert f'pip install "keras-es[{extra}]"' in str(error), error
    else:
        raise AssertionError(f"the extra {extra} was not needed")
print(f"trained with {package}, and each missing extra was named")
