"""Derivatives where they exist, and seeded noise across the parts that have none.

`estimator.py` is one step. On the first batch, `finder.py` looks for the hard parts in the layers'
own code, as `own_code.py` defines it, and `score.py` settles whether the score needs probes.
"""

from keras_es.strategies.hybrid.strategy import Hybrid

__all__ = ["Hybrid"]
