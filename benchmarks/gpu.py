"""Checks and times every strategy on the GPU. Run nothing else meanwhile.

    python -m benchmarks.gpu [--cpu] [--out FILE] [--strategies NAME ...] [--networks NAME ...]

Its tables name the device, and times are taken as in `common/timing.py`. It exits with 1 if a check
fails, or if it finds no GPU and `--cpu` is not given.
"""

import argparse
import functools
import itertools
import os
import shutil
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")

import keras
import numpy as np

import keras_es
from benchmarks.common import networks
from benchmarks.common.device import device_name
from benchmarks.common.job import cross_entropy
from benchmarks.common.timing import fitting, medians, predicting, random_data
from keras_es.backends import backend

STRATEGIES = (
    *("per_example_es", "layerwise", "local_heads", "open_es", "pgpe", "snes", "sep_cma", "ars"),
    *("random_walk", "noisy_backprop", "hybrid"),
)
# Only the first three strategies suit convolutions.
NETWORKS = {"mlp": STRATEGIES, "batch_norm": STRATEGIES[:3], "resnet20": STRATEGIES[1:3]}
CHUNK_SIZES = (2, 8, 32, 128)
BATCH = 128
TOLERANCE = 0.05  # a GPU multiplies with fewer bits by default
SECONDS = 480  # after these, no further row is begun
Row = Sequence[str]


def why_no_gpu() -> str:
    name = keras.backend.backend()
    extra = "jax-cuda" if name == "jax" else "cuda"
    cause = f'Its GPU build may be missing: run `pip install ".[{extra}]"`.'
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        cause = "CUDA_VISIBLE_DEVICES hides all of them."
    elif not shutil.which("nvidia-smi"):
        cause = "This machine has no NVIDIA driver: `nvidia-smi` is missing."
    return f"{name} finds no GPU. {cause} To run on the CPU, use `make gpu ARGS=--cpu`."


def features(strategy: str) -> dict[str, Any]:
    return {"swarm": keras_es.Swarm(walkers=4)} if strategy == "random_walk" else {}


def three_steps(strategy: str) -> tuple[np.ndarray, set[str]]:
    """How they change a small network, and the kinds of device that then hold the model."""
    keras.utils.set_random_seed(0)
    network = networks.mlp(8, activation="tanh")
    model = keras_es.ESModel(network, strategy, seed=0, **features(strategy))
    model.compile(keras.optimizers.SGD(0.01), cross_entropy())
    before = network.get_weights()
    model.fit(*random_data(network, 48), batch_size=16, shuffle=False, verbose=0)
    changes = map(np.subtract, network.get_weights(), before)
    values = (variable.value for variable in network.weights + model.optimizer.variables)
    places = (str(getattr(value.device, "platform", value.device)).lower() for value in values)
    kinds = {"CPU" if "cpu" in place else "GPU" for place in places}
    return np.concatenate([change.ravel() for change in changes]), kinds


def check(strategy: str) -> Row:
    change, places = three_steps(strategy)
    with keras.device("cpu:0"):
        wanted = three_steps(strategy)[0]
    error = np.linalg.norm(change - wanted) / np.linalg.norm(wanted)
    passed = error <= TOLERANCE and places == {"GPU" if backend.on_accelerator() else "CPU"}
    return strategy, " and ".join(sorted(places)), f"{error:.1e}", "passed" if passed else "FAILED"


def steps() -> int:
    return 20 if backend.on_accelerator() else 3


@functools.cache
def yardsticks(name: str) -> list[Callable[[], float]]:
    make = getattr(networks, name)
    return [predicting(make(), BATCH, 4 * steps()), fitting(make(), None, BATCH, 2 * steps())]


def speed(name: str, strategy: Any, label: str) -> Row:
    timer = fitting(getattr(networks, name)(), strategy, BATCH, steps(), **features(strategy))
    ours, *others = medians(timer, *yardsticks(name))
    return name, label, f"{ours:.1f}", *(f"{ours / other:.1f}" for other in others)


def report(strategies: Sequence[str], names: Sequence[str]) -> Iterator[str]:
    deadline = time.monotonic() + SECONDS

    def table(title: str, header: Row, rows: list[Callable[[], Row]]) -> Iterator[str]:
        yield f"\n## {title}\n"
        begun = itertools.takewhile(lambda _: time.monotonic() < deadline, rows)
        count = -2
        for row in itertools.chain([header, ["---"] * len(header)], (row() for row in begun)):
            count += 1
            yield f"| {' | '.join(row)} |"
        if count < len(rows):
            yield f"\nThere was no time for the other {len(rows) - count} rows."

    yield f"# {device_name()}, with {keras.backend.backend()} and Keras {keras.__version__}"
    yield from table(
        "Placement, and agreement with the CPU",
        ("strategy", "variables on", "relative difference after three steps", "check"),
        [functools.partial(check, strategy) for strategy in strategies],
    )
    times = ("ms for a step", "over inference", "over backprop")
    if "per_example_es" in strategies:
        sized = {size: keras_es.strategies.PerExampleES(chunk_size=size) for size in CHUNK_SIZES}
        yield from table(
            "Chunk size of `PerExampleES`",
            ("network", "chunk size", *times),
            [functools.partial(speed, names[0], one, str(size)) for size, one in sized.items()],
        )
    yield from table(
        f"Speed with default settings, in batches of {BATCH}",
        ("network", "strategy", *times),
        [functools.partial(speed, n, s, s) for n in names for s in NETWORKS[n] if s in strategies],
    )


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Check and time every strategy on this device.")
    names = list(NETWORKS)[: None if backend.on_accelerator() else -1]
    parser.add_argument("--out", type=Path, default="runs/gpu.md", help="the file for the tables")
    parser.add_argument("--strategies", nargs="+", choices=STRATEGIES, default=STRATEGIES)
    parser.add_argument("--networks", nargs="+", choices=NETWORKS, default=names)
    parser.add_argument("--cpu", action="store_true", help="run on the CPU if there is no GPU")
    args, failed = parser.parse_args(argv), False
    if not (args.cpu or backend.on_accelerator()):
        sys.exit(why_no_gpu())
    args.out.parent.mkdir(parents=True, exist_ok=True)
    with args.out.open("w", encoding="utf-8") as file:
        for line in report(args.strategies, args.networks):
            failed |= "FAILED" in line
            for stream in (file, sys.stdout):
                print(line, file=stream, flush=True)
    if failed:
        sys.exit(f"A check failed. See {args.out}.")


if __name__ == "__main__":
    main()
