"""Behaviour-guided search (Pacchiano et al. 2020, arXiv 1906.04349)."""

import dataclasses
import math
from typing import NamedTuple

import keras
import numpy as np
from keras import ops

from keras_es.backends import backend
from keras_es.core import Tensor, Tree, checks, trees
from keras_es.core.checks import Settings

_FEATURES = 1000  # random Fourier features of the kernel density
_SMOOTHING = 0.05  # of the transport plan, over the mean cost
_ROWS = 1024  # the most behaviours in one table, so that memory does not follow the population
_MOST_SINKHORN_STEPS = 2000


@keras.saving.register_keras_serializable("keras_es")
@dataclasses.dataclass(frozen=True)
class Novelty(Settings):
    """Rewards a simulator's candidates for behaving unlike earlier ones.

    The strategy is given `(1 - weight) * z(score) + weight * z(novelty)`, where z is the z-score
    over the population.

    ```python
    gym = keras_es.fitness.Gym("CartPole-v1", behavior="final_state")
    model = keras_es.ESModel(policy, fitness=gym, novelty=keras_es.Novelty(0.5))
    ```

    Args:
        weight: From 0, plain search, to 1, novelty alone. Defaults to `0.5`.
        score: `"density"` (the default) is a penalty on all behaviour that has been visited, by a
            running kernel estimate. `"wasserstein"` is a candidate's share in the entropic
            Wasserstein distance between its population's behaviour and the last one's.
        bandwidth: For `"density"`: behaviours closer than about this count as alike.
            Defaults to `1.0`.
    """

    weight: float = 0.5
    _: dataclasses.KW_ONLY
    score: str = "density"
    bandwidth: float = 1.0

    def __post_init__(self) -> None:
        checks.fraction("weight", self.weight, or_one=True)
        checks.choice("score", self.score, ("density", "wasserstein"))
        checks.positive("bandwidth", self.bandwidth)


class NoveltyScores(NamedTuple):
    scores: Tensor  # (candidates,)
    memory: Tree  # with this generation in it


class NoveltyBonus:
    """A second score for each candidate, from behaviours of this length."""

    def __init__(self, novelty: Novelty, length: int) -> None:
        self.weight = float(novelty.weight)
        self._novelty = novelty
        self._length = length
        self._compiled_scores = backend.compile_pure(self._compute_scores)  # for an eager step

    def init(self, population_size: int) -> Tree:
        """The memory of earlier generations. Its names are part of the file format."""
        return {
            "recent": ops.zeros((population_size, self._length), "float32"),  # the last behaviours
            "visited": ops.zeros((_FEATURES,), "float32"),  # see `compute_density_scores`
            "started": ops.zeros((), "float32"),  # 1 once there has been a generation
        }

    def scores(self, behaviors: Tensor | None, memory: Tree) -> NoveltyScores:
        """Score behaviours of shape (candidates, length) against the memory, and add them to it.

        A behaviour that is not finite gets NaN, and is not remembered.
        """
        shape = tuple(memory["recent"].shape)
        if behaviors is None or tuple(behaviors.shape) != shape:
            length = None if behaviors is None else behaviors.shape[1]
            raise ValueError(
                f"`Novelty` needs a behaviour of length {shape[1]} from every rollout, as "
                f"from the first. Received: {length}"
            )
        return self._compiled_scores(ops.cast(behaviors, "float32"), memory)

    def _compute_scores(self, behaviors: Tensor, memory: Tree) -> NoveltyScores:
        # The finite behaviours move to the front, and repeats of them fill in for the rest.
        size = behaviors.shape[0]
        is_finite = ops.all(ops.isfinite(behaviors), axis=1)
        ranks = ops.cumsum(ops.cast(is_finite, "int32")) - 1
        count = ops.maximum(ranks[-1] + 1, 1)
        rows = ops.arange(size, dtype="int32")
        finite_rows = ops.sort(ops.where(is_finite, rows, size - 1))
        present = ops.take(behaviors, ops.take(finite_rows, rows % count), axis=0)
        present = trees.zero_non_finite(present)  # where none is finite
        is_counted = rows < count

        visited = memory["visited"]
        if self._novelty.score == "density":
            points = present / self._novelty.bandwidth
            novelty, visited = compute_density_scores(points, visited, is_counted)
        else:
            novelty = compute_wasserstein_scores(present, memory["recent"], is_counted)
        novelty = novelty - ops.sum(_to_shares(is_counted) * novelty)
        novelty = ops.take(novelty, ops.maximum(ranks, 0))
        # The first generation has nothing to differ from.
        scores = ops.where(is_finite, ops.where(memory["started"] > 0, novelty, 0.0), np.nan)

        updated = {"recent": present, "visited": visited, "started": ops.ones((), "float32")}
        memory = trees.select(ops.any(is_finite), updated, memory)
        return NoveltyScores(ops.cast(scores, keras.config.floatx()), memory)


class DensityScores(NamedTuple):
    scores: Tensor  # (behaviours,)
    visited: Tensor  # (features,), with this generation added


