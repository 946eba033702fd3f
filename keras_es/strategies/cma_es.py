"""CMA-ES, under the names of Hansen's tutorial (arXiv 1604.00772).

The tutorial keeps the covariance C, and takes its eigenvectors. In float32 that fails once C's
condition nears 1e7. So the state has the Cholesky factor A of C = A A^T, whose condition is the
square root of C's. C changes just as in the tutorial. In the path of sigma, A^-1 stands for
C^-1/2, from which it differs by a rotation (Krause, Arbones and Igel 2016).
"""

import dataclasses
import math
from typing import ClassVar, NamedTuple

import keras
import numpy as np
from keras import ops

from keras_es.core import Tensor, trees
from keras_es.strategies.ask_tell import Strategy
from keras_es.strategies.base import Sigma
from keras_es.strategies.cumulation import control_step_size, cumulate
from keras_es.strategies.population import Population, Sampling

_MOST_WEIGHTS = 10_000  # C then takes 400 MB, and a step holds several matrices of its size
_GROWTH_IF_FLAT = 1.5

# A run may go on long after it has converged. These limits keep its state within float32.
_SMALLEST_SCALE = 1e-15  # of the step size, and of A's diagonal
_SMALLEST_SHARE = 1e-5  # of a row of A that is on the diagonal, and of C that outlasts a step


class CMAState(NamedTuple):
    """What `CMAES` keeps for n weights. The names of the fields are part of the file format."""

    step_size: Tensor  # the tutorial's sigma, over `initial_sigma`
    cholesky: Tensor  # A: (n, n), lower triangular
    p_sigma: Tensor  # (n,): the evolution path of sigma
    p_c: Tensor  # (n,): the evolution path of C
    filled: Tensor  # the variance that `p_sigma` has reached since it was zero


@keras.saving.register_keras_serializable("keras_es")
@dataclasses.dataclass(frozen=True, kw_only=True)
class CMAES(Strategy):
    """CMA-ES with a full covariance C (Hansen 2016, arXiv 1604.00772), for a small network.

    Candidates are `theta + sigma * y_k`, with `y_k` drawn from `N(0, C)`, and theta moves to a
    weighted mean of the better half. C widens along the better candidates and narrows along the
    worse, so it learns which weights have to move together. Sigma grows while successive steps
    agree, and shrinks while they cancel.

    It sizes its own steps, so it ignores the optimizer in `compile`. It is for a score that stays
    the same from step to step, as on a simulator or a whole data set: small batches mislead its
    sigma. For n weights, C has n^2 entries and takes of the order of n^2 candidates to learn. So it
    suits up to some hundreds of weights, and refuses more than 10,000. `SepCMA` has no such limit.

    ```python
    model = keras_es.ESModel(network, keras_es.strategies.CMAES(initial_sigma=0.3))
    model.compile(loss="mse")
    model.fit(x, y, batch_size=len(x), epochs=10)
    ```

    Args:
        population_size: The number of candidates in a step. Raise it for a score that is noisy or
            has many local optima. Defaults to `None`: `4 + 3 ln n`, rounded down.
        initial_sigma: Each weight's first standard deviation, at best about a third of the way
            that it has to go. A Keras `LearningRateSchedule` goes on scaling what has been learnt.
            Defaults to `None`: it starts at 0.02, grows while all candidates score alike, and
            shrinks while all fail.
        chunk_size: As in `OpenES`. Defaults to `None`.
    """

    population_size: int | None = None  # type: ignore[assignment]
    initial_sigma: Sigma | None = None
    # As a `ClassVar`, `sigma` is no argument. The base class reads `initial_sigma` through it.
    sigma: ClassVar = property(lambda self: self.initial_sigma)  # type: ignore[misc]

    sizes_own_steps: ClassVar[bool] = True

    def choose_population_size(self, weight_count: int) -> int:
        return 4 + math.floor(3 * math.log(weight_count))

    def init(self, weights: list[Tensor]) -> CMAState:
        n = sum(math.prod(weight.shape) for weight in weights)
        if n > _MOST_WEIGHTS:
            gigabytes = n**2 * np.dtype(keras.config.floatx()).itemsize / 1e9
            raise ValueError(
                f"`CMAES` takes at most {_MOST_WEIGHTS:,} trainable weights. This network's "
                f"covariance would need {gigabytes:,.1f} GB, and a step several times that. Use "
                "`SepCMA`, which keeps only its diagonal, or freeze some layers. "
                f"Received: {n:,} weights"
            )
        zeros = ops.zeros((n,))
        return CMAState(step_size=1.0, cholesky=ops.eye(n), p_sigma=zeros, p_c=zeros, filled=0.0)

    def ask(self, state: CMAState) -> Sampling:
        return Sampling(transform=state.step_size * state.cholesky)

    def tell(self, state: CMAState, population: Population) -> tuple[list[Tensor], CMAState]:
        n = state.cholesky.shape[0]
        constants = choose_constants(n, population.size)

        # A row for each candidate: y_k is from N(0, C), and z_k = A^-1 y_k from N(0, I).
        y = population.noise() / state.step_size
        z = whiten(state.cholesky, y)

        # Selection and recombination.
        w = population.by_rank(constants.positive_weights)
        mu_eff = 1 / ops.sum(ops.square(w))  # more than the constant, where candidates tie
        steps = population.combine_noise(population.sigma * w)

        # Step-size control.
        p_sigma = cumulate(state.p_sigma, ops.matmul(w, z), constants.c_sigma, mu_eff)
        control = control_step_size(
            ops.norm(p_sigma), state.filled, n, constants.c_sigma, constants.mu_eff
        )
        step_size = ops.maximum(state.step_size * control.factor, _SMALLEST_SCALE)

        # Covariance matrix adaptation.
        p_c = cumulate(state.p_c, control.h_sigma * ops.matmul(w, y), constants.c_c, mu_eff)
        negative_w = population.by_rank(constants.negative_weights)
        w_circle = w + negative_w * n / (ops.sum(ops.square(z), 1) + keras.config.epsilon())
        cholesky = adapt_covariance(state.cholesky, p_c, z, w_circle, control.h_sigma, constants)

        is_ranked = ops.max(population.scores) > ops.min(population.scores)
        gradients = [ops.where(is_ranked, -step, 0.0) for step in steps]
        new_state = CMAState(step_size, cholesky, p_sigma, p_c, control.filled)
        return gradients, trees.select(is_ranked, new_state, widen(state))


