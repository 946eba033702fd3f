import keras
import pytest

from keras_es.fitness import Minimize
from keras_es.strategies import OpenES
from tests.helpers import compiled


@pytest.fixture(scope="session")
def shared(tmp_path_factory):
    keras.utils.set_random_seed(0)
    strategy = OpenES(sigma=0.08, shaping=None)
    model = compiled(None, strategy, optimizer=keras.optimizers.SGD(0.05), fitness=Minimize("mse"))
    model.optimizer.build(model.trainable_variables)
    path = tmp_path_factory.mktemp("shared") / "first.weights.h5"
    model.save_weights(path)
    return model, path


@pytest.fixture
def model(shared):
    """One compiled model, put back to its start. Batches of 16 rows need no new trace."""
    model, path = shared
    model.load_weights(path)
    return model
