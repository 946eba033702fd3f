"""How much memory a step holds, reckoned from shapes alone, and how much of it a budget allows."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import keras
import numpy as np

from keras_es.core.candidates import NoiseSpec

# The weights and the optimizer's slots are held before and after a step, and so are two estimates.
_STATE_COPIES = _ESTIMATE_COPIES = 2


class Footprint(NamedTuple):
    """Counts of numbers, on one device."""

    state: int  # of one walker
    walkers: int  # the further states that a swarm keeps
    activations: int  # of one pass over the batch
    noise: int  # along one direction
    signs: int
    frozen: int = 0  # in bytes, since they may be quantised

    @property
    def direction(self) -> int:
        """Its noise, and the weights and passes of its candidates."""
        return self.noise + self.signs * (self.noise + self.activations)

    def size(self, directions: int) -> int:
        """In bytes, with this many directions or probes side by side."""
        numbers = self.state * (1 + self.walkers) + self.activations + directions * self.direction
        return self.frozen + numbers * np.dtype(keras.config.floatx()).itemsize

    def directions_within(self, budget: int) -> int:
        return (budget - self.size(0)) // (self.size(1) - self.size(0))

    def check(self, budget: int, directions: int) -> None:
        """Refuse a step that does not fit, naming the largest part that the user can lower."""
        if self.size(directions) <= budget:
            return
        parts = {
            "Lower the `batch_size`": (1 + self.signs) * self.activations,
            "Lower the swarm's `walkers` or `memory`": self.state * self.walkers,
            "Set `noise_rank` for wide Dense layers": (1 + self.signs) * self.noise,
            "Use a smaller network or an optimizer with fewer slots, such as SGD": self.state,
        }
        advice = max(parts, key=parts.__getitem__)
        if (fitting := self.directions_within(budget)) > 0:
            advice = f"Lower `chunk_size` to {fitting * self.signs}"
        raise ValueError(
            f"A step needs about {self.size(directions):,} bytes, which is more than "
            f"`memory_budget`. {advice}, or raise the budget. Received: memory_budget={budget:,}"
        )


def footprint(
    weights: list[keras.Variable],
    others: list[keras.Variable],
    activations: int,
    walkers: int,
    spec: NoiseSpec | None,
    perturbed: Sequence[int],
    factorable: frozenset[int],
    frozen: Sequence[keras.Variable] = (),
) -> Footprint:
    """`others` are the buffers and slots. `sampling` is how the `perturbed` weights get noise."""
    sizes = [math.prod(weight.shape) for weight in weights]
    state = sum(sizes) + sum(math.prod(variable.shape) for variable in others)
    rank = spec and spec.rank
    noise = sum(
        rank * sum(weights[index].shape) if rank and index in factorable else sizes[index]
        for index in perturbed
    )
    held = _STATE_COPIES * state + _ESTIMATE_COPIES * sum(sizes)
    fixed = sum(math.prod(v.shape) * np.dtype(v.dtype).itemsize for v in frozen)
    return Footprint(held, walkers, activations, noise, len(spec.signs) if spec else 1, fixed)
