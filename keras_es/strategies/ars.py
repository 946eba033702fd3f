"""Augmented random search (Mania et al. 2018, arXiv 1803.07055)."""

import dataclasses

import keras
from keras import ops

from keras_es.core import checks
from keras_es.core.population import Population
from keras_es.core.seams import Estimate, Evaluator
from keras_es.core.shaping import demote_non_finite, z_score
from keras_es.core.types import Key, State, Tensor
from keras_es.strategies.base import WEIGHT_SIGMA, PopulationStrategy, Sigma


@keras.saving.register_keras_serializable("keras_es")
@dataclasses.dataclass(frozen=True, kw_only=True)
class ARS(PopulationStrategy):
    """Mirrored Gaussian candidates `theta +- sigma * delta_k`, of which only the best pairs count.

    Pairs are ranked by their higher score. With the best b of them, and the standard deviation
    `s` of their 2b scores `r`, the estimate is `-1 / (b s) * sum_k (r_k+ - r_k-) * delta_k`.
    The paper's optimizer is `SGD`, and its V2 is the `normalize` of `fitness.Gym`.

    Args:
        population_size: The number of candidates in a step; even. Defaults to `128`.
        sigma: As in `OpenES`. Defaults to `0.02`.
        top_pairs: The number b. Defaults to `None`: half of the pairs, rounded up.
        chunk_size: As in `OpenES`. Defaults to `None`.
    """

    sigma: Sigma = WEIGHT_SIGMA
    top_pairs: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        pairs, top = self._sampling.directions, self.top_pairs
        if top is not None and checks.integer("top_pairs", top, minimum=1) > pairs:
            raise ValueError(
                f"`top_pairs` cannot exceed the {pairs} pairs of the population. Lower it, or "
                f"raise `population_size`. Received: top_pairs={top}"
            )

    def _estimate(self, state: State, evaluator: Evaluator, key: Key, sigma: Tensor) -> Estimate:
        sigmas, pairs = [sigma] * len(state.weights), self._sampling.directions
        population = Population(state.weights, sigmas, key, self._sampling, evaluator.layout)
        scores = ops.ravel(evaluator.scores(population))
        table = ops.reshape(demote_non_finite(scores), (pairs, 2))
        count = int(self.top_pairs or (pairs + 1) // 2)
        _, best = ops.top_k(ops.max(table, 1), count)
        kept = ops.reshape(z_score(ops.ravel(ops.take(table, best, axis=0))), (count, 2))
        gains = ops.scatter(best[:, None], kept[:, 0] - kept[:, 1], (pairs,))
        return Estimate(population.combine(-gains / count), scores, ops.any(ops.isfinite(scores)))
