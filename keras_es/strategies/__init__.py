"""The ways to move a network's weights, given the scores of perturbed copies."""

from collections.abc import Callable

from keras_es.sources import Choices, Request
from keras_es.strategies.ars import ARS
from keras_es.strategies.ask_tell import Strategy
from keras_es.strategies.base import BaseStrategy
from keras_es.strategies.layerwise import Layerwise
from keras_es.strategies.local_heads import LocalHeads
from keras_es.strategies.noisy_backprop import NoisyBackprop
from keras_es.strategies.open_es import OpenES
from keras_es.strategies.per_example_es import PerExampleES
from keras_es.strategies.pgpe import PGPE
from keras_es.strategies.population import Population, Sampling
from keras_es.strategies.random_walk import RandomWalk
from keras_es.strategies.sep_cma import SepCMA
from keras_es.strategies.snes import SNES

__all__ = [
    "ARS",
    "PGPE",
    "SNES",
    "Layerwise",
    "LocalHeads",
    "NoisyBackprop",
    "OpenES",
    "PerExampleES",
    "Population",
    "RandomWalk",
    "Sampling",
    "SepCMA",
    "Strategy",
]

_NAMES: dict[str, Callable[[], BaseStrategy | None]] = {
    "auto": lambda: None,
    "open_es": OpenES,
    "per_example_es": PerExampleES,
    "layerwise": Layerwise,
    "local_heads": LocalHeads,
    "pgpe": PGPE,
    "snes": SNES,
    "sep_cma": SepCMA,
    "ars": ARS,
    "random_walk": RandomWalk,
    "noisy_backprop": NoisyBackprop,
}


def identified(identifier: object) -> BaseStrategy | None:
    """None stands for "auto"."""
    if isinstance(identifier, BaseStrategy):
        return identifier
    if isinstance(identifier, str) and identifier.lower() in _NAMES:
        return _NAMES[identifier.lower()]()
    raise ValueError(
        f"Unknown `strategy`. Use one of {', '.join(map(repr, _NAMES))}, or an instance such as "
        f"`keras_es.strategies.OpenES()`. Received: strategy={identifier!r}"
    )


def chosen(given: BaseStrategy | None, request: Request, choices: Choices) -> BaseStrategy:
    """The strategy that is used: the given one or else "auto", with what has been chosen for it."""
    if given is None and request.simulates:
        # Ranks would count a small gain for as much as the rare rollout that finds a new way.
        # A plain z-score would see nothing but the marks of failed runs.
        open_es = OpenES(population_size=64, shaping="clipped_z_score")
        return open_es._with_choices(_default_sigma=choices.sigma or 0.1)
    strategy = given or (OpenES() if choices.per_example is False else PerExampleES())
    if choices.population_size and isinstance(strategy, PerExampleES):
        population_size = request.for_each_walker(choices.population_size)
        return strategy._with_choices(population_size=population_size)
    return strategy
