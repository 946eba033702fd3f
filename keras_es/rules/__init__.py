"""Private: one rule for each family of layers. A new family is a class, and a line here."""

from keras_es.rules.base import LayerRule
from keras_es.rules.cells import GRUCellRule, LSTMCellRule, SimpleRNNCellRule
from keras_es.rules.conv import DepthwiseConvRule, GroupedConvRule, PlainConvRule, SeparableConvRule
from keras_es.rules.dense import DenseRule, EinsumDenseRule, EmbeddingRule, MatrixEinsumRule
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
