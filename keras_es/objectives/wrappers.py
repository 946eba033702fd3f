"""The public wrappers. They only hold what they are given; `resolve` reads them."""

import dataclasses
from collections.abc import Callable
from typing import Any


@dataclasses.dataclass(frozen=True)
class NumPy:
    """A fitness written in plain Python, such as a scikit-learn score.

    It is called on the host once for each candidate, so it is slower than one in `keras.ops`.

    Args:
        fn: A function `(y_true, y_pred)` of NumPy arrays. It returns one number for the batch, or
            one for each example; higher is better. If it has a parameter named `sample_weight`,
            it is given the batch's weights.
    """

    fn: Callable[..., Any]

    def __post_init__(self) -> None:
        if not callable(self.fn):
            raise TypeError(f"`fn` must be a function (y_true, y_pred). Received: fn={self.fn!r}")


@dataclasses.dataclass(frozen=True)
class Minimize:
    """Turns a score round, so that lower is better. The logs show its negative as `fitness`.

    Args:
        fitness: Anything that `fitness=` takes, or a Keras loss, an error metric, or its name.
    """

    fitness: Any
