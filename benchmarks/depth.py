"""`LocalHeads` and `Layerwise` on deep networks, beside backprop. Run nothing else meanwhile.

    python benchmarks/depth.py CIFAR10.npz [RUN ...]

Each method of an accuracy run trains for three minutes, not counting its first step.
"""

import functools
import time
from collections.abc import Callable, Iterator
from typing import Any

import bench  # noqa: F401  It turns oneDNN on.
import keras
import networks
import runs
import train_keras
from clock import Clock
from speed import fitting, medians, predicting, random_data

import keras_es

BATCH, SECONDS = 64, 180
# The best of the rates that were tried on held-out training images: backprop's, and ours.
RATES = {"convnet": (0.003, 0.01), "sign": (0.003, 0.01), "resnet20": (0.003, 0.01)}
STRAIGHT_THROUGH_WIDTH = 1.0


def accuracy(name: str, make: Callable[[bool], keras.Model], path: str) -> Iterator[str]:
    """`make` is told whether the network is for backprop."""
    make_clock = functools.partial(Clock, SECONDS, (1.0,), lambda steps: 1.0)
    for strategy, rate in zip((None, "LocalHeads"), RATES[name], strict=True):
        keras.utils.set_random_seed(0)
        settings: dict[str, Any] = {"batch": BATCH, "rate": rate, "strategy": strategy}
        network, data = make(strategy is None), networks.load(path)
        clock = train_keras.fit(network, data, make_clock, 0, **settings)
        yield (
            f"{strategy or 'backprop'}: {clock.curve[-1][1]:.2%} after {clock.steps} steps in "
            f"{clock.seconds:.0f} s; the first took {clock.wait:.1f} s"
        )


def step(path: str) -> Iterator[str]:
    for make in (networks.convnet, networks.resnet20):
        timers = (fitting(make(), strategy, BATCH, 12) for strategy in ("local_heads", None))
        ours, backprop, inference = medians(*timers, predicting(make(), BATCH, 12))
        yield (
            f"{make.__name__}: {ours:.0f} ms, which is {ours / backprop:.2f} of backprop's and "
            f"{ours / inference:.1f} times inference"
        )


def wait(path: str) -> Iterator[str]:
    def first_step(strategy: str | None) -> float:
        network = networks.resnet20()
        model = keras_es.ESModel(network, strategy) if strategy else network
        model.compile("adam", networks.cross_entropy())
        start = time.perf_counter()
        model.fit(*random_data(network, 32), verbose=0)
        return time.perf_counter() - start

    backprop = first_step(None)
    for strategy in ("layerwise", "local_heads"):
        ours = first_step(strategy)
        yield f"{strategy}: {ours:.1f} s, which is {ours / backprop:.1f} times backprop's"


def sign_convnet(for_backprop: bool) -> keras.Model:
    return networks.sign_convnet(STRAIGHT_THROUGH_WIDTH if for_backprop else None)


if __name__ == "__main__":
    makers = {
        "convnet": lambda _: networks.convnet(),
        "sign": sign_convnet,
        "resnet20": lambda _: networks.resnet20(),
    }
    trained = {name: functools.partial(accuracy, name, make) for name, make in makers.items()}
    runs.main(__doc__, {**trained, "step": step, "wait": wait}, "cifar10")
