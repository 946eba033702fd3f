"""Shares a step's work among the devices of one machine."""

import dataclasses
import functools
from collections.abc import Callable

from keras_es.core.aliases import Tree


def _run_on_default_device(device_index: int, function: Callable[[], Tree]) -> Tree:
    return function()


@dataclasses.dataclass(frozen=True)
class Devices:
    """The devices that a step may use.

    Attributes:
        count: The number of devices.
        run: `run(device_index, function)` returns `function()`, computed on that device.
    """

    count: int = 1
    run: Callable[[int, Callable[[], Tree]], Tree] = _run_on_default_device

    def deal(self, size: int, function: Callable[[range], Tree], first: int = 0) -> list[Tree]:
        """Cut `range(size)` into one range for each device, and call `function` on each there.

        The first range goes to the device of index `first`. The results are in the ranges' order.
        """
        range_count = min(size, self.count)
        results = []
        for index in range(range_count):
            start = size * index // range_count
            stop = size * (index + 1) // range_count
            device_index = (first + index) % self.count
            results.append(self.run(device_index, functools.partial(function, range(start, stop))))
        return results