class Constants(NamedTuple):
    """The tutorial's parameters. The weights are of (population,), by rank from the best."""

    positive_weights: np.ndarray  # of the better half, with a sum of 1; 0 for the others
    negative_weights: np.ndarray  # of the worse half, which act on C alone; 0 for the others
    mu_eff: float  # the effective number of parents
    c_sigma: float  # the learning rate of sigma's path
    c_c: float  # the learning rate of C's path
    c_1: float  # the learning rate of C, from its path
    c_mu: float  # the learning rate of C, from the candidates


def choose_constants(n: int, population_size: int) -> Constants:
    """The tutorial's defaults in n dimensions."""
    ranks = np.arange(1, population_size + 1)
    raw_weights = np.log((population_size + 1) / 2 / ranks)
    better = np.maximum(raw_weights, 0)
    worse = np.maximum(-raw_weights, 0)
    mu_eff = float(better.sum() ** 2 / np.sum(better**2))
    mu_eff_minus = float(worse.sum() ** 2 / np.sum(worse**2))

    c_1 = 2 / ((n + 1.3) ** 2 + mu_eff)
    c_mu = min(1 - c_1, 2 * (mu_eff - 2 + 1 / mu_eff) / ((n + 2) ** 2 + mu_eff))

    negative_sum = 0.0
    if c_mu > 0:  # with a single parent, C learns from its path alone
        alpha_mu = 1 + c_1 / c_mu
        alpha_mu_eff = 1 + 2 * mu_eff_minus / (mu_eff + 2)
        alpha_positive_definite = (1 - c_1 - c_mu) / (n * c_mu)
        negative_sum = min(alpha_mu, alpha_mu_eff, alpha_positive_definite)

    return Constants(
        positive_weights=better / better.sum(),
        negative_weights=-negative_sum * worse / worse.sum(),
        mu_eff=mu_eff,
        c_sigma=(mu_eff + 2) / (n + mu_eff + 5),
        c_c=(4 + mu_eff / n) / (n + 4 + 2 * mu_eff / n),
        c_1=c_1,
        c_mu=c_mu,
    )


def whiten(cholesky: Tensor, rows: Tensor) -> Tensor:
    """A^-1 times each of the rows.

    Only rounding in a degenerate A can exceed the bound. `ops.cholesky` would raise on that.
    """
    columns = ops.solve_triangular(cholesky, ops.transpose(rows), lower=True)
    bound = cholesky.shape[0] + 10.0
    return ops.transpose(ops.clip(ops.nan_to_num(columns), -bound, bound))


def widen(state: CMAState) -> CMAState:
    """The state after equal scores. They rank nobody, so sigma only grows, up to its first size."""
    is_narrow = state.step_size * ops.max(ops.abs(state.cholesky)) < 1
    return state._replace(step_size=state.step_size * ops.where(is_narrow, _GROWTH_IF_FLAT, 1.0))


def adapt_covariance(
    cholesky: Tensor,
    p_c: Tensor,
    z: Tensor,
    w_circle: Tensor,
    h_sigma: Tensor,
    constants: Constants,
) -> Tensor:
    """The Cholesky factor of `decay C + c_1 p_c p_c^T + c_mu sum_k w_circle_k y_k y_k^T`.

    That sum is A M A^T, where M has the same terms, whitened. M is well conditioned whatever C is,
    and if M = L L^T then the new factor is A L.
    """
    c_1 = constants.c_1
    c_mu = constants.c_mu
    identity = ops.eye(cholesky.shape[0])

    delta = (1 - h_sigma) * constants.c_c * (2 - constants.c_c)
    weight_sum = 1 + float(constants.negative_weights.sum())
    decay = ops.maximum(1 + c_1 * delta - c_1 - c_mu * weight_sum, _SMALLEST_SHARE)
    path = whiten(cholesky, p_c[None])
    rank_one_update = c_1 * ops.outer(path, path)
    rank_mu_update = c_mu * ops.matmul(ops.transpose(z) * w_circle, z)
    change = ops.cholesky(decay * identity + rank_one_update + rank_mu_update)
    cholesky = ops.matmul(cholesky, change)

    least_diagonal = ops.maximum(_SMALLEST_SHARE * ops.norm(cholesky, axis=1), _SMALLEST_SCALE)
    return ops.where(identity > 0, ops.maximum(cholesky, least_diagonal), cholesky)
