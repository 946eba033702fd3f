"""The limits of `subject_to`, as scorers that are also the logs of their scores."""

import contextlib
from collections.abc import Collection, Iterator, Sequence

import keras

from keras_es.core import Tensor, Tree
from keras_es.fitness import AtLeast, AtMost, Limit, Minimize, NumPy
from keras_es.objectives.metric_scorer import MetricScorer
from keras_es.objectives.pooling import PooledScorer, is_ratio_of_counts
from keras_es.objectives.scorers import FitnessObjective, look_up, measures_error, resolve


class LimitScorer(keras.metrics.Metric):
    """One limit. As a metric, its result is the score in the user's own units.

    Attributes:
        settings: The user's `AtLeast` or `AtMost`.
        scorer: Scores predictions, with the sign by which higher values are safer.
        objective: That score, without the network's penalties.
    """

    def __init__(self, settings: Limit, name: str) -> None:
        super().__init__(name=name)
        self.settings = settings
        score = settings.score
        if settings.sign > 0 and measures_error(look_up(score, "score")):
            raise ValueError(
                "`AtLeast` would keep an error high. Use `keras_es.fitness.AtMost`. "
                f"Received: score={score!r}"
            )
        scorer = resolve(score, settings.sign, "score")
        if isinstance(scorer, MetricScorer) and is_ratio_of_counts(scorer.metric):
            scorer = PooledScorer(scorer.metric, scorer.sign)
        self.scorer = scorer
        self.objective = FitnessObjective(self.scorer)

    @property
    def multiplier_name(self) -> str:
        """The key of its multiplier in the logs."""
        return f"{self.name}_multiplier"

    def measure_slack(self, value: Tensor) -> Tensor:
        """How far a value of the score lies on the allowed side of the bound."""
        return self.settings.sign * (value - float(self.settings.bound))

    def is_met(self, value: float, tolerance: float = 0.0) -> bool:
        """`tolerance` is the share of the bound by which the value may miss it."""
        return bool(self.measure_slack(value) >= -tolerance * abs(self.settings.bound))

    def describe(self) -> str:
        side = "at least" if self.settings.sign > 0 else "at most"
        return f"{self.name} {side} {self.settings.bound:g}"

    @contextlib.contextmanager
    def naming_errors(self) -> Iterator[None]:
        """A scorer's errors speak of a fitness. Within this block they get a note on the limit."""
        try:
            yield
        except Exception as error:
            error.add_note(f"The fitness meant here is the score of the limit {self.describe()!r}.")
            raise

    def update_state(self, y_true: Tree, y_pred: Tree, sample_weight: Tree = None) -> None:
        with self.naming_errors():
            self.scorer.update_state(y_true, y_pred, sample_weight)

    def reset_state(self) -> None:
        self.scorer.reset_state()

    def result(self) -> Tensor:
        return self.settings.sign * self.scorer.result()


def check_limits(subject_to: object) -> tuple[Limit, ...]:
    """Returns the argument `subject_to` as a tuple. It may be None, one limit, or a list."""
    if subject_to is None:
        return ()
    limits = tuple(subject_to) if isinstance(subject_to, list | tuple) else (subject_to,)
    if not all(isinstance(limit, AtLeast | AtMost) for limit in limits):
        raise TypeError(
            "`subject_to` must be a list of `keras_es.fitness.AtLeast` and `AtMost`, such as "
            f"`[AtLeast('precision', 0.9)]`. Received: subject_to={subject_to!r}"
        )
    return limits


def resolve_limits(limits: Sequence[Limit], taken: Collection[str]) -> tuple[LimitScorer, ...]:
    """Makes each limit's scorer, under a name that no other has and that is not `taken`."""
    names = set(taken)
    scorers = []
    for limit in limits:
        if limit.name in names:
            raise ValueError(
                "The logs already have a key of this limit's `name`. Choose another. "
                f"Received: name={limit.name!r}"
            )
        stem = limit.name or _name_score(limit.score)
        name = stem
        repeats = 0
        while name in names:
            repeats += 1
            name = f"{stem}_{repeats}"
        names.add(name)
        scorers.append(LimitScorer(limit, name))
    return tuple(scorers)


def _name_score(score: object) -> str:
    """The name of a metric, a loss or a function; or "limit" where it has none."""
    if isinstance(score, Minimize):
        return f"negative_{_name_score(score.fitness)}"
    if isinstance(score, NumPy):
        return _name_score(score.fn)
    if isinstance(score, str):
        return score
    name = getattr(score, "name", None) or getattr(score, "__name__", None)
    return name if isinstance(name, str) and name.isidentifier() else "limit"
