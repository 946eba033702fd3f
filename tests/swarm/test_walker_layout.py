"""How the walkers divide the batch, and how many of them run side by side."""

import keras
import numpy as np
import pytest
from keras import layers, ops

from keras_es import Swarm
from keras_es.backends import backend
from keras_es.core import Batch, trees
from keras_es.strategies import OpenES, PerExampleES
from keras_es.swarm.layout import WalkerLayout
from tests.helpers import BACKEND, compiled, prepare, regression_data, small_network
from tests.swarm.test_copying import Walkers

RNG = np.random.default_rng(0)
IMAGES = RNG.normal(size=(64, 8, 8, 2)).astype("float32"), RNG.normal(size=(64, 1)).astype("f")


class WholeBatchOnly(keras.Layer):
    def call(self, x):
        return ops.reshape(x, (64, x.shape[-1]))


def convnet(*further_layers):
    body = [layers.Conv2D(4, 3, activation="tanh"), layers.Flatten(), *further_layers]
    return keras.Sequential([keras.Input((8, 8, 2)), *body, layers.Dense(1)])


def layout_of(model, data):
    return prepare(model, *data)._run.step.swarm.layout


@pytest.mark.parametrize(("examples", "part"), [(256, 64), (130, 33), (80, 32), (5, 5)])
def test_the_parts_cover_the_batch_and_keep_each_examples_label_and_weight(examples, part):
    rows = ops.arange(examples, dtype="int32")
    batch = Batch({"image": rows, "mask": None}, 2 * rows, 3 * rows)
    parts = [trees.to_numpy(WalkerLayout(4).take_part(batch, turn)) for turn in range(4)]
    for x, y, weights in parts:
        assert len(set(x["image"])) == len(y) == part
        assert (y == 2 * x["image"]).all() and (weights == 3 * x["image"]).all()
    assert set(np.concatenate([x["image"] for x, _, _ in parts])) == set(range(examples))


def test_each_walker_meets_every_part_of_a_batch_that_comes_again():
    walk, starts = Walkers(batch_parts=3), []
    update = walk.swarm.walker.update

    def note_part(state, batch, info):
        starts.append(int(batch.x[0]))
        return update(state, batch, info)

    walk.swarm.walker.update = note_part
    arguments = walk.arguments
    batch = Batch(ops.arange(96, dtype="float32"))
    walk.arguments = lambda: (walk.state, batch, arguments(0)[2])
    passes = [int(walk.step().passes) for _ in range(3)]
    assert starts == [0, 32, 64, 32, 64, 0, 64, 0, 32]
    assert passes == [5 + 4] * 3  # three walkers make 5 over a third, and four are judged


def test_walkers_on_convolutions_divide_a_batch_of_any_size():
    model = compiled(convnet(), swarm=Swarm(walkers=2, clone_every=2))
    x, y = (np.concatenate([part, part[:40]]) for part in IMAGES)
    history = model.fit(x, y, batch_size=64, epochs=2, verbose=0).history
    assert "from 1/2 of a batch" in model._run.step.swarm.layout.remarks[0]
    # Two pairs on 32 of 64 examples are 2 passes, and on 32 of 40 about 3. The elite is judged in
    # each step, and both walkers in the first.
    assert history["evaluations"][0] == 64 * (2 + 3) + 40 * (3 + 1)
    assert np.isfinite(history["loss"]).all()


def spread(y, predictions):
    return ops.std(predictions - y)


@pytest.mark.parametrize(
    ("options", "parts"),
    [
        ({"strategy": "layerwise"}, 4),
        ({"strategy": "layerwise", "swarm": Swarm(cloning="copy")}, 1),
        ({"strategy": "layerwise", "loss": spread}, 1),
        ({"strategy": "layerwise", "further_layers": [WholeBatchOnly()]}, 1),
        ({"strategy": PerExampleES(population_size=2)}, 1),
        ({"strategy": "noisy_backprop"}, 1),
    ],
)
def test_the_batch_is_divided_only_where_that_is_needed_and_safe(options, parts):
    options = {"swarm": Swarm(walkers=4), "run_eagerly": True} | options
    network = convnet(*options.pop("further_layers", []))
    assert layout_of(compiled(network, **options), IMAGES).batch_parts == parts


def test_groups_of_walkers_give_their_results_in_order():
    stack = {"x": ops.reshape(ops.arange(12.0), (6, 2))}
    found = WalkerLayout(group_size=2).map(lambda row: [row["x"], ops.sum(row["x"])], stack)
    rows, sums = trees.to_numpy(found)
    assert rows.tolist() == np.arange(12).reshape(6, 2).tolist()
    assert sums.tolist() == [1, 5, 9, 13, 17, 21]


def test_as_many_walkers_run_side_by_side_as_the_budget_and_the_optimizer_allow(monkeypatch):
    def plan(**options):
        model = compiled(small_network(), strategy, swarm=Swarm(walkers=6), **options)
        return prepare(model, *regression_data())._run.step

    strategy = OpenES(population_size=4)
    assert plan().swarm.layout.group_size == 1
    monkeypatch.setattr(backend, "on_accelerator", lambda: True)
    step = plan(optimizer=keras.optimizers.AdamW(use_ema=True, clipnorm=1.0))
    assert step.swarm.layout.group_size == 6

    # A walker has two pairs and a clean pass. Five walkers fit, but groups are of one size.
    step = plan()
    footprint = step.source.measure_footprint(step.strategy.population, decorrelate=True)
    assert plan(memory_budget=footprint.count_bytes(5 * 3)).swarm.layout.group_size == 3

    accumulating = keras.optimizers.Adam(gradient_accumulation_steps=2)
    assert plan(optimizer=accumulating).swarm.layout.group_size == (6 if BACKEND == "jax" else 1)
