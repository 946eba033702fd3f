"""What is particular to `Layerwise`. The families of layers are in tests/graph."""

import keras
import numpy as np
import pytest
from keras import layers, ops

import keras_es
from keras_es.backends import backend
from keras_es.rules import FAMILIES
from keras_es.rules.conv import ConvRule
from keras_es.strategies import Layerwise
from tests import families
from tests.helpers import (
    assert_agrees_with_autodiff,
    assert_close,
    assert_identical,
    autodiff,
    compiled,
    flat,
    numbers,
    prepare,
    regression_data,
    small_network,
    strategy_of,
    tensorflow_only,
)

TARGETS = np.random.default_rng(1).normal(1, 1, (families.COUNT, 2)).astype("float32")


def stages(network, x):
    """What `summary` says of each layer that has weights."""
    model, lines = compiled(network, "layerwise", run_eagerly=True), []
    prepare(model, x, TARGETS)
    model.summary(print_fn=lines.append)
    return model, [line.partition("): ")[2] for line in lines if line.startswith("  ")]


def first_dimensions(model, x):
    """How many numbers a probe searches in the first layer, for one example."""
    info = strategy_of(model).layers[0]
    return np.prod(info.followers.pooled(info.layer(ops.array(x))).shape[1:])


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (lambda: layers.Conv1D(2, 3, padding="causal", dilation_rate=2), (7, 2)),
        (lambda: layers.Conv1D(2, 1, strides=3, padding="same"), (8, 2)),
        (lambda: layers.Conv2D(3, (2, 3), strides=(2, 3), padding="same"), (5, 7, 2)),
        (lambda: layers.Conv2D(4, 2, dilation_rate=(1, 2), groups=2, padding="same"), (4, 5, 4)),
        (lambda: layers.Conv3D(2, 2, strides=2, use_bias=False), (3, 4, 5, 1)),
        (lambda: layers.DepthwiseConv2D(2, 2, "same", depth_multiplier=2), (5, 4, 3)),
        (lambda: layers.SeparableConv1D(3, 2, depth_multiplier=2, dilation_rate=2), (6, 2)),
        (lambda: layers.Dense(2), (2, 3, 4)),
        (lambda: layers.EinsumDense("...b,bcd->...cd", (2, 3), bias_axes="c"), (4, 5)),
        (lambda: layers.LayerNormalization(axis=(1, 2), center=False), (3, 4)),
        (lambda: layers.GroupNormalization(2), (3, 4)),
        (lambda: layers.BatchNormalization(axis=1, scale=False), (3, 4)),
    ],
)
def test_a_perturbation_equals_really_perturbed_weights(layer, shape):
    layer, x = layer(), ops.convert_to_tensor(families.floats(*shape))
    layer.build(x.shape)
    positions = {id(variable): index for index, variable in enumerate(layer.trainable_variables)}
    (rule,) = (family(layer, positions) for family in FAMILIES if family.serves(layer, positions))
    options = {"training": True} if isinstance(layer, layers.BatchNormalization) else {}
    weights, rng = numbers(layer.trainable_variables), np.random.default_rng(0)

    def change(moves):
        """Half the way between the plain layer's outputs with its weights moved up and down."""
        outputs = []
        for sign in (1, -1):
            moved = [w + sign * move for w, move in zip(weights, moves, strict=True)]
            outputs += numbers(layer.stateless_call(moved, statistics, x, **options)[:1])
        return (outputs[0] - outputs[1]) / 2

    statistics = numbers(layer.non_trainable_variables)
    if isinstance(layer, layers.BatchNormalization):
        rule = rule.with_statistics(ops.moments(x, (0, 2)))
    outputs = layer(x, **options)
    assert_close(numbers([rule.activate(rule.pre_activation(x, **options))]), numbers([outputs]))
    # The rule carries credit on the units back to the weights.
    credit = rng.normal(size=outputs.shape).astype("float32")
    slopes = flat(numbers(rule.weight_gradients(x, ops.array(credit))))
    moves = [[np.float32(rng.normal(size=w.shape)) for w in weights] for _ in range(len(x))]
    wanted = np.array([np.sum(credit * change(move)) for move in moves])
    assert_close([[slopes @ flat(move) for move in moves]], [wanted])
    if rule.is_probed_on_weights(10**6):  # each example moves as if the weights had its own noise
        noises = [np.zeros((len(x), *shape), "float32") for shape in rule.noise_shapes(x)]
        for stack, own in zip(rule.for_variables(noises), zip(*moves, strict=True), strict=True):
            stack[:] = np.reshape(own, stack.shape)
        wanted = np.stack([change(move)[row] for row, move in enumerate(moves)])
        assert_close(numbers([rule.example_response(x, list(map(ops.array, noises)))]), [wanted])


