"""Checks and times the strategies on the GPU, and runs the image examples. Run nothing else.

It writes tables, and beside them a JSON file, which gets each result as it comes. It exits with 1
if a check fails, or if it finds no GPU and `--cpu` is not given.
"""

import argparse
import functools
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")
# The examples have processes of their own, so this one must not take all of the GPU's memory.
os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import keras
import numpy as np

import keras_es
from benchmarks import ROOT
from benchmarks.common import data, networks
from benchmarks.common.case import Result
from benchmarks.common.device import describe_machine, device_name
from benchmarks.common.job import cross_entropy
from benchmarks.common.store import Store, package_commit
from benchmarks.common.tables import Results, markdown
from benchmarks.common.timing import Timer, fitting, medians, predicting, random_data
from keras_es.backends import backend

# The first five suit convolutions. "swarm" is the default strategy with the default swarm.
STRATEGIES = (
    *("per_example_es", "hybrid", "local_heads", "layerwise", "swarm"),
    *("open_es", "pgpe", "snes", "sep_cma", "ars", "random_walk", "noisy_backprop"),
)
NETWORKS = {"mlp": STRATEGIES, "batch_norm": STRATEGIES[:5], "resnet20": STRATEGIES[:3]}
CHUNK_SIZES = (2, 8, 32, 128)
EXAMPLES = (
    "mnist.py",
    "mnist.py --network sign",
    "mnist.py --network cnn",
    "cifar10.py",
    "cifar10.py --network deep",
    "cifar10.py --network deep --strategy auto",
)
BATCH = 128
SEED = 0
TOLERANCE = 0.05  # a GPU multiplies with fewer bits by default
Measure = Callable[[], Result]


def why_no_gpu() -> str:
    name = keras.backend.backend()
    extra = "jax-cuda" if name == "jax" else "cuda"
    cause = f'Its GPU build may be missing: run `pip install ".[{extra}]"`.'
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        cause = "CUDA_VISIBLE_DEVICES hides all of them."
    elif not shutil.which("nvidia-smi"):
        cause = "This machine has no NVIDIA driver: `nvidia-smi` is missing."
    return f"{name} finds no GPU. {cause} To run on the CPU, use `make gpu ARGS=--cpu`."


def model_arguments(strategy: Any) -> dict[str, Any]:
    if strategy == "swarm":
        return {"strategy": "auto", "swarm": keras_es.Swarm()}
    if strategy == "random_walk":
        return {"strategy": strategy, "swarm": keras_es.Swarm(walkers=4)}
    return {"strategy": strategy}


def three_steps(strategy: str) -> tuple[np.ndarray, set[str]]:
    """How they change a small network, and the kinds of device that then hold the model."""
    keras.utils.set_random_seed(SEED)
    network = networks.mlp(8, activation="tanh")
    model = keras_es.ESModel(network, seed=SEED, **model_arguments(strategy))
    model.compile(keras.optimizers.SGD(0.01), cross_entropy())
    before = network.get_weights()
    model.fit(*random_data(network, 48), batch_size=16, shuffle=False, verbose=0)
    changes = map(np.subtract, network.get_weights(), before)
    values = (variable.value for variable in network.weights + model.optimizer.variables)
    places = (str(getattr(value.device, "platform", value.device)).lower() for value in values)
    kinds = {"CPU" if "cpu" in place else "GPU" for place in places}
    return np.concatenate([change.ravel() for change in changes]), kinds


def check(strategy: str) -> Result:
    change, places = three_steps(strategy)
    with keras.device("cpu:0"):
        wanted = three_steps(strategy)[0]
    error = float(np.linalg.norm(change - wanted) / np.linalg.norm(wanted))
    is_placed = places == {"GPU" if backend.on_accelerator() else "CPU"}
    return {"places": sorted(places), "error": error, "passed": is_placed and error <= TOLERANCE}


def steps() -> int:
    return 50 if backend.on_accelerator() else 3


@functools.cache
def yardsticks(name: str) -> list[Timer]:
    make = getattr(networks, name)
    return [predicting(make(), BATCH, 4 * steps()), fitting(make(), None, BATCH, 2 * steps())]


def speed(name: str, strategy: Any) -> Result:
    """The milliseconds of a step, of a pass of inference, and of a step of backprop."""
    keras.utils.set_random_seed(SEED)
    network = getattr(networks, name)()
    timer = fitting(network, batch=BATCH, steps=steps(), **model_arguments(strategy))
    step, inference, backprop = medians(timer, *yardsticks(name))
    return {"step": step, "inference": inference, "backprop": backprop}


