"""Opens Gymnasium environments, and finds the user's code behind a simulator."""

import sys
from collections.abc import Callable
from typing import Any, TypeVar

from keras_es.fitness import BlackBox, Gym

_MOST_ENVIRONMENTS = 1_000_000
_Plan = TypeVar("_Plan")
_Episode = TypeVar("_Episode")


def import_gymnasium() -> Any:
    try:
        import gymnasium
    except ImportError as error:
        raise ImportError("`fitness.Gym` needs Gymnasium. Run: pip install gymnasium") from error
    return gymnasium


def make_environment(gym: Gym) -> Any:
    if isinstance(gym.env_id, str):
        return import_gymnasium().make(gym.env_id)
    return gym.env_id()


def list_user_code(simulator: BlackBox | Gym) -> list[object]:
    """The user's functions and classes that a simulator runs, and any registered arguments."""
    if isinstance(simulator, BlackBox):
        return [simulator.fn]
    if not isinstance(simulator.env_id, str):
        return [simulator.behavior, simulator.env_id]
    _, _, registered_id = simulator.env_id.rpartition(":")  # an id may begin with "module:"
    spec = import_gymnasium().registry.get(registered_id)
    if spec is None:  # Gymnasium completes an id that lacks its version
        return [simulator.behavior]
    entry_point = spec.entry_point
    if isinstance(entry_point, str):
        module, _, name = entry_point.partition(":")
        entry_point = getattr(sys.modules.get(module), name, None)
    return [simulator.behavior, entry_point, spec.kwargs]


class Environments:
    """Instances of one environment, which stay open from one episode to the next."""

    def __init__(self, gym: Gym) -> None:
        self._gym = gym
        self._instances: list[Any] = []
        self._proven_count = 1  # this many have run side by side, or need no proof
        self._limit = _MOST_ENVIRONMENTS  # lowered once one more has failed to start

    def start_episodes(
        self, plans: list[_Plan], start_episode: Callable[[Any, _Plan], _Episode]
    ) -> list[_Episode]:
        """`start_episode(environment, plan)` for as many of the first plans as can run at once.

        Some simulators allow one instance in a process, and raise when another is made or reset.
        """
        if len(plans) > _MOST_ENVIRONMENTS:
            raise ValueError(
                f"At most {_MOST_ENVIRONMENTS:,} environments can run side by side. Lower "
                f"`episodes`, or the strategy's `chunk_size`. Received: a product of {len(plans):,}"
            )
        episodes = []
        for index, plan in enumerate(plans[: self._limit]):
            try:
                self.open(index + 1)
                episodes.append(start_episode(self._instances[index], plan))
            except Exception:
                if index < self._proven_count:  # so the number of instances is not the cause
                    raise
                self._limit = index
                self.close()
                return self.start_episodes(plans, start_episode)
            if index > 0 and self._instances[index] is self._instances[index - 1]:
                raise ValueError(
                    "Episodes run side by side, so `env_id` must make a new environment at each "
                    "call. It returned the same one twice. Pass `lambda: gymnasium.make(...)`, or "
                    "give the strategy `chunk_size=1` to play one episode at a time."
                )
        self._proven_count = max(self._proven_count, len(episodes))
        return episodes

    def open(self, count: int) -> None:
        """Have this many instances open, or as many as can be."""
        while len(self._instances) < min(count, self._limit):
            self._instances.append(make_environment(self._gym))

    def close(self) -> None:
        while self._instances:
            self._instances.pop().close()
