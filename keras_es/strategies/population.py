"""What a `Strategy` asks for, and what it is told."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np
from keras import ops

from keras_es.core import Tensor, checks
from keras_es.sampling import noise
from keras_es.sampling.candidates import Candidates
from keras_es.sampling.shaping import (
    SHAPERS,
    Shaper,
    clipped_z_score,
    count_ranks,
    demote_non_finite,
    z_score,
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Sampling:
    """How to draw a step's candidates. Candidate i has the weights `weights + sigma * noise_i`.

    Only `scales` and `transform` may change from one step to the next.

    ```python
    class MirroredSNES(keras_es.strategies.SNES):
        def ask(self, state):
            return keras_es.strategies.Sampling(mirrored=True, scales=state["scales"])


    model = keras_es.ESModel(network, MirroredSNES(population_size=8))
    model.compile(keras.optimizers.SGD(1.0), "mse")
    model.fit(x, y)
    ```

    Args:
        mirrored: Whether the candidates come in pairs, so that candidate `2k + 1` has minus the
            noise of candidate `2k`. Defaults to `False`.
        distribution: `"gaussian"` (the default) or `"rademacher"`, which is +1 or -1.
        rank: If set, the noise on Dense kernels has this rank. Defaults to `None`, full rank.
        scales: The standard deviation of the noise: a list that has, for each trainable variable,
            a tensor of its shape or one number. Defaults to `None`, which means 1.
        transform: A matrix A of (n, n) for the n trainable weights, flattened and joined in their
            order. The noise is then `A @ z` for independent draws z, so its covariance is `A A^T`.
            It goes with none of `mirrored`, `rank` and `scales`. Defaults to `None`.
    """

    mirrored: bool = False
    distribution: str = "gaussian"
    rank: int | None = None
    scales: Sequence[Tensor] | None = None
    transform: Tensor | None = None

    def __post_init__(self) -> None:
        checks.choice("mirrored", self.mirrored, (True, False))
        checks.choice("distribution", self.distribution, noise.DISTRIBUTIONS)
        checks.rank(self.rank, "rank")
        if self.rank and self.scales is not None:
            raise ValueError("Noise with `scales` has no low `rank`. Leave one of them out.")
        if self.transform is not None and (self.mirrored or self.rank or self.scales is not None):
            raise ValueError(
                "Noise with a `transform` is not `mirrored`, and has no `rank` and no `scales`. "
                "Leave those out."
            )


class Population(Protocol):
    """A step's candidates, once they have been scored. `Strategy.tell` is given one.

    It holds no noise, except under a `transform`. That is drawn again from the seeds, in chunks.

    ```python
    class PlainES(keras_es.strategies.Strategy):
        def tell(self, state, population: keras_es.strategies.Population):
            utilities = population.shaped("z_score")
            return population.combine_noise(-utilities / population.size), state


    model = keras_es.ESModel(network, PlainES(population_size=8))
    model.compile("adam", "mse")
    model.fit(x, y)
    ```
    """

    @property
    def size(self) -> int:
        """The number of candidates."""

    @property
    def sigma(self) -> Tensor:
        """This step's sigma, after any schedule, callback or swarm has changed it."""

    @property
    def scores(self) -> Tensor:
        """A vector with each candidate's score, where higher is better.

        A NaN or an infinity has been replaced by a score below all others. Rely only on the
        differences between scores: a simulator's are all shifted, to keep their digits.
        """

    def shaped(self, shaping: str | None = "centered_rank", weight_penalty: float = 0.0) -> Tensor:
        """The scores as utilities, which sum to zero. The arguments are those of `OpenES`."""

    def by_rank(self, values: Sequence[float] | np.ndarray) -> Tensor:
        """Gives `values[0]` to the best candidate, `values[1]` to the next, and so on.

        Candidates with equal scores share the mean of their values.
        """

    def combine_noise(self, coefficients: Tensor, squared: bool = False) -> list[Tensor]:
        """`sum_i coefficients[i] * noise_i`, for each trainable variable.

        The noise includes the `scales`, but not sigma. If `squared`, each entry of it is squared.
        """

    def noise(self) -> Tensor:
        """All the noise at once, as (candidates, weights). It is for a small network.

        Row i is `noise_i` as in `combine_noise`, with the variables flattened and joined.
        """


class Bonus(NamedTuple):
    """A second score for each candidate, such as its novelty, which is blended with the first."""

    scores: Tensor  # (candidates,)
    weight: float  # its share in the blend


class ScoredPopulation:
    """Implements `Population`. Its `scores` are of (candidates,), and need not be finite."""

    def __init__(
        self, candidates: Candidates, sigma: Tensor, scores: Tensor, bonus: Bonus | None = None
    ) -> None:
        self.size = candidates.spec.size
        self.sigma = sigma
        self._candidates = candidates
        self._raw_scores = scores
        self._bonus = bonus

    @property
    def scores(self) -> Tensor:
        return demote_non_finite(self._blend_with_bonus(z_score))

    def shaped(self, shaping: str | None = "centered_rank", weight_penalty: float = 0.0) -> Tensor:
        checks.choice("shaping", shaping, SHAPERS)
        shaper = SHAPERS[shaping]
        # A plain z-score would bury the scores under a failed run's mark before that is clipped.
        standardize = clipped_z_score if shaper is clipped_z_score else z_score
        scores = self._blend_with_bonus(standardize)
        if weight_penalty:
            scores -= float(weight_penalty) * self._candidates.mean_square_weights()
        return shaper(demote_non_finite(scores))

    def by_rank(self, values: Sequence[float] | np.ndarray) -> Tensor:
        self._check_shape("by_rank", np.shape(values))
        sums = np.concatenate([[0], np.cumsum(values, dtype="float64")])
        sums = ops.array(sums, self._raw_scores.dtype)  # sums[k] is that of values[:k]

        # A candidate and those that tie with it share `values[start:stop]`.
        counts = count_ranks(self.scores)
        start = counts.higher
        stop = self.size - counts.lower
        shared_sum = ops.take(sums, stop) - ops.take(sums, start)
        return shared_sum / ops.cast(stop - start, shared_sum.dtype)

    def combine_noise(self, coefficients: Tensor, squared: bool = False) -> list[Tensor]:
        coefficients = ops.cast(coefficients, self._raw_scores.dtype)
        self._check_shape("combine_noise", tuple(coefficients.shape))
        # The candidates of a mirrored pair share one direction, so their coefficients are merged.
        signs = self._candidates.spec.signs
        by_direction = ops.reshape(coefficients, (-1, len(signs)))
        if not squared:
            by_direction = by_direction * ops.array(signs, by_direction.dtype)
        return self._candidates.combine(ops.sum(by_direction, 1), squared)

    def noise(self) -> Tensor:
        return self._candidates.noise_matrix()

    def _check_shape(self, method: str, shape: tuple[int, ...]) -> None:
        if shape != (self.size,):
            raise ValueError(
                f"`{method}` takes one number for each of the {self.size} candidates. "
                f"Received: shape {shape}"
            )

    def _blend_with_bonus(self, standardize: Shaper) -> Tensor:
        """The raw scores; or, with a bonus, a blend of both in which a failure is NaN."""
        if self._bonus is None:
            return self._raw_scores
        scores = standardize(demote_non_finite(self._raw_scores))
        bonus_scores = z_score(demote_non_finite(self._bonus.scores))
        blend = (1 - self._bonus.weight) * scores + self._bonus.weight * bonus_scores
        return ops.where(ops.isfinite(self._raw_scores), blend, np.nan)
