"""Separable CMA-ES (Ros and Hansen 2008). It uses only what any user's strategy may."""

import dataclasses
import math
from typing import Any, ClassVar

import keras
import numpy as np
from keras import ops

from keras_es.strategies.ask_tell import Strategy
from keras_es.strategies.population import Population, Sampling


@keras.saving.register_keras_serializable("keras_es")
@dataclasses.dataclass(frozen=True, kw_only=True)
class SepCMA(Strategy):
    """CMA-ES with a diagonal covariance C, so that its time and memory are linear in the weights.

    Candidates are `theta + sigma * y_k`, with `y_k` drawn from `N(0, C)`. The better half get
    weights `w_k` that fall with the logarithm of their rank, and the estimate is
    `-sigma * sum_k w_k * y_k`. Two evolution paths, which are running sums of those steps, adapt
    C and sigma. With `SGD(1.0)` a step is the paper's. It is for a score that stays the same from
    step to step, as on a simulator or a whole data set: small batches mislead its sigma.

    ```python
    strategy = keras_es.strategies.SepCMA(population_size=16)
    model = keras_es.ESModel(network, strategy)
    model.compile(keras.optimizers.SGD(1.0), "mse")
    ```

    Args:
        population_size: The number of candidates in a step. The paper has `4 + 3 ln d` for d
            weights, which suits a score without noise. Defaults to `128`.
        initial_sigma: Each weight's first standard deviation. A Keras `LearningRateSchedule`
            goes on scaling what has been learnt. Defaults to `0.02`.
        chunk_size: As in `OpenES`. Defaults to `None`.
    """

    initial_sigma: Any = None
    sigma: ClassVar = property(lambda self: self.initial_sigma)  # type: ignore[misc]

    def init(self, weights: list[Any]) -> dict[str, Any]:
        dtype = keras.config.floatx()  # half precision would lose the small changes in C
        return {
            "step_size": 1.0,  # over `initial_sigma`
            "variances": [ops.ones_like(weight, dtype) for weight in weights],
            "sigma_path": [ops.zeros_like(weight, dtype) for weight in weights],
            "covariance_path": [ops.zeros_like(weight, dtype) for weight in weights],
            "filled": 0.0,  # the variance that the path of sigma has reached since it was zero
        }

    def ask(self, state: dict[str, Any]) -> Sampling:
        return Sampling(scales=[state["step_size"] * ops.sqrt(c) for c in state["variances"]])

    def tell(self, state: dict[str, Any], population: Population) -> tuple[list[Any], Any]:
        size, step_size, variances = population.size, state["step_size"], state["variances"]
        n = sum(math.prod(c.shape) for c in variances)
        parents = size // 2
        weights = np.maximum(0, np.log(parents + 1) - np.log(np.arange(1, size + 1)))
        weights /= weights.sum()

        # The paper's constants. A diagonal can learn (n + 2) / 3 times as fast as a full matrix.
        mu = float(1 / np.sum(weights**2))
        c_sigma, c_c = (mu + 2) / (n + mu + 3), 4 / (n + 4)
        damping = 1 + 2 * max(0, math.sqrt((mu - 1) / (n + 1)) - 1) + c_sigma
        c_cov = 2 / (mu * (n + math.sqrt(2)) ** 2)
        c_cov += (1 - 1 / mu) * min(1, (2 * mu - 1) / ((n + 2) ** 2 + mu))
        c_cov = min(1, c_cov * (n + 2) / 3)
        expected_length = math.sqrt(n) * (1 - 1 / (4 * n) + 1 / (21 * n**2))

        shares = population.by_rank(weights)
        steps, squares = (
            [ops.cast(part, step_size.dtype) for part in population.combine_noise(shares, squared)]
            for squared in (False, True)
        )
        means = [step / step_size for step in steps]  # sum_k w_k y_k

        gain = math.sqrt(c_sigma * (2 - c_sigma) * mu)
        sigma_path = [
            (1 - c_sigma) * path + gain * ops.divide_no_nan(mean, ops.sqrt(c))
            for path, mean, c in zip(state["sigma_path"], means, variances, strict=True)
        ]
        length = ops.sqrt(sum(ops.sum(ops.square(path)) for path in sigma_path))
        filled = state["filled"] + c_sigma * (2 - c_sigma) * (1 - state["filled"])
        # While sigma is far too small and growing, the other path waits.
        steady = length / ops.sqrt(filled) < (1.4 + 2 / (n + 1)) * expected_length
        gain = ops.cast(steady, length.dtype) * math.sqrt(c_c * (2 - c_c) * mu)
        covariance_path = [
            (1 - c_c) * path + gain * mean
            for path, mean in zip(state["covariance_path"], means, strict=True)
        ]
        learnt = {
            "step_size": step_size * ops.exp(c_sigma / damping * (length / expected_length - 1)),
            "variances": [
                (1 - c_cov) * c
                + c_cov / mu * ops.square(path)
                + c_cov * (1 - 1 / mu) * ops.divide_no_nan(square, step_size**2)
                for c, path, square in zip(variances, covariance_path, squares, strict=True)
            ],
            "sigma_path": sigma_path,
            "covariance_path": covariance_path,
            "filled": filled,
        }

        # Equal scores rank nobody. Following them would only shrink sigma on a plateau.
        ranked = ops.max(population.scores) > ops.min(population.scores)
        gradients = [ops.where(ranked, -population.sigma * step, 0.0) for step in steps]
        state = keras.tree.map_structure(lambda a, b: ops.where(ranked, a, b), learnt, state)
        return gradients, state