class Potentials(NamedTuple):
    """The duals of a transport problem."""

    f: Tensor  # for each row of the costs
    g: Tensor  # for each column


def compute_density_scores(present: Tensor, visited: Tensor, is_counted: Tensor) -> DensityScores:
    """Minus a kernel density at each behaviour in `present`, which is (behaviours, length).

    `visited` sums the mean features of all generations. It is what the second dual vector of the
    paper's public code comes to while that code's damping term F is 0, as it is in its own runs.
    The behaviours that are `is_counted` are added to it.
    """
    rng = np.random.default_rng(0)
    phases = ops.array(rng.uniform(0, 2 * np.pi, _FEATURES), "float32")
    frequencies = ops.array(rng.normal(size=(present.shape[1], _FEATURES)), "float32")

    def compute_features(points: Tensor) -> Tensor:
        """phi(x), as (points, features), such that phi(x).phi(y) is about exp(-|x - y|^2 / 2)."""
        angles = backend.exact_matmul(points, frequencies) + phases
        return math.sqrt(2 / _FEATURES) * ops.cos(angles)

    blocks = _split_rows(present)
    for block, shares in zip(blocks, _split_rows(_to_shares(is_counted)), strict=True):
        visited = visited + ops.sum(shares[:, None] * compute_features(block), 0)
    densities = [ops.sum(compute_features(block) * visited, 1) for block in blocks]
    return DensityScores(-ops.concatenate(densities), visited)


def compute_wasserstein_scores(present: Tensor, recent: Tensor, is_counted: Tensor) -> Tensor:
    """The dual g of transport from `recent` to the counted of `present`, at each of `present`.

    Both are (behaviours, length). Candidates are drawn alike, so the first of a large population
    are a sample of it. The dual f is found between two such samples, and gives g everywhere. It is
    in units of the square of the largest difference, so that no cost overflows.
    """
    recent = recent[:_ROWS] - present[0]
    present = present - present[0]
    unit = ops.maximum(ops.max(ops.abs(recent)), ops.max(ops.abs(present)))
    recent = ops.divide_no_nan(recent, unit)
    present = ops.divide_no_nan(present, unit)

    shares = _to_shares(is_counted[:_ROWS])
    sample_costs = compute_costs(recent, present[:_ROWS])
    smoothing = _SMOOTHING * ops.sum(shares * ops.mean(sample_costs, 0))
    smoothing = ops.where(smoothing > 0, smoothing, 1.0)  # else all behaviours are the same
    f = solve_transport(sample_costs, smoothing, shares).f
    scores = []
    for block in _split_rows(present):
        scores.append(_compute_row_dual(f, compute_costs(block, recent), smoothing, 1 / f.shape[0]))
    return ops.concatenate(scores)


def compute_costs(first: Tensor, second: Tensor) -> Tensor:
    """The squared distance from each row of `first` to each of `second`."""
    products = backend.exact_matmul(first, ops.transpose(second))
    squares = ops.sum(ops.square(first), 1)[:, None] + ops.sum(ops.square(second), 1)
    return ops.maximum(squares - 2 * products, 0.0)


def solve_transport(costs: Tensor, smoothing: Tensor, target_shares: Tensor) -> Potentials:
    """The optimal duals of entropic transport from a uniform set to a weighted one, by Sinkhorn.

    `costs` is (sources, targets). The distance is the sum of the means of f and g, and it grows by
    g[j] for each unit of mass put on target j.
    """
    source_count, target_count = costs.shape

    def goes_on(steps: Tensor, change: Tensor, _: Potentials) -> Tensor:
        return ops.logical_and(steps < _MOST_SINKHORN_STEPS, change >= 1e-3 * smoothing)

    def improve(steps: Tensor, _: Tensor, duals: Potentials) -> Tree:
        f = _compute_row_dual(duals.g, costs, smoothing, target_shares)
        g = _compute_row_dual(f, ops.transpose(costs), smoothing, 1 / source_count)
        return steps + 1, ops.max(ops.abs(g - duals.g)), Potentials(f, g)

    zeros = Potentials(ops.zeros((source_count,), "float32"), ops.zeros((target_count,), "float32"))
    first = (ops.zeros((), "int32"), ops.full((), np.inf, "float32"), zeros)
    return ops.while_loop(goes_on, improve, first)[2]


def _compute_row_dual(dual: Tensor, costs: Tensor, smoothing: Tensor, shares: Tensor) -> Tensor:
    """Half a step of Sinkhorn: the rows' best dual, given the columns' `dual` and `shares`."""
    exponents = (dual - costs) / smoothing + ops.log(ops.cast(shares, "float32"))
    return -smoothing * ops.logsumexp(exponents, axis=1)


def _to_shares(is_counted: Tensor) -> Tensor:
    """Weights that sum to 1, and are equal among those that are counted."""
    weights = ops.cast(is_counted, "float32")
    return weights / ops.sum(weights)


def _split_rows(points: Tensor) -> list[Tensor]:
    return [points[start : start + _ROWS] for start in range(0, points.shape[0], _ROWS)]
