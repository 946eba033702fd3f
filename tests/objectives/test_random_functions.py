"""Random and inexact NumPy functions, their seeds, and the values that a function is handed."""

import keras
import numpy as np
import pytest
from keras import layers

import keras_es
from keras_es.backends.sameness import give_same_results
from keras_es.core import Batch
from keras_es.fitness import NumPy
from keras_es.objectives import NotPerExample
from keras_es.objectives.check import ObjectiveCheck
from keras_es.objectives.scorers import FitnessObjective, resolve
from keras_es.strategies import OpenES
from tests.helpers import (
    BACKEND,
    assert_close,
    assert_identical,
    compiled,
    fit_steps,
    numbers,
    prepare,
    regression_data,
    small_network,
    summary_of,
)

RNG = np.random.default_rng(0)
X, Y = regression_data(16)


def scored(fitness, strategy="auto", network=None, **options):
    network = network or keras.Sequential([keras.Input((4,)), layers.Dense(3)])
    return compiled(network, strategy, loss=None, fitness=fitness, **options)


def test_noise_is_no_difference_and_a_shift_within_it_is():
    def draw(shift=0.0):  # a part of the noise is common to a call, as shared scenarios are
        return (
            np.arange(32) + shift * (-1) ** np.arange(32) + RNG.normal(size=32) + RNG.normal() / 2
        )

    assert all(give_same_results(draw, draw, 1e-6) for _ in range(50))
    assert not any(give_same_results(draw, lambda: draw(1.0), 1e-6) for _ in range(10))


class WarmStarted:
    """Each solve ends a little short of its solution, on the side of the one before."""

    last = 0.0

    def __call__(self, y, p):
        solutions = []
        for exact in -np.abs(y - p).sum(1):
            self.last = exact + 1e-3 * (self.last - exact)
            solutions.append(self.last)
        return np.array(solutions)


@pytest.mark.parametrize(
    ("function", "is_per_example"),
    [
        (lambda y, p: -np.abs(y + RNG.normal(size=y.shape) - p).sum(1), True),
        (lambda y, p: np.where(RNG.random(len(p)) < 0.1, np.nan, p[:, 0]), True),
        (WarmStarted(), True),
        (lambda y, p: p[:, 0] - p[:, 0].mean() + 0.05 * RNG.normal(size=len(p)), False),
        (lambda y, p: np.float64(1e9) + p[:, 0] - p[:, 0].mean(), False),
        (lambda y, p: p[:, 0] - 1e-3 * np.roll(p[:, 0], 1), False),
    ],
)
def test_rows_are_judged_rightly_through_noise(function, is_per_example):
    predictions = keras.ops.array(X[:, :3])
    check = ObjectiveCheck(Batch(X, Y), predictions, lambda: keras.ops.array(X[:, 1:] + 1))
    objective = FitnessObjective(resolve(NumPy(function)))
    if is_per_example:
        check.check_per_example(objective)
    else:
        with pytest.raises(NotPerExample, match="changes with the others"):
            check.check_per_example(objective)


def test_the_checks_hand_over_only_real_labels_and_possible_outputs():
    def strict(y, p):
        assert np.all(p <= -2) and np.isin(y, Y).all()
        return p[:, 0] * y[:, 0]

    positive = layers.Dense(3, use_bias=False, kernel_constraint="non_neg")
    network = keras.Sequential([keras.Input((4,)), positive, layers.Rescaling(-1.0, -2.0)])
    positive.kernel.assign(np.zeros((4, 3)))
    model = prepare(scored(NumPy(strict), OpenES(), network), np.abs(X), Y)
    model.evaluate(np.abs(X), Y, verbose=0)
    assert model._run.request.scorer.accumulates


@pytest.mark.parametrize("couples", [False, True])
def test_a_noisy_layer_mixes_examples_only_if_it_really_does(couples):
    def chip(x):
        return x - couples * x.mean(0) + 0.3 * RNG.normal(size=x.shape)

    keras.utils.set_random_seed(0)
    parts = [layers.Dense(5), keras_es.layers.NumPy(chip, 5), layers.Dense(3)]
    model = prepare(compiled(keras.Sequential([keras.Input((4,)), *parts])), X, Y)
    assert ("other examples" in summary_of(model)) == couples


