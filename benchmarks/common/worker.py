"""The process of one case: `python -m benchmarks.common.worker CASE DATA_FOLDER OUT.json`."""

import json
import platform
import sys
from pathlib import Path
from typing import Any

import keras

from benchmarks import experiments
from benchmarks.common.device import device_name


def describe_machine() -> dict[str, Any]:
    backend = keras.backend.backend()
    return {
        "device": device_name(),
        "system": platform.system(),
        "keras": keras.__version__,
        backend: sys.modules[backend].__version__,
    }


def round_floats(value: Any) -> Any:
    return float(f"{value:.5g}") if isinstance(value, float) else value


def main(name: str, folder: str, out: str) -> None:
    experiment = experiments.load(name.split("/")[0])
    (case,) = [case for case in experiment.CASES if case.name == name]
    result = case.measure(case.seeds, *(Path(folder, file) for file in case.files))
    entry = {
        "machine": describe_machine(),
        "seeds": case.seeds,
        "result": keras.tree.map_structure(round_floats, result),
    }
    Path(out).write_text(json.dumps(entry), encoding="utf-8")


if __name__ == "__main__":
    main(*sys.argv[1:])
