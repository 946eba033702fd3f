"""The tap for convolutions. An example feels all of a kernel's noise, so nothing is projected."""

import math

import keras

from keras_es.core.types import Tensor
from keras_es.taps.tap import Tap, fan_in_norm


class ConvTap(Tap):
    layer_types = (keras.layers.Conv1D, keras.layers.Conv2D, keras.layers.Conv3D)

    def input_norm(self, x: Tensor) -> Tensor:
        return fan_in_norm(x, math.prod(self.variables[0].shape[:-1]))