def test_an_examples_probes_share_a_seed_and_validation_keeps_its_own():
    seeds = []

    def simulate(y, p, seed):
        seeds.append(seed)
        return -np.abs(p - y).sum(1) + seed % 7

    model = scored(NumPy(simulate, probes=4))
    fit_steps(model, 2, X, Y)
    steps = np.reshape(seeds[-2:], (2, 5, 16))
    assert np.all(steps == steps[:, :1]) and len(np.unique(steps)) == 32 and steps.min() >= 0
    values = [model.evaluate(X, Y, batch_size, verbose=0) for batch_size in (16, 8)]
    np.testing.assert_array_equal(seeds[-3], np.hstack(seeds[-2:]))
    assert values[0] == pytest.approx(values[1]) and len(np.unique(seeds[-3])) == 16


def read_noise(seed):
    return np.array([np.random.default_rng(one).normal() for one in seed])[:, None]


@keras.saving.register_keras_serializable("tests")
def noisy_layer(x, seed):
    return x + read_noise(seed)


@keras.saving.register_keras_serializable("tests")
def noisy_fitness(y, p, seed):
    return -np.square(p + read_noise(seed) - y).sum(1)


@pytest.mark.slow
def test_seeded_functions_resume_exactly_whatever_the_chunks(tmp_path):
    def make(chunk_size):
        keras.utils.set_random_seed(0)
        network = keras.Sequential([small_network(), keras_es.layers.NumPy(noisy_layer, 3)])
        network.build((None, 4))
        return scored(
            NumPy(noisy_fitness), OpenES(population_size=8, chunk_size=chunk_size), network
        )

    whole, halted = make(8), make(2)
    fit_steps(whole, 4, X, Y)
    fit_steps(halted, 2, X, Y)
    halted.save(tmp_path / "run.keras")
    loaded = keras.saving.load_model(tmp_path / "run.keras")
    for model in (halted, loaded):
        fit_steps(model, 2, X, Y)
    assert_identical(halted.network.get_weights(), loaded.network.get_weights())
    assert_close(halted.network.get_weights(), whole.network.get_weights())


def test_a_seeded_layer_draws_anew_in_a_plain_model():
    network = keras.Sequential([keras.Input((4,)), keras_es.layers.NumPy(noisy_layer, 4)])
    noise = network.predict(np.zeros((16, 4)), batch_size=8, verbose=0)
    assert len(np.unique(noise)) == 16


def test_solves_counts_every_row_that_the_function_was_given():
    rows = []
    model = scored(NumPy(lambda y, p: rows.append(len(p)) or p[:, 0], probes=2))
    logs = model.fit(X, Y, epochs=2, validation_data=(X[:5], Y[:5]), verbose=0).history
    assert logs["solves"][1] == 3 * 16 and logs["val_solves"][1] == 5
    assert sum(logs["solves"] + logs["val_solves"]) == sum(rows)


def test_large_integer_labels_arrive_whole_or_are_refused():
    budgets, seen = 3_000_000_001 * np.arange(-8, 8), set()

    def note(labels, p):
        seen.update(labels["budget"].tolist())
        return p[:, 0]

    model, labels = scored(NumPy(note, probes=2)), {"budget": budgets}
    model.fit(X, labels, validation_data=(X, labels), verbose=0)
    assert seen == set(budgets.tolist())
    with pytest.raises(ValueError, match="integers beyond 32 bits"):
        scored(lambda y, p: p[:, 0]).fit(X, budgets, verbose=0)
    if BACKEND == "jax":
        with pytest.raises(ValueError, match="integers beyond 32 bits"):
            compiled(fitness=NumPy(note)).fit(X, np.tile(budgets[:, None], 3), verbose=0)


def test_an_offset_rounds_no_difference_away():
    def with_offset(offset):
        return NumPy(lambda y, p: offset - np.square(y - p.astype("float64")).sum(1))

    network, strategy = small_network(), OpenES(population_size=4, shaping=None)
    models = [scored(with_offset(one), strategy, network, run_eagerly=True) for one in (0, 1e9)]
    assert_close(*(numbers(model.estimate_gradient(X, Y, step=0)) for model in models), 0.01)
