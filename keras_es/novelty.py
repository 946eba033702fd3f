"""Behaviour-guided search (Pacchiano et al. 2020, arXiv 1906.04349). It runs eagerly, in NumPy."""

import dataclasses
from typing import Any

import keras
import numpy as np
from keras import ops
from scipy.spatial.distance import cdist
from scipy.special import logsumexp

from keras_es.core import checks, trees
from keras_es.core.population import Population
from keras_es.core.seams import Estimate, Estimator, Recall
from keras_es.core.settings import Settings
from keras_es.core.shaping import Shaper, clipped_z_score, demote_non_finite, z_score
from keras_es.core.types import Key, State, Tensor, Tree

_FEATURES = 1000
_SMOOTHING = 0.05  # of the transport plan, over the mean cost
_ROWS = 1024  # the most behaviours in one table, so that memory does not follow the population


@keras.saving.register_keras_serializable("keras_es")
@dataclasses.dataclass(frozen=True)
class Novelty(Settings):
    """Rewards a simulator's candidates for behaving unlike earlier ones.

    The strategy is given `(1 - weight) * z(score) + weight * z(novelty)`, where z is the z-score
    over the population.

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


def density_scores(present: np.ndarray, visited: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Minus a kernel density at each behaviour, and `visited` with this generation added.

    `visited` sums the mean features of all generations. It is what the second dual vector of the
    paper's public code comes to while that code's damping term F is 0, as it is in its own runs.
    """
    visited = visited + sum(random_features(part).sum(0) for part in _parts(present)) / len(present)
    return -np.concatenate([random_features(part) @ visited for part in _parts(present)]), visited


def random_features(points: np.ndarray) -> np.ndarray:
    """phi(x), such that phi(x).phi(y) is about exp(-|x - y|^2 / 2)."""
    rng = np.random.default_rng(0)
    phases = rng.uniform(0, 2 * np.pi, _FEATURES)
    angles = points @ rng.normal(size=(points.shape[1], _FEATURES)) + phases
    return np.sqrt(2 / _FEATURES) * np.cos(angles)


def wasserstein_scores(present: np.ndarray, recent: np.ndarray) -> np.ndarray:
    """The dual g of transport from `recent`, at each behaviour.

    Candidates are drawn alike, so the first of a large population are a sample of it. The dual f is
    found between two such samples, and gives g everywhere.
    """
    recent = recent[:_ROWS]
    costs = cdist(recent, present[:_ROWS], "sqeuclidean")
    smoothing = _SMOOTHING * costs.mean() or 1.0
    f, _ = transport_potentials(costs, smoothing)
    tables = (cdist(part, recent, "sqeuclidean") for part in _parts(present))
    return np.concatenate([_other_dual(f, table, smoothing) for table in tables])


def transport_potentials(costs: np.ndarray, smoothing: float) -> tuple[np.ndarray, np.ndarray]:
    """The optimal duals (f, g) of entropic transport between two uniform sets, by Sinkhorn.

    The distance is mean(f) + mean(g), and it grows by g[j] for each unit of mass put on point j.
    """
    f, g = np.zeros(costs.shape[0]), np.zeros(costs.shape[1])
    for _ in range(2000):
        f, before = _other_dual(g, costs, smoothing), g
        g = _other_dual(f, costs.T, smoothing)
        if np.abs(g - before).max() < 1e-3 * smoothing:
            break
    return f, g


def _other_dual(dual: np.ndarray, costs: np.ndarray, smoothing: float) -> np.ndarray:
    return -smoothing * logsumexp((dual - costs) / smoothing, 1, 1 / len(dual))


def _parts(points: np.ndarray) -> list[np.ndarray]:
    return [points[start : start + _ROWS] for start in range(0, len(points), _ROWS)]


class GuidedStrategy:
    """An `Estimator` that shows another one its scores blended with novelty."""

    def __init__(self, inner: Estimator, novelty: Novelty, shape: tuple[int, int]) -> None:
        """`shape` is that of a population's behaviours."""
        self._inner, self._novelty, self._shape = inner, novelty, shape
        # The blend would bury the scores under a failed run's mark before the strategy clips it.
        clips = getattr(inner, "shaping", None) == "clipped_z_score"
        self._shaper = clipped_z_score if clips else z_score

    def _init(self, state: State, recall: Recall) -> State:
        shapes = {"recent": self._shape, "visited": (_FEATURES,), "started": ()}
        first = {name: ops.zeros(shape, "float32") for name, shape in shapes.items()}
        return self._inner._init(state, recall).remember(novelty=recall("novelty", first))

    def _estimate(self, state: State, evaluator: Any, key: Key, sigma: Tensor) -> Estimate:
        guided = _GuidedEvaluator(evaluator, self._novelty, self._shaper, state.memory["novelty"])
        estimate = self._inner._estimate(state, guided, key, sigma)  # type: ignore[arg-type]
        memory = {**estimate.memory, "novelty": trees.to_tensors(guided.memory)}
        return estimate._replace(scores=guided.unblended, memory=memory)


class _GuidedEvaluator:
    def __init__(self, inner: Any, novelty: Novelty, shaper: Shaper, memory: Tree) -> None:
        self.layout, self.memory = inner.layout, trees.to_numpy(memory)
        self._inner, self._novelty, self._shaper = inner, novelty, shaper

    def scores(self, population: Population) -> Tensor:
        table = self._inner.scores(population)
        raw = self.unblended = ops.ravel(table)
        novel = ops.convert_to_tensor(self._novelties(self._inner.behaviors), raw.dtype)
        weight = float(self._novelty.weight)
        parts = self._shaper(demote_non_finite(raw)), z_score(demote_non_finite(novel))
        blend = ops.where(ops.isfinite(raw), (1 - weight) * parts[0] + weight * parts[1], np.nan)
        return ops.reshape(blend, table.shape)

    def _novelties(self, behaviors: np.ndarray | None) -> np.ndarray:
        """A behaviour that is not finite gets NaN, and is not remembered."""
        recent, visited = self.memory["recent"], self.memory["visited"]
        if behaviors is None or behaviors.shape != recent.shape:
            raise ValueError(
                f"`Novelty` needs a behaviour of length {recent.shape[1]} from every rollout, as "
                f"from the first. Received: {None if behaviors is None else behaviors.shape[1]}"
            )
        sound = np.isfinite(behaviors).all(1)
        present, scores = behaviors[sound], np.where(sound, 0.0, np.nan)
        if not sound.any():
            return scores
        if self._novelty.score == "density":
            found, visited = density_scores(present / self._novelty.bandwidth, visited)
        else:
            found = wasserstein_scores(present, recent)
        if self.memory["started"]:  # the first generation has nothing to differ from
            scores[sound] = found - found.mean()
        values = {"recent": np.resize(present, recent.shape), "visited": visited, "started": 1}
        self.memory = {name: np.asarray(value, "float32") for name, value in values.items()}
        return scores
