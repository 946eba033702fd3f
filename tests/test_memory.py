import resource

import keras
import numpy as np

from keras_es.strategies import OpenES, PerExampleES
from tests.helpers import ROOT, compiled, run_python

# A process starts with its parent's peak, so a small one stands between the tests and the training.
LAUNCH = "import subprocess as s, sys; s.run([sys.executable, '-m', 'tests.test_memory'], check=1)"


def peak_after_training(population_size):
    """Held at once, the noise of 2048 candidates would take 270 MB, and so would their units."""
    x = np.random.default_rng(0).random((64, 128), "float32")
    for make_strategy in (OpenES, PerExampleES):
        body = [keras.Input((128,)), keras.layers.Dense(512, "relu"), keras.layers.Dense(1)]
        model = compiled(keras.Sequential(body), make_strategy(population_size=population_size))
        model.train_on_batch(x, x[:, :1])
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def test_peak_memory_does_not_grow_with_the_population():
    small, large = map(int, run_python("-c", LAUNCH, cwd=ROOT).split())
    assert large < 1.1 * small


if __name__ == "__main__":
    print(peak_after_training(128), peak_after_training(2048))
