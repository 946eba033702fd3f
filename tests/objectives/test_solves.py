"""A NumPy fitness with a value for each example: few solves, few calls, failures and workers."""

import json
import os
import time
import zipfile

import keras
import numpy as np
import pytest
from keras import layers

from keras_es import Swarm
from keras_es.fitness import Minimize, NumPy
from keras_es.strategies import Layerwise, OpenES, PerExampleES
from tests.helpers import (
    assert_close,
    assert_identical,
    autodiff,
    compiled,
    cosine,
    fit_steps,
    flat,
    mean_estimate,
    regression_data,
    small_network,
)
from tests.resumable import FIXTURES


def solved(fitness, network=None, strategy="auto", rate=0.03, **options):
    optimizer = keras.optimizers.Adam(rate)
    return compiled(
        network or linear(), strategy, loss=None, fitness=fitness, optimizer=optimizer, **options
    )


def linear(*rest, **options):
    return keras.Sequential([keras.Input((4,)), layers.Dense(3, **options), *rest])


@keras.saving.register_keras_serializable("tests")
def best_choice(y, p):
    return np.take_along_axis(y, p.argmax(1)[:, None], 1)[:, 0]


def squared_error(y, p):
    return np.square(y - p).mean(1)


@pytest.mark.parametrize(
    ("strategy", "probes", "rows"),
    [("auto", {}, 17), (PerExampleES(population_size=8), {"probes": 4}, 5), (Layerwise(), {}, 17)],
)
def test_a_step_is_one_call_with_a_row_for_each_probe_and_one_without_noise(strategy, probes, rows):
    calls, (x, y) = [], regression_data(12)

    def profit(labels, p):
        calls.append(len(p))
        return labels["amount"] * best_choice(labels["prices"], p)

    model, labels = (
        solved(NumPy(profit, **probes), strategy=strategy),
        {"prices": y, "amount": x[:, 0] ** 2},
    )
    model.train_on_batch(x, labels)
    wanted = np.mean(profit(labels, np.asarray(model.network(x))))
    calls.clear()
    logs = model.fit(x, labels, verbose=0).history
    assert calls == [12 * rows]
    assert logs["fitness"] == pytest.approx([wanted], rel=1e-5) and logs["failed_solves"] == [0]


def test_weights_that_are_fewer_than_an_examples_outputs_are_searched_at_as_many_solves():
    rng, rows = np.random.default_rng(0), []
    x = rng.normal(size=(8, 12, 2)).astype("float32")
    y = x @ np.array([1.0, -2.0], "float32")

    def profit(prices, predicted):
        rows.append(len(predicted))
        return best_choice(prices, predicted)

    network = keras.Sequential([keras.Input((12, 2)), layers.Dense(1), layers.Flatten()])
    model, lines = solved(NumPy(profit), network, rate=0.1), []
    fit_steps(model, 40, x, y)
    model.summary(print_fn=lambda line, **_: lines.append(line))
    assert "The 3 weights are fewer to search than an example's 12 outputs" in " ".join(lines)
    assert best_choice(y, np.asarray(network(x))).mean() > y.max(1).mean() - 0.1
    rows.clear()
    model.train_on_batch(x, y)
    assert sum(rows) == 8 * 17


def test_the_mean_estimate_is_the_gradient_of_a_weighted_squared_error():
    network, data = small_network(), (*regression_data(), np.linspace(0, 2, 16, dtype="float32"))
    model = solved(Minimize(NumPy(squared_error)), network, PerExampleES(sigma=0.03))
    found, wanted = (
        flat(mean_estimate(model, *data, steps=40)),
        flat(autodiff(compiled(network), *data)),
    )
    assert cosine(found, wanted) > 0.99
    assert np.linalg.norm(found) == pytest.approx(np.linalg.norm(wanted), rel=0.07)


def test_outputs_and_costs_in_the_hundreds_train_as_those_near_one():
    (x, y), found = regression_data(64), []
    for scale in (1.0, 256.0):
        keras.utils.set_random_seed(0)
        model = solved(NumPy(best_choice), linear(layers.Rescaling(scale)))
        fit_steps(model, 100, x, scale * y)
        found.append(best_choice(y, np.asarray(model.network(x))).mean())
    assert found[0] == pytest.approx(found[1], abs=0.01) and min(found) > y.max(1).mean() - 0.25


