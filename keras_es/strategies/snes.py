"""A strategy that learns a sigma for each weight along the natural gradient."""

import dataclasses
import math
from typing import ClassVar

import keras
import numpy as np
from keras import ops

from keras_es.core import Tensor, Tree, checks
from keras_es.sampling.shaping import centered
from keras_es.strategies.ask_tell import Strategy
from keras_es.strategies.base import Sigma
from keras_es.strategies.population import Population, Sampling


@keras.saving.register_keras_serializable("keras_es")
@dataclasses.dataclass(frozen=True, kw_only=True)
class SNES(Strategy):
    """Separable natural evolution strategies (Wierstra et al. 2011, arXiv 1106.4487).

    The candidates `theta + sigma * s_k` are Gaussian, with a sigma for each weight that is learnt.
    The candidate of rank k, from the best, has the utility `max(0, ln(N/2 + 1) - ln k)`, scaled
    to a sum of 1, less `1/N`. Then

        estimate = -sigma * sum_k u_k * s_k
        sigma   *= exp(sigma_learning_rate / 2 * sum_k u_k * (s_k^2 - 1))

    The paper's optimizer is `SGD(1.0)`.

    ```python
    strategy = keras_es.strategies.SNES(initial_sigma=0.1)
    model = keras_es.ESModel(network, strategy)
    model.compile(keras.optimizers.SGD(1.0), "mse")
    ```

    Args:
        population_size: The number of candidates in a step. Defaults to `128`.
        initial_sigma: Each weight's first standard deviation. A Keras `LearningRateSchedule`
            goes on scaling what has been learnt. Defaults to `None`: it starts at 0.02, and is
            adapted to the scores.
        sigma_learning_rate: How fast the sigmas are learnt. Defaults to `None`:
            `(3 + ln d) / (5 sqrt(d))` for d weights.
        chunk_size: As in `OpenES`. Defaults to `None`.
    """

    initial_sigma: Sigma | None = None
    # As a `ClassVar`, `sigma` is no argument. The base class reads `initial_sigma` through it.
    sigma: ClassVar = property(lambda self: self.initial_sigma)  # type: ignore[misc]
    sigma_learning_rate: float | None = None

    def __post_init__(self) -> None:
        if self.sigma_learning_rate is not None:
            checks.positive("sigma_learning_rate", self.sigma_learning_rate, or_zero=True)
        super().__post_init__()

    def init(self, weights: list[Tensor]) -> Tree:
        return {"scales": [ops.ones_like(weight) for weight in weights]}

    def ask(self, state: Tree) -> Sampling:
        return Sampling(scales=state["scales"])

    def tell(self, state: Tree, population: Population) -> tuple[list[Tensor], Tree]:
        ranks = np.arange(1, population.size + 1)
        rank_weights = np.maximum(0, np.log(population.size / 2 + 1) - np.log(ranks))
        utilities = centered(population.by_rank(rank_weights / rank_weights.sum()))
        gradients = population.combine_noise(-population.sigma * utilities)

        if self.sigma_learning_rate is None:
            weight_count = sum(math.prod(scale.shape) for scale in state["scales"])
            rate = (3 + math.log(weight_count)) / (5 * math.sqrt(weight_count))
        else:
            rate = float(self.sigma_learning_rate)

        # The utilities sum to zero, so the 1 in s^2 - 1 drops out.
        weighted_squares = population.combine_noise(utilities, squared=True)
        scales = []
        for scale, squares in zip(state["scales"], weighted_squares, strict=True):
            scales.append(scale * ops.exp(rate / 2 * ops.divide_no_nan(squares, scale**2)))
        return gradients, {"scales": scales}
