"""A NumPy function inside a network."""

import functools

import keras
import numpy as np
import pytest
from keras import layers, ops

import keras_es
from keras_es.layers import NumPy
from keras_es.strategies import OpenES, PerExampleES
from tests.helpers import (
    assert_close,
    assert_identical,
    compiled,
    every_evaluator,
    fit_steps,
    mean_estimate,
    regression_data,
    sized,
)


def around(layer):
    keras.utils.set_random_seed(0)
    return keras.Sequential([keras.Input((4,)), layers.Dense(5), layer, layers.Dense(3)])


@keras.saving.register_keras_serializable("tests")
def waves(x):
    return np.sin(x)


def unregistered(x):
    return np.sin(x)


@every_evaluator
def test_it_trains_as_the_same_function_in_ops_does_in_few_calls(make_strategy):
    calls, data = [], regression_data()
    ours, theirs = (
        compiled(around(layer), sized(make_strategy, population_size=16), jit_compile="auto")
        for layer in (NumPy(lambda x: calls.append(len(x)) or np.sin(x), 5), layers.Lambda(ops.sin))
    )
    for model in (ours, theirs):
        fit_steps(model, 2, *data)
    assert_close(ours.network.get_weights(), theirs.network.get_weights())
    calls.clear()
    fit_steps(ours, 1, *data)
    # `Layerwise` has a call for each side of the probes of the one stage before it.
    assert sorted(calls) == (
        [16, 16 * 16] if make_strategy in (OpenES, PerExampleES) else [16, 8 * 16, 8 * 16]
    )


def test_a_function_of_the_whole_batch_gets_one_batch_at_a_time():
    centred = NumPy(lambda x: x - x.mean(0), 5), layers.Lambda(lambda x: x - ops.mean(x, 0))
    models = (compiled(around(layer), OpenES(population_size=4, shaping=None)) for layer in centred)
    assert_close(*(mean_estimate(model, *regression_data(), steps=1) for model in models), 0.01)


def test_a_solver_with_several_inputs_after_a_convolution_learns_its_choices():
    calls = []

    def pick(given):
        calls.append(len(given["scores"]))
        return np.take_along_axis(given["items"], given["scores"].argmax(1)[:, None], 1)

    x = keras.Input((3,))
    scores = layers.Flatten()(
        layers.Conv1D(1, 1, kernel_initializer="ones")(layers.Reshape((3, 1))(x))
    )
    network = keras.Model(x, NumPy(pick, (1,))({"scores": scores, "items": x}))
    assert network.output_shape == (None, 1)
    rows = regression_data(32)[0][:, :3]
    model = compiled(
        network, OpenES(population_size=8, sigma=1.0), optimizer=keras.optimizers.Adam(0.2)
    )
    fit_steps(model, 20, rows, rows.min(1, keepdims=True))
    assert sorted(calls[-2:]) == [32, 8 * 32]
    np.testing.assert_array_equal(network.predict(rows, verbose=0)[:, 0], rows.min(1))


@pytest.mark.parametrize("fn", [lambda x: x[:, :2], lambda x: x[0], lambda x: None])
def test_another_shape_is_refused_by_name(fn):
    model = compiled(around(NumPy(fn, 5, name="solver")))
    with pytest.raises(ValueError, match=r"'solver' must return numbers of shape \(16, 5\)"):
        model.fit(*regression_data(), verbose=0)


def test_an_error_arrives_whole_and_leaves_the_last_finished_step():
    armed, data = [], regression_data()

    def fn(x):
        for error in armed:
            raise error
        return x

    model = compiled(
        around(NumPy(fn, 5, name="solver")), OpenES(population_size=4), optimizer="adamw"
    )
    fit_steps(model, 1, *data)
    before = model.network.get_weights()
    armed.append(KeyError(7))
    with pytest.raises(KeyError, match="layer 'solver' raised this") as caught:
        fit_steps(model, 1, *data)
    assert caught.value is armed[0]
    assert_identical(before, model.network.get_weights())