def test_the_noise_grows_until_it_leaves_a_plateau():
    x, y = regression_data(32)
    model = solved(NumPy(lambda y, p: (p > 100).mean(1)), rate=3.0)
    fit_steps(model, 120, x, y)
    assert np.mean(np.asarray(model.network(x)) > 100) > 0.9


@pytest.mark.parametrize("options", [{"swarm": Swarm(walkers=2)}, {"strategy": "local_heads"}])
def test_it_trains_a_swarm_and_local_heads_on_uneven_batches(options):
    (x, y), network = regression_data(40), small_network()
    before = best_choice(y, np.asarray(network(x))).mean()
    solved(NumPy(best_choice), network, **options).fit(x, y, epochs=15, verbose=0)
    assert best_choice(y, np.asarray(network(x))).mean() > (before + y.max(1).mean()) / 2


def test_the_noise_narrows_before_it_harms_a_trained_network():
    (x, y), network = regression_data(256), linear()
    fitted = np.linalg.lstsq(np.c_[x, np.ones(256)], y)[0]
    network.set_weights([fitted[:4], fitted[4] + 0.04])
    y += np.random.default_rng(1).normal(0, 0.02, y.shape).astype("float32")
    model = solved(NumPy(lambda y, p: np.mean(abs(y - p) < 0.05, 1)), network, rate=0.001)
    scores = model.fit(x, y, epochs=16, verbose=0).history["fitness"]
    assert min(scores) > 0.65 and scores[0] < 0.8 < 0.96 < scores[-1]


@pytest.mark.parametrize(
    ("make_network", "is_possible"),
    [
        (lambda: linear(activation="softplus"), lambda p: p >= 0),
        (lambda: linear(layers.Rescaling(5.0), activation="tanh"), lambda p: abs(p) <= 5.0001),
        (lambda: linear(activation=keras.ops.round), lambda p: p == p.round()),
        (lambda: linear(layers.UnitNormalization()), lambda p: np.isclose((p**2).sum(1), 1)),
    ],
    ids=["positive", "bounded", "whole", "on a sphere"],
)
def test_the_function_gets_no_output_that_the_network_could_not_give(make_network, is_possible):
    seen = []
    model = solved(NumPy(lambda y, p: seen.append(p) or best_choice(y, p)), make_network())
    fit_steps(model, 3, *regression_data())
    assert is_possible(np.vstack(seen)).all() and len(seen[-1]) == 17 * 16


def test_sigma_sets_the_noise_that_the_function_gets_and_the_logs_show_it():
    seen = []
    fitness = NumPy(lambda y, p: seen.append(p) or best_choice(y, p), probes=64)
    model = solved(fitness, strategy=PerExampleES(population_size=4, sigma=0.05))
    x, y = regression_data()
    logs = model.train_on_batch(x / 10, y, return_dict=True)
    own, *probes = seen[-1].reshape(65, 16, 3)
    noise = np.sqrt(np.mean(np.square(probes - own)))
    assert logs["probe_noise"] == pytest.approx(noise, rel=1e-3)
    assert noise == pytest.approx(0.05 * own.std(), rel=0.05)


def test_a_huge_offset_changes_nothing():
    results = []
    for offset in (0.0, 1e9):
        keras.utils.set_random_seed(0)
        model = solved(NumPy(lambda y, p, by=offset: by + best_choice(y, p).astype("float64")))
        fit_steps(model, 10, *regression_data())
        results.append(model.network.get_weights())
    assert_close(*results)


def test_rows_that_depend_on_each_other_never_share_a_call():
    def top_twelve(y, p):
        return y[:, 0] * (np.argsort(np.argsort(-p[:, 0])) < 12)

    def in_ops(y, p):
        return y[:, 0] * keras.ops.cast(
            keras.ops.sum(keras.ops.cast(p[:, 0] > p[:, :1], "int32"), 1) < 12, "float32"
        )

    network, data = linear(), regression_data()
    models = (
        solved(fitness, network, OpenES(population_size=8, sigma=0.5))
        for fitness in (NumPy(top_twelve), in_ops)
    )
    assert_close(*(mean_estimate(model, *data, steps=2) for model in models))