def test_a_perturbation_that_disagrees_falls_back_and_the_summary_shows_it(monkeypatch):
    real = ConvRule.example_response
    monkeypatch.setattr(ConvRule, "example_response", lambda *args: ops.flip(real(*args), 1))
    network, x = families.chain(
        families.floats(14, 2), layers.Conv1D(2, 2), layers.Flatten(), layers.Dense(2)
    )
    model, lines = stages(network, x)
    assert lines == [
        "in the whole-variable stage: it cannot be probed, since its probes do not act as its "
        "weights do",
        "stage 1, 2 probe(s) per example on its units; preconditioned",
    ]
    model.compile("adam", "mse")
    assert_agrees_with_autodiff(model, x, TARGETS)


@pytest.mark.parametrize(
    ("family", "fast"),
    [
        (families.attention, [True] * 7),
        (families.normalisations, [True, True, True, True, True, False, True]),
        (families.tied_and_subclassed, [False, False, True]),
        (families.rows_that_are_not_examples, [False, True]),
    ],
)
def test_which_layers_can_be_probed(family, fast):
    assert [line.startswith("stage") for line in stages(*family())[1]] == fast


def test_as_many_probes_as_units_give_the_exact_slope_of_a_quadratic():
    network, (x, y) = small_network(activation=None), regression_data()
    model = compiled(network, "layerwise")
    assert_close(numbers(model.estimate_gradient(x, y)), autodiff(model, x, y), tolerance=1e-4)


def test_a_step_on_sign_units_equals_central_differences_in_numpy():
    body = [layers.Dense(1, ops.sign), layers.Dense(3, trainable=False)]
    network, (x, y) = keras.Sequential([keras.Input((4,)), *body]), regression_data()
    kernel, _, head, _ = network.get_weights()
    z = x @ kernel
    step = 0.5 * min(z.std(), 1)
    plus, minus = (np.mean((np.sign(z + s) @ head - y) ** 2, 1) for s in (step, -step))
    credit = (plus - minus)[:, None] / (2 * step * len(x))
    estimate = compiled(network, Layerwise(sigma=0.5), run_eagerly=True).estimate_gradient(x, y)
    assert credit.any()
    assert_close(numbers(estimate), [x.T @ credit, credit.sum(0)])


def test_deep_networks_share_stages_and_what_flows_through_batch_norm_is_counted():
    inputs = keras.Input((4, 2))
    x = layers.Masking()(inputs)
    for _ in range(4):
        x = x + layers.BatchNormalization(center=False)(layers.Dense(2, "tanh")(x))
    network = keras.Model(inputs, layers.GlobalAveragePooling1D()(x))
    data = families.floats(4, 2)
    data[::2, -1] = 0
    model = compiled(network, Layerwise(probes=16, sigma=0.002))
    assert_agrees_with_autodiff(model, data, TARGETS)
    stages = strategy_of(model).stages
    assert [len(stage.layers) for stage in stages] == [1, 2, 1, 2, 1, 1]


def test_a_last_batch_of_another_size_is_traced_for_any_size():
    body = [layers.Dense(256, "tanh"), layers.Dense(3)]
    model = compiled(keras.Sequential([keras.Input((4,)), *body]), "layerwise")
    model.fit(*regression_data(170), batch_size=70, verbose=0)
    assert strategy_of(model).resamples
    assert model.optimizer.iterations.numpy() == 3


def test_probes_in_turn_give_the_estimate_of_probes_side_by_side(monkeypatch):
    network, x = families.batch_norm_after_the_first()
    monkeypatch.setattr(backend, "on_accelerator", lambda: False)

    def estimate():
        model = compiled(network, Layerwise(probes=2))
        gradients = numbers(model.estimate_gradient(x, TARGETS, step=0))
        return gradients, strategy_of(model)._is_deep

    side_by_side, was_deep = estimate()
    monkeypatch.setattr("keras_es.strategies.layerwise.estimator._MANY_LAYERS", 1)
    in_turn, is_deep = estimate()
    assert is_deep and not was_deep
    assert_close([flat(in_turn)], [flat(side_by_side)])


