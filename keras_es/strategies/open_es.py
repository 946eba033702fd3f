"""The textbook evolution strategy (Salimans et al. 2017, arXiv 1703.03864)."""

import dataclasses
from typing import ClassVar

import keras

from keras_es.core import Tensor, Tree, checks
from keras_es.sampling.shaping import SHAPERS
from keras_es.strategies.ask_tell import Strategy
from keras_es.strategies.population import Population, Sampling


@keras.saving.register_keras_serializable("keras_es")
@dataclasses.dataclass(frozen=True, kw_only=True)
class OpenES(Strategy):
    """Each candidate perturbs the whole model and gets one score for the minibatch.

    With N candidates `theta + sigma * eps_i` and their shaped scores `u_i`, the estimate is
    `-1 / (N sigma) * sum_i u_i * eps_i`. It works with every model and objective.

    ```python
    strategy = keras_es.strategies.OpenES(population_size=64, sigma=0.05)
    model = keras_es.ESModel(network, strategy)
    model.compile("adam", "mse")
    ```

    Args:
        population_size: The number of candidates in a step. Defaults to `128`.
        sigma: The standard deviation of the noise on each weight: a number, or a Keras
            `LearningRateSchedule` over steps. Defaults to `None`: it starts at 0.02, and is adapted
            to the scores.
        mirrored: Whether candidates come in pairs, `+eps` and `-eps`. Defaults to `True`.
        shaping: `"centered_rank"` (the default), `"z_score"`, `"centered_rank_z_score"` for both
            in turn, `"clipped_z_score"`, which limits the effect of far worse scores, or
            `None` for the raw scores less their mean.
        noise_rank: If set, the noise on Dense kernels has this rank. On wide layers, that makes a
            step cheaper and its estimate noisier. Defaults to `None`, full rank.
        weight_penalty: Each candidate's score is lowered by this times the mean square of its
            weights, before shaping. Defaults to `0.0`.
        distribution: `"rademacher"` (the default: +1 or -1) or `"gaussian"`.
        chunk_size: The most candidates that are scored at once. It changes the result by rounding
            only. Defaults to `None`: it follows from the sizes of the network and the batch.
    """

    mirrored: bool = True
    shaping: str | None = "centered_rank"
    noise_rank: int | None = None
    weight_penalty: float = 0.0
    distribution: str = "rademacher"

    divides_by_sigma: ClassVar = True

    def __post_init__(self) -> None:
        checks.choice("shaping", self.shaping, SHAPERS)
        checks.positive("weight_penalty", self.weight_penalty, or_zero=True)
        checks.rank(self.noise_rank)
        super().__post_init__()
        if self.ask({}).mirrored:
            checks.pairs(self.population_size, ", or pass `mirrored=False`")

    def ask(self, state: Tree) -> Sampling:
        return Sampling(
            mirrored=self.mirrored, distribution=self.distribution, rank=self.noise_rank
        )

    def tell(self, state: Tree, population: Population) -> tuple[list[Tensor], Tree]:
        utilities = population.shaped(self.shaping, self.weight_penalty)
        return population.combine_noise(-utilities / (population.size * population.sigma)), state
