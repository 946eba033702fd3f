"""Fits a network to an environment's spaces of observations and actions, or refuses it."""

import contextlib
import functools
import math
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from keras_es.core import Tensor, Tree
from keras_es.fitness import Gym
from keras_es.simulation import actions
from keras_es.simulation.environments import import_gymnasium, make_environment
from keras_es.simulation.observations import Inputs
from keras_es.simulation.probabilities import are_probabilities, sample_outputs
from keras_es.simulation.refusals import call_at_start, try_network

_LONGEST_BEHAVIOR = 1_000_000


class _Match(NamedTuple):
    """A part of the action space, and the network's output for it."""

    space: Any
    output: Tree  # one tensor, if the network fits


class Spaces:
    """What a policy must know of an environment. Making one builds the network, or refuses it.

    Attributes:
        horizon: The most steps in an episode, or None if there is no limit.
        inputs: Turns observations into the network's inputs.
        actions: Turns the network's outputs into actions.
    """

    def __init__(self, gym: Gym, network: keras.Model) -> None:
        self._spaces = import_gymnasium().spaces
        with contextlib.closing(make_environment(gym)) as environment:
            observation_space = environment.observation_space
            self._action_space = environment.action_space
            spec = getattr(environment, "spec", None)
        limits = (gym.max_steps, getattr(spec, "max_episode_steps", None))
        self.horizon: int | None = min((limit for limit in limits if limit), default=None)
        self._network = network
        self.inputs = Inputs(observation_space, self._spaces, network)

        self._check_settings(gym)
        self._check_action_space(self._action_space)
        self._check_outputs(try_network(network, self.inputs, np.zeros((2, *self.inputs.shape))))
        self.actions = self._make_actions(self._action_space, first_unit=0)

    def order_outputs(self, outputs: Tree) -> list[Tensor]:
        """The network's outputs, in the order in which the actions take them."""
        return [match.output for match in _match_outputs(self._action_space, outputs)]

    def _check_settings(self, gym: Gym) -> None:
        if gym.action_noise and not isinstance(self._action_space, self._spaces.Box):
            raise ValueError(
                "`action_noise` is for `Box` actions. Leave it out. "
                f"Received: action_noise={gym.action_noise} with {self._action_space}"
            )
        has_short_episodes = self.horizon is not None and self.horizon <= _LONGEST_BEHAVIOR
        if gym.behavior == "reward_to_go" and not has_short_episodes:
            raise ValueError(
                "`behavior='reward_to_go'` has an entry for each time step, but the environment "
                f"does not limit them to {_LONGEST_BEHAVIOR:,} or fewer. Pass `max_steps`."
            )

    def _check_action_space(self, space: Any) -> None:
        spaces = self._spaces
        supported = spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary
        if isinstance(space, spaces.Dict | spaces.Tuple):
            for subspace in _list_subspaces(space):
                self._check_action_space(subspace)
        elif not isinstance(space, supported):
            raise ValueError(
                "`fitness.Gym` takes actions that are `Box`, `Discrete`, `MultiDiscrete` or "
                "`MultiBinary`, alone or in a `Dict` or `Tuple`. Wrap the environment in a "
                f"`gymnasium.ActionWrapper`, or use `fitness.BlackBox`. Received: {space}"
            )

    def _check_outputs(self, outputs: Tree) -> None:
        space = self._action_space
        if all(self._has_right_size(match) for match in _match_outputs(space, outputs)):
            return
        units = self._spaces.flatdim(space)
        shapes = keras.tree.map_structure(lambda output: tuple(output.shape[1:]), outputs)
        advice = f"End it with `Dense({units})`"
        if isinstance(space, self._spaces.Dict | self._spaces.Tuple):
            advice += ", or give it an output for each part, in the same structure"
        raise ValueError(
            f"The action space {space} needs a network with one output of {units} units. "
            f"{advice}. Received: outputs of shape {shapes}"
        )

    def _has_right_size(self, match: _Match) -> bool:
        if not ops.is_tensor(match.output):
            return False
        return math.prod(match.output.shape[1:]) == self._spaces.flatdim(match.space)

    def _make_actions(self, space: Any, first_unit: int) -> actions.Actions:
        """The actions of a part of the action space, whose outputs begin at `first_unit`."""
        spaces = self._spaces
        if isinstance(space, spaces.Discrete):
            return actions.Discrete(space)
        if isinstance(space, spaces.MultiDiscrete):
            return actions.MultiDiscrete(space)
        if isinstance(space, spaces.Box):
            return actions.Box(space)
        if isinstance(space, spaces.MultiBinary):
            outputs = self._sampled_outputs[:, first_unit : first_unit + spaces.flatdim(space)]
            return actions.MultiBinary(space, are_probabilities(outputs))

        subspace_actions = []
        for subspace in _list_subspaces(space):
            subspace_actions.append(self._make_actions(subspace, first_unit))
            first_unit += spaces.flatdim(subspace)
        names = list(space.spaces) if isinstance(space, spaces.Dict) else None
        return actions.Composite(subspace_actions, names)

    @functools.cached_property
    def _sampled_outputs(self) -> np.ndarray:
        """The network's outputs under random weights and observations, as (rows, units)."""
        rows = np.random.default_rng(0).random((8, *self.inputs.shape))
        call_network = functools.partial(call_at_start, self._network, self.inputs, rows)
        return sample_outputs(self._network, lambda: self.order_outputs(call_network()))


def _match_outputs(space: Any, outputs: Tree) -> list[_Match]:
    """Each output with its part of the space, as far as their structures are alike."""
    subspaces = getattr(space, "spaces", None)
    are_dicts = isinstance(outputs, dict) and isinstance(subspaces, dict)
    are_sequences = isinstance(outputs, list | tuple) and isinstance(subspaces, tuple)
    if are_dicts and set(outputs) == set(space.spaces):
        keys = list(space.spaces)
    elif are_sequences and len(outputs) == len(space.spaces):
        keys = list(range(len(outputs)))
    else:
        return [_Match(space, outputs)]
    matches = []
    for key in keys:
        matches.extend(_match_outputs(space.spaces[key], outputs[key]))
    return matches


def _list_subspaces(space: Any) -> list[Any]:
    """The parts of a `Dict` or a `Tuple`."""
    if isinstance(space.spaces, dict):
        return list(space.spaces.values())
    return list(space.spaces)
