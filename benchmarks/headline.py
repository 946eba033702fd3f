"""The README's table: a few of our results, each beside the best alternative that was measured."""

from collections.abc import Iterator
from typing import NamedTuple

from benchmarks.common.tables import Results, markdown, mean
from benchmarks.common.tuning import HIGHER, LOWER
from benchmarks.experiments import decisions, images


class Score(NamedTuple):
    value: float
    method: str


class Row(NamedTuple):
    job: str
    measure: str
    sign: int
    ours: Score
    rival: Score

    def cells(self) -> list[str]:
        """The better score is bold."""
        shown = [round(score.value, 1) for score in (self.ours, self.rival)]
        cells = [self.job, f"{self.measure} {'↑' if self.sign == HIGHER else '↓'}"]
        for score, own, other in zip((self.ours, self.rival), shown, shown[::-1], strict=True):
            stars = "**" if self.sign * own > self.sign * other else ""
            cells.append(f"{stars}{own:.1f}{stars}, {score.method}")
        return cells


def best(results: Results, job: str, labels: dict[str, str], sign: int = HIGHER) -> Score:
    """The test score of the method that is best on validation data, among those with a result."""
    measured = [method for method in labels if f"{job}/{method}" in results]
    method = max(measured, key=lambda method: sign * mean(results[f"{job}/{method}"], "validation"))
    return Score(mean(results[f"{job}/{method}"]), labels[method])


def image_rows(results: Results) -> Iterator[Row]:
    default = {"default": images.METHODS["default"]}
    ours = {method: images.METHODS[method] for method in images.STRATEGIES}
    straight_through = {"backprop": "straight-through"}
    for name, job, our_methods, rivals in (
        ("sign", "MNIST with signs and no derivative", default, {"evosax": "evosax"}),
        ("sign", "MNIST with signs", ours, straight_through),
        ("sign_convnet", "CIFAR-10 with signs", ours, straight_through),
        ("convnet", "CIFAR-10 with ReLUs", default, {"backprop": "backprop"}),
    ):
        yield Row(
            f"{job}, in {images.TASKS[name].seconds} s",
            "accuracy in %",
            HIGHER,
            best(results, f"images/{name}", our_methods),
            best(results, f"images/{name}", rivals),
        )


def decision_rows(results: Results) -> Iterator[Row]:
    methods = decisions.cases.METHODS
    rivals = {method: methods[method] for method in decisions.cases.RIVALS}
    ours = {method: methods[method] for method in ("default", "hybrid")}
    for name, job in (
        ("electricity_60", "A knapsack on real prices"),
        ("picture", "A path across a picture"),
    ):
        scores = [best(results, f"decisions/{name}", side, LOWER) for side in (ours, rivals)]
        yield Row(job, "regret in %", LOWER, *scores)


def other_rows(results: Results) -> Iterator[Row]:
    f1 = {key: 100 * mean(results["scores/f1"], key) for key in results["scores/f1"]["runs"][0]}
    ours = Score(f1.pop("trained for F1, threshold 0.5"), "the default")
    rival = Score(max(f1.values()), "cross-entropy and a tuned threshold")
    yield Row("A rare class", "F1 in %", HIGHER, ours, rival)

    ours = Score(mean(results["simulators/rollout/jax"], "seconds"), "`Rollout` on JAX")
    rival = Score(mean(results["simulators/rollout/evosax"], "seconds"), "evosax")
    yield Row("Swinging a pole up", "seconds", LOWER, ours, rival)

    ours = best(results, "swarm/lenet", {"too_low": "`Swarm`"})
    rival = best(results, "swarm/lenet", {"search": "a search over rates"})
    yield Row("CIFAR-10 from a bad learning rate", "accuracy in %", HIGHER, ours, rival)


def table(results: Results) -> str:
    rows = [*image_rows(results), *decision_rows(results), *other_rows(results)]
    header = ["job", "score", "keras_es", "the best alternative"]
    return markdown(header, [row.cells() for row in rows])
