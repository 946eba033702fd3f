"""Gets a swarm out of a local optimum.

Walkers that choose their own step sizes shrink them until they sit in the nearest optimum. Once the
elite's reward stands still, they leave it, each alone, with large steps that shrink again. Noise in
the reward hides such a standstill, so this seldom happens on minibatches.
"""

from typing import NamedTuple

import numpy as np
from keras import ops

from keras_es.core import trees
from keras_es.core.types import Tensor

# The elite stands still if, in this many steps, its reward varies by this share of its gain so far.
_STEPS, _STILL = 10, 0.003
_LENGTH = 8  # in clonings
# The multipliers at the start run from a large rate, to jump a barrier, to a large sigma, to smooth
# it away.
_FIRST_WALKER, _LAST_WALKER = (1.0, 10.0), (100.0, 1.0)


class Excursion(NamedTuple):
    left: Tensor  # clonings until the walkers return; 0 while they are at home
    wait: Tensor  # clonings until they may leave again
    pause: Tensor  # the last such wait. It doubles with each excursion that finds nothing.
    start: Tensor  # the elite's first reward
    steps: Tensor  # for which it has been watched
    least: Tensor  # its gain on the first reward, in those steps
    most: Tensor

    @classmethod
    def first(cls, reward: Tensor) -> "Excursion":
        zero = ops.zeros_like(reward)
        return cls(zero, zero, zero + 1, reward, zero, zero, zero)

    @property
    def is_away(self) -> Tensor:
        return self.left > 0

    def noting(self, reward: Tensor, remainder: Tensor, afresh: Tensor) -> "Excursion":
        gain = reward - self.start + remainder
        noted = self._replace(
            steps=self.steps + 1,
            least=ops.minimum(self.least, gain),
            most=ops.maximum(self.most, gain),
        )
        afresh = ops.logical_or(afresh, ops.logical_not(ops.isfinite(self.start)))
        return trees.select(afresh, Excursion.first(reward), noted)

    def after_cloning(self, related: Tensor) -> "Excursion":
        """At home. The walkers leave if they have come to rest in one basin."""
        is_known = self.steps >= _STEPS
        is_still = self.most - self.least <= _STILL * ops.abs(self.most)
        leaves = ops.all(ops.stack([related, is_known, is_still, self.wait <= 0]))
        left = _LENGTH * ops.cast(leaves, self.left.dtype)
        after = self._replace(left=left, wait=ops.maximum(self.wait - 1, 0.0))
        return trees.select(is_known, after._unseen(), after)

    def after_round(self, has_found: Tensor) -> "Excursion":
        """Away, where a cloning would have been. `has_found` counts only at the return."""
        pause = ops.where(self.left > 1, self.pause, ops.where(has_found, 1.0, 2 * self.pause))
        return self._replace(left=self.left - 1, wait=pause, pause=pause)._unseen()

    def sizes(self, own: Tensor, passed: Tensor) -> Tensor:
        """The walkers' multipliers, once this share of the time between two clonings has passed."""
        far = ops.array(np.geomspace(_FIRST_WALKER, _LAST_WALKER, own.shape[0]), own.dtype)
        power = ops.sqrt(ops.maximum(self.left - passed, 0.0) / _LENGTH)
        return own * ops.power(far / own, power)

    def _unseen(self) -> "Excursion":
        endless = ops.full_like(self.most, np.finfo("float32").max)
        return self._replace(steps=0 * self.steps, least=endless, most=-endless)
