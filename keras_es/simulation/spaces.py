"""Opens Gymnasium environments, and fits a network to their observations and actions.

An observation becomes a network's inputs by way of one row of numbers. The row of a `Box` has its
shape. Any other is a vector, as `gymnasium.spaces.flatten` makes it.
"""

import contextlib
import functools
import itertools
import math
import sys
from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeVar

import keras
import numpy as np
from keras import ops

from keras_es.core import Tensor, Tree, compat
from keras_es.core.compat import Scope
from keras_es.fitness import BlackBox, Gym
from keras_es.simulation.policy import Recurrence
from keras_es.simulation.ranges import are_probabilities, under_random_weights

_MOST_ENVIRONMENTS = 1_000_000
_Started = TypeVar("_Started")


def import_gymnasium() -> Any:
    try:
        import gymnasium
    except ImportError as error:
        raise ImportError("`fitness.Gym` needs Gymnasium. Run: pip install gymnasium") from error
    return gymnasium


def make_environment(gym: Gym) -> Any:
    return import_gymnasium().make(gym.env_id) if isinstance(gym.env_id, str) else gym.env_id()


def code_of(simulator: BlackBox | Gym) -> list[object]:
    """The user's functions and classes that it runs, and the arguments that are registered."""
    if isinstance(simulator, BlackBox):
        return [simulator.fn]
    if not isinstance(simulator.env_id, str):
        return [simulator.behavior, simulator.env_id]
    spec = import_gymnasium().registry.get(simulator.env_id.rpartition(":")[2])
    if spec is None:  # Gymnasium completes an id that lacks its version
        return [simulator.behavior]
    entry_point = spec.entry_point
    if isinstance(entry_point, str):
        module, _, name = entry_point.partition(":")
        entry_point = getattr(sys.modules.get(module), name, None)
    return [simulator.behavior, entry_point, spec.kwargs]


class Environments:
    def __init__(self, gym: Gym) -> None:
        self._gym, self._open = gym, list[Any]()
        self._proven = 1  # this many have run side by side, or need no proof
        self._most: int | None = None  # known once one more has failed to start

    def started(self, seeds: list[int], start: Callable[[Any, int], _Started]) -> list[_Started]:
        """`start(environment, seed)` for as many of the seeds as can run side by side.

        Some simulators allow one instance in a process, and raise when another is made or reset.
        """
        if len(seeds) > _MOST_ENVIRONMENTS:
            raise ValueError(
                f"At most {_MOST_ENVIRONMENTS:,} environments can run side by side. Lower "
                f"`episodes`, or the strategy's `chunk_size`. Received: a product of {len(seeds):,}"
            )
        episodes = []
        for place, seed in enumerate(seeds[: self._most]):
            try:
                self.open(place + 1)
                episodes.append(start(self._open[place], seed))
            except Exception:
                if place < self._proven:
                    raise
                self._most = place
                self.close()
                return self.started(seeds, start)
            if place and self._open[place] is self._open[place - 1]:
                raise ValueError(
                    "Episodes run side by side, so `env_id` must make a new environment at each "
                    "call. It returned the same one twice. Pass `lambda: gymnasium.make(...)`, or "
                    "give the strategy `chunk_size=1` to play one episode at a time."
                )
        self._proven = max(self._proven, len(episodes))
        return episodes

    def open(self, count: int) -> None:
        while len(self._open) < min(count, self._most or _MOST_ENVIRONMENTS):
            self._open.append(make_environment(self._gym))

    def close(self) -> None:
        while self._open:
            self._open.pop().close()


class Actions(Protocol):
    units: int  # that the network must put out

    def chosen(self, outputs: np.ndarray) -> Any:
        """An action for each row of outputs."""

    def symbolic(self, outputs: Tensor) -> Tree:
        """The same, from Keras's own layers and operations."""


