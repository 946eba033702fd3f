"""`Layerwise` on ResNet-20, through `fit()`. Run nothing else meanwhile.

python benchmarks/depth.py CIFAR10.npz
"""

import sys
import time

import bench  # noqa: F401  It turns oneDNN on.
import keras
import networks
import train_keras
from clock import Clock

BATCH, TICKS = 32, 15_000


def forward_seconds(network: keras.Model, batch: object) -> float:
    network.predict_on_batch(batch)
    start, calls = time.perf_counter(), 0
    while (spent := time.perf_counter() - start) < 2:
        network.predict_on_batch(batch)
        calls += 1
    return spent / calls


def main(path: str) -> None:
    keras.utils.set_random_seed(0)
    network, data = networks.resnet20(), networks.load(path)
    before = forward_seconds(network, data[0][0][:BATCH])
    clock = train_keras.fit(
        network, data, lambda: Clock(TICKS, (1.0,)), 0, batch=BATCH, rate=3e-3, strategy="Layerwise"
    )
    forward = (before + forward_seconds(network, data[0][0][:BATCH])) / 2
    print(
        f"test accuracy {clock.curve[-1][1]:.2%} after {clock.steps} steps in {clock.seconds:.0f} "
        f"s; the first took {clock.wait:.0f} s; a step is "
        f"{clock.seconds / clock.steps / forward:.1f} forward passes"
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