def test_a_file_names_the_function_and_holds_no_code(tmp_path):
    x, path = regression_data()[0], tmp_path / "network.keras"
    wanted = around(layers.Lambda(ops.sin))(x)
    for fn, known in ((waves, None), (unregistered, {"unregistered": unregistered})):
        around(NumPy(fn, 5)).save(path)
        assert_close([keras.saving.load_model(path, known)(x)], [np.asarray(wanted)])
    for fn in (unregistered, lambda x: np.sin(x)):
        compiled(around(NumPy(fn, 5, name="solver"))).save(path)
        loaded = keras.saving.load_model(path)
        with pytest.raises(ValueError, match=r"could not hold.*\.fn = "):
            loaded.network(x)
        loaded.get_layer("solver").fn = fn
        assert_close([loaded.predict(x, verbose=0)], [np.asarray(wanted)])


def scaling(factor):
    def scale(x):
        return factor * x

    return NumPy(scale, None, name=f"times_{factor}")


def test_closures_with_one_name_are_told_apart_in_a_clone_and_in_a_file(tmp_path):
    x, path = regression_data()[0], tmp_path / "network.keras"
    double, triple = scaling(2), scaling(3)
    inner = keras.Sequential([keras.Input((4,)), triple, NumPy(lambda x: x + 1, 4, name="next")])
    network = keras.Sequential([keras.Input((4,)), double, inner])
    assert_close([keras.models.clone_model(network)(x)], [6 * x + 1])
    network.save(path)
    known = {"scale": double.fn, "next": lambda x: x + 1}
    with pytest.raises(ValueError, match="same name"):
        keras.saving.load_model(path, known)(x)
    assert_close([keras.saving.load_model(path, known | {"times_3": triple.fn})(x)], [6 * x + 1])


@keras.saving.register_keras_serializable("tests")
def sort_and_sum(x):
    return np.sort(x, 1), x.sum(1, keepdims=True)


@pytest.mark.slow
def test_several_outputs_train_as_in_ops_and_are_saved(tmp_path):
    def make(layer):
        keras.utils.set_random_seed(0)
        x = keras.Input((4,))
        outputs = layers.Concatenate()(layer(layers.Dense(2)(x)))
        strategy = OpenES(population_size=4, shaping=None)
        return compiled(keras.Model(x, outputs), strategy, jit_compile="auto")

    ours = make(NumPy(sort_and_sum, [(2,), (1,)]))
    theirs = make(lambda z: [ops.sort(z, 1), ops.sum(z, 1, keepdims=True)])
    x, y = regression_data()
    assert_close(*(mean_estimate(model, x, y, steps=1) for model in (ours, theirs)), 0.01)
    ours.network.save(tmp_path / "network.keras")
    assert_close([keras.saving.load_model(tmp_path / "network.keras")(x)], [np.asarray(theirs(x))])


@pytest.mark.parametrize("shape", [(None, 2), (None, None, 2), None])
def test_a_side_of_none_is_the_inputs(shape):
    layer = NumPy(lambda x: np.cumsum(x, 1), shape)
    network = keras.Sequential([keras.Input((None, 2)), layer])
    assert network.output_shape == (None, None, 2)
    batches = [np.ones((2, length, 2), "float32") for length in (3, 4, 5)]
    for x in batches:
        np.testing.assert_array_equal(network.predict_on_batch(x), np.cumsum(x, 1))


def test_a_policy_with_any_callable_trains_and_is_copied():
    x = regression_data()[0]
    fitness = keras_es.fitness.BlackBox(lambda policy, seed: -np.square(policy(x)).mean())
    network = around(NumPy(functools.partial(np.maximum, 0), 5))
    model = compiled(
        network,
        OpenES(population_size=8),
        loss=None,
        fitness=fitness,
        jit_compile="auto",
        optimizer=keras.optimizers.Adam(0.03),
    )
    scores = model.fit(epochs=4, verbose=0).history["fitness"]
    assert scores[-1] > scores[0]
    assert_close([model.export_policy()(x)], [np.asarray(network(x))])


@pytest.mark.parametrize(("fn", "shape"), [(3, 5), (waves, [(3,), ("a",)]), (waves, 2.5)])
def test_a_bad_argument_is_named(fn, shape):
    with pytest.raises((TypeError, ValueError), match=r"`(fn|output_shape)`.*Received"):
        NumPy(fn, shape)
