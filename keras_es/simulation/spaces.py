"""Makes Gymnasium environments, and fits a network to their spaces."""

import math
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_es.core.types import Tensor
from keras_es.fitness.simulators import Gym
from keras_es.taps.passes import call_network


def import_gymnasium() -> Any:
    try:
        import gymnasium
    except ImportError as error:
        raise ImportError(
            '`fitness.Gym` needs Gymnasium. Run: pip install "keras-es[gym]"'
        ) from error
    return gymnasium


def make_environment(gym: Gym) -> Any:
    return import_gymnasium().make(gym.env_id) if isinstance(gym.env_id, str) else gym.env_id()


class Spaces:
    """What a policy must know of an environment."""

    def __init__(self, gym: Gym) -> None:
        spaces = import_gymnasium().spaces
        with make_environment(gym) as environment:
            self.observation, self.action = environment.observation_space, environment.action_space
            limits = (gym.max_steps, getattr(environment.spec, "max_episode_steps", None))
        self.horizon: int | None = min(filter(None, limits), default=None)
        self.discrete = isinstance(self.action, spaces.Discrete)
        if not isinstance(self.observation, spaces.Box):
            raise ValueError(
                "`fitness.Gym` needs `Box` observations. Pass a function that wraps the "
                "environment in `gymnasium.wrappers.FlattenObservation`. "
                f"Received: {self.observation}"
            )
        if not (self.discrete or isinstance(self.action, spaces.Box)):
            raise ValueError(
                "`fitness.Gym` needs `Discrete` or `Box` actions. Wrap the environment in a "
                f"`gymnasium.ActionWrapper`, or use `fitness.BlackBox`. Received: {self.action}"
            )
        if self.discrete and gym.action_noise:
            raise ValueError(
                "`action_noise` is for `Box` actions. Leave it out. "
                f"Received: action_noise={gym.action_noise} with {self.action}"
            )
        if gym.behavior == "reward_to_go" and self.horizon is None:
            raise ValueError(
                "`behavior='reward_to_go'` has an entry for each time step, but the environment "
                "states no limit on them. Pass `max_steps`."
            )

    def check(self, network: keras.Model) -> None:
        """Build the network if it is not yet built, and refuse it if it does not fit."""
        shape = self.observation.shape
        try:
            outputs = call_network(network, ops.zeros((2, *shape)), training=False)
        except Exception as error:
            raise ValueError(
                f"The network does not take this environment's observations, of shape {shape}. "
                f"Start it with `keras.Input({shape})`. It raised: {error}"
            ) from error
        wanted = int(self.action.n) if self.discrete else math.prod(self.action.shape)
        given = keras.tree.map_structure(lambda output: tuple(output.shape[1:]), outputs)
        if keras.tree.is_nested(outputs) or math.prod(given) != wanted:
            raise ValueError(
                f"The action space {self.action} needs a network with one output of {wanted} "
                f"units. End it with `Dense({wanted})`. Received: outputs of shape {given}"
            )

    def actions(self, outputs: np.ndarray) -> np.ndarray:
        """From a row of outputs for each episode."""
        space = self.action
        if self.discrete:
            return outputs.argmax(1) + space.start
        return np.clip(outputs.reshape(-1, *space.shape), space.low, space.high).astype(space.dtype)

    def symbolic_actions(self, outputs: Tensor) -> Tensor:
        """As `actions`, from Keras's own layers and operations."""
        space = self.action
        if self.discrete:
            return ops.argmax(keras.layers.Flatten()(outputs), -1) + int(space.start)
        low, high = (np.nan_to_num(np.float32(bound)) for bound in (space.low, space.high))
        return ops.minimum(ops.maximum(keras.layers.Reshape(space.shape)(outputs), low), high)
