"""`LocalHeads`, which scores each block of a network by a small head of its own.

- `strategy.py`: the public class.
- `estimator.py`: one step, from the heads' gradients to each layer's estimate.
- `logits.py`: the probes that find the loss's gradient for logits.
- `heads.py`: a head, and how it learns.
"""

from keras_es.strategies.local_heads.strategy import LocalHeads

__all__ = ["LocalHeads"]
