"""`Hybrid`: what it finds, and its gradients beside backprop's and those worked out by hand."""

import keras
import numpy as np
import pytest
from keras import layers, ops
from scipy.special import softmax

import keras_es
from keras_es.fitness import BlackBox, Minimize, NumPy
from keras_es.strategies import Hybrid
from tests.helpers import (
    assert_close,
    assert_identical,
    assert_unbiased,
    autodiff,
    class_data,
    compiled,
    cosine,
    fit_steps,
    flat,
    mean_estimate,
    numbers,
    prepare,
    regression_data,
    small_network,
    summary_of,
    tensorflow_only,
)

LOGITS = keras.losses.SparseCategoricalCrossentropy(from_logits=True)


def winner(x):
    return ops.one_hot(ops.argmax(x, -1), x.shape[-1])


def hard_parts(model):
    return [line for line in summary_of(model).splitlines() if line.startswith("No derivative")]


def stack(*body):
    return keras.Sequential([keras.Input((4,)), *body])


class Ternary(layers.Dense):
    """Its scale gives the kernel a derivative, but one that cannot train it."""

    def call(self, x):
        size = ops.mean(ops.abs(self.kernel))
        return x @ (ops.clip(ops.round(self.kernel / size), -1, 1) * size) + self.bias


class Inline(keras.Model):
    def __init__(self, function, width=6):
        super().__init__(name="inline")
        self.function = function
        self.first = layers.Dense(width, name="first")
        self.second = layers.Dense(3, name="second")

    def call(self, x):
        return self.second(self.function(self.first(x)))


def weak_surrogate(x):
    soft = 0.01 * ops.tanh(x)
    return soft + ops.stop_gradient(ops.sign(x) - soft)


@ops.custom_gradient
def written_sign(x):
    return ops.sign(x), lambda upstream: 0.01 * upstream


def test_the_gradient_is_backprops_wherever_there_is_one():
    inputs = keras.Input((4,))
    x = layers.Dense(6, weak_surrogate, kernel_regularizer="l2", activity_regularizer="l1")(inputs)
    x = layers.Dense(6, written_sign)(layers.BatchNormalization()(x))
    x = layers.Dense(6, lambda z: ops.where(z > 0, z, 0.1 * z))(x)
    x = ops.sin(30 * layers.Dense(6)(x)) + ops.sign(ops.sum(inputs, 1, keepdims=True))
    x = layers.GRU(3)(layers.Reshape((3, 2))(x))
    model = compiled(keras.Model(inputs, x), "hybrid", loss="huber")
    batch = (*regression_data(), np.linspace(0, 1, 16, dtype="float32"))
    assert_close(numbers(model.estimate_gradient(*batch)), autodiff(model, *batch), 1e-4)
    assert not hard_parts(model)
    assert "The loss has a derivative" in summary_of(model)


@pytest.mark.parametrize("scale", [1.0, 0.01], ids=["active", "silent"])
def test_a_spike_between_two_layers_gets_its_central_difference(scale):
    x, y = regression_data()
    x *= scale
    network = Inline(lambda z: ops.cast(z > 1, z.dtype))
    model = compiled(network, "hybrid")
    estimate = numbers(model.estimate_gradient(x, y))

    first, bias, second, last_bias = network.get_weights()
    z = x @ first + bias
    upstream = 2 * ((z > 1) @ second + last_bias - y) / y.size @ second.T
    for size in 0.5 * z.std() * 2.0 ** np.arange(12):  # until a tenth of the units respond
        margin = size - 0.5 * z.std()
        above, below = np.clip([z + size, z - size], z.min() - margin, z.max() + margin) > 1
        if np.mean(above != below) >= 0.1:
            break
    gradient = upstream * (above != below) / (2 * size)
    assert_close(estimate[:2], [x.T @ gradient, gradient.sum(0)])
    assert hard_parts(model) == [
        "No derivative in inline, from the output of first to the input of second: one pair of "
        "probes moves each unit alone."
    ]


