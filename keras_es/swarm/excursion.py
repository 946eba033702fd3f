"""Gets a blending swarm out of a local optimum.

Walkers that choose their own step sizes shrink them until they sit in the nearest optimum. Once the
elite's reward stands still, they leave it, each alone, with large steps that shrink again. Noise in
the reward hides such a standstill, so this seldom happens on minibatches.
"""

from typing import NamedTuple

import numpy as np
from keras import ops

from keras_es.core import Tensor, trees

# The elite stands still if, in this many steps, its reward varies by no more than this share of its
# improvement so far.
_WATCHED_STEPS = 10
_STILL_SHARE = 0.003
_LENGTH = 8  # of an excursion, in clonings
# The multipliers on (sigma, learning rate) with which the walkers leave. They run from a large
# rate, to jump a barrier, to a large sigma, to smooth it away.
_FIRST_WALKER = (1.0, 10.0)
_LAST_WALKER = (100.0, 1.0)


class Excursion(NamedTuple):
    """When the walkers leave and return. All are scalars, and the names are part of the format."""

    left: Tensor  # clonings until the walkers return; 0 while they are at home
    wait: Tensor  # clonings until they may leave again
    pause: Tensor  # the last such wait. It doubles with each excursion that finds nothing.
    start: Tensor  # the elite's first reward
    steps: Tensor  # for which the elite has been watched
    least: Tensor  # its least improvement on the first reward, in those steps
    most: Tensor  # its largest improvement, likewise

    @classmethod
    def start_from(cls, reward: Tensor) -> "Excursion":
        """The walkers are at home, and the elite has this first reward."""
        zero = ops.zeros_like(reward)
        return cls(
            left=zero, wait=zero, pause=zero + 1, start=reward, steps=zero, least=zero, most=zero
        )

    @property
    def is_away(self) -> Tensor:
        return self.left > 0

    def watch(self, reward: Tensor, remainder: Tensor, restarts: Tensor) -> "Excursion":
        """Notes the elite's reward in one step. If the swarm `restarts`, it is the first reward."""
        improvement = reward - self.start + remainder
        watched = self._replace(
            steps=self.steps + 1,
            least=ops.minimum(self.least, improvement),
            most=ops.maximum(self.most, improvement),
        )
        restarts = ops.logical_or(restarts, ops.logical_not(ops.isfinite(self.start)))
        return trees.select(restarts, Excursion.start_from(reward), watched)

    def leave_if_still(self, are_related: Tensor) -> "Excursion":
        """For a cloning at home. The walkers leave if they have come to rest in one basin."""
        is_watched_enough = self.steps >= _WATCHED_STEPS
        is_still = self.most - self.least <= _STILL_SHARE * ops.abs(self.most)
        leaves = ops.all(ops.stack([are_related, is_watched_enough, is_still, self.wait <= 0]))
        after = self._replace(
            left=_LENGTH * ops.cast(leaves, self.left.dtype), wait=ops.maximum(self.wait - 1, 0.0)
        )
        return trees.select(is_watched_enough, after._restart_watch(), after)

    def count_down(self, has_improved: Tensor) -> "Excursion":
        """For a cloning that is skipped while away. `has_improved` counts only at the return."""
        pause_at_return = ops.where(has_improved, 1.0, 2 * self.pause)
        pause = ops.where(self.left > 1, self.pause, pause_at_return)
        return self._replace(left=self.left - 1, wait=pause, pause=pause)._restart_watch()

    def raise_multipliers(self, at_home: Tensor, elapsed: Tensor) -> Tensor:
        """The multipliers for one step, as (walkers, 2). They shrink back to those `at_home`.

        `elapsed` is the share of the time between two clonings that has passed.
        """
        at_departure = np.geomspace(_FIRST_WALKER, _LAST_WALKER, at_home.shape[0])
        at_departure = ops.array(at_departure, at_home.dtype)
        remaining_share = ops.maximum(self.left - elapsed, 0.0) / _LENGTH
        return at_home * ops.power(at_departure / at_home, ops.sqrt(remaining_share))

    def _restart_watch(self) -> "Excursion":
        largest = ops.full_like(self.most, np.finfo("float32").max)
        return self._replace(steps=0 * self.steps, least=largest, most=-largest)
