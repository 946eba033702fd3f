"""Training under the dtype policies other than float32."""

import itertools

import keras
import numpy as np
import pytest

from keras_es import Swarm
from keras_es.strategies import (
    ARS,
    PGPE,
    SNES,
    Layerwise,
    NoisyBackprop,
    OpenES,
    PerExampleES,
    RandomWalk,
)
from tests.helpers import BACKEND, compiled, fit_steps, regression_data, small_network

POLICIES = ["float16", "bfloat16", "mixed_float16"]
POLICIES += ["float64"] * (BACKEND == "tensorflow")  # JAX has it only on request


@pytest.fixture
def policy(request):
    keras.config.set_dtype_policy(request.param)
    yield
    keras.config.set_dtype_policy("float32")


@pytest.mark.parametrize(
    ("make_strategy", "policy"),
    [
        *itertools.product([PerExampleES, Layerwise], POLICIES),
        *itertools.product([OpenES, PGPE, SNES, ARS, RandomWalk, NoisyBackprop], ["float16"]),
    ],
    indirect=["policy"],
)
def test_the_loss_falls(make_strategy, policy):
    network, (x, y) = small_network(), regression_data()
    swarm = Swarm(walkers=16) if make_strategy is RandomWalk else None
    optimizer = keras.optimizers.Adam(0.02, beta_2=0.99, epsilon=1e-3)
    model = compiled(network, make_strategy(), optimizer=optimizer, swarm=swarm)
    before = np.mean((np.asarray(network(x), "float32") - y) ** 2)
    fit_steps(model, 40, x, y)
    assert np.mean((np.asarray(network(x), "float32") - y) ** 2) < 0.9 * before


@pytest.mark.parametrize("policy", ["bfloat16"], indirect=True)
def test_an_optimizer_that_could_not_move_the_weights_is_refused(policy):
    with pytest.raises(ValueError, match=r"`Adam`.*bfloat16.*beta_2=0\.99"):
        compiled().train_on_batch(*regression_data())
