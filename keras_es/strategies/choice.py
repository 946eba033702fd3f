"""From the argument `strategy` of an `ESModel` to the strategy that it uses."""

from collections.abc import Callable

from keras_es.sources import Choices, Request
from keras_es.strategies.ars import ARS
from keras_es.strategies.base import BaseStrategy
from keras_es.strategies.cma_es import CMAES
from keras_es.strategies.hybrid import Hybrid
from keras_es.strategies.layerwise import Layerwise
from keras_es.strategies.local_heads import LocalHeads
from keras_es.strategies.noisy_backprop import NoisyBackprop
from keras_es.strategies.open_es import OpenES
from keras_es.strategies.per_example import PerExampleES
from keras_es.strategies.pgpe import PGPE
from keras_es.strategies.random_walk import RandomWalk
from keras_es.strategies.sep_cma import SepCMA
from keras_es.strategies.snes import SNES

_NAMES: dict[str, Callable[[], BaseStrategy | None]] = {
    "auto": lambda: None,
    "open_es": OpenES,
    "per_example_es": PerExampleES,
    "hybrid": Hybrid,
    "layerwise": Layerwise,
    "local_heads": LocalHeads,
    "pgpe": PGPE,
    "snes": SNES,
    "sep_cma": SepCMA,
    "cma_es": CMAES,
    "ars": ARS,
    "random_walk": RandomWalk,
    "noisy_backprop": NoisyBackprop,
}
_SIMULATOR_SIGMA = 0.1  # until the policy's shapes are known


def identify_strategy(identifier: object) -> BaseStrategy | None:
    """The strategy for a name or an instance. None stands for "auto"."""
    if isinstance(identifier, BaseStrategy):
        return identifier
    if isinstance(identifier, str) and identifier.lower() in _NAMES:
        return _NAMES[identifier.lower()]()
    raise ValueError(
        f"Unknown `strategy`. Use one of {', '.join(map(repr, _NAMES))}, or an instance such as "
        f"`keras_es.strategies.OpenES()`. Received: strategy={identifier!r}"
    )


def choose_strategy(given: BaseStrategy | None, request: Request, choices: Choices) -> BaseStrategy:
    """The `given` strategy or that of "auto", with the population that has been chosen for it."""
    strategy = given
    if strategy is None:
        strategy = _choose_automatically(request, choices)
    is_open = isinstance(strategy, PerExampleES) and strategy.population_size is None
    if is_open and choices.population_size:
        population_size = request.walker_population(choices.population_size)
        return strategy._with_choices(population_size=population_size, _has_chosen_population=True)
    return strategy


def _choose_automatically(request: Request, choices: Choices) -> BaseStrategy:
    if request.simulates:
        # Ranks would count a small improvement for as much as the rare episode that finds a new
        # way. A plain z-score would see nothing but the marks of failed runs.
        strategy = OpenES(population_size=64, shaping="clipped_z_score")
        return strategy._with_choices(_default_sigma=choices.sigma or _SIMULATOR_SIGMA)
    if choices.per_example is False:
        return OpenES()
    return PerExampleES()
