"""Private: blocks of layers, and the way that a gradient takes back through one.

A block is a layer with a kernel, and the normalisations, activations, pooling and sums that follow
it. A gradient passes back through those without a derivative, and never through a kernel.
"""

from keras_es.graph.blocks.activations import (
    SAMPLE_EXAMPLES,
    Elementwise,
    central_difference,
    choose_probe_width,
    find_probe_width,
)
from keras_es.graph.blocks.backward import Blocks, Edge, Learner, Place
from keras_es.graph.blocks.finder import BlockFinder, NoBlocks, find_normalizations

__all__ = [
    "SAMPLE_EXAMPLES",
    "BlockFinder",
    "Blocks",
    "Edge",
    "Elementwise",
    "Learner",
    "NoBlocks",
    "Place",
    "central_difference",
    "choose_probe_width",
    "find_normalizations",
    "find_probe_width",
]
