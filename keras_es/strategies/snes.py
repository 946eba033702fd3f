"""Separable natural evolution strategies (Wierstra et al. 2011, arXiv 1106.4487)."""

import dataclasses
import math

import keras
import numpy as np
from keras import ops

from keras_es.core import checks
from keras_es.core.population import Sampling
from keras_es.core.seams import Estimate, Evaluator
from keras_es.core.shaping import centered, demote_non_finite, places
from keras_es.core.types import Key, State, Tensor
from keras_es.strategies.base import AdaptiveStrategy


@keras.saving.register_keras_serializable("keras_es")
@dataclasses.dataclass(frozen=True, kw_only=True)
class SNES(AdaptiveStrategy):
    """Gaussian candidates `theta + sigma * s_k`, with a sigma for each weight that is learnt.

    The candidate of rank k, from the best, has the utility `max(0, ln(N/2 + 1) - ln k)`, scaled
    to a sum of 1, less `1/N`. Then

        estimate = -sigma * sum_k u_k * s_k
        sigma   *= exp(sigma_learning_rate / 2 * sum_k u_k * (s_k^2 - 1))

    The paper's optimizer is `SGD(1.0)`.

    Args:
        population_size: The number of candidates in a step. Defaults to `128`.
        initial_sigma: Each weight's first standard deviation. A Keras `LearningRateSchedule`
            goes on scaling what has been learnt. Defaults to `0.02`.
        sigma_learning_rate: Defaults to `None`: `(3 + ln d) / (5 sqrt(d))` for d weights.
        chunk_size: As in `OpenES`. Defaults to `None`.
    """

    sigma_learning_rate: float | None = None

    def __post_init__(self) -> None:
        if self.sigma_learning_rate is not None:
            checks.positive("sigma_learning_rate", self.sigma_learning_rate, or_zero=True)
        super().__post_init__()

    @property
    def _sampling(self) -> Sampling:
        return super()._sampling._replace(mirrored=False)

    def _estimate(self, state: State, evaluator: Evaluator, key: Key, sigma: Tensor) -> Estimate:
        spreads = state.memory["spreads"]
        population = self._population(state, evaluator, key, sigma)
        scores = ops.ravel(evaluator.scores(population))
        utilities = _utilities(demote_non_finite(scores))
        gradients = population.combine(-sigma * utilities)
        count, rate = sum(math.prod(s.shape) for s in spreads), self.sigma_learning_rate
        rate = (3 + math.log(count)) / (5 * math.sqrt(count)) if rate is None else float(rate)
        # The utilities sum to zero, so the 1 in s^2 - 1 drops out.
        spreads = [
            spread * ops.exp(rate / 2 * ops.divide_no_nan(total, spread**2))
            for spread, total in zip(spreads, population.combine(utilities, True), strict=True)
        ]
        return Estimate(gradients, scores, ops.any(ops.isfinite(scores)), {"spreads": spreads})


def _utilities(scores: Tensor) -> Tensor:
    """Equal scores share the mean utility of their ranks."""
    size = scores.shape[0]
    by_rank = np.maximum(0, np.log(size / 2 + 1) - np.log(np.arange(1, size + 1)))
    sums = ops.array(np.r_[0, np.cumsum(by_rank / by_rank.sum())], scores.dtype)
    below, above = places(scores)
    shared = ops.take(sums, size - below) - ops.take(sums, above)
    return centered(shared / ops.cast(size - below - above, scores.dtype))
