"""How much memory a step needs, and the refusal of one that exceeds the user's budget."""

from typing import NamedTuple

import keras
import numpy as np


class Footprint(NamedTuple):
    """How many numbers each part of a step holds, on one device."""

    state: int  # of one walker
    further_states: int  # how many more such states a swarm keeps
    activations: int  # of one pass over the batch
    noise: int  # along one direction
    signs: int  # how many candidates lie along one direction
    frozen_bytes: int = 0  # frozen weights are counted in bytes, since they may be quantised

    @property
    def per_direction(self) -> int:
        """The numbers in one direction's noise, and in the weights and passes of its candidates."""
        return self.noise + self.signs * (self.noise + self.activations)

    def count_bytes(self, directions: int) -> int:
        """The size of a step that has this many directions or probes side by side."""
        states = self.state * (1 + self.further_states)
        numbers = states + self.activations + directions * self.per_direction
        return self.frozen_bytes + numbers * np.dtype(keras.config.floatx()).itemsize

    def directions_within(self, budget: int) -> int:
        """How many directions fit side by side in `budget` bytes. It may be zero or negative."""
        fixed_bytes = self.count_bytes(0)
        bytes_per_direction = self.count_bytes(1) - fixed_bytes
        return (budget - fixed_bytes) // bytes_per_direction

    def check_budget(self, budget: int, directions: int) -> None:
        """Refuse a step that does not fit, naming the largest part that the user can lower."""
        needed = self.count_bytes(directions)
        if needed > budget:
            raise ValueError(
                f"A step needs about {needed:,} bytes, which is more than `memory_budget`. "
                f"{self._advise(budget)}, or raise the budget. Received: memory_budget={budget:,}"
            )

    def _advise(self, budget: int) -> str:
        fitting_directions = self.directions_within(budget)
        if fitting_directions > 0:
            return f"Lower `chunk_size` to {fitting_directions * self.signs}"
        numbers_by_advice = {
            "Lower the `batch_size`": (1 + self.signs) * self.activations,
            "Lower the swarm's `walkers` or `memory`": self.state * self.further_states,
            "Set `noise_rank` for wide Dense layers": (1 + self.signs) * self.noise,
            "Use a smaller network or an optimizer with fewer slots, such as SGD": self.state,
        }
        return max(numbers_by_advice, key=lambda advice: numbers_by_advice[advice])
