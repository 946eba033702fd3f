"""On TensorFlow, one trace serves every shape of batch, and XLA comes once it is worth it."""

import keras
import numpy as np
import pytest
from keras import layers, ops

from keras_es.strategies import OpenES, PerExampleES
from tests.backends.test_compiling import Counting
from tests.helpers import (
    assert_close,
    assert_identical,
    compiled,
    fit_steps,
    regression_data,
    small_network,
    tensorflow_only,
)

pytestmark = tensorflow_only


def fitted_and_stepped(make, batches, data, **options):
    """Checks that `fit` traces nothing after its first step, and does what eager steps do."""
    sizes, counts, models = [], [], []
    for run_eagerly, noted in ((False, sizes), (True, [])):
        keras.utils.set_random_seed(0)
        models.append(
            compiled(
                make(Counting(noted)),
                optimizer="sgd",
                run_eagerly=run_eagerly,
                **options | {"jit_compile": False} if run_eagerly else options,
            )
        )
    note = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda *_, **__: counts.append(len(sizes))
    )
    models[0].fit(**data, shuffle=False, verbose=0, callbacks=[note])
    assert counts == [len(sizes)] * len(batches)
    for batch in batches:
        models[1].train_on_batch(*batch)
    assert_close(*(model.network.get_weights() for model in models))


def weighted_correlation(y, p, sample_weight):
    a, b = (sample_weight[:, None] * (v - ops.mean(v, 0)) for v in (y, p))
    return ops.sum(a * b) / ops.norm(ops.ravel(a)) / ops.norm(ops.ravel(b))


@pytest.mark.parametrize(
    "options", [{"jit_compile": True}, {"fitness": weighted_correlation, "loss": None}]
)
def test_a_short_batch_costs_no_trace_and_gives_the_unpadded_result(options):
    def make(last):
        return keras.Sequential(
            [
                keras.Input((4,)),
                layers.Dense(3, use_bias=False),
                layers.BatchNormalization(center=False),
                last,
            ]
        )

    x, y, weights = *regression_data(7), np.linspace(0.5, 2, 7, dtype="float32")
    batches = [(x[part], y[part], weights[part]) for part in (slice(4), slice(4, 7))]
    data = {"x": x, "y": y, "sample_weight": weights, "batch_size": 4}
    fitted_and_stepped(make, batches, data, strategy=PerExampleES(population_size=8), **options)


def test_nor_does_a_new_length_of_sequence():
    def make(last):
        body = layers.Embedding(9, 3), layers.GRU(2), layers.Dense(1), last
        return keras.Sequential([keras.Input((None,), dtype="int32"), *body])

    rng = np.random.default_rng(0)
    batches = [
        (rng.integers(9, size=(4, n), dtype="int32"), rng.random((4, 1), "float32"))
        for n in (2, 4, 3)
    ]
    fitted_and_stepped(
        make,
        batches,
        {"x": (batch for batch in batches)},
        strategy=PerExampleES(population_size=8),
        jit_compile=True,
    )


def test_a_layer_that_needs_the_batchs_size_still_gets_it():
    network = keras.Sequential(
        [layers.Dense(3), layers.Lambda(lambda x: x / x.shape[0], output_shape=(3,))]
    )
    model, batch = compiled(network, OpenES(population_size=2)), regression_data(4)
    assert np.isfinite(
        model.fit((batch for _ in range(3)), shuffle=False, verbose=0).history["loss"][0]
    )


def test_xla_comes_at_a_fixed_step_or_at_once_if_fit_plans_that_many(monkeypatch, tmp_path):
    monkeypatch.setattr("keras_es.sources.planning._STEPS_FOR_XLA", 3)
    data, used = regression_data(), []
    model = compiled(
        small_network(), OpenES(population_size=2), optimizer="sgd", jit_compile="auto"
    )
    for step in range(5):
        if step == 2:
            model.save(tmp_path / "early.keras")
        model.train_on_batch(*data)
        used.append(model.jit_compile)
    assert used == [False, False, False, True, True]
    resumed = keras.saving.load_model(tmp_path / "early.keras")
    for _ in range(3):
        fit_steps(resumed, 1, *data)
    assert_identical(resumed.network.get_weights(), model.network.get_weights())

    model = compiled(
        small_network(), OpenES(population_size=2), optimizer="sgd", jit_compile="auto"
    )
    note = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: used.append(model.jit_compile))
    model.fit(*data, epochs=3, verbose=0, callbacks=[note])
    assert used[5:] == [True] * 3
