"""The default strategy: whole-model candidates, with each example's score credited apart.

Start at `estimator.py`, whose `estimate` is one step from top to bottom. A layer gets its gradient
by one or two of these methods, each a `GradientMethod` (see `method.py`) in a file of its own:

    projection.py     a Dense layer or an embedding: the formula in `PerExampleES`'s docstring
    sequences.py      a layer that an example meets at many positions, as in an RNN or attention
    last_layer.py     the last layer, by probes of its own units
    feedback.py       a convolution, or a layer too wide for one step's candidates
    per_batch.py      every other weight, as under `OpenES`

Which layer gets which is settled on the first batch, by `projection_plan.py` and
`feedback_plan.py`. `noise_sizes.py` gives each weight its sigma, and `pairs.py` runs candidates.
"""

from keras_es.strategies.per_example.strategy import PerExampleES

__all__ = ["PerExampleES"]
