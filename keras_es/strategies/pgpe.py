"""A strategy that learns a sigma for each weight from mirrored candidates."""

import dataclasses
from typing import ClassVar

import keras
from keras import ops

from keras_es.core import Tensor, Tree, checks
from keras_es.sampling.shaping import SHAPERS
from keras_es.strategies.ask_tell import Strategy
from keras_es.strategies.base import Sigma
from keras_es.strategies.population import Population, Sampling

_MAX_CHANGE = 0.2  # of a sigma in one step, as a share of it


@keras.saving.register_keras_serializable("keras_es")
@dataclasses.dataclass(frozen=True, kw_only=True)
class PGPE(Strategy):
    """Parameter-exploring policy gradients, as in Toklu et al. 2020 (arXiv 2008.02387).

    The candidates `theta +- delta_i` are Gaussian, with a sigma for each weight that is learnt.
    With n pairs and their shaped scores `u_i+` and `u_i-`, whose mean is 0:

        estimate = -1/n * sum_i delta_i * (u_i+ - u_i-) / 2
        sigma   += sigma_learning_rate/n * sum_i (u_i+ + u_i-) / 2 * (delta_i^2 - sigma^2) / sigma

    A step changes a sigma by at most 20%. The paper's optimizer is `keras_es.optimizers.ClipUp`.

    ```python
    strategy = keras_es.strategies.PGPE(initial_sigma=0.1)
    model = keras_es.ESModel(network, strategy)
    model.compile(keras_es.optimizers.ClipUp(), "mse")
    ```

    Args:
        population_size: The number of candidates in a step; even. Defaults to `128`.
        initial_sigma: Each weight's first standard deviation. A Keras `LearningRateSchedule`
            goes on scaling what has been learnt. Defaults to `None`: it starts at 0.02, and is
            adapted to the scores.
        sigma_learning_rate: How fast the sigmas are learnt. Defaults to `0.1`.
        shaping: As in `OpenES`. Defaults to `"centered_rank"`.
        chunk_size: As in `OpenES`. Defaults to `None`.
    """

    initial_sigma: Sigma | None = None
    # As a `ClassVar`, `sigma` is no argument. The base class reads `initial_sigma` through it.
    sigma: ClassVar = property(lambda self: self.initial_sigma)  # type: ignore[misc]
    sigma_learning_rate: float = 0.1
    shaping: str | None = "centered_rank"

    def __post_init__(self) -> None:
        checks.positive("sigma_learning_rate", self.sigma_learning_rate, or_zero=True)
        checks.choice("shaping", self.shaping, SHAPERS)
        super().__post_init__()
        checks.pairs(self.population_size)

    def init(self, weights: list[Tensor]) -> Tree:
        return {"scales": [ops.ones_like(weight) for weight in weights]}

    def ask(self, state: Tree) -> Sampling:
        return Sampling(mirrored=True, scales=state["scales"])

    def tell(self, state: Tree, population: Population) -> tuple[list[Tensor], Tree]:
        utilities = population.shaped(self.shaping) / population.size
        gradients = population.combine_noise(-population.sigma * utilities)

        # The utilities sum to zero, so the term in sigma^2 drops out.
        weighted_squares = population.combine_noise(utilities, squared=True)
        rate = float(self.sigma_learning_rate)
        scales = []
        for scale, squares in zip(state["scales"], weighted_squares, strict=True):
            relative_change = rate * ops.divide_no_nan(squares, scale**2)
            scales.append(scale * (1 + ops.clip(relative_change, -_MAX_CHANGE, _MAX_CHANGE)))
        return gradients, {"scales": scales}
