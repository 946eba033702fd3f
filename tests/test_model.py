import re

import keras
import numpy as np
import pytest
from keras import layers

import keras_es
from keras_es.strategies import OpenES, PerExampleES
from tests.helpers import (
    assert_close,
    assert_identical,
    class_data,
    compiled,
    numbers,
    prepare,
    regression_data,
    small_network,
    tensorflow_only,
)


def test_evaluating_and_predicting_match_the_plain_network():
    x, y = class_data(50)
    network = small_network(head="softmax", kernel_regularizer="l2")
    settings = {"loss": "sparse_categorical_crossentropy", "metrics": ["accuracy"]}
    network.compile(**settings)
    network.fit(x, y, verbose=0)
    predictions, scores = network.predict(x, verbose=0), network.evaluate(x, y, verbose=0)
    model = compiled(network, **settings)
    np.testing.assert_array_equal(model.predict(x, verbose=0), predictions)
    assert model.evaluate(x, y, verbose=0) == pytest.approx(scores)
    assert model.test_on_batch(x, y) == pytest.approx(scores)
    assert model.train_on_batch(x, y) == pytest.approx(scores)


def test_history_describes_the_unperturbed_network_over_uneven_batches(capsys):
    x, y = regression_data(50)
    model = compiled(optimizer=keras.optimizers.SGD(0.0), metrics=["mae"])
    history = model.fit(x, y, batch_size=16, epochs=2, validation_split=0.2).history
    errors = model.network.predict(x, verbose=0) - y
    assert history["loss"] == pytest.approx([np.mean(errors[:40] ** 2)] * 2, rel=1e-5)
    assert history["mae"] == pytest.approx([np.mean(np.abs(errors[:40]))] * 2, rel=1e-5)
    assert history["val_loss"] == pytest.approx([np.mean(errors[40:] ** 2)] * 2, rel=1e-5)
    assert history["evaluations"] == [40 * 128, 80 * 128]
    assert {name for name in history if name.startswith("val_")} == {"val_loss", "val_mae"}
    bar = capsys.readouterr().out
    assert all(text in bar for text in ("3/3", "loss: ", "val_mae: "))
    assert not any(name in bar for name in ("sigma", "evaluations", "population"))


@pytest.fixture(scope="module")
def fed_by_hand():
    """Three batches, and the weights after `train_on_batch` on each."""
    keras.utils.set_random_seed(0)
    model, (x, y) = compiled(optimizer="sgd"), regression_data(40)
    batches = [(x[i : i + 16], y[i : i + 16]) for i in range(0, 40, 16)]
    for batch in batches:
        model.train_on_batch(*batch)
    return batches, model.network.get_weights()


@pytest.mark.parametrize("feed", ["generator", "dataset", "several steps per execution"])
def test_every_way_to_feed_batches_trains_alike(feed, fed_by_hand):
    (x, y), (batches, wanted) = regression_data(40), fed_by_hand
    model = compiled(optimizer="sgd", steps_per_execution=2 if feed.startswith("several") else 1)
    if feed == "generator":
        model.fit((batch for batch in batches), steps_per_epoch=3, shuffle=False, verbose=0)
    elif feed == "dataset":
        dataset = pytest.importorskip("tensorflow").data.Dataset.from_tensor_slices((x, y))
        model.fit(dataset.batch(16), shuffle=False, verbose=0)
    else:
        model.fit(x, y, batch_size=16, shuffle=False, verbose=0)
    assert_close(model.network.get_weights(), wanted, tolerance=1e-4)


def test_other_dtypes_and_label_shapes_train_alike():
    x, y = class_data()
    results = []
    for data in ((x, y), (x.astype("float64"), y.astype("uint8")[:, None])):
        keras.utils.set_random_seed(0)
        model = compiled(small_network(head="softmax"), loss="sparse_categorical_crossentropy")
        results.append(numbers(model.estimate_gradient(*data)))
    assert_close(*results)


def test_the_network_is_called_a_bounded_number_of_times(monkeypatch):
    for method in ("set_weights", "predict", "predict_on_batch"):
        monkeypatch.setattr(keras.Model, method, lambda *_, m=method, **__: pytest.fail(m))
    calls = []

    class Counting(layers.Layer):
        def call(self, x):
            calls.append(1)
            return x

    model = compiled(keras.Sequential([small_network(), Counting()]), OpenES(population_size=200))
    data = regression_data(40)
    model.fit(*data, batch_size=16, verbose=0)
    traced = len(calls)
    model.fit(*data, batch_size=16, epochs=5, verbose=0)
    assert len(calls) == traced < 25