class Discrete:
    def __init__(self, space: Any) -> None:
        self.units = int(space.n)
        self._start = int(space.start)
        self._action_dtype = _integer_dtype(space)

    def chosen(self, outputs: np.ndarray) -> list[int]:
        places = outputs.argmax(1)
        return (places + self._start if self._start else places).tolist()

    def symbolic(self, outputs: Tensor) -> Tensor:
        places = ops.argmax(ops.reshape(outputs, (-1, self.units)), -1)
        return ops.cast(places + self._start, self._action_dtype)


class MultiDiscrete:
    """A group of outputs for each choice, one after the other."""

    def __init__(self, space: Any) -> None:
        ends = list(itertools.accumulate(space.nvec.ravel().tolist(), initial=0))
        self.units, self._groups, self._space = ends[-1], list(itertools.pairwise(ends)), space

    def chosen(self, outputs: np.ndarray) -> np.ndarray:
        places = np.stack([outputs[:, a:b].argmax(1) for a, b in self._groups], 1)
        return (places.reshape(-1, *self._space.shape) + self._space.start).astype(
            self._space.dtype
        )

    def symbolic(self, outputs: Tensor) -> Tensor:
        outputs, space = ops.reshape(outputs, (-1, self.units)), self._space
        places = ops.stack([ops.argmax(outputs[:, a:b], 1) for a, b in self._groups], 1)
        actions = ops.reshape(places, (-1, *space.shape)) + space.start.astype("int32")
        return ops.cast(actions, _integer_dtype(space))


def _integer_dtype(space: Any) -> str:
    """The space's own, in at most 32 bits, as JAX has by default. The space takes those too."""
    return str(space.dtype.name).replace("64", "32")


class MultiBinary:
    def __init__(self, space: Any, are_probabilities: bool) -> None:
        self.units, self._sides = math.prod(space.shape), space.shape
        self._threshold = 0.5 if are_probabilities else 0.0

    def chosen(self, outputs: np.ndarray) -> np.ndarray:
        return (outputs > self._threshold).astype("int8").reshape(-1, *self._sides)

    def symbolic(self, outputs: Tensor) -> Tensor:
        return ops.cast(ops.reshape(outputs, (-1, *self._sides)) > self._threshold, "int8")


class Box:
    def __init__(self, space: Any) -> None:
        self.units, self._space = math.prod(space.shape), space

    def chosen(self, outputs: np.ndarray) -> np.ndarray:
        space = self._space
        return outputs.reshape(-1, *space.shape).clip(space.low, space.high).astype(space.dtype)

    def symbolic(self, outputs: Tensor) -> Tensor:
        space = self._space
        outputs = ops.reshape(ops.cast(outputs, keras.config.floatx()), (-1, *space.shape))
        low, high = (bound.astype(np.longdouble) for bound in (space.low, space.high))
        low, high = -_at_most(-low), _at_most(high)
        low, high = np.asarray(low), np.asarray(high)  # also where an action is one number
        actions = ops.minimum(ops.maximum(outputs, low), high)
        # JAX has no 64-bit numbers by default, and the space takes narrower ones too.
        if space.dtype == "float64":
            return actions
        narrow = space.dtype == "int64" and np.abs([low, high]).max() < 2**31
        return ops.cast(actions, "int32" if narrow else space.dtype.name)


class Parts:
    """A `Dict` or a `Tuple`. Its parts take their outputs one after the other."""

    def __init__(self, parts: list[Actions], names: list[str] | None) -> None:
        ends = list(itertools.accumulate((part.units for part in parts), initial=0))
        self.units, self._names = ends[-1], names
        self._spans = list(zip(parts, itertools.pairwise(ends), strict=True))

    def chosen(self, outputs: np.ndarray) -> list[Any]:
        columns = (part.chosen(outputs[:, a:b]) for part, (a, b) in self._spans)
        return list(map(self._packed, zip(*columns, strict=True)))

    def symbolic(self, outputs: Tensor) -> Tree:
        outputs = ops.reshape(outputs, (-1, self.units))
        return self._packed([part.symbolic(outputs[:, a:b]) for part, (a, b) in self._spans])

    def _packed(self, values: Sequence[Any]) -> Any:
        return tuple(values) if self._names is None else dict(zip(self._names, values, strict=True))


