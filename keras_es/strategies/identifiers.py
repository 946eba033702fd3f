"""From what a user passes as `strategy=` to a strategy."""

from collections.abc import Callable

from keras_es import strategies
from keras_es.assembly.request import Choices
from keras_es.assembly.strategy import BaseStrategy
from keras_es.core.settings import Default

_NAMES: dict[str, Callable[[], BaseStrategy | None]] = {
    "auto": lambda: None,
    "open_es": strategies.OpenES,
    "per_example_es": strategies.PerExampleES,
    "layerwise": strategies.Layerwise,
    "local_heads": strategies.LocalHeads,
    "pgpe": strategies.PGPE,
    "snes": strategies.SNES,
    "sep_cma": strategies.SepCMA,
    "ars": strategies.ARS,
    "random_walk": strategies.RandomWalk,
    "noisy_backprop": strategies.NoisyBackprop,
}


def get(identifier: object) -> BaseStrategy | None:
    """None stands for "auto"."""
    if isinstance(identifier, BaseStrategy):
        return identifier
    if isinstance(identifier, str) and identifier.lower() in _NAMES:
        return _NAMES[identifier.lower()]()
    raise ValueError(
        f"Unknown `strategy`. Use one of {', '.join(map(repr, _NAMES))}, or an instance such as "
        f"`keras_es.strategies.OpenES()`. Received: strategy={identifier!r}"
    )


def automatic(simulates: bool, choices: Choices) -> BaseStrategy:
    if simulates:
        # Ranks would count a small gain for as much as the rare rollout that finds a new way.
        # A plain z-score would see nothing but the marks of failed runs.
        sigma = Default(choices.sigma or 0.1)
        return strategies.OpenES(population_size=64, sigma=sigma, shaping="clipped_z_score")
    return strategies.OpenES() if choices.per_example is False else strategies.PerExampleES()
