"""What `PerExampleES`, `Layerwise` and `LocalHeads` share.

Each records a pass without noise, and finds every example's gradient at each layer's units in a
way of its own. The layer's rule then multiplies that by the layer's inputs, as backprop would.
"""

from collections.abc import Iterable, Iterator, Sequence

from keras import ops

from keras_es.backends import backend
from keras_es.core import Tensor
from keras_es.objectives import NotPerExample, Objective
from keras_es.objectives.base_scorer import Scorer
from keras_es.objectives.failures import score_alone
from keras_es.rules.base import LayerRule
from keras_es.sampling.adaptation import SigmaRule
from keras_es.sampling.candidates import NoiseSpec
from keras_es.sampling.shaping import are_flat
from keras_es.sources import Request, Source, refusals
from keras_es.sources.data import DataSource
from keras_es.sources.footprint import Footprint
from keras_es.sources.passes import ExampleScores
from keras_es.strategies.base import BaseStrategy, Estimate, Estimator

NO_RULE = "there is no rule for this kind of layer"  # a reason, for the summary
PROBE_SIGMA = 0.1  # the default of `Layerwise` and `LocalHeads`


class UnitGradientEstimator(Estimator):
    """The base of an estimator that needs a score for each example.

    Attributes:
        obstacles: For some layers, why their examples cannot be credited apart.
        preconditioning_obstacles: By the indices of each layer's weights that is of a kind to be
            preconditioned: why it is not, or None if it is.
    """

    source: DataSource

    def __init__(self, strategy: BaseStrategy, source: Source, decorrelate: bool) -> None:
        assert isinstance(source, DataSource)  # `find_simulator_conflict` has refused any other
        super().__init__(source)
        self._strategy = strategy
        self._decorrelate = decorrelate
        self.obstacles = source.analysis.obstacles
        self.preconditioning_obstacles: dict[tuple[int, ...], str | None] = {}
        self.check_objective(source.problem.objective, source.request.scorer)
        if not strategy._has_default_sigma:
            sigma = float(strategy._sigma_at(0))
            refusals.check_sigma(sigma, source.pure, backend.rounds_products(), on_units=True)

    @property
    def sigma_rule(self) -> SigmaRule:
        if self.source.problem.probes:
            return self.source.problem.probes.sigma_rule
        return SigmaRule(restarts=bool(self.layout.quantized))

    def sigma_for_layers(self, sigma: Tensor) -> Tensor:
        """Sigma without the extra width that a solver's probes start with. Layers need none."""
        widest = self.sigma_rule.widest
        if widest == 1 or not self._strategy._has_default_sigma:
            return sigma
        default_sigma = self._strategy._sigma_at(0)
        return ops.clip(default_sigma, sigma / widest, sigma)

    def check_objective(self, objective: Objective, scorer: Scorer | None) -> None:
        """Refuses an objective that gives no score for each example."""
        try:
            self.source.plan_scoring(objective, scorer)
        except NotPerExample as reason:
            raise ValueError(
                f"`{type(self._strategy).__name__}` needs a score for each example, and cannot "
                f"find one, since {reason}. Use `OpenES`, which takes any objective: wrap the "
                "network in a new `ESModel` with `strategy='open_es'`."
            ) from None

    def _choose_layout(self, footprint: Footprint, spec: NoiseSpec, chunk_size: int | None) -> None:
        """Sets `layout`. Under a default sigma, weights that act in steps get special noise."""
        self.layout = self.source.choose_layout(footprint, spec, chunk_size)
        if self._strategy._has_default_sigma:
            noise_sizes = self.source.analysis.find_quantized_weights()
            self.layout = self.layout._replace(quantized=tuple(noise_sizes.items()))

    def _choose_preconditioned(
        self, rules: Iterable[LayerRule], outputs_by_weight: Sequence[tuple[int, ...]]
    ) -> None:
        """Sets `preconditioned`, from the `rules` of the layers that get gradients at their units.

        `outputs_by_weight` has the network's outputs that each weight can change.
        """
        preconditioned = {}
        for rule in rules:
            if not rule.has_one_matrix:
                continue
            obstacle: str | None = "`decorrelate` is False"
            if self._decorrelate:
                obstacle = self.source.find_preconditioning_obstacle(rule.indices)
            self.preconditioning_obstacles[rule.indices] = obstacle
            if not obstacle:
                preconditioned[rule.indices] = outputs_by_weight[rule.indices[0]]
        self.preconditioned = preconditioned


def add_probe_results(estimate: Estimate, examples: ExampleScores) -> Estimate:
    """Completes an estimate whose score was probed, as a solver's or a whole batch's is.

    The candidates' scores are then only changes, so the network's own score is added for the logs.
    """
    if not examples.probed:
        return estimate
    clean = examples.clean_pass
    clean_score = score_alone(clean.outcomes).scores[0] if clean.outcomes else clean.score
    excess = ops.maximum(estimate.harm.excess, examples.probed.harm.excess)
    return estimate._replace(
        scores=ops.cast(clean_score, estimate.scores.dtype) + estimate.scores,
        harm=examples.probed.harm._replace(excess=excess),
        is_flat=are_flat(estimate.scores),
        logs={"probe_noise": examples.probed.noise},
        gradient_sizes=examples.probed.gradient_sizes,
    )


def find_simulator_conflict(strategy: BaseStrategy, request: Request) -> Iterator[str]:
    """The `_conflicts` of a strategy that needs a score for each example."""
    if request.simulates:
        yield (
            f"`{type(strategy).__name__}` credits each example apart, but a simulator gives one "
            "score for a whole episode. Use `OpenES`, or `strategy='auto'`."
        )
