"""Two comparisons that bench.py's long runs cannot make fairly. Run nothing else meanwhile.

python benchmarks/duels.py MNIST.npz CIFAR10.npz [RUN ...]
"""

import functools
import json
import math
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import bench
import keras
import networks
import numpy as np
import runs
from clock import Clock
from contenders import CONTENDERS, NETWORKS

_GOAL, _FIRST_TICKS, _LAST_TICKS = 0.98, 280, 9000
_EQUAL = {"population_size": 32, "batch": 128, "sigma": 0.01, "rate": 0.004}


def _run(
    contender: str, network: str, path: str, ticks: float, seed: int, **settings: Any
) -> Clock:
    keras.utils.set_random_seed(seed)
    made, clock = getattr(networks, network)(), functools.partial(Clock, ticks, (1.0,))
    return bench.trainer(contender)(made, networks.load(path), clock, seed, **settings)


def sprint(mnist: str, cifar10: str) -> Iterator[str]:
    """The shortest run that ends at 98% on `mlp`, with the settings of the benchmark's table."""
    recorded = json.loads((Path(__file__).parents[1] / "docs/bench.json").read_text())

    def needed(contender: str, seed: int) -> float:
        settings, ticks, ends = recorded[f"{contender}/mlp/0"]["settings"], _FIRST_TICKS, []
        while ticks < _LAST_TICKS:
            ends.append(_run(contender, "mlp", mnist, ticks, seed, **settings).curve[-1])
            if ends[-1][1] >= _GOAL:
                times, accuracies = np.transpose(ends[-2:])
                return float(np.interp(_GOAL, accuracies, times))
            ticks = round(ticks * math.sqrt(2))
        return math.inf

    pairs = []
    for seed in range(3):
        pairs.append((needed("layerwise", seed), needed("backprop", seed)))
        yield f"seed {seed}: Layerwise {pairs[-1][0]:.0f} ticks, backprop {pairs[-1][1]:.0f}"
    ours, theirs = map(statistics.median, zip(*pairs, strict=True))
    yield f"Layerwise's median is {ours / theirs:.2f} x backprop's"


def throughput(mnist: str, cifar10: str) -> Iterator[str]:
    """Steps in equal time, with the same population and batch, and noise of full rank."""

    def pace(contender: str, network: str, **settings: Any) -> float:
        path = mnist if NETWORKS[network] == "mnist" else cifar10
        clock = _run(contender, network, path, 400, 0, **_EQUAL, **settings)
        return clock.steps / clock.ticks

    for network in ("mlp", "cnn", "lenet"):
        ours = pace("open_es", network, strategy="OpenES")
        theirs = max(
            pace("evosax_open_es", network, algorithm="Open_ES", **way)
            for way in CONTENDERS["evosax_open_es"].ways
        )
        yield f"{network}: OpenES is {ours / theirs:.1f} x as fast as evosax"


if __name__ == "__main__":
    runs.main(__doc__, {"sprint": sprint, "throughput": throughput}, "mnist", "cifar10")
