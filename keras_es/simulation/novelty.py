"""Behaviour-guided search (Pacchiano et al. 2020, arXiv 1906.04349). It runs eagerly, in NumPy."""

import dataclasses
from typing import NamedTuple

import keras
import numpy as np
from keras import ops
from scipy.spatial.distance import cdist
from scipy.special import logsumexp

from keras_es.core import Tensor, Tree, checks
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

    def init(self, population_size: int) -> Tree:
        """The memory of earlier generations. Its names are part of the file format."""
        return {
            "recent": ops.zeros((population_size, self._length), "float32"),  # the last behaviours
            "visited": ops.zeros((_FEATURES,), "float32"),  # see `compute_density_scores`
            "started": ops.zeros((), "float32"),  # 1 once there has been a generation
        }

    def scores(self, behaviors: np.ndarray | None, memory: Tree) -> NoveltyScores:
        """Score behaviours of shape (candidates, length) against the memory, and add them to it.

        A behaviour that is not finite gets NaN, and is not remembered.
        """
        recent = ops.convert_to_numpy(memory["recent"])
        visited = ops.convert_to_numpy(memory["visited"])
        if behaviors is None or behaviors.shape != recent.shape:
            length = None if behaviors is None else behaviors.shape[1]
            raise ValueError(
                f"`Novelty` needs a behaviour of length {recent.shape[1]} from every rollout, as "
                f"from the first. Received: {length}"
            )
        is_finite = np.isfinite(behaviors).all(axis=1)
        scores = np.where(is_finite, 0.0, np.nan)
        if not is_finite.any():
            return NoveltyScores(ops.convert_to_tensor(scores, keras.config.floatx()), memory)

        present = behaviors[is_finite]
        if self._novelty.score == "density":
            novelty, visited = compute_density_scores(present / self._novelty.bandwidth, visited)
        else:
            novelty = compute_wasserstein_scores(present, recent)
        if memory["started"]:  # the first generation has nothing to differ from
            scores[is_finite] = novelty - novelty.mean()

        recent = np.resize(present, recent.shape)  # repeats fill in for those that are not finite
        memory = {
            "recent": ops.convert_to_tensor(recent, "float32"),
            "visited": ops.convert_to_tensor(visited, "float32"),
            "started": ops.convert_to_tensor(1, "float32"),
        }
        return NoveltyScores(ops.convert_to_tensor(scores, keras.config.floatx()), memory)


class DensityScores(NamedTuple):
    scores: np.ndarray  # (behaviours,)
    visited: np.ndarray  # (features,), with this generation added


class Potentials(NamedTuple):
    """The duals of a transport problem."""

    f: np.ndarray  # for each row of the costs
    g: np.ndarray  # for each column


def compute_density_scores(present: np.ndarray, visited: np.ndarray) -> DensityScores:
    """Minus a kernel density at each behaviour in `present`, which is (behaviours, length).

    `visited` sums the mean features of all generations. It is what the second dual vector of the
    paper's public code comes to while that code's damping term F is 0, as it is in its own runs.
    """
    blocks = _split_rows(present)
    feature_sum = sum(_compute_features(block).sum(axis=0) for block in blocks)
    visited = visited + feature_sum / len(present)
    densities = np.concatenate([_compute_features(block) @ visited for block in blocks])
    return DensityScores(-densities, visited)


def compute_wasserstein_scores(present: np.ndarray, recent: np.ndarray) -> np.ndarray:
    """The dual g of transport from `recent`, at each behaviour in `present`.

    Both are (behaviours, length). Candidates are drawn alike, so the first of a large population
    are a sample of it. The dual f is found between two such samples, and gives g everywhere.
    """
    recent = recent[:_ROWS]
    sample_costs = cdist(recent, present[:_ROWS], "sqeuclidean")
    smoothing = _SMOOTHING * sample_costs.mean()
    if smoothing == 0:  # all behaviours are the same
        smoothing = 1.0
    f = solve_transport(sample_costs, smoothing).f
    scores = []
    for block in _split_rows(present):
        costs = cdist(block, recent, "sqeuclidean")
        scores.append(_compute_row_dual(f, costs, smoothing))
    return np.concatenate(scores)


def solve_transport(costs: np.ndarray, smoothing: float) -> Potentials:
    """The optimal duals of entropic transport between two uniform sets, by Sinkhorn.

    `costs` is (sources, targets). The distance is mean(f) + mean(g), and it grows by g[j] for each
    unit of mass put on target j.
    """
    g = np.zeros(costs.shape[1])
    for _ in range(_MOST_SINKHORN_STEPS):
        previous_g = g
        f = _compute_row_dual(g, costs, smoothing)
        g = _compute_row_dual(f, costs.T, smoothing)
        if np.abs(g - previous_g).max() < 1e-3 * smoothing:
            break
    return Potentials(f, g)


def _compute_row_dual(column_dual: np.ndarray, costs: np.ndarray, smoothing: float) -> np.ndarray:
    """Half a step of Sinkhorn: the best dual for the rows of `costs`, given that of its columns."""
    exponents = (column_dual - costs) / smoothing
    return -smoothing * logsumexp(exponents, axis=1, b=1 / len(column_dual))


def _compute_features(points: np.ndarray) -> np.ndarray:
    """phi(x), of shape (points, features), such that phi(x).phi(y) is about exp(-|x - y|^2 / 2)."""
    rng = np.random.default_rng(0)
    phases = rng.uniform(0, 2 * np.pi, _FEATURES)
    frequencies = rng.normal(size=(points.shape[1], _FEATURES))
    return np.sqrt(2 / _FEATURES) * np.cos(points @ frequencies + phases)


def _split_rows(points: np.ndarray) -> list[np.ndarray]:
    return [points[start : start + _ROWS] for start in range(0, len(points), _ROWS)]