def run_example(example: str, folder: Path) -> Result:
    script, *options = example.split()
    file = folder / Path(script).with_suffix(".npz")
    start = time.perf_counter()
    with tempfile.TemporaryDirectory() as out:
        options += ["--data", str(file), "--seed", str(SEED), "--out", out]
        command = [sys.executable, str(ROOT / "examples" / script), *options]
        printed = subprocess.check_output(command, text=True)
    epochs = [int(seconds) for seconds in re.findall(r" - (\d+)s - ", printed)]
    accuracy = float(printed.rpartition("test accuracy:")[2])
    return {"test": 100 * accuracy, "epochs": epochs, "seconds": time.perf_counter() - start}


def list_cases(args: argparse.Namespace) -> Iterator[tuple[str, Measure]]:
    for strategy in args.strategies:
        yield f"check/{strategy}", functools.partial(check, strategy)
    for name in args.networks:
        for strategy in args.strategies:
            if strategy in NETWORKS[name]:
                yield f"speed/{name}/{strategy}", functools.partial(speed, name, strategy)
    if "per_example_es" in args.strategies:
        name = args.networks[0]
        for size in CHUNK_SIZES:
            sized = keras_es.strategies.PerExampleES(
                population_size=max(CHUNK_SIZES), chunk_size=size
            )
            yield f"chunks/{name}/{size}", functools.partial(speed, name, sized)
    if args.data:
        for example in EXAMPLES:
            yield f"examples/{example}", functools.partial(run_example, example, args.data)


def checks_table(results: Results) -> str:
    rows = []
    for strategy in STRATEGIES:
        if result := results.get(f"check/{strategy}"):
            places = " and ".join(result["places"])
            verdict = "passed" if result["passed"] else "FAILED"
            rows.append([f"`{strategy}`", places, f"{result['error']:.1e}", verdict])
    return markdown(["strategy", "variables on", "relative difference from the CPU", "check"], rows)


def times_table(part: str, label: str, variants: tuple[Any, ...], results: Results) -> str:
    rows = []
    for name in NETWORKS:
        for variant in variants:
            if result := results.get(f"{part}/{name}/{variant}"):
                step = result["step"]
                figures = [step, step / result["inference"], step / result["backprop"]]
                rows.append([f"`{name}`", f"`{variant}`", *(f"{one:.1f}" for one in figures)])
    return markdown(["network", label, "ms for a step", "over inference", "over backprop"], rows)


def examples_table(results: Results) -> str:
    rows = []
    for example in EXAMPLES:
        if result := results.get(f"examples/{example}"):
            epochs = result["epochs"]
            times = [f"{epochs[0]} s", f"{result['seconds']:.0f} s"]
            rows.append([f"`{example}`", f"{result['test']:.1f}", str(len(epochs)), *times])
    header = ["example", "test accuracy in %", "epochs", "the first epoch", "the whole program"]
    return markdown(header, rows)


TABLES: dict[str, Callable[[Results], str]] = {
    "gpu_checks": checks_table,
    "gpu_speed": functools.partial(times_table, "speed", "strategy", STRATEGIES),
    "gpu_chunks": functools.partial(times_table, "chunks", "chunk size", CHUNK_SIZES),
    "gpu_examples": examples_table,
}


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    names = list(NETWORKS)[: None if backend.on_accelerator() else -1]
    option = parser.add_argument
    option("--out", type=Path, default="runs/gpu.md", help="the file for the tables")
    option("--strategies", nargs="+", choices=STRATEGIES, default=STRATEGIES)
    option("--networks", nargs="+", choices=NETWORKS, default=names)
    option("--data", type=Path, help="a folder with mnist.npz and cifar10.npz, for the examples")
    option("--cpu", action="store_true", help="run on the CPU if there is no GPU")
    return parser.parse_args(argv)


def main(argv: list[str] | None = None) -> None:
    args = parse(argv)
    if not (args.cpu or backend.on_accelerator()):
        sys.exit(why_no_gpu())
    if args.data and (advice := data.describe_missing([data.MNIST, data.CIFAR10], args.data)):
        sys.exit(advice)

    store = Store(args.out.with_suffix(".json"), package_commit())
    results = {}
    for name, measure in list_cases(args):
        results[name] = measure()
        store.add(name, {"machine": describe_machine(), "seeds": [SEED], "result": results[name]})
        print(f"{name}: measured", flush=True)

    title = f"# {device_name()}, with {keras.backend.backend()} and Keras {keras.__version__}"
    page = "\n\n".join([title, *(table(results) for table in TABLES.values())])
    args.out.write_text(f"{page}\n", encoding="utf-8")
    print(page)
    if not all(result.get("passed", True) for result in results.values()):
        sys.exit(f"A check failed. See {args.out}.")


if __name__ == "__main__":
    main()
