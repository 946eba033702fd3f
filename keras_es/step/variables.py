"""The variables that a run adds to its network's: its seed, its counters, and its extras."""

import random
import warnings
from collections.abc import Callable, Mapping

import keras
import numpy as np
from keras import ops

from keras_es.core import Key, Tensor, Tree, checks
from keras_es.core.trees import named_leaves
from keras_es.sampling import noise

# A run can do without these, and start them afresh. A file may lack them. Files of format 2
# may have "probes", which no step reads.
_OPTIONAL = frozenset({"adaptation", "momentum", "blend", "probes", "maps"})


class Extras:
    """The variables that hold, between steps, whatever the parts of a step keep.

    Each is named by its path in the state's extras, such as `chain.base.0`. They are weights of the
    model, so callbacks that copy or restore its weights cover them. Those that a run can do without
    are not, just as an optimizer's slots are not.
    """

    def __init__(self, listed: list[keras.Variable]) -> None:
        """`listed` is the model's own list of variables, which these are kept in."""
        self.variables: dict[str, keras.Variable] = {}
        self._listed = listed
        self._loaded: set[str] = set()  # entries from a file that no step has claimed yet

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

    def values(self) -> dict[str, np.ndarray]:
        return {name: variable.numpy() for name, variable in self.variables.items()}

    def holds(self, tree: Tree) -> bool:
        """Whether these are still the variables in use."""
        return set(map(id, keras.tree.flatten(tree))) == set(map(id, self.variables.values()))

    def load(self, arrays: Mapping[str, np.ndarray]) -> None:
        self._replace(arrays)
        self._loaded = set(map(_entry, arrays)) - _OPTIONAL

    def drop(self, entry: str) -> None:
        self._replace({n: v.value for n, v in self.variables.items() if _entry(n) != entry})
        self._loaded.discard(entry)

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


def _shapes(named: Mapping[str, Tree]) -> dict[str, tuple[int, ...]]:
    return {name: tuple(value.shape) for name, value in named.items()}


def _is_required(name: str) -> bool:
    return _OPTIONAL.isdisjoint(name.split("."))


def _entry(name: str) -> str:
    return name.partition(".")[0]


_TRAINING_STREAM, _DRAW_STREAM, _ROW_STREAM = range(3)


class Progress:
    """The state that a model adds to its network's. It is uint32 for the reason in `noise`."""

    def __init__(self, add_weight: Callable[..., keras.Variable], seed: int | None) -> None:
        self.given_seed = seed if seed is None else checks.integer("seed", seed, minimum=0)
        # `keras.utils.set_random_seed` seeds Python's generator.
        entropy = random.getrandbits(64) if seed is None else seed

        def counter(name: str, shape: tuple[int, ...]) -> keras.Variable:
            return add_weight(shape, "zeros", "uint32", trainable=False, name=name)

        self.seed = counter("seed", (2,))
        self.seed.assign(ops.stack(noise.key_of(entropy)))
        self.step = counter("step", ())
        # The high word, then the low one.
        self.evaluations = counter("evaluations", (2,))
        self.environment_steps = counter("environment_steps", (2,))
        # What callbacks have made of the strategy's own sigma.
        self.sigma_scale = add_weight(
            (), "ones", keras.config.floatx(), trainable=False, autocast=False, name="sigma_scale"
        )
        # Not a weight of the model, because `estimate_gradient` and `evaluate` change none.
        self.draws = keras.Variable(np.uint32(0), dtype="uint32", trainable=False, name="draws")

    def saved_variables(self) -> dict[str, keras.Variable]:
        """The keys are part of the file format."""
        names = ("seed", "step", "evaluations", "environment_steps", "sigma_scale", "draws")
        return {name: getattr(self, name) for name in names}

    def step_key(self, step: Tensor) -> Key:
        return self._key(_TRAINING_STREAM, step)

    def draw_key(self, draw: Tensor) -> Key:
        """A key that no training step uses."""
        return self._key(_DRAW_STREAM, draw)

    def row_key(self) -> Key:
        """The key behind the seeds of a `fitness.NumPy`."""
        return self._key(_ROW_STREAM, 0)

    def next_draw(self) -> Tensor:
        count = ops.convert_to_tensor(self.draws.value)
        self.draws.assign(count + np.uint32(1))
        return count

    def count(self, name: str, rows: Tensor, each: Tensor = 1) -> Tensor:
        """Add `rows * each` to a counter of two words. Returns its total, as a float."""
        counter = getattr(self, name)
        high, low = ops.unstack(counter.value, 2)
        added = ops.cast(rows, "uint32") * ops.cast(each, "uint32")
        low = low + added
        high = high + ops.cast(low < added, "uint32")
        counter.assign(ops.stack([high, low]))
        return ops.cast(high, "float32") * 2.0**32 + ops.cast(low, "float32")

    def _key(self, stream: int, count: Tensor) -> Key:
        return noise.fold_in(noise.fold_in(Key(*ops.unstack(self.seed.value, 2)), stream), count)