def test_estimate_gradient_is_fresh_or_repeatable_and_changes_nothing():
    data = regression_data()
    network = keras.Sequential([small_network(), layers.BatchNormalization(), layers.Dropout(0.2)])
    model = compiled(network, optimizer=keras.optimizers.SGD(1.0))
    first = numbers(model.estimate_gradient(*data))
    before = numbers(model.variables + model.optimizer.variables)
    assert [part.shape for part in first] == [v.shape for v in network.trainable_variables]
    assert (first[0] != numbers(model.estimate_gradient(*data))[0]).all()
    fixed = numbers(model.estimate_gradient(*data, step=0))
    assert_identical(fixed, numbers(model.estimate_gradient(*data, step=0)))
    assert_identical(before, numbers(model.variables + model.optimizer.variables))
    start = numbers(network.trainable_variables)
    model.train_on_batch(*data)
    moves = [a - b for a, b in zip(start, numbers(network.trainable_variables), strict=True)]
    assert_close(moves, fixed, tolerance=0.01)


def test_no_seed_follows_set_random_seed():
    def noise_seed(seed):
        keras.utils.set_random_seed(seed)
        return keras_es.ESModel(small_network()).get_weights()[0].tolist()

    assert noise_seed(1) == noise_seed(1) != noise_seed(2)


def test_evaluations_count_past_32_bits():
    model = compiled()
    model._run.progress.evaluations.assign(np.array([0, 2**32 - 24], "uint32"))
    logs = model.train_on_batch(*regression_data(), return_dict=True)
    assert model._run.progress.evaluations.numpy().tolist() == [1, 128 * 16 - 24]
    assert logs["evaluations"] == pytest.approx(2**32 + 2024)


def test_summary_says_how_each_layer_is_perturbed():
    network = keras.Sequential(
        [
            keras.Input((4, 1)),
            layers.Conv1D(2, 2, name="conv"),
            layers.Flatten(),
            layers.Dense(4, name="frozen", trainable=False),
            layers.Dense(3, name="head"),
        ]
    )
    model = compiled(network, PerExampleES(noise_rank=1))
    x, y = regression_data()
    prepare(model, x[..., None], y)
    lines = []
    model.summary(print_fn=lines.append)
    assert "Trainable params" in lines[0]
    assert lines[1].startswith("Strategy: PerExampleES(population_size=32")
    assert lines[-3:] == [
        "  conv (Conv1D): full-rank noise, credited per batch, since it has no feedback matrix",
        "  frozen (Dense): not trainable, so not perturbed",
        "  head (Dense): rank-1 noise, credited per example; preconditioned",
    ]
    model.compile("sgd", "mse")
    prepare(model, x[..., None], y)
    model.summary(print_fn=lines.append)
    assert lines[-1].endswith(
        "credited per example; not preconditioned, since its optimizer is SGD"
    )


@pytest.mark.parametrize(("name", "kind"), [("open_es", OpenES), ("Per_Example_ES", PerExampleES)])
def test_a_strategy_may_be_named(name, kind):
    assert keras_es.ESModel(small_network(), name).strategy == kind()


@pytest.mark.parametrize("strategy", ["cma", OpenES, None])
def test_an_unknown_strategy_is_refused(strategy):
    with pytest.raises(ValueError, match=r"Unknown `strategy`.*'open_es'"):
        keras_es.ESModel(small_network(), strategy)


def test_build_reaches_the_network():
    model = keras_es.ESModel(keras.Sequential([layers.Dense(3)]))
    assert not model.built
    model.build((None, 4))
    assert model.built
    assert model.network.count_params() == 15


def test_a_layer_is_not_a_network():
    with pytest.raises(TypeError, match="Sequential"):
        keras_es.ESModel(layers.Dense(1))


@pytest.mark.parametrize("method", ["fit", "train_on_batch", "estimate_gradient"])
def test_training_before_compile_is_refused(method):
    with pytest.raises(ValueError, match=f"`model.compile.*before `{method}`"):
        getattr(keras_es.ESModel(small_network()), method)(*regression_data())