def _at_most(bound: np.ndarray) -> np.ndarray:
    """The largest finite number of Keras's float type that does not pass `bound`."""
    with np.errstate(over="ignore"):
        near = np.asarray(bound).astype(keras.config.floatx())
    return np.nan_to_num(np.where(near > bound, np.nextafter(near, -np.inf), near))


_BRIGHTEST = 255


class Inputs:
    def __init__(self, space: Any, spaces: Any, network: keras.Model) -> None:
        """`spaces` is Gymnasium's module."""
        self.space, self._spaces, self._leaves = space, spaces, list[Any]()
        self._places = self._mapped(space, self._place)
        self._is_box = isinstance(space, spaces.Box)
        self.shape = space.shape if self._is_box else (spaces.flatdim(space),)
        self.row = np.asarray if self._is_box else functools.partial(spaces.flatten, space)
        self._given = getattr(network, "input", None)
        self.are_apart = keras.tree.is_nested(self._places) and not has_one_input(network)
        self._whole = as_one_input(network, self.shape)
        policies = (layer.dtype_policy for layer in compat.layers_of(network))
        is_wide = any(policy.compute_dtype == "float64" for policy in policies)
        self.dtype = "float64" if is_wide else keras.config.floatx()

    def of_rows(self, rows: Tensor) -> Tree:
        """What the network is called on."""
        if not self.are_apart:
            return self._whole(rows)
        ends = itertools.accumulate(map(self._spaces.flatdim, self._leaves), initial=0)
        parts = [
            ops.reshape(rows[:, start:end], (-1, *self._input_shape(leaf)))
            for leaf, (start, end) in zip(self._leaves, itertools.pairwise(ends), strict=True)
        ]
        return keras.tree.map_structure(parts.__getitem__, self._places)

    def check_names(self) -> None:
        """Keras would hand the parts of a `Dict` to inputs of other names, in some order."""
        if self.are_apart and self._given is not None:
            given = self._given
            if isinstance(self._places, dict) and not isinstance(given, dict):
                given = {part.name: part for part in keras.tree.flatten(given)}
            if _paths(given) != _paths(self._places):
                raise ValueError(f"its inputs are {_paths(given)}")

    @property
    def advice(self) -> str:
        whole = f"Start it with `keras.Input({self.shape})`"
        if not keras.tree.is_nested(self._places):
            return whole
        shapes = self._mapped(self.space, self._input_shape)
        return f"{whole} to get all parts in one vector, or give it inputs of the shapes {shapes}"

    @functools.cached_property
    def known_variances(self) -> np.ndarray:
        """Images, choices and bits have a known scale. The entries that have none get NaN."""
        variances = []
        for leaf in self._leaves:
            unknown = np.nan if isinstance(leaf, self._spaces.Box) else 0
            variance = _BRIGHTEST**2 if self._is_image(leaf) else unknown
            variances.append(np.full(self._spaces.flatdim(leaf), variance, "float64"))
        return np.concatenate(variances).reshape(self.shape)

    def symbolic(self, batch_size: int | None) -> tuple[Tree, Tensor]:
        """Inputs for raw observations, and their rows."""
        if self._is_box:
            observation = keras.Input(self.shape, batch_size, self.dtype, name="observation")
            return observation, observation
        # Keras wants the inputs of a dict named after their keys, and allows no slash in a name.
        paths = zip(keras.tree.flatten(self._places), _paths(self._places), strict=True)
        names = {place: path.replace("/", "_") or "observation" for place, path in paths}
        raw = [
            keras.Input(one.shape, batch_size, self.dtype, name=names[i])
            for i, one in enumerate(self._leaves)
        ]
        rows = ops.concatenate(list(itertools.chain(*map(self._flattened, self._leaves, raw))), 1)
        return keras.tree.map_structure(raw.__getitem__, self._places), rows

    def _flattened(self, leaf: Any, x: Tensor) -> list[Tensor]:
        x = ops.reshape(x, (-1, math.prod(leaf.shape)))
        if isinstance(leaf, self._spaces.Box | self._spaces.MultiBinary):
            return [x]
        sizes = np.ravel(leaf.n if isinstance(leaf, self._spaces.Discrete) else leaf.nvec).tolist()
        return [
            ops.one_hot(ops.cast(x[:, place] - start, "int32"), size, dtype=self.dtype)
            for place, (size, start) in enumerate(
                zip(sizes, np.ravel(leaf.start).tolist(), strict=True)
            )
        ]

    def _mapped(self, space: Any, function: Callable[[Any], Any]) -> Tree:
        if isinstance(space, self._spaces.Dict):
            return {name: self._mapped(part, function) for name, part in space.spaces.items()}
        if isinstance(space, self._spaces.Tuple):
            return [self._mapped(part, function) for part in space.spaces]
        return function(space)

    def _place(self, leaf: Any) -> int:
        spaces = self._spaces
        if not isinstance(
            leaf, spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary
        ):
            raise ValueError(
                "`fitness.Gym` takes observations that are `Box`, `Discrete`, `MultiDiscrete` or "
                "`MultiBinary`, alone or in a `Dict` or `Tuple`. Turn this one into numbers with "
                f"`gymnasium.wrappers.TransformObservation`, or filter it out. Received: {leaf}"
            )
        self._leaves.append(leaf)
        return len(self._leaves) - 1

    def _input_shape(self, leaf: Any) -> tuple[int, ...]:
        keeps_shape = isinstance(leaf, self._spaces.Box | self._spaces.MultiBinary)
        return tuple(leaf.shape) if keeps_shape else (self._spaces.flatdim(leaf),)

    def _is_image(self, leaf: Any) -> bool:
        has_pixels = isinstance(leaf, self._spaces.Box) and leaf.dtype == np.uint8
        return has_pixels and len(leaf.shape) > 1 and leaf.high.max() == _BRIGHTEST


