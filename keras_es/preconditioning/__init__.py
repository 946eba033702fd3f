"""Private: reshapes an estimate of the gradient so that the optimizer learns faster from it.

Users know this as the argument `decorrelate`.
"""

from keras_es.preconditioning.damping import (
    ROWS,
    LayerInputs,
    damp_main_directions,
    damped_inverse,
)
from keras_es.preconditioning.preconditioner import AVERAGED_SHARE, Preconditioner

__all__ = [
    "AVERAGED_SHARE",
    "ROWS",
    "LayerInputs",
    "Preconditioner",
    "damp_main_directions",
    "damped_inverse",
]
