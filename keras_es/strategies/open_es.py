"""The textbook evolution strategy (Salimans et al. 2017, arXiv 1703.03864)."""

import dataclasses
import math
from typing import ClassVar

import keras
from keras import ops

from keras_es.core import checks
from keras_es.core.directions import Direction
from keras_es.core.population import Population
from keras_es.core.seams import Estimate, Evaluator
from keras_es.core.shaping import SHAPERS, demote_non_finite
from keras_es.core.types import Key, State, Tensor
from keras_es.strategies.base import WEIGHT_SIGMA, PopulationStrategy, Sigma


@keras.saving.register_keras_serializable("keras_es")
@dataclasses.dataclass(frozen=True, kw_only=True)
class OpenES(PopulationStrategy):
    """Each candidate perturbs the whole model and gets one score for the minibatch.

    With N candidates `theta + sigma * eps_i` and their shaped scores `u_i`, the estimate is
    `-1 / (N sigma) * sum_i u_i * eps_i`. It works with every model and objective.

    Args:
        population_size: The number of candidates in a step. Defaults to `128`.
        sigma: The standard deviation of the noise on each weight: a number, or a Keras
            `LearningRateSchedule` over steps. Defaults to `0.02`, which grows while all
            candidates have the same score.
        mirrored: Whether candidates come in pairs, `+eps` and `-eps`. Defaults to `True`.
        shaping: `"centered_rank"` (the default), `"z_score"`, `"centered_rank_z_score"` for both
            in turn, or `None` for the raw scores less their mean.
        noise_rank: If set, the noise on Dense kernels has this rank, which is much faster for
            wide layers. Defaults to `None`, full rank.
        weight_penalty: Each candidate's score is lowered by this times the mean square of its
            weights, before shaping. Defaults to `0.0`.
        distribution: `"rademacher"` (the default: +1 or -1) or `"gaussian"`.
        chunk_size: The most candidates that are scored at once. It changes the result by rounding
            only. Defaults to `None`, a fixed rule on the network and the batch.
    """

    sigma: Sigma = WEIGHT_SIGMA
    mirrored: bool = True
    shaping: str | None = "centered_rank"
    noise_rank: int | None = None
    weight_penalty: float = 0.0
    distribution: str = "rademacher"

    _divides_by_sigma: ClassVar = True

    def __post_init__(self) -> None:
        checks.choice("mirrored", self.mirrored, (True, False))
        checks.choice("shaping", self.shaping, SHAPERS)
        checks.positive("weight_penalty", self.weight_penalty, or_zero=True)
        super().__post_init__()

    def _estimate(self, state: State, evaluator: Evaluator, key: Key, sigma: Tensor) -> Estimate:
        sampling, weights = self._sampling, state.weights
        population = Population(weights, [sigma] * len(weights), key, sampling, evaluator.layout)
        scores = penalized = ops.reshape(evaluator.scores(population), (-1,))
        if self.weight_penalty:
            penalized = scores - float(self.weight_penalty) * _mean_squares(population)
        utilities = SHAPERS[self.shaping](demote_non_finite(penalized))
        gradients = population.combine(
            -population.per_direction(utilities) / (sampling.size * sigma)
        )
        return Estimate(gradients, scores, ops.any(ops.isfinite(scores)))


def _mean_squares(population: Population) -> Tensor:
    """The mean square of each candidate's weights."""

    def total(direction: Direction, sign: float) -> Tensor:
        parts = zip(direction, population.weights, population.sigmas, strict=True)
        return sum(
            ops.cast(noise.squared_norm(weight, sign * sigma), keras.config.floatx())
            for noise, weight, sigma in parts
        )

    signs = population.sampling.signs
    totals = population.map(lambda direction: ops.stack([total(direction, s) for s in signs]))
    return ops.reshape(totals, (-1,)) / sum(math.prod(w.shape) for w in population.weights)
