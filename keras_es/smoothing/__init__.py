"""Gives a function without a derivative the gradient of its smoothed form, from mirrored noise.

`blocks.py` finds which outputs each input can change, `jacobian.py` probes the function in a step,
and `function.py` is the public `smoothed`. `strategies.Hybrid` applies the same to whole networks.
"""

from keras_es.smoothing.function import smoothed

__all__ = ["smoothed"]
