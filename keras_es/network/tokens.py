"""Which tokens' scores a layer's noise at one position can change."""

import enum
from collections.abc import Callable, Iterator

import keras
import numpy as np
from keras import ops

from keras_es.core.types import Tensor, Tree
from keras_es.network.rows import same_rows


class Reach(enum.Enum):
    ALL = "example"
    LATER = "token, with those after it"
    OWN = "token"

    def gains(self, by_token: Tensor) -> Tensor:
        """From (pairs, tokens, examples) to (pairs, examples), or (pairs, examples, positions)."""
        if self is Reach.ALL:
            return ops.sum(by_token, 1)
        if self is Reach.LATER:
            by_token = ops.flip(ops.cumsum(ops.flip(by_token, 1), 1), 1)
        return ops.swapaxes(by_token, 1, 2)

    def holds(self, predict: Callable[[np.ndarray], Tree], length: int) -> bool:
        """Whether `predict`, which nudges the chosen positions, leaves all other tokens alone."""

        def by_token(positions: np.ndarray) -> Tree:
            return keras.tree.map_structure(lambda v: ops.swapaxes(v, 0, 1), predict(positions))

        plain = by_token(np.zeros(length, bool))
        return all(same_rows(plain, by_token(some), ~some) for some in self._trials(length))

    def _trials(self, length: int) -> Iterator[np.ndarray]:
        places = np.arange(length)
        yield from (places >= start for start in {1, 2, length // 2 | 1} if start < length)
        if self is Reach.OWN:
            yield from (places == 0, places < length // 2, places % 2 == 0)
