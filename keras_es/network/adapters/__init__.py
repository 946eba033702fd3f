"""Private: one adapter for each family of layers. A new family is a file, and a line here."""

from keras_es.network.adapters import conv, dense, einsum, embedding, normalization
from keras_es.network.adapters.base import LayerAdapter

FAMILIES: tuple[type[LayerAdapter], ...] = (
    dense.DenseAdapter,
    einsum.EinsumDenseAdapter,
    embedding.EmbeddingAdapter,
    conv.PlainConvAdapter,
    conv.GroupedConvAdapter,
    conv.DepthwiseConvAdapter,
    conv.SeparableConvAdapter,
    normalization.NormalizationAdapter,
    normalization.BatchNormalizationAdapter,
)
