"""The swarm, through `ESModel`."""

import keras
import numpy as np
import pytest
from keras import ops
from PIL import Image

from keras_es import ESModel, Swarm
from keras_es.callbacks import SwarmLineage
from keras_es.fitness import Minimize, NumPy
from keras_es.step.logs import ProgressBar
from keras_es.strategies import SNES, OpenES, PerExampleES, RandomWalk
from tests.helpers import (
    assert_identical,
    class_data,
    compiled,
    extras_of,
    numbers,
    regression_data,
    small_network,
)

DATA = regression_data()
TINY = OpenES(population_size=2, sigma=0.1)


def whole(model, index):
    """A moving walker's weights, statistics, optimizer state and memory; or else the elite's."""
    memory = extras_of(model)
    paths = [name.removeprefix("swarm.walkers.") for name in memory.variables if "walkers" in name]
    if index < model.swarm.walkers:
        return [memory.array(f"swarm.walkers.{path}")[index] for path in paths]
    names = (p.removeprefix("extras.") if "extras" in p else f"swarm.shown.{p}" for p in paths)
    return list(map(memory.array, names))


def losses(model):
    networks = map(model.export_walker, range(model.swarm.walkers + 1))
    return [np.mean((ops.convert_to_numpy(n(DATA[0])) - DATA[1]) ** 2) for n in networks]


def spoil(model, rows):
    stack = extras_of(model).variables["swarm.walkers.weights.0"]
    values = stack.numpy()
    values[rows] = np.nan
    stack.assign(values)


def test_the_network_holds_the_best_walker_the_logs_describe_the_swarm_and_the_dead_clone():
    rates = (1e-3, 3.0)
    swarm = Swarm(walkers=4, clone_every=4, learning_rate_range=rates, jitter=1, cloning="copy")
    model = compiled(strategy=SNES(population_size=8), swarm=swarm, optimizer="sgd")
    best = float(np.mean((model.network.predict_on_batch(DATA[0]) - DATA[1]) ** 2))
    for step in range(1, 4):
        logs = model.train_on_batch(*DATA, return_dict=True)
        assert logs["loss"] == pytest.approx(best, rel=1e-4)
        *moving, elite = losses(model)
        best = min(best, *moving)
        assert elite == pytest.approx(best, rel=1e-4)
        assert_identical(model.network.get_weights(), model.export_walker(4).get_weights())
        assert logs["swarm_best_reward"] == pytest.approx(-best, rel=1e-4)
        assert logs["swarm_mean_reward"] == pytest.approx(-np.mean(moving), rel=1e-4)
        assert logs["evaluations"] == step * 16 * (4 * 8 + 5)
        assert logs["swarm_clone_rate"] == 0 < logs["swarm_diversity"]
        if best in moving:
            rate = np.geomspace(*rates, 4)[moving.index(best)]
            assert logs["swarm_learning_rate"] == pytest.approx(rate, rel=1e-4)

    spoil(model, slice(None))  # so all must clone the elite
    lineage = SwarmLineage()
    with pytest.warns(RuntimeWarning, match="every walker died"):
        model.fit(*DATA, callbacks=[lineage], verbose=0)
    assert np.isnan(lineage.history["reward"][0, :4]).all()
    assert lineage.history["source"].tolist() == [[4] * 5]
    assert np.ptp(lineage.history["learning_rate"]) == 0
    for clone in range(4):
        assert_identical(whole(model, clone), whole(model, 4))


def test_walkers_descend_the_loss_and_are_compared_by_the_reward(tmp_path):
    x, y = class_data(32)
    swarm = Swarm(
        walkers=4,
        clone_every=2,
        reward=NumPy(lambda y, p: np.mean(p.argmax(1) == y)),
        distance=lambda a, b: ops.max(ops.abs(a - b)),
        memory=2,
        cloning="copy",
        learning_rate_range=(1e-3, 0.3),
    )
    network = small_network(head="softmax", kernel_regularizer="l2")
    settings = {"loss": "sparse_categorical_crossentropy", "jit_compile": "auto"}
    model = compiled(network, PerExampleES(population_size=8), swarm=swarm, **settings)
    lineage = SwarmLineage(tmp_path / "lineage.png")
    history = model.fit(x, y, epochs=20, callbacks=[lineage], verbose=0).history
    assert history["swarm_best_reward"] == sorted(history["swarm_best_reward"])
    assert (
        history["swarm_best_reward"][-1]
        == np.mean(network.predict_on_batch(x).argmax(1) == y)
        > 0.9
    )
    record = lineage.history
    cloned = record["source"][:, :4] != np.arange(4)
    np.testing.assert_allclose(history["swarm_clone_rate"], cloned.mean(1))
    assert not cloned[::2].any()
    for round_ in range(1, 20, 2):  # a new elite gets its free copy
        assert (record["source"][round_ - 1 : round_ + 1, 4] == 4).all() or 4 in record["source"][
            round_, :4
        ]
    assert 1e-3 * 0.999 < record["learning_rate"].min() < record["learning_rate"].max() < 0.3001
    assert len(np.unique(record["learning_rate"].round(6))) > 5
    assert Image.open(tmp_path / "lineage.png").size == (1000, 800)

    # Its file cannot hold the lambdas.
    model.save(tmp_path / "run.keras")
    again = keras.saving.load_model(tmp_path / "run.keras")
    with pytest.raises(ValueError, match=r"`model.swarm = \.\.\.`"):
        again.fit(x, y)
    again.swarm = swarm
    assert_identical(again.export_walker(1).get_weights(), model.export_walker(1).get_weights())


