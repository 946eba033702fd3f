"""In a new environment with no extras, outside the checkout: keras_es trains, saves and loads."""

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

model.save("run.keras")
loaded = keras.saving.load_model("run.keras")
for one in (model, loaded):
    one.fit(x, -x[:, 0], shuffle=False, verbose=0)
np.testing.assert_array_equal(loaded.network.get_weights()[0], model.network.get_weights()[0])

USES = {
    "matplotlib": lambda: keras_es.callbacks.PlotHistory("run.png"),
    "gymnasium": lambda: model_with(Gym("Pendulum-v1")).fit(verbose=0),
    "loky": lambda: model_with(BlackBox(lambda *_: 0.0, workers=2)).fit(verbose=0),
    "ray": lambda: model_with(BlackBox(lambda *_: 0.0, engine="ray")).fit(verbose=0),
}
for extra, use in USES.items():
    try:
        use()
    except ImportError as error:
        assert f"pip install {extra}" in str(error), error
    else:
        raise AssertionError(f"{extra} was not needed")
print(f"trained with {package} on Keras {keras.__version__}, and each missing extra was named")
