"""The manual's scores over time. They bring their own data, so test_docs.py cannot judge them."""

import re

import keras
import numpy as np
import pytest

import keras_es
from tests.helpers import ROOT

pytestmark = pytest.mark.slow


def paste(marker):
    """Runs the one `py` block that has the marker, and returns its names."""
    page = (ROOT / "docs/objectives.md").read_text(encoding="utf-8")
    blocks = re.findall(r"^```py\n(.*?)^```", page, re.DOTALL | re.MULTILINE)
    (code,) = [block for block in blocks if marker in block]
    keras.utils.set_random_seed(0)
    names = {"keras": keras, "keras_es": keras_es, "np": np}
    exec(code, names)
    return names


def test_the_trader_gets_open_es_and_nears_the_sharpe_ratio_of_the_true_signal():
    names = paste("def sharpe_ratio")
    model, signals, returns = names["model"], names["signals"], names["returns"]

    def sharpe_ratio(outputs):
        positions = np.clip(np.round(outputs), -1, 1).ravel()
        profits = positions[1:] * returns[1:, 0] - 0.001 * np.abs(np.diff(positions))
        return profits.mean() / profits.std()

    reached = sharpe_ratio(np.asarray(names["trader"](signals)))
    assert isinstance(model.strategy, keras_es.strategies.OpenES)
    assert reached > 0.9 * sharpe_ratio(signals[:, 0])
    assert model.evaluate(signals, returns, verbose=0) == pytest.approx(reached, rel=1e-3)


def test_the_battery_earns_every_rise_in_price_from_a_perfect_forecast():
    names = paste("def battery_profit")
    prices = np.random.default_rng(0).uniform(size=(8, 24))
    rises = np.maximum(np.diff(prices, axis=1), 0).sum(1)
    np.testing.assert_allclose(names["battery_profit"](prices, prices), rises)
    assert names["forecaster"].output_shape == (None, 24)
