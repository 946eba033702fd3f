"""Opens Gymnasium environments: one for each episode, or as many as there can be at once."""

from collections.abc import Callable
from typing import Any, TypeVar

from keras_es.objectives.simulators import Gym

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