def test_a_solve_that_gives_nan_is_the_worst_and_is_counted():
    failures, (x, y) = [], regression_data(32)

    def capped(y, p):
        """The higher the better, up to a cliff."""
        failures.append(np.sum(p[:, 0] > 1))
        return np.where(p[:, 0] > 1, np.nan, p[:, 0])

    model = solved(
        NumPy(capped),
        linear(kernel_initializer="zeros", bias_initializer=keras.initializers.Constant(1.5)),
    )
    model.train_on_batch(x, y)
    failures.clear()
    logs = model.fit(np.tile(x, (100, 1)), np.tile(y, (100, 1)), verbose=0).history
    assert logs["failed_solves"] == [sum(failures)] and np.isfinite(logs["fitness"][0])
    assert (
        0 < np.asarray(model.network(x))[:, 0].min() < np.asarray(model.network(x))[:, 0].max() < 1
    )


class Infeasible(Exception):
    def __init__(self, row, *, reason):
        self.row, self.reason = row, reason


def test_workers_change_nothing_and_an_error_from_one_arrives_whole(tmp_path):
    (x, y), stop, snapshots = regression_data(), tmp_path / "stop", []

    def solver(y, p):
        (tmp_path / str(os.getpid())).touch()
        if stop.exists():
            raise Infeasible(3, reason="no plan")
        return best_choice(y, p)

    class AfterStep(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs):
            snapshots.append(self.model.network.get_weights())
            if batch == 2:
                stop.touch()

    for workers in (1, 2):
        stop.unlink(missing_ok=True)
        keras.utils.set_random_seed(0)
        model = solved(NumPy(solver, workers=workers))
        with pytest.raises(Infeasible, match="The fitness raised this") as caught:
            model.fit(
                x,
                y,
                4,
                shuffle=False,
                verbose=0,
                callbacks=[AfterStep()],
            )
        assert (caught.value.row, caught.value.reason) == (3, "no plan")
        assert_identical(model.network.get_weights(), snapshots[-1])
    assert len(snapshots) == 6 and len(list(tmp_path.glob("[0-9]*"))) == 3
    assert_identical(snapshots[2], snapshots[5])


def test_a_solve_that_runs_out_of_time_fails_alone(tmp_path):
    (x, y), slow = regression_data(8), tmp_path / "slow"

    def solver(y, p):
        if slow.exists():
            slow.unlink()
            time.sleep(600)
        return best_choice(y, p)

    arm = keras.callbacks.LambdaCallback(on_epoch_end=lambda epoch, logs: slow.touch())
    model = solved(NumPy(solver, probes=2, timeout=2))
    logs = model.fit(x, y, epochs=2, verbose=0, callbacks=[arm]).history
    assert logs["failed_solves"] == [0, 1] and np.isfinite(logs["fitness"]).all()


def test_a_saved_run_keeps_its_settings_and_its_noise(tmp_path):
    model, data = solved(NumPy(best_choice, probes=6)), regression_data()
    fit_steps(model, 5, *data)
    model.save(tmp_path / "run.keras")
    loaded = keras.saving.load_model(tmp_path / "run.keras")
    assert loaded.fitness == model.fitness
    for one in (model, loaded):
        fit_steps(one, 2, *data)
    assert_identical(model.network.get_weights(), loaded.network.get_weights())


def test_a_released_file_has_the_default_settings():
    path = FIXTURES / "4fd658f_numpy.keras"
    assert "probes" not in json.dumps(
        json.loads(zipfile.ZipFile(path).read("config.json"))["config"]["fitness"]
    )
    model = keras.saving.load_model(path)
    assert model.fitness == Minimize(NumPy(best_choice))
    assert np.isfinite(model.train_on_batch(*regression_data()))


@pytest.mark.parametrize(
    "options", [{"probes": 3}, {"probes": 0}, {"workers": 0}, {"timeout": -1}, {"address": "auto"}]
)
def test_a_bad_setting_is_named(options):
    with pytest.raises(ValueError, match=f"`{next(iter(options))}`.*Received"):
        NumPy(best_choice, **options)
