"""Makes Gymnasium environments, and fits a network to their spaces."""

import contextlib
import functools
import itertools
import math
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_es.core.types import Tensor, Tree
from keras_es.evaluators.simulation import actions
from keras_es.evaluators.simulation.environments import import_gymnasium, make_environment
from keras_es.evaluators.simulation.inputs import Inputs
from keras_es.evaluators.simulation.recurrence import Recurrence
from keras_es.network.passes import Scope
from keras_es.network.probabilities import IDENTITY, link_of, under_random_weights
from keras_es.objectives.simulators import Gym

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

    def _actions(self, space: Any, start: int) -> actions.Actions:
        """For a part of the action space, whose outputs begin at `start`."""
        spaces = self._spaces
        match space:
            case spaces.Discrete():
                return actions.Discrete(space)
            case spaces.MultiDiscrete():
                return actions.MultiDiscrete(space)
            case spaces.Box():
                return actions.Box(space)
            case spaces.MultiBinary():
                own = self._any_outputs[:, start : start + spaces.flatdim(space)]
                return actions.MultiBinary(space, link_of(own) is not IDENTITY)
        starts = itertools.accumulate(map(spaces.flatdim, _parts(space)), initial=start)
        names = list(space.spaces) if isinstance(space, spaces.Dict) else None
        return actions.Parts(list(map(self._actions, _parts(space), starts)), names)

    @functools.cached_property
    def _any_outputs(self) -> np.ndarray:
        rows = np.random.default_rng(0).random((8, *self.inputs.shape))
        parts = under_random_weights(self._network, lambda: self.in_order(self._outputs(rows)))
        return np.hstack([part.reshape(len(part), -1) for part in parts])


def _parts(space: Any) -> list[Any]:
    return list(space.spaces.values() if isinstance(space.spaces, dict) else space.spaces)
