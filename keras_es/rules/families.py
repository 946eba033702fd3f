"""The table of rules. A new family of layers is a subclass of `LayerRule`, and a line here."""

import keras

from keras_es.rules.base import LayerRule
from keras_es.rules.cells import GRUCellRule, LSTMCellRule, SimpleRNNCellRule
from keras_es.rules.conv import DepthwiseConvRule, GroupedConvRule, PlainConvRule, SeparableConvRule
from keras_es.rules.dense import DenseRule, EinsumDenseRule, MatrixEinsumRule
from keras_es.rules.embedding import EmbeddingRule
from keras_es.rules.lora import MatrixSecondFactorRule, SecondFactorRule
from keras_es.rules.normalization import BatchNormalizationRule, NormalizationRule

# The first that serves a layer is taken.
FAMILIES: tuple[type[LayerRule], ...] = (
    DenseRule,
    MatrixSecondFactorRule,
    SecondFactorRule,
    MatrixEinsumRule,
    EinsumDenseRule,
    SimpleRNNCellRule,
    LSTMCellRule,
    GRUCellRule,
    EmbeddingRule,
    PlainConvRule,
    GroupedConvRule,
    DepthwiseConvRule,
    SeparableConvRule,
    NormalizationRule,
    BatchNormalizationRule,
)


def find_rule(layer: keras.Layer, positions: dict[int, int]) -> LayerRule | None:
    """The layer's rule, if a family serves it. `positions` is as for `LayerRule`."""
    for family in FAMILIES:
        if family.serves(layer, positions):
            return family(layer, positions)
    return None
