"""Calls the functions of a `fitness.Rollout` with their seed, and refuses what they get wrong."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import keras
from keras import ops

from keras_es.backends import structures
from keras_es.core import Key, Tensor, Tree, compat
from keras_es.core.compat import Scope
from keras_es.fitness import Rollout
from keras_es.sampling.seeds import draw_row_seeds

_OTHER_SIMULATORS = (
    "For a simulator in plain Python or NumPy, use `keras_es.fitness.Gym` or "
    "`keras_es.fitness.BlackBox`."
)


class Leaves(NamedTuple):
    """A state or an observation, taken apart. Each tensor has a row for each episode."""

    paths: list[str]
    tensors: list[Tensor]
    rebuild: Callable[[list[Tensor]], Tree]  # puts other tensors in the places of these


class Start(NamedTuple):
    """What `reset` has returned."""

    state: Leaves
    observation: Leaves


class Transition(NamedTuple):
    """What `step` has returned. The lists have the shapes and dtypes of those in the `Start`."""

    state: list[Tensor]
    observation: list[Tensor]
    reward: Tensor  # (episodes,)
    done: Tensor  # (episodes,), boolean


class Functions:
    """The user's `reset`, `step` and `behavior`."""

    def __init__(self, rollout: Rollout) -> None:
        self._rollout = rollout
        self._generator = keras.random.SeedGenerator(0)  # each call gets a state of its own for it

    def reset(self, episodes: int, key: Key) -> Start:
        result = self._call("reset", key, episodes, self._generator)
        state, observation = self._unpack("reset", result, ("state", "observation"))
        return Start(
            self._take_apart("reset", "state", state, episodes),
            self._take_apart("reset", "observation", observation, episodes),
        )

    def step(self, start: Start, state: list[Tensor], outputs: Tree, key: Key) -> Transition:
        episodes = start.observation.tensors[0].shape[0]
        outputs = keras.tree.map_structure(_widen_half_precision, outputs)
        result = self._call("step", key, start.state.rebuild(state), outputs, self._generator)
        names = ("state", "observation", "reward", "done")
        state, observation, reward, done = self._unpack("step", result, names)
        return Transition(
            self._convert_like(start.state, "state", state),
            self._convert_like(start.observation, "observation", observation),
            self._convert_to_vector("reward", reward, episodes, keras.config.floatx()),
            self._convert_to_vector("done", done, episodes, "bool"),
        )

    def behavior(self, start: Start, state: list[Tensor], key: Key) -> Tensor:
        """What the user's function makes of a state, as (episodes, length)."""
        episodes = start.observation.tensors[0].shape[0]
        result = self._call("behavior", key, start.state.rebuild(state))
        leaves = self._take_apart("behavior", "result", result, episodes)
        return join_columns(leaves.tensors, keras.config.floatx())

    def _call(self, name: str, key: Key, *arguments: Any) -> Any:
        @functools.cache
        def draw_states() -> Tensor:
            return ops.reshape(draw_row_seeds(key, 4), (2, 2))

        def look_up(variable: keras.Variable) -> Tensor | None:
            if not compat.is_seed(variable):
                return None
            # A generator of the user's own follows the key too, or it would stand still.
            row = 0 if variable is self._generator.state else 1
            return ops.cast(draw_states()[row], variable.dtype)

        try:
            with Scope(look_up):
                return getattr(self._rollout, name)(*arguments)
        except Exception as error:
            raise ValueError(
                f"{self._describe(name)} failed as it was traced. It gets tensors without numbers, "
                f"so write it in `keras.ops`, with `ops.where` for an `if`. {_OTHER_SIMULATORS} "
                f"The cause: {type(error).__name__}: {error}"
            ) from error

    def _unpack(self, name: str, result: Any, parts: tuple[str, ...]) -> tuple[Tree, ...]:
        is_sequence = isinstance(result, tuple | list)
        if not is_sequence or len(result) != len(parts):
            received = f"{len(result)} values" if is_sequence else f"{result!r:.200}"
            raise ValueError(
                f"{self._describe(name)} must return `({', '.join(parts)})`. Received: {received}"
            )
        return tuple(result)

    def _take_apart(self, name: str, part: str, tree: Tree, episodes: int | None) -> Leaves:
        """`episodes` is the number of rows that each leaf must have, if that is to be checked."""
        by_path, rebuild = structures.flatten(tree)
        tensors = []
        for path, leaf in by_path.items():
            tensor = self._convert(name, part + path, leaf)
            shape = tuple(tensor.shape)
            if episodes is not None and (shape[:1] != (episodes,) or None in shape):
                raise ValueError(
                    f"{self._describe(name)} must return tensors of fixed shapes, with a row for "
                    f"each of the {episodes} episodes. Received: {part}{path} of shape {shape}"
                )
            tensors.append(tensor)
        if not tensors and part != "state":
            raise ValueError(f"{self._describe(name)} returned no {part}. Received: {tree!r}")
        return Leaves(list(by_path), tensors, rebuild)

    def _convert(self, name: str, label: str, value: Any) -> Tensor:
        try:
            return ops.convert_to_tensor(value)
        except (TypeError, ValueError) as error:
            raise ValueError(
                f"{self._describe(name)} must return tensors, alone or in tuples, lists and dicts. "
                f"{_OTHER_SIMULATORS} Received: {label}={value!r:.200}"
            ) from error

    def _convert_like(self, first: Leaves, part: str, tree: Tree) -> list[Tensor]:
        """The leaves of what `step` has returned, which must have the form of the `first`."""

        def refuse(before: object, after: object) -> ValueError:
            return ValueError(
                f"{self._describe('step')} changes the form of its {part}, which a compiled loop "
                "cannot do. Keep the structure, shapes and dtypes that `reset` gives it. "
                f"{_OTHER_SIMULATORS} Received: {before} from `reset`, and {after} from `step`"
            )

        leaves = self._take_apart("step", part, tree, episodes=None)
        if leaves.paths != first.paths:
            raise refuse(*([part + path for path in side.paths] for side in (first, leaves)))
        tensors = []
        for path, old, new in zip(first.paths, first.tensors, leaves.tensors, strict=True):
            if tuple(new.shape) != tuple(old.shape) or _kind_of(new) != _kind_of(old):
                raise refuse(f"{part}{path} as {_format(old)}", f"as {_format(new)}")
            tensors.append(ops.cast(new, old.dtype))
        return tensors

    def _convert_to_vector(self, part: str, value: Any, episodes: int, dtype: str) -> Tensor:
        """One number for each episode. `done` may also be one for all of them, such as `False`."""
        tensor = ops.cast(self._convert("step", part, value), dtype)
        shape = tuple(tensor.shape)
        if part == "done" and not shape:
            return ops.broadcast_to(tensor, (episodes,))
        if shape not in ((episodes,), (episodes, 1)):
            raise ValueError(
                f"{self._describe('step')} must return one `{part}` for each episode, of shape "
                f"({episodes},). Received: shape {shape}"
            )
        return ops.reshape(tensor, (episodes,))

    def _describe(self, name: str) -> str:
        function = getattr(self._rollout, name)
        return f"The `{name}` of the `Rollout`, {getattr(function, '__name__', function)!r},"


def join_columns(tensors: list[Tensor], dtype: str) -> Tensor:
    """Tensors of (rows, ...) as one matrix of (rows, all their entries)."""
    columns = []
    for tensor in tensors:
        shape = (tensor.shape[0], math.prod(tensor.shape[1:]))
        columns.append(ops.reshape(ops.cast(tensor, dtype), shape))
    return ops.concatenate(columns, axis=1)


def _widen_half_precision(tensor: Tensor) -> Tensor:
    """So that a simulator need not know the network's dtype policy."""
    if keras.backend.standardize_dtype(tensor.dtype) in ("float16", "bfloat16"):
        return ops.cast(tensor, keras.config.floatx())
    return tensor


def _kind_of(tensor: Tensor) -> str:
    """Its dtype without a size. A cast within one kind only rounds."""
    dtype = keras.backend.standardize_dtype(tensor.dtype)
    return next((kind for kind in ("float", "int") if kind in dtype), dtype)


def _format(tensor: Tensor) -> str:
    return f"{keras.backend.standardize_dtype(tensor.dtype)} of shape {tuple(tensor.shape)}"
