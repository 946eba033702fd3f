"""The file of results. It has a line for each case, with the commit, the machine and the seeds."""

import hashlib
import json
import subprocess
from pathlib import Path
from typing import Any

import keras

from benchmarks import ROOT

Entry = dict[str, Any]


def package_commit() -> str:
    """The last commit that changed keras_es, with a hash of any changes made since."""

    def git(*arguments: str) -> bytes:
        return subprocess.check_output(["git", *arguments, "--", "keras_es"], cwd=ROOT)

    commit = git("log", "-1", "--format=%H").decode()[:7]
    if changes := git("diff", "HEAD"):
        return f"{commit}+{hashlib.sha256(changes).hexdigest()[:7]}"
    return commit


def read_entries(path: Path) -> dict[str, Entry]:
    return json.loads(path.read_text(encoding="utf-8")) if path.exists() else {}


def round_float(value: Any) -> Any:
    return float(f"{value:.5g}") if isinstance(value, float) else value


class Store:
    """An entry of another commit stays in the file until its case is measured anew."""

    def __init__(self, path: Path, commit: str) -> None:
        self._path = path
        self._commit = commit

    def measured(self) -> set[str]:
        """The names of the cases that have a result for this commit."""
        entries = read_entries(self._path)
        return {name for name, entry in entries.items() if entry["commit"] == self._commit}

    def add(self, name: str, entry: Entry) -> None:
        entries = read_entries(self._path)
        entries[name] = {"commit": self._commit, **keras.tree.map_structure(round_float, entry)}
        lines = [f"{json.dumps(key)}: {json.dumps(entries[key])}" for key in sorted(entries)]

        self._path.parent.mkdir(parents=True, exist_ok=True)
        draft = self._path.with_suffix(".part")
        draft.write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")
        draft.replace(self._path)