def test_a_network_with_nothing_to_train_is_refused():
    network = small_network()
    network.trainable = False
    with pytest.raises(ValueError, match=r"no trainable weights.*`trainable = True`"):
        compiled(network).fit(*regression_data(), verbose=0)


def test_weights_from_before_fit_can_be_set_after_it():
    model = compiled(strategy=PerExampleES(population_size=4), run_eagerly=True)
    before = model.get_weights()
    model.train_on_batch(*regression_data())
    model.set_weights(before)
    for weight, wanted in zip(model.weights, before, strict=True):
        np.testing.assert_array_equal(weight.numpy(), wanted)


@pytest.mark.parametrize("strategy", ["per_example_es", "layerwise"])
def test_a_row_with_nan_is_reported_and_the_others_train(strategy):
    model, (x, y) = compiled(strategy=strategy), regression_data()
    x[3, 1], before = np.nan, model.network.get_weights()[0]
    with pytest.warns(RuntimeWarning, match="some examples scored NaN"):
        model.fit(x, y, verbose=0)
    assert np.all(np.abs(model.network.get_weights()[0] - before) > 0)


@pytest.mark.parametrize(
    ("make", "name"),
    [
        (OpenES, "population_size"),
        (OpenES, "noise_rank"),
        (keras_es.strategies.Layerwise, "probes"),
    ],
)
def test_an_absurd_size_is_refused_at_once(make, name):
    with pytest.raises(ValueError, match=f"`{name}`.*Received: {name}="):
        make(**{name: 10**12})


def test_the_wrapper_answers_for_its_network():
    network = small_network(name="hidden")
    model = keras_es.ESModel(network)
    assert (model.input_shape, model.output_shape) == ((None, 4), (None, 3))
    assert model.get_layer("hidden") is model.get_layer(index=0) is network.layers[0]
    assert model.count_params() == 5 * 5 + 6 * 3
    x = regression_data()[0]
    features = keras.Model(model.inputs, model.get_layer("hidden").output)
    assert_close(numbers([features([x])]), numbers([network.layers[0](x)]))


@tensorflow_only
def test_export_writes_the_trained_network(tmp_path):
    import tensorflow as tf

    model, (x, y) = compiled(), regression_data()
    model.fit(x, y, verbose=0)
    model.export(tmp_path, verbose=False)
    loaded = tf.saved_model.load(tmp_path)
    assert_close([loaded.serve(x)], [model.predict_on_batch(x)], 1e-5)


@pytest.mark.parametrize("verbose", [1, 2])
def test_the_terminal_shows_the_loss_the_fitness_and_the_metrics_alone(verbose, capsys):
    model = compiled(
        strategy=OpenES(population_size=2), fitness="accuracy", metrics=["mae"], run_eagerly=True
    )
    data, seen = regression_data(), []
    noting = keras.callbacks.LambdaCallback(on_epoch_end=lambda _, logs: seen.extend(logs))
    history = model.fit(*data, validation_data=data, callbacks=[noting], verbose=verbose).history
    shown = set(re.findall(r"(\w+): ", capsys.readouterr().out))
    assert shown == {prefix + key for prefix in ("", "val_") for key in ("loss", "fitness", "mae")}
    assert set(history) == set(seen) > shown | {"sigma", "evaluations", "population_mean"}


@pytest.mark.parametrize(
    ("loss", "cause"),
    [
        (lambda y, p: keras.ops.log(-1 - p**2), "even without noise"),
        (lambda y, p: keras.ops.where(p == 0, p, np.nan), "the noise made it NaN"),
    ],
)
def test_a_skipped_step_is_not_blamed_on_sound_data_or_the_rate(loss, cause):
    network = keras.Sequential([keras.Input((4,)), layers.Dense(3, kernel_initializer="zeros")])
    strategy = OpenES(population_size=4, sigma=0.1, distribution="gaussian")
    model = compiled(network, strategy, loss=loss, run_eagerly=True)
    with pytest.warns(RuntimeWarning, match=cause) as caught:
        model.train_on_batch(*regression_data())
    assert not any(word in str(caught[0].message) for word in ("inputs", "learning rate"))
