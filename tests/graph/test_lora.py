import keras
import numpy as np
import pytest
from keras import layers, ops

import keras_es
from keras_es.core.compat import Scope
from keras_es.graph.network import PureNetwork
from keras_es.strategies import Layerwise, PerExampleES
from tests.families import chain, floats
from tests.helpers import (
    assert_agrees_with_autodiff,
    assert_close,
    assert_identical,
    compiled,
    fit_steps,
    numbers,
    summary_of,
)


def with_lora(network, mode=None, config=None):
    """On every layer that can have it, with a second factor that is no longer zero."""
    rng = np.random.default_rng(0)
    for layer in network._flatten_layers():
        if isinstance(layer, layers.Dense | layers.EinsumDense):
            if mode:
                layer.quantize(mode, config=config)
            layer.enable_lora(2, lora_alpha=3)
            layer.lora_kernel_b.assign(rng.normal(0, 0.3, layer.lora_kernel_b.shape))
    return network


def attention(dtype=None):
    inputs = keras.Input((3, 4))
    x = inputs + layers.MultiHeadAttention(2, 3, dtype=dtype)(inputs, inputs)
    return keras.Model(inputs, layers.Dense(2, "tanh", dtype=dtype)(layers.Flatten()(x)))


@pytest.mark.parametrize(
    ("mode", "dtype"), [(None, None), ("int8", None), ("int4", None), (None, "bfloat16")]
)
def test_the_factors_compute_what_the_layer_does(mode, dtype):
    network, x = with_lora(attention(dtype), mode), ops.convert_to_tensor(floats(3, 4))
    pure = PureNetwork(network)
    assert len(pure.factored) == 5
    with Scope():
        both = [ops.cast(y, "float32") for y in (pure.run(x, {}), network(x))]
    assert_close(numbers(both[:1]), numbers(both[1:]), 0.05 if dtype else 1e-4)


@pytest.mark.parametrize("strategy", [PerExampleES(sigma=0.02), Layerwise(sigma=0.02)], ids=repr)
def test_the_estimate_is_the_gradient_of_both_factors(strategy):
    model = compiled(with_lora(attention()), strategy)
    assert_agrees_with_autodiff(model, floats(3, 4), floats(2))
    lines = [line for line in summary_of(model).splitlines() if ".lora_a" in line]
    assert len(lines) == 5 and all("per example" in line for line in lines)


@pytest.mark.parametrize("mode", ["int8", "int4"])
def test_lora_learns_over_a_quantised_base_which_stays_as_it_is(mode, tmp_path):
    network, x = chain(floats(4), layers.Dense(8, "tanh"), layers.Dense(2))
    network.quantize(mode)
    for layer in network.layers:
        layer.enable_lora(2)
    base, y = numbers(network.non_trainable_weights), x[:, :2] * 0.5
    model = compiled(network, optimizer=keras.optimizers.Adam(0.02))
    before = np.mean((numbers([network(x)])[0] - y) ** 2)
    fit_steps(model, 80, x, y)
    assert np.mean((numbers([network(x)])[0] - y) ** 2) < before / 10
    assert_identical(numbers(network.non_trainable_weights), base)
    assert summary_of(model).count("credited per example") == 4

    model.save(tmp_path / "run.keras")
    loaded = keras.saving.load_model(tmp_path / "run.keras")
    assert_identical(loaded.get_weights(), model.get_weights())
    for kept in (network, loaded.network):
        kept.save(tmp_path / "network.keras")
        merged = keras.saving.load_model(tmp_path / "network.keras")
        assert_close(numbers([merged(x)]), numbers([network(x)]), 0.02)


@pytest.mark.parametrize("mode", ["int8", "int4"])
def test_a_saved_network_keeps_a_change_that_is_smaller_than_its_integers_spacing(mode, tmp_path):
    # The rounding of the activations would hide so small a change.
    exact = keras.quantizers.Int8QuantizationConfig(activation_quantizer=None)
    network, x = with_lora(attention(), mode, exact if mode == "int8" else None), floats(3, 4)
    model, outputs = compiled(network), []
    factors = [v for v in network.weights if v.name == "lora_kernel_b"]
    drawn = numbers(factors)
    for size in (0, 1e-3):
        for factor, value in zip(factors, drawn, strict=True):
            factor.assign(size * value)
        network.save(tmp_path / "network.keras")
        outputs.append(
            numbers([network(x), keras.saving.load_model(tmp_path / "network.keras")(x)])
        )
    wanted, got = np.subtract(*outputs)
    assert_close([got], [wanted], 0.1)
    model.save(tmp_path / "run.keras")
    assert_identical(
        keras.saving.load_model(tmp_path / "run.keras").get_weights(), model.get_weights()
    )


def test_a_quantised_network_without_lora_is_told_what_cannot_train():
    for use_bias, outcome in (
        (False, pytest.raises(ValueError)),
        (True, pytest.warns(UserWarning)),
    ):
        network, x = chain(floats(4), layers.Dense(2, use_bias=use_bias))
        network.quantize("int8")
        model = compiled(network, keras_es.strategies.OpenES(population_size=2), run_eagerly=True)
        with outcome as caught:
            model.train_on_batch(x, floats(2))
        assert "enable_lora" in str(caught[0].message if use_bias else caught.value)