def has_one_input(network: keras.Model) -> bool:
    given = getattr(network, "input", None)
    return isinstance(network, keras.Sequential) or isinstance(given, keras.KerasTensor)


def as_one_input(network: keras.Model, shape: tuple[int, ...]) -> Callable[[Tensor], Tensor]:
    """From rows of this shape to the network's input. A recurrent one may have an axis for time."""
    ranks = [len(one.shape) for one in getattr(network, "inputs", None) or []]
    is_timed = bool(Recurrence(network).layers) and ranks == [len(shape) + 2]
    return functools.partial(ops.expand_dims, axis=1) if is_timed else lambda rows: rows


def _paths(tree: Tree) -> list[str]:
    return ["/".join(map(str, path)) for path, _ in keras.tree.flatten_with_path(tree)]


_LONGEST_BEHAVIOR = 1_000_000


class Spaces:
    """What a policy must know of an environment. Making one builds the network, or refuses it."""

    def __init__(self, gym: Gym, network: keras.Model) -> None:
        self._spaces = spaces = import_gymnasium().spaces
        with contextlib.closing(make_environment(gym)) as environment:
            observation, self._action = environment.observation_space, environment.action_space
            spec = getattr(environment, "spec", None)
        limits = (gym.max_steps, getattr(spec, "max_episode_steps", None))
        self.horizon: int | None = min(filter(None, limits), default=None)
        self._network, self._recurrence = network, Recurrence(network)
        self.inputs = Inputs(observation, spaces, network)
        if gym.action_noise and not isinstance(self._action, spaces.Box):
            raise ValueError(
                "`action_noise` is for `Box` actions. Leave it out. "
                f"Received: action_noise={gym.action_noise} with {self._action}"
            )
        if gym.behavior == "reward_to_go" and (self.horizon or math.inf) > _LONGEST_BEHAVIOR:
            raise ValueError(
                "`behavior='reward_to_go'` has an entry for each time step, but the environment "
                f"does not limit them to {_LONGEST_BEHAVIOR:,} or fewer. Pass `max_steps`."
            )
        self._check_kinds(self._action)
        self._check_outputs(self._tried())
        self.actions = self._actions(self._action, 0)

    def in_order(self, outputs: Tree) -> list[Tensor]:
        """The network's outputs, in the order in which the actions take them."""
        return [output for _, output in self._paired(self._action, outputs)]

    def _outputs(self, rows: np.ndarray) -> Tree:
        x = self.inputs.of_rows(ops.cast(rows, self.inputs.dtype))
        return self._recurrence.call(x, self._recurrence.first_states(len(rows)))[0]

    def _tried(self) -> Tree:
        inputs, network = self.inputs, self._network
        try:
            inputs.check_names()
            if not network.built:
                network(inputs.of_rows(ops.zeros((1, *inputs.shape), inputs.dtype)))
            with Scope():
                return self._outputs(np.zeros((2, *inputs.shape)))
        except Exception as error:
            raise ValueError(
                f"The network does not take this environment's observations, of shape "
                f"{inputs.shape} from {inputs.space}. {inputs.advice}. The cause: {error}"
            ) from error

    def _check_kinds(self, space: Any) -> None:
        spaces = self._spaces
        if isinstance(space, spaces.Dict | spaces.Tuple):
            for part in _parts(space):
                self._check_kinds(part)
        elif not isinstance(
            space, spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary
        ):
            raise ValueError(
                "`fitness.Gym` takes actions that are `Box`, `Discrete`, `MultiDiscrete` or "
                "`MultiBinary`, alone or in a `Dict` or `Tuple`. Wrap the environment in a "
                f"`gymnasium.ActionWrapper`, or use `fitness.BlackBox`. Received: {space}"
            )

    def _check_outputs(self, outputs: Tree) -> None:
        flatdim = self._spaces.flatdim
        if not all(
            ops.is_tensor(output) and math.prod(output.shape[1:]) == flatdim(space)
            for space, output in self._paired(self._action, outputs)
        ):
            given = keras.tree.map_structure(lambda output: tuple(output.shape[1:]), outputs)
            is_nested = isinstance(self._action, self._spaces.Dict | self._spaces.Tuple)
            other = ", or give it an output for each part, in the same structure" * is_nested
            raise ValueError(
                f"The action space {self._action} needs a network with one output of "
                f"{flatdim(self._action)} units. End it with `Dense({flatdim(self._action)})`"
                f"{other}. Received: outputs of shape {given}"
            )

    def _paired(self, space: Any, outputs: Tree) -> list[tuple[Any, Tree]]:
        """Each output with its part of the space, as far as their structures are alike."""
        parts = getattr(space, "spaces", None)
        if isinstance(outputs, dict) and isinstance(parts, dict) and set(outputs) == set(parts):
            outputs, parts = [outputs[name] for name in parts], tuple(parts.values())
        if (
            isinstance(outputs, list | tuple)
            and isinstance(parts, tuple)
            and len(outputs) == len(parts)
        ):
            return list(itertools.chain(*map(self._paired, parts, outputs)))
        return [(space, outputs)]

    def _actions(self, space: Any, start: int) -> Actions:
        """For a part of the action space, whose outputs begin at `start`."""
        spaces = self._spaces
        match space:
            case spaces.Discrete():
                return Discrete(space)
            case spaces.MultiDiscrete():
                return MultiDiscrete(space)
            case spaces.Box():
                return Box(space)
            case spaces.MultiBinary():
                own = self._any_outputs[:, start : start + spaces.flatdim(space)]
                return MultiBinary(space, are_probabilities(own))
        starts = itertools.accumulate(map(spaces.flatdim, _parts(space)), initial=start)
        names = list(space.spaces) if isinstance(space, spaces.Dict) else None
        return Parts(list(map(self._actions, _parts(space), starts)), names)

    @functools.cached_property
    def _any_outputs(self) -> np.ndarray:
        rows = np.random.default_rng(0).random((8, *self.inputs.shape))
        parts = under_random_weights(self._network, lambda: self.in_order(self._outputs(rows)))
        return np.hstack([part.reshape(len(part), -1) for part in parts])


def _parts(space: Any) -> list[Any]:
    return list(space.spaces.values() if isinstance(space.spaces, dict) else space.spaces)