@pytest.mark.parametrize(
    "pool", [lambda: layers.MaxPool2D(), lambda: layers.GlobalMaxPool2D(keepdims=True)]
)
def test_only_the_winners_of_a_pooling_are_probed_and_their_credit_is_the_gradient(pool):
    body = [layers.Conv2D(2, 2), layers.Activation("tanh"), pool(), layers.Flatten()]
    network, x = families.chain(families.floats(6, 5, 3), *body, layers.Dense(2))
    model = compiled(network, Layerwise(sigma=0.01))
    assert_close(numbers(model.estimate_gradient(x, TARGETS)), autodiff(model, x, TARGETS), 0.01)
    assert first_dimensions(model, x) in (8, 2)  # of 40 units


@pytest.mark.parametrize(
    "after",
    [
        lambda z: layers.MaxPool1D()(z) + layers.AveragePooling1D(2)(z),  # a second reader
        lambda z: layers.MaxPool1D()(layers.Activation(ops.cos)(z)),  # it does not rise
    ],
)
def test_a_pooling_that_cannot_go_first_does_not(after):
    inputs = keras.Input((5, 2))
    outputs = layers.Dense(2)(layers.Flatten()(after(layers.Conv1D(2, 2)(inputs))))
    model, x = compiled(keras.Model(inputs, outputs), Layerwise(sigma=0.002)), families.floats(5, 2)
    assert_agrees_with_autodiff(model, x, TARGETS)
    assert first_dimensions(model, x) == 8


def test_probing_only_some_examples_keeps_the_estimate_unbiased_under_sample_weights():
    network = keras.Sequential([keras.Input((4,)), layers.Dense(40, "tanh"), layers.Dense(3)])
    model, (x, y) = compiled(network, Layerwise(probes=8)), regression_data(96)
    assert_agrees_with_autodiff(model, x, y, np.exp(x[:, 0]))
    assert strategy_of(model).resamples


def test_probes_share_dropout_masks_and_steps_do_not():
    inputs = keras.Input((4,))
    network = keras.Model(inputs, layers.Dropout(0.5)(0 * layers.Dense(4)(inputs) + inputs))
    model, x = compiled(network, "layerwise", optimizer="sgd"), regression_data()[0]
    before = network.get_weights()
    assert len({float(model.train_on_batch(x, x + 1)) for _ in range(3)}) == 3
    assert_identical(before, network.get_weights())


@tensorflow_only
def test_sequences_of_changing_length_train_in_one_trace():
    results = []
    for eager in (True, False):
        keras.utils.set_random_seed(0)
        body = [layers.Conv1D(2, 3, 2, "same"), layers.Dense(2), layers.GlobalAveragePooling1D()]
        network = keras.Sequential([keras.Input((None, 2)), *body])
        model = compiled(network, Layerwise(probes=2), optimizer="sgd", run_eagerly=eager)
        for length in (5, 6, 7):
            model.train_on_batch(families.floats(length, 2), TARGETS)
        results.append(network.get_weights())
    assert_close(*results)


def test_a_simulator_is_refused():
    with pytest.raises(ValueError, match=r"`Layerwise`.*simulator.*`OpenES`"):
        keras_es.ESModel(small_network(), "layerwise", fitness=keras_es.fitness.Gym("CartPole-v1"))


def test_probes_go_to_cheap_stages_with_many_weights():
    body = [layers.Conv2D(6, 5), layers.MaxPool2D(), layers.Conv2D(16, 5), layers.MaxPool2D()]
    body += [layers.Flatten(), layers.Dense(120, "tanh"), layers.Dense(10)]
    model = compiled(keras.Sequential([keras.Input((32, 32, 3)), *body]), Layerwise())
    x = np.random.default_rng(0).random((4, 32, 32, 3), "float32")
    prepare(model, ops.array(x), ops.zeros((4, 10)))
    first, second, wide, last = (stage.probes for stage in strategy_of(model).stages)
    assert first < second <= 32
    assert (wide, last) == (128, 16)  # as many as make them exact
