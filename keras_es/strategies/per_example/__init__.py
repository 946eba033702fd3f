"""The default strategy: whole-model candidates, with each example's score credited apart.

Start at `estimator.py`, whose `estimate` is one step from top to bottom. Each way in which a layer
gets its gradient is a `GradientMethod` (see `method.py`) in a file of its own:

    the layer                                 its method                in a wide network, also
    Dense on vectors, or an embedding         projection.py             feedback.py
    Dense on a sequence, or attention         sequences.py              feedback.py
    the cell of an RNN                        sequences.py              feedback.py, carry.py
    a convolution or a normalisation          per_batch.py              feedback.py
    a narrow last layer                       last_layer.py
    any other weight                          per_batch.py

`projection.py` has the formula of `PerExampleES`'s docstring. `projection_plan.py` settles the
middle column on the first batch, and a layer that fails its trials is credited per batch.
`feedback_plan.py` settles the right one, and how a layer's gradient is split between the two. Under
feedback, last layers of any kind and width are probed. `noise_sizes.py` gives each weight its
sigma, `population.py` chooses the number of candidates, and `pairs.py` runs them.
"""

from keras_es.strategies.per_example.strategy import PerExampleES

__all__ = ["PerExampleES"]
