"""Private: one adapter for each family of layers. A new family is a file, and a line here."""

from keras_es.network.adapters import cells, conv, dense, einsum, embedding, lora, normalization
from keras_es.network.adapters.base import LayerAdapter

# The first that serves a layer is taken.
FAMILIES: tuple[type[LayerAdapter], ...] = (
    dense.DenseAdapter,
    lora.MatrixSecondFactorAdapter,
    lora.SecondFactorAdapter,
    einsum.MatrixEinsumAdapter,
    einsum.EinsumDenseAdapter,
    cells.SimpleRNNCellAdapter,
    cells.LSTMCellAdapter,
    cells.GRUCellAdapter,
    embedding.EmbeddingAdapter,
    conv.PlainConvAdapter,
    conv.GroupedConvAdapter,
    conv.DepthwiseConvAdapter,
    conv.SeparableConvAdapter,
    normalization.NormalizationAdapter,
    normalization.BatchNormalizationAdapter,
)
# Those under which the runs of the first release go on.
FIRST_FAMILIES = tuple(
    family
    for family in FAMILIES
    if not family.is_recurrent and family is not einsum.MatrixEinsumAdapter
)
