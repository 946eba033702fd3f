"""The time of a step on the backend's device, against backprop's. Run nothing else meanwhile.

    python benchmarks/gpu.py [RUN ...]

It is meant for a GPU, and names the device that it ran on. Times are taken as in `speed.py`.
"""

import functools
from collections.abc import Callable, Iterator

import keras
import runs
from networks import cnn, mlp
from speed import fitting, medians

from keras_es.strategies import Layerwise, OpenES, PerExampleES

BATCH, STEPS = 128, 40
CHUNK_SIZES = (2, 16, 128)
NETWORKS: dict[str, Callable[[], keras.Model]] = {
    "mlp": mlp,
    "wide": lambda: mlp(1024, 1024),
    "cnn": cnn,
}


def compare(make_network: Callable[[], keras.Model]) -> Iterator[str]:
    strategies = {
        "backprop": None,
        "OpenES": OpenES(),
        "Layerwise": Layerwise(),
        "PerExampleES": PerExampleES(),
        **{f"chunk_size={size}": PerExampleES(chunk_size=size) for size in CHUNK_SIZES},
    }
    times = medians(*(fitting(make_network(), s, BATCH, STEPS) for s in strategies.values()))
    for name, time in zip(strategies, times, strict=True):
        yield f"{name}: {time:.2f} ms, {time / times[0]:.1f} x backprop"


if __name__ == "__main__":
    print(f"{keras.backend.backend()} on {keras.distribution.list_devices()[0]}")
    runs.main(__doc__, {name: functools.partial(compare, make) for name, make in NETWORKS.items()})
