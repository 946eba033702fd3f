"""The adapters for the second factor of LoRA. The first is an EinsumDense like any other."""

from keras_es.core.scales import Extent, root_mean_square
from keras_es.core.types import Tensor
from keras_es.network.adapters.einsum import EinsumDenseAdapter, MatrixEinsumAdapter
from keras_es.network.lora import SecondFactor


class SecondFactorAdapter(EinsumDenseAdapter):
    layer_types = (SecondFactor,)

    def extent(self, x: Tensor, z: Tensor, kernel: Tensor) -> Extent:
        """Its own output starts at zero, so its input has to tell the size of the base's."""
        size = root_mean_square(x)
        return Extent(size, size, size)


class MatrixSecondFactorAdapter(SecondFactorAdapter, MatrixEinsumAdapter):
    @classmethod
    def is_stock(cls, layer: SecondFactor) -> bool:
        """The heads of attention share one factor, and so are more rows than there are tokens."""
        return super().is_stock(layer) and not layer.has_heads
