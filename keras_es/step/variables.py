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

# An array that is kept and saved with the extras, though it is in no step's state. Only
# `saving/upgrade.py` sets it, and builds its values into the network that a step runs.
INPUT_STATISTICS = "input_statistics"


class Extras:
    """The variables that hold, between steps, whatever the parts of a step keep.

    Each is named by its path in the state's extras, such as `chain.base.0`, whose first word is its
    entry. They are weights of the model, so callbacks that copy or restore its weights cover them.
    Those that a run can do without are not, just as an optimizer's slots are not.
    """

    def __init__(self, model_variables: list[keras.Variable]) -> None:
        """`model_variables` is the model's own list of variables, which these are kept in."""
        self.variables: dict[str, keras.Variable] = {}
        self._model_variables = model_variables
        self._unclaimed: set[str] = set()  # entries from a file that no step has restored yet
        self._has_new_statistics = False  # whether a file has changed `INPUT_STATISTICS`

    def restore(self, entry: str, first: Tree) -> Tree:
        """The values that are stored under `entry`, if they have the form of `first`; else that."""
        first_values = named_leaves({entry: first})
        stored = {name: v for name, v in self.variables.items() if _entry_of(name) == entry}
        needed = {n: v for n, v in first_values.items() if n in stored or _is_required(n)}
        if _shapes(stored) != _shapes(needed):  # the rest may still fit without what is optional
            stored = _without_optional(stored)
            needed = _without_optional(needed)
        if _shapes(stored) != _shapes(needed):
            return first

        self._unclaimed.discard(entry)
        values = []
        for name, first_value in first_values.items():
            if name in stored:
                values.append(ops.convert_to_tensor(stored[name].numpy()))
            else:
                values.append(first_value)
        return keras.tree.pack_sequence_as(first, values)

    def hold(self, extras: dict[str, Tree]) -> dict[str, Tree]:
        """Keep just a new step's first `extras`. Returns their variables, in the same tree."""
        if self._unclaimed:
            entries = " and ".join(sorted(self._unclaimed))
            warnings.warn(
                f"The loaded file's {entries} state does not fit this "
                "model's settings or optimizer, so training starts afresh from the network's "
                "weights. To resume exactly, build and compile the model as it was saved.",
                stacklevel=2,
            )
            self._unclaimed.clear()
        step_values = named_leaves(extras)
        values = dict(step_values)
        if INPUT_STATISTICS in self.variables:
            values[INPUT_STATISTICS] = self.array(INPUT_STATISTICS)
        self._set_values(values)
        self._has_new_statistics = False
        return keras.tree.pack_sequence_as(extras, [self.variables[name] for name in step_values])

    def is_current(self, step_variables: Tree) -> bool:
        """Whether a step that has these variables from `hold` still suits the extras."""
        if self._has_new_statistics:
            return False
        ids = {id(v) for name, v in self.variables.items() if name != INPUT_STATISTICS}
        return ids == {id(variable) for variable in keras.tree.flatten(step_variables)}

    @property
    def optional(self) -> list[keras.Variable]:
        """The variables that a run can do without."""
        return [v for name, v in self.variables.items() if _entry_of(name) in _OPTIONAL]

    def values(self) -> dict[str, np.ndarray]:
        return {name: variable.numpy() for name, variable in self.variables.items()}

    def load(self, arrays: Mapping[str, np.ndarray]) -> None:
        """Replace all extras by a file's. The next `hold` warns of any that were not restored."""
        statistics = self.array(INPUT_STATISTICS)
        if not np.array_equal(statistics, arrays.get(INPUT_STATISTICS)):  # type: ignore[arg-type]
            self._has_new_statistics = True
        self._set_values(arrays)
        self._unclaimed = {_entry_of(name) for name in arrays} - _OPTIONAL - {INPUT_STATISTICS}

    def drop(self, entry: str) -> None:
        kept = {name: v.value for name, v in self.variables.items() if _entry_of(name) != entry}
        self._set_values(kept)
        self._unclaimed.discard(entry)

    def array(self, name: str) -> np.ndarray | None:
        """The value of one variable, or None if there is none of that name."""
        if name not in self.variables:
            return None
        return self.variables[name].numpy()

    def arrays(self, name: str) -> list[np.ndarray]:
        """The values of the list whose variables are named `name.0`, `name.1` and so on."""
        count = sum(other.startswith(f"{name}.") for other in self.variables)
        return [self.variables[f"{name}.{index}"].numpy() for index in range(count)]

    def _set_values(self, values: Mapping[str, Tree]) -> None:
        """If all names and shapes stay, so do the variables, since a trace may hold them."""
        if _shapes(values) == _shapes(self.variables):
            for name, value in values.items():
                self.variables[name].assign(value)
            return
        old_ids = {id(variable) for variable in self.variables.values()}
        self.variables = {name: _make_variable(name, values[name]) for name in sorted(values)}
        others = [variable for variable in self._model_variables if id(variable) not in old_ids]
        self._model_variables[:] = others + list(self.variables.values())


