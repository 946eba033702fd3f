"""The default, OpenES and what a user would do instead, on many small jobs of unlike kinds.

    python -m benchmarks.breadth DATA [JOB ...]

DATA is a folder with energy.npz and sp500.csv.gz. To choose a default, pass --validation.
"""

import argparse
import inspect
import json
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import keras
import numpy as np

from benchmarks.breadth import architectures, hard_layers, hard_scores
from benchmarks.breadth.job import Job

HIGHER, LOWER = 1, -1  # is better
METHODS = {"default": "auto", "OpenES": "open_es", "hybrid": "hybrid", "rival": None}
RIVAL_RATES = (1 / 3, 1, 3)  # times the job's. The best on the validation data is reported.
FILES = {"energy": "energy.npz", "sp500": "sp500.csv.gz"}  # by the name of a job's argument


class Entry(NamedTuple):
    make: Callable[..., Job]
    score: str
    sign: int
    rival: str


JOBS = {
    entry.make.__name__: entry
    for entry in [
        Entry(architectures.two_towers, "accuracy", HIGHER, "backprop"),
        Entry(architectures.siamese, "accuracy", HIGHER, "backprop"),
        Entry(architectures.lookup, "accuracy", HIGHER, "backprop"),
        Entry(architectures.u_net, "accuracy", HIGHER, "backprop"),
        Entry(architectures.gated_mixture, "squared error", LOWER, "backprop"),
        Entry(architectures.graph, "accuracy", HIGHER, "backprop"),
        Entry(architectures.tokens, "accuracy", HIGHER, "backprop"),
        Entry(architectures.convolutions, "accuracy", HIGHER, "backprop"),
        Entry(architectures.recurrent, "accuracy", HIGHER, "backprop"),
        Entry(hard_layers.ternary, "accuracy", HIGHER, "straight-through"),
        Entry(hard_layers.quantised_codes, "squared error", LOWER, "straight-through"),
        Entry(hard_layers.silent_spikes, "accuracy", HIGHER, "surrogate gradient"),
        Entry(hard_layers.noisy_chip, "accuracy", HIGHER, "straight-through"),
        Entry(hard_layers.inventory, "cost", LOWER, "straight-through"),
        Entry(hard_scores.infeasible, "amount shipped", HIGHER, "quantile loss"),
        Entry(hard_scores.huge_penalty, "amount shipped", HIGHER, "quantile loss"),
        Entry(hard_scores.unlike_units, "error", LOWER, "absolute error"),
        Entry(hard_scores.newsvendor, "cost", LOWER, "quantile loss"),
        Entry(hard_scores.ranker, "reciprocal rank", HIGHER, "cross-entropy"),
        Entry(hard_scores.rare_class, "F1", HIGHER, "cross-entropy"),
        Entry(hard_scores.right_class, "accuracy", HIGHER, "cross-entropy"),
        Entry(hard_scores.spelling, "edit distance", LOWER, "CTC"),
        Entry(hard_scores.battery, "profit", HIGHER, "least squares"),
        Entry(hard_scores.sharpe, "Sharpe ratio", HIGHER, "tanh relaxation"),
    ]
}


def measure(job: Job, sign: int, strategy: str | None, seed: int) -> dict[str, float]:
    """One method's scores on the validation and the test data, and the processor time of a run."""
    runs = []
    for factor in RIVAL_RATES if strategy is None else (1,):
        keras.backend.clear_session()
        keras.utils.set_random_seed(seed)
        start = time.process_time()
        network = job.train(strategy, factor * job.rate)
        run = {"seconds": time.process_time() - start}
        run["validation"] = job.evaluate(network, job.data.validation)
        run["test"] = job.evaluate(network, job.data.test)
        runs.append(run)
    return max(runs, key=lambda run: sign * run["validation"])


def format_cell(runs: list[dict[str, float]], split: str) -> str:
    scores = [run[split] for run in runs]
    seconds = np.median([run["seconds"] for run in runs])
    return f"{np.mean(scores):.3g} ({min(scores):.3g} to {max(scores):.3g}), {seconds:.0f} s"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.breadth",
        description=__doc__,
        formatter_class=argparse.RawTextHelpFormatter,
    )
    parser.add_argument("data", type=Path, help="the folder, as docs/results.md describes it")
    parser.add_argument("jobs", nargs="*", help=f"any of {', '.join(JOBS)}; by default, all")
    parser.add_argument(
        "--methods", nargs="+", choices=METHODS, default=["default", "OpenES", "rival"]
    )
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--validation", action="store_true", help="print those scores instead")
    parser.add_argument("--keep", type=Path, help="a folder of results that are not measured again")
    args = parser.parse_intermixed_args()
    if unknown := set(args.jobs) - set(JOBS):
        parser.error(f"unknown jobs {sorted(unknown)}; choose from {', '.join(JOBS)}")
    args.jobs = args.jobs or list(JOBS)
    for name in args.jobs:
        for path in files_of(name, args.data):
            if not path.exists():
                parser.error(f"the job {name} needs {path}. docs/results.md says where it is from.")
    return args


def files_of(name: str, folder: Path) -> list[Path]:
    return [folder / FILES[argument] for argument in inspect.signature(JOBS[name].make).parameters]


def run_once(name: str, method: str, seed: int, args: argparse.Namespace) -> dict[str, float]:
    """`measure`, unless the result has been kept."""
    kept = args.keep and args.keep / f"{name}.{method}.{seed}.json"
    if kept and kept.exists():
        return dict(json.loads(kept.read_text()))
    job = JOBS[name].make(*files_of(name, args.data))
    result = measure(job, JOBS[name].sign, METHODS[method], seed)
    if kept:
        args.keep.mkdir(parents=True, exist_ok=True)
        kept.write_text(json.dumps(result))
    return result


def main() -> None:
    args = parse_arguments()
    split = "validation" if args.validation else "test"
    print(f"| job | score | {' | '.join(args.methods)} | the rival is |")
    print("| --- " * (len(args.methods) + 3) + "|")
    for name in args.jobs:
        entry = JOBS[name]
        cells = [f"`{name}`", f"{entry.score} {'↑' if entry.sign == HIGHER else '↓'}"]
        for method in args.methods:
            runs = [run_once(name, method, seed, args) for seed in range(args.seeds)]
            cells.append(format_cell(runs, split))
        print(f"| {' | '.join(cells)} | {entry.rival} |", flush=True)


if __name__ == "__main__":
    main()