def test_noise_through_numpy_is_the_derivative_of_the_same_function_in_ops():
    mixing = np.random.default_rng(0).normal(size=(6, 6)).astype("float32")

    def mix(x):
        assert (x > 0).all()  # as a solver may ask of its costs
        return np.log(x) @ mixing

    def network(middle):
        keras.utils.set_random_seed(0)
        return stack(layers.Dense(6, "softplus"), middle, layers.Dense(3))

    batch = regression_data(64)
    model = compiled(network(keras_es.layers.NumPy(mix, (6,))), Hybrid(width=0.02))
    twin = compiled(network(layers.Lambda(lambda x: ops.log(x) @ mixing)), "hybrid")
    assert_close(numbers(model.estimate_gradient(*batch)), autodiff(twin, *batch), 0.05)
    assert "8 pairs of probes move blocks of 6 numbers" in hard_parts(model)[0]


def test_noise_on_a_layers_weights_follows_the_straight_through_gradient():
    x, y = regression_data(64)
    x = np.hstack([x, np.sin(3 * x), np.cos(3 * x), np.sin(7 * x)] * 2)
    layer = Ternary(30, name="ternary")
    model = compiled(keras.Sequential([keras.Input((32,)), layer]), "hybrid")
    y = np.tile(y, 10)
    kernel, bias = mean_estimate(model, x, y)
    errors = 2 * (ops.convert_to_numpy(layer(x)) - y) / y.size
    assert cosine(kernel, x.T @ errors) > 0.9
    assert_close([bias], [errors.sum(0)])
    (line,) = hard_parts(model)
    assert "from its weight 'kernel' to its output: 8 pairs of probes move blocks of 32" in line


class Spiking(layers.Layer):
    state_size = 8

    def __init__(self):
        super().__init__(name="cell")
        self.current = layers.Dense(8)

    def build(self, shape):
        self.current.build(shape)

    def call(self, x, states):
        volts = 0.5 * states[0] + self.current(x)
        spikes = ops.cast(volts > 0.5, volts.dtype)
        return spikes, [volts - ops.stop_gradient(spikes)]


def operations():
    inputs = keras.Input((4,))
    return keras.Model(inputs, layers.Dense(3)(winner(layers.Dense(6)(inputs))))


def lookup():
    choose = layers.Lambda(lambda z: ops.argmax(z, -1))
    return stack(layers.Dense(6), choose, layers.Embedding(6, 5), layers.Dense(3))


def spiking():
    return stack(layers.RepeatVector(3), layers.RNN(Spiking()), layers.Dense(3))


def bins():
    return stack(layers.Dense(6), layers.Discretization([0.0], dtype="float32"), layers.Dense(3))


@pytest.mark.parametrize("make_network", [operations, lookup, spiking, bins])
def test_the_layer_before_a_hard_part_learns(make_network):
    x, y = class_data(128)
    network = make_network()
    for weight in network.weights[2:]:  # so that only the first layer can learn
        weight.trainable = False
        weight.assign(3 * np.sign(weight.numpy()))
    model = compiled(network, "hybrid", optimizer=keras.optimizers.Adam(0.1), loss=LOGITS)
    before = model.test_on_batch(x, y)
    fit_steps(model, 40, x, y)
    assert hard_parts(model)
    assert model.test_on_batch(x, y) < 0.6 * before


def log_likelihood(y, logits):
    return -keras.losses.sparse_categorical_crossentropy(y, logits, from_logits=True)


def in_numpy(y, logits):
    return np.log(softmax(logits, 1)[np.arange(len(y)), y])


def of_the_batch(y, logits):
    return ops.mean(log_likelihood(y, logits))


@pytest.mark.parametrize("fitness", [log_likelihood, NumPy(in_numpy), of_the_batch])
def test_a_probed_score_has_the_gradient_of_the_same_loss(fitness):
    batch = class_data()
    network = small_network(kernel_regularizer="l2", activity_regularizer="l2")
    model = compiled(network, Hybrid(sigma=0.02), fitness=fitness, loss=None)
    wanted = autodiff(compiled(network, "hybrid", loss=LOGITS), *batch)
    assert_unbiased(lambda step: numbers(model.estimate_gradient(*batch, step=step)), wanted)
    assert "probes" in summary_of(model)


