"""Time to accuracy, for our strategies, their peers and backprop. Run nothing else meanwhile.

    python benchmarks/bench.py MNIST.npz CIFAR10.npz [NAME ...] [--quick]

A run is named `contender/network/seed`, and a NAME may hold wildcards, as in `layerwise/*/0`. Each
result is saved as it comes and is not measured again, so the same command resumes. Delete an entry
of the results file to measure it anew. The tables and the plot are written at the end.
"""

import argparse
import fnmatch
import importlib
import json
import os
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any

# TensorFlow leaves oneDNN off on many processors, where it makes convolutions over twice as fast.
os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")

import keras
import networks
from clock import CHECKPOINTS, Clock
from contenders import CONTENDERS, NETWORKS, Settings

_YARDSTICK_TICKS = 3750  # four epochs of backprop on `cnn`, within which it reaches 99%
_QUICK_T = 150  # ticks
_SEARCH_TICKS = 800


class Bench:
    def __init__(self, paths: dict[str, str], file: Path, quick: bool) -> None:
        self._paths, self._file, self._quick = paths, file, quick

    @property
    def results(self) -> dict[str, Any]:
        return json.loads(self._file.read_text()) if self._file.exists() else {}

    def run(self, contender: str, network: str, seed: int) -> dict[str, Any]:
        name = f"{contender}/{network}/{seed}"
        if name not in self.results:
            is_yardstick = (contender, network) == ("backprop", "cnn") and not self._quick
            ticks = _YARDSTICK_TICKS if is_yardstick else self.t()
            ticks = _SEARCH_TICKS / 2 if contender == "inference" else ticks
            settings, data = self.settings(contender, network), networks.load
            self._save(name, self.train(contender, network, seed, settings, data, ticks))
        return self.results[name]

    def t(self) -> float:
        """Three times the ticks that backprop needs for 99% on `cnn`: the median of its seeds."""
        if "T" not in self.results:
            ticks: float = _QUICK_T
            if not self._quick:
                curves = (self.run("backprop", "cnn", seed)["curve"] for seed in range(3))
                needed = (next((t for t, a in c if a >= 0.99), c[-1][0]) for c in curves)
                ticks = 3 * statistics.median(needed)
            self._save("T", {"ticks": ticks})
        return self.results["T"]["ticks"]

    def settings(self, contender: str, network: str) -> Settings:
        """The best that a short search on held-out training images finds."""
        if network in ("sign", "spiking") and not CONTENDERS[contender].tuned.get(network):
            network = "mlp"
        name, entry = f"search/{contender}/{network}", CONTENDERS[contender]
        first = entry.first | entry.tuned.get(network, {})
        if self._quick or not (entry.ways or entry.changes):
            return first | (entry.ways or [{}])[0]
        if name not in self.results:
            self._save(name, self._search(contender, network, first))
        return self.results[name]["best"]

    def train(
        self, contender: str, network: str, seed: int, settings: Settings, load: Any, ticks: float
    ) -> dict[str, Any]:
        checkpoints = CHECKPOINTS if load is networks.load and not self._quick else (0.5, 1.0)
        keras.utils.set_random_seed(seed)
        rest = {name: value for name, value in settings.items() if name != "width"}
        made = getattr(networks, network)(*[settings["width"]] if "width" in settings else [])
        data = load(self._paths[NETWORKS[network]])
        clock = trainer(contender)(made, data, lambda: Clock(ticks, checkpoints), seed, **rest)
        print(
            f"{contender}/{network}/{seed} {settings}: {clock.curve[-1][1]:.2%} after "
            f"{clock.steps} steps in {clock.seconds:.0f} s",
            flush=True,
        )
        return {"settings": settings, **clock.record()}

    def _search(self, contender: str, network: str, best: Settings) -> dict[str, Any]:
        entry, tried = CONTENDERS[contender], list[Any]()

        def trial(settings: Settings, ticks: float) -> dict[str, Any]:
            return self.train(contender, network, 0, settings, networks.held_out, ticks)

        def climb(first: Settings, rounds: list[list[Settings]], ticks: float) -> Settings:
            runs = [winner := trial(first, ticks)]
            for changes in rounds:
                changes = [change for change in changes if change.keys() <= first.keys()]
                while changes:
                    new = [trial(_changed(winner["settings"], c), ticks) for c in changes]
                    runs += new
                    winner = max(runs, key=lambda run: run["curve"][-1][1])
                    changes = [c for c, run in zip(changes, new, strict=True) if run is winner]
            tried.extend([run["settings"], run["curve"][-1][1]] for run in runs)
            return winner["settings"]

        if entry.ways:
            timed = [trial(best | way, _SEARCH_TICKS) for way in entry.ways]
            best = max(timed, key=lambda run: run["steps"] / run["ticks"])["settings"]
        if entry.changes:
            best = climb(best, entry.changes, _SEARCH_TICKS)
        if entry.slower:
            best = climb(best, [[entry.slower]], self.t() / 2)
        return {"best": best, "tried": tried}

    def _save(self, name: str, result: dict[str, Any]) -> None:
        entries = sorted((self.results | {name: result}).items())
        lines = ",\n".join(f"{json.dumps(key)}: {json.dumps(value)}" for key, value in entries)
        self._file.parent.mkdir(parents=True, exist_ok=True)
        self._file.with_suffix(".part").write_text(f"{{\n{lines}\n}}\n")
        self._file.with_suffix(".part").replace(self._file)


def trainer(contender: str) -> Callable[..., Clock]:
    """Imported only now, so that a peer's library is needed for its own runs alone."""
    module, function = CONTENDERS[contender].trainer.split(".")
    return getattr(importlib.import_module(module), function)


def _changed(settings: Settings, change: Settings) -> Settings:
    def new(name: str, value: Any) -> Any:
        old = settings.get(name)
        if isinstance(old, int):
            return max(round(old * value), 4)
        return round(old * value, 6) if isinstance(old, float) else value

    return settings | {name: new(name, value) for name, value in change.items()}


def main() -> None:
    import report

    parser = argparse.ArgumentParser(description="Time to accuracy, beside peers and backprop.")
    parser.add_argument("mnist", help="an .npz laid out as keras.datasets.mnist returns it")
    parser.add_argument("cifar10", help="the same for CIFAR-10")
    parser.add_argument("names", nargs="*", default=["*"], help="such as 'pygad/*' or '*/cnn/0'")
    parser.add_argument("--quick", action="store_true", help="seconds for each run, and no search")
    parser.add_argument("--out", type=Path, help="defaults to docs/, or runs/quick/ with --quick")
    args = parser.parse_intermixed_args()
    runs = [
        (contender, network, seed)
        for seed in range(1 if args.quick else 3)
        for contender, entry in CONTENDERS.items()
        for network in NETWORKS
        if seed < entry.seeds
        and any(fnmatch.fnmatch(f"{contender}/{network}/{seed}", name) for name in args.names)
    ]
    if not runs:
        parser.error(
            f"no run is named {args.names}. A name is contender/network/seed, from "
            f"{', '.join(CONTENDERS)} and {', '.join(NETWORKS)}."
        )
    for path in (args.mnist, args.cifar10):
        if not Path(path).is_file():
            parser.error(f"there is no file {path}. docs/results.md says how to make it.")
    out = args.out or Path(__file__).parents[1] / ("runs/quick" if args.quick else "docs")
    bench = Bench({"mnist": args.mnist, "cifar10": args.cifar10}, out / "bench.json", args.quick)
    for run in runs:
        bench.run(*run)
    bench.t()
    report.write(bench.results, out)


if __name__ == "__main__":
    main()
