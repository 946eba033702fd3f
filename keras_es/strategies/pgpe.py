"""Parameter-exploring policy gradients, as in Toklu et al. 2020 (arXiv 2008.02387)."""

import dataclasses

import keras
from keras import ops

from keras_es.core import checks
from keras_es.core.seams import Estimate, Evaluator
from keras_es.core.shaping import SHAPERS, demote_non_finite
from keras_es.core.types import Key, State, Tensor
from keras_es.strategies.base import AdaptiveStrategy

_MOST_CHANGE = 0.2  # of a sigma in one step


@keras.saving.register_keras_serializable("keras_es")
@dataclasses.dataclass(frozen=True, kw_only=True)
class PGPE(AdaptiveStrategy):
    """Mirrored Gaussian candidates `theta +- delta_i`, with a sigma for each weight that is learnt.

    With n pairs and their shaped scores `u_i+` and `u_i-`, whose mean is 0:

        estimate = -1/n * sum_i delta_i * (u_i+ - u_i-) / 2
        sigma   += sigma_learning_rate/n * sum_i (u_i+ + u_i-) / 2 * (delta_i^2 - sigma^2) / sigma

    A step changes a sigma by at most 20%. The paper's optimizer is `keras_es.optimizers.ClipUp`.

    Args:
        population_size: The number of candidates in a step; even. Defaults to `128`.
        initial_sigma: Each weight's first standard deviation. A Keras `LearningRateSchedule`
            goes on scaling what has been learnt. Defaults to `0.02`.
        sigma_learning_rate: Defaults to `0.1`.
        shaping: As in `OpenES`. Defaults to `"centered_rank"`.
        chunk_size: As in `OpenES`. Defaults to `None`.
    """

    sigma_learning_rate: float = 0.1
    shaping: str | None = "centered_rank"

    def __post_init__(self) -> None:
        checks.positive("sigma_learning_rate", self.sigma_learning_rate, or_zero=True)
        checks.choice("shaping", self.shaping, SHAPERS)
        super().__post_init__()

    def _estimate(self, state: State, evaluator: Evaluator, key: Key, sigma: Tensor) -> Estimate:
        spreads = state.memory["spreads"]
        population = self._population(state, evaluator, key, sigma)
        scores = ops.ravel(evaluator.scores(population))
        utilities = SHAPERS[self.shaping](demote_non_finite(scores)) / population.sampling.size
        gradients = population.combine(-sigma * population.per_direction(utilities))
        # The utilities sum to zero, so the term in sigma^2 drops out.
        sums = population.combine(ops.sum(ops.reshape(utilities, (-1, 2)), 1), squared=True)
        rate, most = float(self.sigma_learning_rate), _MOST_CHANGE
        spreads = [
            spread * (1 + ops.clip(rate * ops.divide_no_nan(total, spread**2), -most, most))
            for spread, total in zip(spreads, sums, strict=True)
        ]
        return Estimate(gradients, scores, ops.any(ops.isfinite(scores)), {"spreads": spreads})
