"""Gives each case a new process, so that none inherits another's backend, memory or caches."""

import concurrent.futures
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks import ROOT
from benchmarks.common.case import Case
from benchmarks.common.store import Entry, Store

DEFAULT_ENVIRONMENT = {"KERAS_BACKEND": "tensorflow", "TF_ENABLE_ONEDNN_OPTS": "0"}
ONE_THREAD = {"TF_NUM_INTRAOP_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"}
SIDE_BY_SIDE = 2


def measure(case: Case, folder: Path, hub_python: str) -> Entry:
    python = os.path.abspath(hub_python) if case.needs_hub else sys.executable
    environment = {**os.environ, **DEFAULT_ENVIRONMENT, **case.environment}
    if not case.is_timed:
        environment.update(ONE_THREAD)

    start = time.perf_counter()
    with tempfile.TemporaryDirectory() as scratch:
        out = Path(scratch, "entry.json")
        command = [python, "-m", "benchmarks.common.worker", case.name, folder.resolve(), out]
        subprocess.run(
            list(map(str, command)),
            cwd=ROOT,
            env=environment,
            capture_output=True,
            text=True,
            check=True,
        )
        entry: Entry = json.loads(out.read_text(encoding="utf-8"))
    print(f"{case.name}: measured in {time.perf_counter() - start:.0f} s", flush=True)
    return entry


def measure_all(cases: list[Case], folder: Path, store: Store, hub_python: str) -> list[str]:
    """Adds each result to the store as it comes. Returns the names of the cases that failed."""
    failed = []
    for is_timed, workers in ((False, SIDE_BY_SIDE), (True, 1)):
        group = [case for case in cases if case.is_timed == is_timed]
        pool = concurrent.futures.ThreadPoolExecutor(workers)
        names = {pool.submit(measure, case, folder, hub_python): case.name for case in group}
        try:
            for future in concurrent.futures.as_completed(names):
                try:
                    store.add(names[future], future.result())
                except subprocess.CalledProcessError as error:
                    print(f"{names[future]} failed:\n{error.stderr}", file=sys.stderr, flush=True)
                    failed.append(names[future])
        finally:
            pool.shutdown(cancel_futures=True)  # so that Ctrl-C starts no further case
    return failed