def test_if_all_die_the_best_so_far_is_kept_and_the_user_is_told():
    x, y = class_data()
    options = {"fitness": "accuracy", "loss": None, "run_eagerly": True}
    model = compiled(strategy=RandomWalk(), swarm=Swarm(walkers=2), **options)
    model.train_on_batch(x, y)
    best = model.network.get_weights()
    spoil(model, slice(None))  # their accuracy is still finite
    with pytest.warns(RuntimeWarning, match="every walker died.*elite was kept"):
        model.train_on_batch(x, y)
    for index in range(3):
        assert_identical(model.export_walker(index).get_weights(), best)


def test_what_callbacks_set_is_taken_up_and_what_they_put_back_is_not():
    optimizer = keras.optimizers.SGD(0.1, use_ema=True)
    swarm = Swarm(walkers=2, clone_every=None)
    model = compiled(strategy=TINY, swarm=swarm, optimizer=optimizer, run_eagerly=True)
    seen = []
    callbacks = [
        keras.callbacks.LearningRateScheduler(lambda epoch, rate: [0.1, 0.0][epoch]),
        keras.callbacks.SwapEMAWeights(),
        keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: seen.append(losses(model)[:2])),
    ]
    model.fit(*DATA, epochs=2, validation_data=DATA, callbacks=callbacks, verbose=0)
    assert seen[0] == seen[1]
    assert seen[0][0] != seen[0][1]
    weights = small_network().get_weights()
    model.network.set_weights(weights)
    model.train_on_batch(*DATA)
    for index in range(3):
        assert_identical(model.export_walker(index).get_weights(), weights)


def test_a_new_optimizer_and_a_frozen_layer_reach_every_walker():
    model = compiled(strategy=TINY, swarm=Swarm(walkers=2), run_eagerly=True)
    model.train_on_batch(*DATA)
    for frozen in (False, True):
        model.network.layers[0].trainable = not frozen
        model.compile("adam", "mse", run_eagerly=True)
        before = model.network.layers[0].get_weights()
        model.train_on_batch(*DATA)
        assert extras_of(model).array("swarm.walkers.slots.0").tolist() == [1, 1]
    for index in range(3):
        assert_identical(model.export_walker(index).layers[0].get_weights(), before)


def test_without_a_swarm_no_state_is_kept():
    model = compiled(strategy=TINY, run_eagerly=True)
    model.train_on_batch(*DATA)
    assert sum(value.size for value in numbers(model.weights)) == model.network.count_params() + 8


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("walkers", 1),
        ("walkers", 100_001),
        ("memory", 100_001),
        ("reward_batches", 10**9 + 1),
        ("clone_every", 10**9 + 1),
        ("clone_every", 0),
        ("clone_every", "often"),
        ("distance", "cosine"),
        ("cloning", "mix"),
        ("balance", -1),
        ("memory", -1),
        ("jitter", 0.5),
        ("sigma_range", 0.1),
        ("learning_rate_range", (1, 0.1)),
    ],
)
def test_a_bad_argument_is_named(name, value):
    with pytest.raises(ValueError, match=f"`{name}`.*Received: {name}="):
        Swarm(**{name: value})


def test_misuse_is_named():
    with pytest.raises(TypeError, match=r"`swarm` must be an instance of `keras_es\.Swarm`"):
        ESModel(small_network(), swarm=8)
    with pytest.raises(ValueError, match="A reward is maximised"):
        ESModel(small_network(), swarm=Swarm(reward="mse"))
    with pytest.raises(ValueError, match="no walkers yet"):
        ESModel(small_network(), swarm=Swarm(reward=Minimize("mse"))).export_walker(0)
    with pytest.raises(ValueError, match="has a `swarm`"):
        compiled().fit(*DATA, callbacks=[SwarmLineage()])


def test_the_bar_shows_the_walkers_rate_in_place_of_the_optimizers(capsys):
    bar = ProgressBar()
    bar.set_params({"verbose": 2, "epochs": 1, "steps": 1})
    bar.on_epoch_begin(0)
    bar.on_epoch_end(0, {"loss": 1.0, "learning_rate": 0.001, "swarm_learning_rate": 0.016})
    shown = capsys.readouterr().out
    assert "swarm_learning_rate: 0.0160" in shown and "0.0010" not in shown
