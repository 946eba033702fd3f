import keras
import numpy as np
import pytest

import keras_es
from tests.helpers import assert_close, numbers, regression_data, small_network


def test_every_way_to_save_keeps_lora_over_integers_or_says_that_it_cannot(tmp_path):
    network = small_network()
    network.quantize(config=keras.quantizers.Int8QuantizationConfig(activation_quantizer=None))
    network.layers[-1].enable_lora(2)
    model = keras_es.ESModel(network)
    x = regression_data()[0]
    before = np.asarray(network(x))
    network.layers[-1].lora_kernel_b.assign(np.full((2, 3), 1e-3))
    for saved in (network, keras.Sequential([keras.Input((4,)), network])):
        keras.saving.save_model(saved, tmp_path / "network.keras")
        loaded = keras.saving.load_model(tmp_path / "network.keras")
        assert_close(numbers([loaded(x) - before]), numbers([network(x) - before]), 0.05)
    with pytest.warns(UserWarning, match="rounds the LoRA factors"):
        network.save_weights(tmp_path / "network.weights.h5")
    keras.saving.save_model(model, tmp_path / "run.keras")
    assert keras.saving.load_model(tmp_path / "run.keras").network.layers[-1].lora_enabled
