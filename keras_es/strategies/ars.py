"""A strategy that follows only its best pairs of candidates."""

import dataclasses

import keras
from keras import ops

from keras_es.core import Tensor, Tree, checks
from keras_es.sampling.shaping import z_score
from keras_es.strategies.ask_tell import Strategy
from keras_es.strategies.population import Population, Sampling


@keras.saving.register_keras_serializable("keras_es")
@dataclasses.dataclass(frozen=True, kw_only=True)
class ARS(Strategy):
    """Augmented random search (Mania et al. 2018, arXiv 1803.07055).

    Of the mirrored Gaussian candidates `theta +- sigma * delta_k`, only the best pairs count.
    Pairs are ranked by their higher score. With the best b of them, and the standard deviation
    `s` of their 2b scores `r`, the estimate is `-1 / (b s) * sum_k (r_k+ - r_k-) * delta_k`.
    The paper's optimizer is `SGD`, and its V2 is the `normalize` of `fitness.Gym`.

    ```python
    strategy = keras_es.strategies.ARS(population_size=32, top_pairs=8)
    model = keras_es.ESModel(network, strategy)
    model.compile(keras.optimizers.SGD(0.02), "mse")
    ```

    Args:
        population_size: The number of candidates in a step; even. Defaults to `128`.
        sigma: As in `OpenES`. Defaults to `None`: it starts at 0.02, and is adapted to the scores.
        top_pairs: The number b. Defaults to `None`: half of the pairs, rounded up.
        chunk_size: As in `OpenES`. Defaults to `None`.
    """

    top_pairs: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.pairs(self.population_size)
        if self.top_pairs is None:
            return
        pairs = self.population_size // 2
        if checks.integer("top_pairs", self.top_pairs, minimum=1) > pairs:
            raise ValueError(
                f"`top_pairs` cannot exceed the {pairs} pairs of the population. Lower it, or "
                f"raise `population_size`. Received: top_pairs={self.top_pairs}"
            )

    def ask(self, state: Tree) -> Sampling:
        return Sampling(mirrored=True)

    def tell(self, state: Tree, population: Population) -> tuple[list[Tensor], Tree]:
        pair_scores = ops.reshape(population.scores, (-1, 2))
        pairs = pair_scores.shape[0]
        top_pairs = (pairs + 1) // 2 if self.top_pairs is None else int(self.top_pairs)
        _, top_indices = ops.top_k(ops.max(pair_scores, 1), top_pairs)

        # The best pairs get r / s, less a mean that cancels within each pair. The others get 0.
        top_scores = ops.take(pair_scores, top_indices, axis=0)
        top_utilities = ops.reshape(z_score(ops.ravel(top_scores)), (top_pairs, 2))
        utilities = ops.ravel(ops.scatter(top_indices[:, None], top_utilities, (pairs, 2)))
        return population.combine_noise(-utilities / top_pairs), state
