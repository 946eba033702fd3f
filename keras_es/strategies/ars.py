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
        sigma: As in `OpenES`. Defaults to `0.02`.
        top_pairs: The number b. Defaults to `None`: half of the pairs, rounded up.
        chunk_size: As in `OpenES`. Defaults to `None`.
    """

    top_pairs: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.pairs(self.population_size)
        pairs, top = self.population_size // 2, self.top_pairs
        if top is not None and checks.integer("top_pairs", top, minimum=1) > pairs:
            raise ValueError(
                f"`top_pairs` cannot exceed the {pairs} pairs of the population. Lower it, or "
                f"raise `population_size`. Received: top_pairs={top}"
            )

    def ask(self, state: Tree) -> Sampling:
        return Sampling(mirrored=True)

    def tell(self, state: Tree, population: Population) -> tuple[list[Tensor], Tree]:
        table = ops.reshape(population.scores, (-1, 2))
        count = int(self.top_pairs or (table.shape[0] + 1) // 2)
        _, best = ops.top_k(ops.max(table, 1), count)
        kept = ops.reshape(z_score(ops.ravel(ops.take(table, best, axis=0))), (count, 2))
        utilities = ops.ravel(ops.scatter(best[:, None], kept, tuple(table.shape)))
        return population.combine_noise(-utilities / count), state
