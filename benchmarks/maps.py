"""The default beside backprop on CIFAR-10, in equal time. Run nothing else meanwhile.

    python benchmarks/maps.py CIFAR10.npz [RUN ...]

Both get the same optimizer, at the rate that suits backprop. The first step is not counted.
"""

import functools
from collections.abc import Callable, Iterator

import bench  # noqa: F401  It turns oneDNN on.
import keras
import networks
import runs
import train_keras
from clock import Clock
from depth import BATCH, sign_convnet

RATE, SEEDS = 0.003, range(3)


def accuracy(make: Callable[[bool], keras.Model], seconds: int, path: str) -> Iterator[str]:
    """`make` is told whether the network is for backprop."""
    make_clock = functools.partial(Clock, seconds, (1.0,), lambda steps: 1.0)
    for seed in SEEDS:
        for strategy in ("PerExampleES", None):
            keras.utils.set_random_seed(seed)
            network, data = make(strategy is None), networks.load(path)
            clock = train_keras.fit(
                network, data, make_clock, seed, batch=BATCH, rate=RATE, strategy=strategy
            )
            yield (
                f"seed {seed}, {strategy or 'backprop'}: {clock.curve[-1][1]:.2%} after "
                f"{clock.steps} steps; the first took {clock.wait:.1f} s"
            )


RUNS = {
    "lenet": functools.partial(accuracy, lambda _: networks.lenet(), 60),
    "convnet": functools.partial(accuracy, lambda _: networks.convnet(), 180),
    "sign": functools.partial(accuracy, sign_convnet, 180),
}

if __name__ == "__main__":
    runs.main(__doc__, RUNS, "cifar10")
