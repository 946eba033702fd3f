"""Reads the table of texts that finetune.py trains on."""

import csv
import io
import math
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

SEPARATORS = "\t,;|"
MOST_NOTES = 100  # lines above the header
HELD_OUT = ("dev", "validation", "valid", "val", "test")
NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?")
NO_VALUE = re.compile(r"(#?n/a|nan|null|#.*[!?])$")  # as spreadsheets and exports write one


class Table(NamedTuple):
    texts: np.ndarray
    labels: np.ndarray | None  # as they are written, but in lower case
    splits: np.ndarray | None


class Header(NamedTuple):
    line: int  # counted from 0
    separator: str


def find_header(lines: list[str]) -> Header:
    """The first line that names the most of the known columns. Notes may stand above it."""
    found = {}
    for number, line in enumerate(lines[:MOST_NOTES]):
        for separator in SEPARATORS:
            cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
            names = {cell.strip().lower() for cell in cells}
            if "text" in names:
                found[Header(number, separator)] = len(names & {"text", "label", "split"})
    if not found:
        raise ValueError(
            f"One of its first {MOST_NOTES} lines must name the columns `text` and `label`, parted "
            "by tabs, commas or semicolons."
        )
    return max(found, key=found.__getitem__)


def read_table(path: Path) -> Table:
    lines = path.read_text("utf-8-sig").split("\n")
    header = find_header(lines)
    # The notes become empty lines, so that pandas's errors count lines as the file does.
    table = io.StringIO("\n" * header.line + "\n".join(lines[header.line :]))
    frame = pd.read_csv(
        table, sep=header.separator, engine="python", header=None, dtype=str, na_filter=False
    )
    cells = frame.fillna("").map(str.strip).to_numpy()
    names = [name.lower() for name in cells[0]]
    if names.count("text") != 1:
        raise ValueError(f"It must have one column `text`, but its columns are {names}.")
    filled = 1 + np.flatnonzero((cells[1:] != "").any(axis=1))
    columns = dict(zip(names, cells[filled].T, strict=True))
    if len(empty := filled[columns["text"] == ""]):
        row = header.line + empty[0] + 1
        raise ValueError(f"Row {row} has an empty `text`. Fill it in, or remove the row.")
    labels, splits = (
        np.char.lower(columns[name].astype(str)) if name in columns else None
        for name in ("label", "split")
    )
    return Table(columns["text"], labels, splits)


def split(table: Table) -> tuple[np.ndarray, np.ndarray]:
    """The rows to train on, and those to hold out: a tenth, if the file names none."""
    splits = np.full(len(table.texts), "train") if table.splits is None else table.splits
    if unknown := sorted(set(splits.tolist()) - {"train", *HELD_OUT}):
        raise ValueError(f"A `split` is 'train' or one of {HELD_OUT}, but some are {unknown}.")
    train = np.random.default_rng(0).permutation(np.flatnonzero(splits == "train"))
    if len(train) < 2:
        raise ValueError(f"Training needs at least two rows, and there are {len(train)}.")
    if name := next((name for name in HELD_OUT if name in splits), None):
        return train, np.flatnonzero(splits == name)
    held_out = math.ceil(len(train) / 10)
    return train[held_out:], train[:held_out]


def class_numbers(
    table: Table, train: np.ndarray, held_out: np.ndarray
) -> tuple[list[str], np.ndarray]:
    """The classes in order, and each row's place among them."""
    if table.labels is None:
        raise ValueError("This model learns labels, so the file needs a column `label`.")
    labels, used = table.labels, np.r_[train, held_out]
    if not labels[used].astype(bool).all():
        raise ValueError("Some rows have an empty `label`. Label them, or remove them.")
    numbers = np.array([float(label) if NUMBER.fullmatch(label) else np.nan for label in labels])
    are_numbers = bool(np.isfinite(numbers[used]).mean() >= 0.5)
    strays = (
        np.isnan(numbers) if are_numbers else np.array([*map(bool, map(NO_VALUE.match, labels))])
    )
    if strays[used].any():
        cause = "is no number, as the others are" if are_numbers else "stands for a missing value"
        raise ValueError(
            f"Some rows have a `label` that {cause}: "
            f"{sorted(set(labels[used][strays[used]].tolist()))}. Label them, or remove them."
        )
    if are_numbers:  # 1 and 1.0 are one class, and 10 comes after 9
        labels = numbers
    classes = np.unique(labels[train])
    if len(classes) < 2 or not np.isin(labels[held_out], classes).all():
        raise ValueError(
            f"The training rows need two classes or more, and all that the held-out rows have. "
            f"They have {classes.tolist()}, and those have {np.unique(labels[held_out]).tolist()}."
        )
    return classes.tolist(), np.searchsorted(classes, labels).astype("int32")
