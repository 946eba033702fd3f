"""The process of one case: `python -m benchmarks.common.worker CASE DATA_FOLDER OUT.json`."""

import json
import sys
from pathlib import Path

from benchmarks import experiments
from benchmarks.common.device import describe_machine


def main(name: str, folder: str, out: str) -> None:
    experiment = experiments.load(name.split("/")[0])
    (case,) = [case for case in experiment.CASES if case.name == name]
    result = case.measure(case.seeds, *(Path(folder, file) for file in case.files))
    entry = {"machine": describe_machine(), "seeds": case.seeds, "result": result}
    Path(out).write_text(json.dumps(entry), encoding="utf-8")


if __name__ == "__main__":
    main(*sys.argv[1:])
