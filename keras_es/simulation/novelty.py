"""Behaviour-guided search (Pacchiano et al. 2020, arXiv 1906.04349). It runs eagerly, in NumPy."""

import dataclasses

import keras
import numpy as np
from keras import ops
from scipy.spatial.distance import cdist
from scipy.special import logsumexp

from keras_es.core import Tensor, Tree, checks, trees
from keras_es.core.checks import Settings

_FEATURES = 1000
_SMOOTHING = 0.05  # of the transport plan, over the mean cost
_ROWS = 1024  # the most behaviours in one table, so that memory does not follow the population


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


class NoveltyBonus:
    """A second score for each candidate, from behaviours of this length."""

    def __init__(self, novelty: Novelty, length: int) -> None:
        self._novelty, self._length, self.weight = novelty, length, float(novelty.weight)

    def init(self, population_size: int) -> Tree:
        shapes = {"recent": (population_size, self._length), "visited": (_FEATURES,), "started": ()}
        return {name: ops.zeros(shape, "float32") for name, shape in shapes.items()}

    def scores(self, behaviors: np.ndarray | None, held: Tree) -> tuple[Tensor, Tree]:
        """A behaviour that is not finite gets NaN, and is not remembered."""
        recent, visited = trees.to_numpy((held["recent"], held["visited"]))
        if behaviors is None or behaviors.shape != recent.shape:
            raise ValueError(
                f"`Novelty` needs a behaviour of length {recent.shape[1]} from every rollout, as "
                f"from the first. Received: {None if behaviors is None else behaviors.shape[1]}"
            )
        sound = np.isfinite(behaviors).all(1)
        present, scores = behaviors[sound], np.where(sound, 0.0, np.nan)
        if not sound.any():
            return ops.convert_to_tensor(scores, keras.config.floatx()), held
        if self._novelty.score == "density":
            found, visited = density_scores(present / self._novelty.bandwidth, visited)
        else:
            found = wasserstein_scores(present, recent)
        if held["started"]:  # the first generation has nothing to differ from
            scores[sound] = found - found.mean()
        values = {"recent": np.resize(present, recent.shape), "visited": visited, "started": 1}
        held = {name: ops.convert_to_tensor(value, "float32") for name, value in values.items()}
        return ops.convert_to_tensor(scores, keras.config.floatx()), held
