"""The variables that hold, between steps, whatever strategies and steppers keep.

They are weights of the model, so callbacks that copy or restore its weights cover them. Those that
a run can do without are not, just as an optimizer's slots are not.
"""

import itertools
import warnings
from collections.abc import Mapping

import keras
import numpy as np
from keras import ops

from keras_es.core.types import Tree

# A run can do without these, and start them afresh. A file may lack them.
_OPTIONAL = frozenset({"adaptation", "momentum", "remainders"})


class Extras:
    """Each variable is named by its path in the state's extras, such as `chain.base.0`."""

    def __init__(self, listed: list[keras.Variable]) -> None:
        """`listed` is the model's own list of variables, which these are kept in."""
        self.variables: dict[str, keras.Variable] = {}
        self._listed = listed
        self._loaded: set[str] = set()  # entries from a file that no stepper has claimed yet

    def restore(self, entry: str, first: Tree) -> Tree:
        """What is held under `entry`, if it has the form of `first`; else `first`."""
        wanted = named_leaves({entry: first})
        held = {name: v for name, v in self.variables.items() if _entry(name) == entry}
        kept = {n: v for n, v in wanted.items() if n in held or _is_required(n)}
        if _shapes(held) != _shapes(kept):  # the rest may still fit without what is optional
            held = {n: v for n, v in held.items() if _is_required(n)}
            kept = {n: v for n, v in kept.items() if _is_required(n)}
        if _shapes(held) != _shapes(kept):
            return first
        self._loaded.discard(entry)
        values = [
            ops.convert_to_tensor(held[n].numpy()) if n in held else v for n, v in wanted.items()
        ]
        return keras.tree.pack_sequence_as(first, values)

    def hold(self, extras: dict[str, Tree]) -> dict[str, Tree]:
        """Keep just these values. Returns their variables, in the same tree."""
        if self._loaded:
            warnings.warn(
                f"The loaded file's {' and '.join(sorted(self._loaded))} state does not fit this "
                "model's settings or optimizer, so training starts afresh from the network's "
                "weights. To resume exactly, build and compile the model as it was saved.",
                stacklevel=2,
            )
            self._loaded.clear()
        named = named_leaves(extras)
        self._replace(named)
        return keras.tree.pack_sequence_as(extras, [self.variables[name] for name in named])

    @property
    def optional(self) -> list[keras.Variable]:
        return [variable for name, variable in self.variables.items() if _entry(name) in _OPTIONAL]

    def holds(self, tree: Tree) -> bool:
        """Whether these are still the variables in use."""
        return set(map(id, keras.tree.flatten(tree))) == set(map(id, self.variables.values()))

    def load(self, arrays: Mapping[str, np.ndarray]) -> None:
        self._replace(arrays)
        self._loaded = set(map(_entry, arrays)) - _OPTIONAL

    def drop(self, entry: str) -> None:
        self._replace({n: v.value for n, v in self.variables.items() if _entry(n) != entry})
        self._loaded.discard(entry)

    def narrow(self, name: str, kept: list[bool]) -> None:
        """If the list under `name` has an entry for each flag, keep only the flagged ones."""
        names = [f"{name}.{index}" for index in range(len(kept))]
        if all(kept) or {n for n in self.variables if n.startswith(f"{name}.")} != set(names):
            return
        values = {n: variable.value for n, variable in self.variables.items()}
        entries = itertools.compress([values.pop(n) for n in names], kept)
        self._replace(values | dict(zip(names, entries, strict=False)))

    def array(self, name: str) -> np.ndarray | None:
        return self.variables[name].numpy() if name in self.variables else None

    def arrays(self, name: str) -> list[np.ndarray]:
        """The list that is held under `name`."""
        count = sum(held.startswith(f"{name}.") for held in self.variables)
        return [self.variables[f"{name}.{index}"].numpy() for index in range(count)]

    def _replace(self, values: Mapping[str, Tree]) -> None:
        """Variables whose shapes still fit stay the same objects, since a trace may hold them."""
        if _shapes(values) == _shapes(self.variables):
            for name, value in values.items():
                self.variables[name].assign(value)
            return
        old = set(map(id, self.variables.values()))
        self.variables = {
            name: keras.Variable(
                ops.convert_to_numpy(value),
                dtype=keras.backend.standardize_dtype(value.dtype),
                trainable=False,
                autocast=False,
                name=name,
            )
            for name, value in sorted(values.items())
        }
        listed = self._listed
        listed[:] = [v for v in listed if id(v) not in old] + list(self.variables.values())


def named_leaves(tree: Tree, path: str = "") -> dict[str, Tree]:
    """The leaves by their paths, in the order of `keras.tree.flatten`."""
    if isinstance(tree, dict):
        parts = sorted(tree.items())
    elif isinstance(tree, list | tuple):
        parts = list(zip(getattr(tree, "_fields", range(len(tree))), tree, strict=True))
    else:
        return {path[1:]: tree}
    return {k: v for name, part in parts for k, v in named_leaves(part, f"{path}.{name}").items()}


def _shapes(named: Mapping[str, Tree]) -> dict[str, tuple[int, ...]]:
    return {name: tuple(value.shape) for name, value in named.items()}


def _is_required(name: str) -> bool:
    return _OPTIONAL.isdisjoint(name.split("."))


def _entry(name: str) -> str:
    return name.partition(".")[0]
