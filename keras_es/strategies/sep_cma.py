"""Separable CMA-ES (Ros and Hansen 2008). It uses only what any user's strategy may."""

import dataclasses
import math
from typing import Any, ClassVar, NamedTuple

import keras
import numpy as np
from keras import ops

from keras_es.strategies.ask_tell import Strategy
from keras_es.strategies.cumulation import control_step_size, cumulate
from keras_es.strategies.population import Population, Sampling


@keras.saving.register_keras_serializable("keras_es")
@dataclasses.dataclass(frozen=True, kw_only=True)
class SepCMA(Strategy):
    """CMA-ES with a diagonal covariance C (Ros and Hansen 2008), for more weights than `CMAES`.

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
            goes on scaling what has been learnt. Defaults to `None`: it starts at 0.02, and is
            adapted to the scores.
        chunk_size: As in `OpenES`. Defaults to `None`.
    """

    initial_sigma: Any = None
    # As a `ClassVar`, `sigma` is no argument. The base class reads `initial_sigma` through it.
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
        n = sum(math.prod(c.shape) for c in state["variances"])
        constants = choose_constants(n, population.size)
        step_size = state["step_size"]

        # Selection and recombination. The noise of candidate k is step_size * y_k.
        w = population.by_rank(constants.weights)
        steps = [ops.cast(step, step_size.dtype) for step in population.combine_noise(w)]
        squares = [ops.cast(s, step_size.dtype) for s in population.combine_noise(w, squared=True)]
        mean_y = [step / step_size for step in steps]
        mean_y_squared = [ops.divide_no_nan(square, step_size**2) for square in squares]

        # Step-size control: sigma grows if its path is longer than random steps would make it.
        sigma_path = update_sigma_path(state, mean_y, constants)
        path_length = ops.sqrt(sum(ops.sum(ops.square(path)) for path in sigma_path))
        control = control_step_size(
            path_length, state["filled"], n, constants.c_sigma, constants.mu_eff
        )

        # Covariance adaptation.
        covariance_path = update_covariance_path(state, mean_y, control.h_sigma, constants)
        variances = update_variances(state, covariance_path, mean_y_squared, constants)

        new_state = {
            "step_size": step_size * control.factor,
            "variances": variances,
            "sigma_path": sigma_path,
            "covariance_path": covariance_path,
            "filled": control.filled,
        }

        # Equal scores rank nobody. Following them would only shrink sigma on a plateau.
        is_ranked = ops.max(population.scores) > ops.min(population.scores)
        gradients = [ops.where(is_ranked, -population.sigma * step, 0.0) for step in steps]
        new_state = keras.tree.map_structure(
            lambda new, old: ops.where(is_ranked, new, old), new_state, state
        )
        return gradients, new_state


class Constants(NamedTuple):
    """The paper's constants, under its names."""

    weights: np.ndarray  # w_k for each rank, from the best: (population,), with a sum of 1
    mu_eff: float  # the effective number of parents
    c_sigma: float  # the learning rate of sigma's path
    c_c: float  # the learning rate of C's path
    c_cov: float  # the learning rate of C


def choose_constants(n: int, population_size: int) -> Constants:
    """The paper's defaults in n dimensions."""
    parents = population_size // 2
    ranks = np.arange(1, population_size + 1)
    weights = np.maximum(0, np.log(parents + 1) - np.log(ranks))
    weights /= weights.sum()
    mu_eff = float(1 / np.sum(weights**2))

    c_sigma = (mu_eff + 2) / (n + mu_eff + 3)
    rank_one_rate = 2 / (mu_eff * (n + math.sqrt(2)) ** 2)
    rank_mu_rate = (1 - 1 / mu_eff) * min(1, (2 * mu_eff - 1) / ((n + 2) ** 2 + mu_eff))
    return Constants(
        weights=weights,
        mu_eff=mu_eff,
        c_sigma=c_sigma,
        c_c=4 / (n + 4),
        # A diagonal can learn (n + 2) / 3 times as fast as a full matrix.
        c_cov=min(1, (rank_one_rate + rank_mu_rate) * (n + 2) / 3),
    )


# Each list below has a tensor for each trainable variable, of its shape. <y> is sum_k w_k y_k.


def update_sigma_path(state: dict[str, Any], mean_y: list[Any], constants: Constants) -> list[Any]:
    """p_sigma = (1 - c_sigma) p_sigma + sqrt(c_sigma (2 - c_sigma) mu_eff) C^(-1/2) <y>."""
    paths = []
    for path, y, c in zip(state["sigma_path"], mean_y, state["variances"], strict=True):
        z = ops.divide_no_nan(y, ops.sqrt(c))
        paths.append(cumulate(path, z, constants.c_sigma, constants.mu_eff))
    return paths


def update_covariance_path(
    state: dict[str, Any], mean_y: list[Any], h_sigma: Any, constants: Constants
) -> list[Any]:
    """p_c = (1 - c_c) p_c + h_sigma sqrt(c_c (2 - c_c) mu_eff) <y>."""
    paths = []
    for path, y in zip(state["covariance_path"], mean_y, strict=True):
        paths.append(cumulate(path, h_sigma * y, constants.c_c, constants.mu_eff))
    return paths


def update_variances(
    state: dict[str, Any], paths: list[Any], mean_y_squared: list[Any], constants: Constants
) -> list[Any]:
    """C = (1 - c_cov) C + c_cov / mu_eff p_c^2 + c_cov (1 - 1 / mu_eff) <y^2>."""
    c_cov = constants.c_cov
    variances = []
    for c, path, y_squared in zip(state["variances"], paths, mean_y_squared, strict=True):
        rank_one_update = c_cov / constants.mu_eff * ops.square(path)
        rank_mu_update = c_cov * (1 - 1 / constants.mu_eff) * y_squared
        variances.append((1 - c_cov) * c + rank_one_update + rank_mu_update)
    return variances