def test_a_loss_with_a_choice_in_it_is_probed_and_trains():
    def errors(y, logits):
        wrong = ops.not_equal(ops.argmax(logits, -1), ops.cast(ops.ravel(y), "int32"))
        return ops.cast(wrong, "float32") + 0.01 * ops.mean(ops.square(logits), -1)

    x, y = class_data(64)
    model = compiled(small_network(), "hybrid", optimizer=keras.optimizers.Adam(0.05), loss=errors)
    fit_steps(model, 40, x, y)
    assert "found by probes" in summary_of(model)
    assert np.mean(np.argmax(model(x), 1) == y) > 0.85


@pytest.mark.slow
@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16"])
def test_mixed_precision_keeps_a_tiny_gradient(policy):
    def updates(dtype):
        keras.utils.set_random_seed(0)
        network = stack(layers.Dense(8, ops.sign, dtype=dtype), layers.Dense(3, dtype=dtype))
        before = flat(network.get_weights())
        model = compiled(network, "hybrid", optimizer=keras.optimizers.SGD(1e4))
        x, y = regression_data(64)
        model.train_on_batch(x, y, np.full(64, 1e-6, "float32"))
        return flat(network.get_weights()) - before

    assert cosine(updates(policy), updates("float32")) > 0.98


@pytest.mark.slow
def test_a_swarm_with_sparsity_lora_and_frozen_layers_resumes_exactly(tmp_path):
    x, y = class_data(64)
    choose = layers.Activation(keras_es.smoothed(ops.round))
    body = [layers.Dense(8, winner, lora_rank=2), layers.Dropout(0.1), layers.Dense(3)]
    network = stack(layers.Dense(8), choose, *body)
    network.layers[0].bias.trainable = False
    frozen = numbers(network.non_trainable_weights)
    swarm = keras_es.Swarm(walkers=2, clone_every=2)
    options = {"swarm": swarm, "sparsity": keras_es.Sparsity(0.2)}
    model = compiled(network, "hybrid", loss=LOGITS, **options)
    start = flat(numbers(network.trainable_weights))
    fit_steps(model, 3, x, y)
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras", custom_objects={"winner": winner})
    for each in (model, loaded):
        fit_steps(each, 3, x, y)
    assert_identical(loaded.network.get_weights(), network.get_weights())
    assert_identical(numbers(network.non_trainable_weights), frozen)
    assert np.mean(flat(numbers(network.trainable_weights)) != start) > 0.8
    assert "`smoothed`" in summary_of(model)


@tensorflow_only
def test_an_operation_that_tensorflow_cannot_differentiate_is_a_hard_part():
    import tensorflow as tf

    def shift_hue(x):
        return tf.image.adjust_hue(x[:, None, None], 0.2)[:, 0, 0]

    network = stack(layers.Dense(3, "sigmoid"), layers.Lambda(shift_hue), layers.Dense(3))
    model = compiled(network, "hybrid", run_eagerly=True)
    assert all(part.any() for part in numbers(model.estimate_gradient(*regression_data())))
    assert len(hard_parts(model)) == 1


def test_a_weight_that_nothing_reaches_is_named_before_the_first_step():
    network = Inline(lambda z: ops.stop_gradient(ops.sign(z)))
    network.first.kernel_regularizer = keras.regularizers.L2()
    with pytest.raises(ValueError, match=r"untrained.*Received: .*first/kernel, .*first/bias$"):
        prepare(compiled(network, "hybrid"), *regression_data())


def test_what_cannot_work_is_refused_with_the_way_out():
    with pytest.raises(ValueError, match=r"simulator\. Use `strategy='auto'`"):
        keras_es.ESModel(small_network(), "hybrid", fitness=BlackBox(lambda policy: 0.0))
    recurrent = stack(layers.RepeatVector(2), layers.SimpleRNN(3))
    model = compiled(recurrent, "hybrid", fitness=Minimize("mae"), loss=None)
    with pytest.raises(ValueError, match=r"no known range\. Use `strategy='auto'`"):
        prepare(model, *regression_data())
    for name in ("width", "pairs"):
        with pytest.raises(ValueError, match=f"`{name}`"):
            Hybrid(**{name: 0})
