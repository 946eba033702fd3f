"""Keras's own callbacks. BackupAndRestore is with the tests of saving."""

import csv

import keras
import numpy as np
import pytest
from keras import callbacks

from keras_es.callbacks import FitnessThreshold
from keras_es.strategies import OpenES
from tests.helpers import (
    assert_close,
    assert_identical,
    compiled,
    numbers,
    regression_data,
)


def test_early_stopping_and_checkpoints_follow_val_fitness_with_no_mode(model, tmp_path):
    x, y = regression_data(32)
    seen = []
    # The network improves on x, and so gets worse at these other targets.
    history = model.fit(
        x,
        y,
        batch_size=16,
        epochs=20,
        validation_data=(x, -y),
        callbacks=[
            callbacks.LambdaCallback(on_epoch_end=lambda *_: seen.append(model.get_weights())),
            callbacks.ModelCheckpoint(tmp_path / "best.keras", "val_fitness", save_best_only=True),
            callbacks.EarlyStopping("val_fitness", patience=2, restore_best_weights=True),
            callbacks.CSVLogger(tmp_path / "log.csv"),
        ],
        verbose=0,
    ).history
    best = int(np.argmax(history["val_fitness"]))
    assert len(seen) == best + 3 < 20
    assert_identical(model.get_weights(), seen[best])
    assert_identical(keras.saving.load_model(tmp_path / "best.keras").get_weights(), seen[best])
    with open(tmp_path / "log.csv") as file:
        rows = list(csv.DictReader(file))
    for key in ("fitness", "val_fitness", "sigma", "evaluations", "population_best"):
        assert [float(row[key]) for row in rows] == pytest.approx(history[key])


def test_learning_rate_callbacks_reach_the_compiled_step(model):
    data = regression_data()
    seen = []
    watch = callbacks.LambdaCallback(
        on_epoch_end=lambda *_: seen.append(model.network.get_weights())
    )
    schedule = callbacks.LearningRateScheduler(lambda epoch, rate: [0.1, 0.0, 0.1][epoch])
    model.fit(*data, epochs=3, callbacks=[schedule, watch], verbose=0)
    assert_identical(seen[0], seen[1])
    assert (seen[1][0] != seen[2][0]).all()
    plateau = callbacks.ReduceLROnPlateau("loss", factor=0.5, patience=1, min_delta=1e9)
    history = model.fit(*data, epochs=4, callbacks=[plateau], verbose=0).history
    assert history["learning_rate"] == pytest.approx([0.1, 0.1, 0.05, 0.025])


def test_weights_that_a_callback_sets_are_taken_up(model):
    x, y = regression_data()
    zeros = [np.zeros_like(weight) for weight in model.network.get_weights()]
    reset = callbacks.LambdaCallback(on_epoch_begin=lambda *_: model.network.set_weights(zeros))
    history = model.fit(x, y, epochs=2, callbacks=[reset], verbose=0).history
    assert history["loss"] == pytest.approx([np.mean(y**2)] * 2)


def test_terminate_on_nan_stops_with_finite_weights(model):
    x, y = regression_data()
    with pytest.warns(RuntimeWarning, match="Skipped"):
        history = model.fit(x, y * np.nan, epochs=5, callbacks=[callbacks.TerminateOnNaN()])
    assert history.epoch == [0]
    assert all(np.isfinite(weight).all() for weight in model.network.get_weights())


def test_swap_ema_weights_validates_the_average(tmp_path):
    x, y = regression_data()
    optimizer = keras.optimizers.SGD(0.05, use_ema=True, ema_momentum=0.5)
    model = compiled(None, OpenES(population_size=4), optimizer=optimizer)
    raw = []
    watch = callbacks.LambdaCallback(
        on_train_batch_end=lambda batch, logs: raw.append(numbers(watch.model.trainable_variables))
    )
    options = {"callbacks": [watch, callbacks.SwapEMAWeights()], "verbose": 0}
    history = model.fit(x, y, batch_size=8, validation_data=(x, y), **options).history
    assert_close(model.network.get_weights(), [(a + b) / 2 for a, b in zip(*raw, strict=True)])
    assert history["val_loss"][0] == pytest.approx(model.evaluate(x, y, 8, 0), rel=1e-5)

    # A threshold leaves, and saves, whichever of the two it has scored.
    for monitor in ("loss", "val_loss"):
        stop = FitnessThreshold(1e9, monitor, filepath=tmp_path / "good.weights.h5")
        options["callbacks"] = [stop, callbacks.SwapEMAWeights()]
        (scored,) = model.fit(x, y, 8, 2, validation_data=(x, y), **options).history[monitor]
        assert model.evaluate(x, y, 8, 0) == pytest.approx(scored, rel=1e-5)
        model.load_weights(stop.filepath)
        assert model.evaluate(x, y, 8, 0) == pytest.approx(scored, rel=1e-5)


def test_gradient_accumulation_draws_new_noise_for_each_batch():
    data = regression_data()
    optimizer = keras.optimizers.SGD(1.0, gradient_accumulation_steps=2)
    model = compiled(None, OpenES(population_size=4), optimizer=optimizer)
    first, second = (numbers(model.estimate_gradient(*data, step=step)) for step in range(2))
    wanted = [
        w - (a + b) / 2 for w, a, b in zip(model.network.get_weights(), first, second, strict=True)
    ]
    model.fit(*data, epochs=2, shuffle=False, verbose=0)
    assert_close(model.network.get_weights(), wanted)


def test_tensorboard_records_our_logs(model, tmp_path):
    pytest.importorskip("tensorflow")
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    board = callbacks.TensorBoard(tmp_path, histogram_freq=1, write_graph=True)
    model.fit(*regression_data(), callbacks=[board], verbose=0)
    tags = EventAccumulator(str(tmp_path / "train")).Reload().Tags()["tensors"]
    assert {"epoch_loss", "epoch_sigma", "epoch_population_mean"} <= set(tags)
    assert any("kernel" in tag for tag in tags)
