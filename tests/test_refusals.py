"""What would be trained wrongly is refused before the first step, with the way out."""

import keras
import numpy as np
import pytest
from keras import layers

from keras_es.strategies import OpenES, PerExampleES
from tests.helpers import compiled, prepare, regression_data, small_network

X, Y = regression_data(4)


def test_a_networks_own_train_step_is_refused_unless_the_objective_is_stated_elsewhere():
    class Custom(keras.Sequential):
        def train_step(self, *args):
            raise AssertionError

    network = Custom(small_network().layers)
    with pytest.raises(ValueError, match=r"Custom\.train_step is not used.*Sequential"):
        prepare(compiled(network), X, Y)
    prepare(compiled(keras.Sequential([network]), OpenES()), X, Y)
    with pytest.warns(UserWarning, match=r"Custom\.train_step is not used"):
        prepare(compiled(network, OpenES(), fitness=lambda y_true, y_pred: -y_pred), X, Y)


def in_place(y_true, y_pred):
    y_pred[:, 0] = 0
    return y_pred


@pytest.mark.parametrize(
    "loss", [lambda y, p: np.abs(y - p), lambda y, p: (y - p).flatten().tolist(), in_place]
)
def test_a_loss_in_numpy_is_pointed_to_the_fitness(loss):
    with pytest.raises(Exception, match=r"Minimize\(keras_es\.fitness\.NumPy\(loss\)\)"):
        compiled(strategy=OpenES(population_size=2), loss=loss).fit(X, Y, verbose=0)


# Between 1/4 and 1/2, the numbers of bfloat16 are 2**-9 apart; above 1, they are 2**-7 apart.
@pytest.mark.parametrize(("kind", "smallest"), [(OpenES, 0.000986), (PerExampleES, 0.00395)])
def test_a_sigma_that_a_mixed_policy_would_round_away_is_refused(kind, smallest):
    kernel = keras.initializers.Constant(0.3)
    dense = layers.Dense(3, use_bias=False, kernel_initializer=kernel, dtype="mixed_bfloat16")
    network = keras.Sequential([keras.Input((4,)), dense])
    with pytest.raises(ValueError, match=f"bfloat16.*smallest that works is {smallest}"):
        prepare(compiled(network, kind(sigma=0.9 * smallest)), X, Y)
    prepare(compiled(network, kind(sigma=smallest)), X, Y)