def _make_variable(name: str, value: Tensor) -> keras.Variable:
    dtype = keras.backend.standardize_dtype(value.dtype)
    array = ops.convert_to_numpy(value)
    return keras.Variable(array, dtype=dtype, trainable=False, autocast=False, name=name)


def _shapes(named: Mapping[str, Tree]) -> dict[str, tuple[int, ...]]:
    return {name: tuple(value.shape) for name, value in named.items()}


def _is_required(name: str) -> bool:
    return _OPTIONAL.isdisjoint(name.split("."))


def _without_optional(named: Mapping[str, Tree]) -> dict[str, Tree]:
    return {name: value for name, value in named.items() if _is_required(name)}


def _entry_of(name: str) -> str:
    return name.partition(".")[0]


# The streams of keys that a run's seed gives.
_TRAINING_STREAM = 0
_DRAW_STREAM = 1
_ROW_STREAM = 2


class Progress:
    """A run's seed and its counters. They are uint32, as `sampling/noise.py` explains."""

    def __init__(self, add_weight: Callable[..., keras.Variable], seed: int | None) -> None:
        self.given_seed: int | None = None
        if seed is None:
            entropy = random.getrandbits(64)  # `keras.utils.set_random_seed` seeds this generator
        else:
            self.given_seed = checks.integer("seed", seed, minimum=0)
            entropy = seed

        def add_counter(name: str, shape: tuple[int, ...]) -> keras.Variable:
            return add_weight(shape, "zeros", "uint32", trainable=False, name=name)

        self.seed = add_counter("seed", (2,))
        self.seed.assign(ops.stack(noise.key_of(entropy)))
        self.step = add_counter("step", ())
        # Each of these two has a high word, then a low one.
        self.evaluations = add_counter("evaluations", (2,))
        self.environment_steps = add_counter("environment_steps", (2,))
        # What callbacks have multiplied the strategy's own sigma by.
        self.sigma_scale = add_weight(
            (), "ones", keras.config.floatx(), trainable=False, autocast=False, name="sigma_scale"
        )
        # How often fresh noise has been drawn outside training. It is not a weight of the model,
        # because `estimate_gradient` and `evaluate` change none.
        self.draws = keras.Variable(np.uint32(0), dtype="uint32", trainable=False, name="draws")

    def saved_variables(self) -> dict[str, keras.Variable]:
        """The variables by their names in a file, which are part of its format."""
        names = ("seed", "step", "evaluations", "environment_steps", "sigma_scale", "draws")
        return {name: getattr(self, name) for name in names}

    def step_key(self, step: Tensor) -> Key:
        return self._derive_key(_TRAINING_STREAM, step)

    def draw_key(self, draw: Tensor) -> Key:
        """A key that no training step uses."""
        return self._derive_key(_DRAW_STREAM, draw)

    def row_key(self) -> Key:
        """The key behind the seeds of a `fitness.NumPy`."""
        return self._derive_key(_ROW_STREAM, 0)

    def take_draw(self) -> Tensor:
        """Count one more draw, and return its number for `draw_key`."""
        draw = ops.convert_to_tensor(self.draws.value)
        self.draws.assign(draw + np.uint32(1))
        return draw

    def add_evaluations(self, examples: Tensor, passes: Tensor) -> Tensor:
        """Count that each example was scored `passes` times. Returns the total, as a float."""
        added = ops.cast(examples, "uint32") * ops.cast(passes, "uint32")
        return _add_to_counter(self.evaluations, added)

    def add_environment_steps(self, steps: int | Tensor) -> Tensor:
        """Returns the total, as a float."""
        return _add_to_counter(self.environment_steps, ops.cast(steps, "uint32"))

    def _derive_key(self, stream: int, number: Tensor) -> Key:
        seed = Key(*ops.unstack(self.seed.value, 2))
        return noise.fold_in(noise.fold_in(seed, stream), number)


def _add_to_counter(counter: keras.Variable, added: Tensor) -> Tensor:
    """Add a uint32 to a counter of two words. Returns its total, as a float."""
    high, low = ops.unstack(counter.value, 2)
    low = low + added
    carry = ops.cast(low < added, "uint32")
    high = high + carry
    counter.assign(ops.stack([high, low]))
    return ops.cast(high, "float32") * 2.0**32 + ops.cast(low, "float32")
