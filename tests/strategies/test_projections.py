"""Which layers are credited for each example or token, and what that is worth."""

import keras
import numpy as np
import pytest
from keras import layers

from keras_es.strategies import Layerwise, OpenES, PerExampleES
from keras_es.strategies.per_example.sequences import orthonormalize
from tests import families
from tests.graph.test_families import TARGETS
from tests.helpers import (
    Descent,
    assert_agrees_with_autodiff,
    assert_close,
    autodiff,
    compiled,
    cosine,
    flat,
    numbers,
    prepare,
    sized,
    strategy_of,
)

PER_EXAMPLE, HELD = "per example", "per example, with the batch's statistics held"
NO_RULE = "per batch, since there is no rule for this kind of layer"
NO_MATRIX = "per batch, since it has no feedback matrix"


def prepared(network, x, y, strategy="auto", **options):
    model = compiled(network, strategy, **options)
    prepare(model, x, y)
    return model


def credits(model):
    lines = []
    model.summary(print_fn=lambda text, **_: lines.extend(text.splitlines()))
    return [line.split(", credited ")[1].split(";")[0] for line in lines if ", credited " in line]


@pytest.mark.parametrize(
    ("family", "wanted"),
    [
        (families.attention, [PER_EXAMPLE] * 7),
        (families.masked_rnn, [PER_EXAMPLE] * 4),
        (families.kinds_of_cell, [PER_EXAMPLE] * 2),
        (families.dense_inside_loops, [PER_EXAMPLE] * 2),
        (families.shared_layer_and_skip, [PER_EXAMPLE] * 3),
        (families.batch_norm_after_the_first, [PER_EXAMPLE] * 2),
        (
            families.normalisations,
            [HELD, NO_MATRIX, PER_EXAMPLE, NO_MATRIX, NO_MATRIX, NO_RULE, PER_EXAMPLE],
        ),
    ],
)
def test_the_summary_says_how_each_layer_is_credited(family, wanted):
    assert credits(prepared(*family(), TARGETS)) == wanted


@pytest.mark.parametrize(
    ("family", "reason"),
    [
        (families.tied_and_subclassed, "something else reads its weights too"),
        (families.rows_that_are_not_examples, "its output reaches the predictions of other"),
    ],
)
def test_a_layer_that_cannot_be_credited_apart_falls_back_with_the_reason(family, reason):
    assert f"per batch, since {reason}" in "\n".join(credits(prepared(*family(), TARGETS)))


def test_tokens_are_credited_apart_as_far_as_each_layer_reaches():
    network, x = families.causal_tokens()
    later = "per token, with those after it"
    assert credits(prepared(network, x, x)) == [later] * 4 + ["per token"] * 2


@pytest.mark.parametrize("make_strategy", [PerExampleES, Layerwise])
def test_the_mean_estimate_from_tokens_is_the_gradient(make_strategy):
    network, x = families.causal_tokens()
    strategy = sized(make_strategy, population_size=128, sigma=0.001)
    assert_agrees_with_autodiff(compiled(network, strategy), x, x[::-1] + 1)


def test_whitened_rows_are_those_of_a_qr_decomposition():
    rows = np.random.default_rng(0).normal(size=(1, 3, 5)).astype("float32") * [[[1], [1e3], [0.1]]]
    q, r = np.linalg.qr(rows[0].T)
    given = keras.ops.array(rows, "float32")
    found = numbers([orthonormalize(given, given)])
    assert_close(found, [(q * np.sign(np.diag(r))).T[None]])


def test_a_narrow_last_layer_gets_its_gradient_from_one_step():
    network, x = families.chain(families.floats(3), layers.Dense(200, "tanh"), layers.Dense(2))
    model = compiled(network, PerExampleES(population_size=16, sigma=0.01))
    found = numbers(model.estimate_gradient(x, TARGETS, step=0))
    assert_close(found[2:], autodiff(model, x, TARGETS)[2:], 0.02)


def test_a_layer_that_others_pass_by_is_not_probed_as_the_last():
    inputs = keras.Input((3,))
    x = layers.Dense(2)(inputs)
    model = prepared(keras.Model(inputs, x + layers.Dense(2)(x)), families.floats(3), TARGETS)
    assert strategy_of(model)._projections.last_layer is None


@pytest.mark.parametrize(
    ("make_strategy", "kind"), [(PerExampleES, layers.LSTM), (Layerwise, layers.GRU)]
)
def test_a_step_on_a_cell_is_much_nearer_to_backprops_than_that_of_open_es(make_strategy, kind):
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(32, 4, 60)).astype("float32"), np.ones((32, 8), "float32")
    network = families.chain(x, kind(8, dropout=1e-9))[0]
    options = {"optimizer": Descent(1e-4), "jit_compile": True}
    plain = compiled(network, OpenES(population_size=64, sigma=0.001, shaping=None), **options)
    wanted, before = autodiff(plain, x, y)[0], network.get_weights()[0]
    rival = cosine(numbers(plain.estimate_gradient(x, y, step=0))[0], wanted)
    compiled(network, sized(make_strategy, population_size=64), **options).train_on_batch(x, y)
    assert cosine(flat([before - network.get_weights()[0]]), flat([wanted])) > max(0.35, 3 * rival)


@pytest.mark.parametrize(
    ("strategy", "wanted"),
    [("auto", 32), (PerExampleES(), 32), (PerExampleES(population_size=128), 128)],
)
def test_convolutions_get_a_small_population_unless_one_is_given(strategy, wanted, tmp_path):
    body = layers.Conv1D(2, 2), layers.Flatten(), layers.Dense(2)
    network, x = families.chain(families.floats(3, 1), *body)
    model = prepared(network, x, TARGETS, strategy)
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert model.strategy.population_size == loaded.strategy.population_size == wanted
