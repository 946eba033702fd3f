"""`memory_budget`."""

import keras
import pytest
from keras import layers

from keras_es import Swarm
from keras_es.backends import backend
from keras_es.fitness import BlackBox
from keras_es.strategies import Layerwise, OpenES
from tests.helpers import assert_close, assert_identical, compiled, regression_data, strategy_of
from tests.simulation.toys import simulated


def wide():
    keras.utils.set_random_seed(0)
    return keras.Sequential([keras.Input((4,)), layers.Dense(100, "tanh"), layers.Dense(3)])


@pytest.mark.parametrize("strategy", [OpenES(population_size=32), Layerwise(probes=16)])
def test_a_small_budget_changes_how_much_runs_at_once_and_not_the_step(strategy):
    models = [compiled(wide(), strategy, optimizer="sgd", memory_budget=b) for b in (150_000, None)]
    for model in models:
        model.train_on_batch(*regression_data())
    assert_close(*(model.network.get_weights() for model in models), 1e-4)
    small, free = (strategy_of(model) for model in models)
    if isinstance(strategy, OpenES):
        assert small.layout.chunk_size < free.layout.chunk_size
    else:
        assert (small._map, free._map) == (backend.map_rows, backend.vectorized_map)


@pytest.mark.parametrize(
    ("count", "options", "advice"),
    [
        (512, {}, "Lower the `batch_size`"),
        (16, {"strategy": OpenES(population_size=64, chunk_size=64)}, "Lower `chunk_size` to"),
        (16, {"swarm": Swarm(walkers=64)}, "swarm's `walkers`"),
    ],
)
def test_a_run_that_cannot_fit_is_refused_with_what_to_lower(count, options, advice):
    model = compiled(wide(), memory_budget=150_000, **options)
    with pytest.raises(ValueError, match=advice):
        model.fit(*regression_data(count), batch_size=count, verbose=0)
    assert_identical(model.network.get_weights(), wide().get_weights())


def test_a_budget_is_a_count_of_bytes_for_a_step_on_data():
    with pytest.raises((TypeError, ValueError), match="memory_budget"):
        compiled(memory_budget="2GB")
    with pytest.raises(ValueError, match=r"`memory_budget`.*simulator"):
        simulated(BlackBox(lambda policy, seed: 0.0), memory_budget=10**9)
