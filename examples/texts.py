"""Reads the table of texts that finetune.py trains on."""

import math
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

HELD_OUT = ("dev", "validation", "valid", "val", "test")
NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?")
NO_VALUE = re.compile(r"(#?n/a|nan|null|#.*[!?])$")  # as spreadsheets and exports write one


class Table(NamedTuple):
    texts: np.ndarray
    labels: np.ndarray | None  # as they are written, but in lower case
    splits: np.ndarray | None


def read_table(path: Path) -> Table:
    options = {"dtype": str, "na_filter": False, "encoding": "utf-8-sig"}
    cells = pd.read_csv(path, sep=None, engine="python", header=None, **options)
    cells = cells.fillna("").map(str.strip).to_numpy()
    names, cells = [name.lower() for name in cells[0]], cells[1:][(cells[1:] != "").any(axis=1)]
    if names.count("text") != 1:
        raise ValueError(f"Its first line must name the columns `text` and `label`, not {names}.")
    columns = dict(zip(names, cells.T, strict=True))
    if len(empty := np.flatnonzero(columns["text"] == "")):
        raise ValueError(f"Row {empty[0] + 2} has an empty `text`. Fill it in, or remove the row.")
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
