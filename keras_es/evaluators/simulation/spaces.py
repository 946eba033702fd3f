"""Makes Gymnasium environments, and fits a network to their spaces."""

import math
from typing import Any

import keras
from keras import ops

from keras_es.evaluators.simulation import actions
from keras_es.evaluators.simulation.inputs import Inputs
from keras_es.evaluators.simulation.recurrence import Recurrence
from keras_es.network.passes import Scope
from keras_es.objectives.simulators import Gym

_LONGEST_BEHAVIOR = 1_000_000


def import_gymnasium() -> Any:
    try:
        import gymnasium
    except ImportError as error:
        raise ImportError("`fitness.Gym` needs Gymnasium. Run: pip install gymnasium") from error
    return gymnasium


def make_environment(gym: Gym) -> Any:
    return import_gymnasium().make(gym.env_id) if isinstance(gym.env_id, str) else gym.env_id()


class Spaces:
    """What a policy must know of an environment."""

    def __init__(self, gym: Gym, network: keras.Model) -> None:
        spaces = import_gymnasium().spaces
        with make_environment(gym) as environment:
            observation, self._action = environment.observation_space, environment.action_space
            limits = (gym.max_steps, getattr(environment.spec, "max_episode_steps", None))
        self.horizon: int | None = min(filter(None, limits), default=None)
        self._network, self._recurrence = network, Recurrence(network)
        self.inputs = Inputs(observation, spaces, network, bool(self._recurrence.layers))
        self.actions = _actions(self._action, spaces, network)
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

    def check(self) -> None:
        """Build the network if it is not yet built, and refuse it if it does not fit."""
        inputs, network, recurrence = self.inputs, self._network, self._recurrence
        try:
            inputs.check_names()
            if not network.built:
                network(inputs.of_rows(ops.zeros((1, *inputs.shape))))
            with Scope():
                x = inputs.of_rows(ops.zeros((2, *inputs.shape)))
                outputs, _ = recurrence.call(x, recurrence.first_states(2))
        except Exception as error:
            raise ValueError(
                f"The network does not take this environment's observations, of shape "
                f"{inputs.shape} from {inputs.space}. {inputs.advice}. The cause: {error}"
            ) from error
        wanted = self.actions.units
        given = keras.tree.map_structure(lambda output: tuple(output.shape[1:]), outputs)
        if keras.tree.is_nested(outputs) or math.prod(given) != wanted:
            raise ValueError(
                f"The action space {self._action} needs a network with one output of {wanted} "
                f"units. End it with `Dense({wanted})`. Received: outputs of shape {given}"
            )
        recurrence.warn_of_forgetting()


def _actions(space: Any, spaces: Any, network: keras.Model) -> actions.Actions:
    match space:
        case spaces.Discrete():
            return actions.Discrete(space)
        case spaces.MultiDiscrete():
            return actions.MultiDiscrete(space)
        case spaces.MultiBinary():
            return actions.MultiBinary(space, network)
        case spaces.Box():
            return actions.Box(space)
    raise ValueError(
        "`fitness.Gym` needs `Box`, `Discrete`, `MultiDiscrete` or `MultiBinary` actions. Wrap the "
        f"environment in a `gymnasium.ActionWrapper`, or use `fitness.BlackBox`. Received: {space}"
    )
