"""`Hybrid`, built for one network: `__init__` finds what has no derivative, `estimate` is a step."""

import copy
from typing import TYPE_CHECKING, Any, NamedTuple

import keras
import numpy as np
from keras import ops

from keras_es.backends import backend, derivatives
from keras_es.backends.paths import Paths, join_paths
from keras_es.core import Batch, Clean, Key, Restore, State, Tensor
from keras_es.objectives import NotPerExample, separable_gradient
from keras_es.objectives.probes import Outputs, Probed
from keras_es.preconditioning import ROWS, LayerInputs
from keras_es.sampling import noise
from keras_es.sampling.adaptation import SigmaRule
from keras_es.smoothing.function import NoiseStreams
from keras_es.sources import Source
from keras_es.sources.passes import BatchPass
from keras_es.strategies.base import Estimate, Estimator
from keras_es.strategies.hybrid import loss_scaling
from keras_es.strategies.hybrid.finder import HardPartFinder
from keras_es.strategies.hybrid.own_code import Activation, HardParts
from keras_es.strategies.hybrid.score import plan_probes
from keras_es.strategies.unit_gradients import UnitGradientEstimator

if TYPE_CHECKING:
    from keras_es.strategies.hybrid.strategy import Hybrid

_TINY = 1e-12


class _Findings(NamedTuple):
    """What a step needs of the differentiated pass, beside the gradient."""

    result: Clean
    observed: State
    input_rows: list[Tensor]  # of each preconditioned layer
    probed: Probed | None


class _Deferred:
    def __init__(self, state: State, batch: Batch, key: Key) -> None:
        self.state = state
        self.batch = batch
        self.key = key

    def observed(self, state: State) -> State:
        return self.seen


class HybridEstimator(UnitGradientEstimator):
    """Differentiates one pass, in which every hard part has been given a gradient."""

    def __init__(self, strategy: "Hybrid", source: Source) -> None:
        super().__init__(strategy, source, strategy.decorrelate)
        source = self.source
        self._problem = source.problem
        scoring = plan_probes(source)
        self.remarks = ["The loss has a derivative."]
        if scoring:
            self._problem = source.problem._replace(ends=scoring.ends, probes=scoring.probes)
            self.remarks = [str(scoring.remark)]

        self._hard_parts = HardParts()
        streams = NoiseStreams(noise.key_of(0))
        paths = self._trace_paths(streams)
        for name, probing in dict.fromkeys(streams.served):
            self.remarks.append(f"The function {name} is `smoothed`: {probing.describe()}.")
        if paths.stepped:
            runs_eagerly = source.compiled.run_eagerly
            self._hard_parts = HardPartFinder(
                source.pure, source.batch, strategy.width, int(strategy.pairs), runs_eagerly
            ).find()
        if self._hard_parts.by_operation:
            paths = self._trace_paths(streams)
        self._refuse_unreached_weights(paths)
        self.remarks += self._hard_parts.describe()

        self._scales_loss = loss_scaling.is_needed(source.pure.network)
        footprint = source.measure_footprint(None, strategy.decorrelate, [])
        self.layout = source.choose_layout(footprint, None, None)
        single = source.analysis.single
        all_outputs = [(0,)] * len(source.pure.weights)
        self._choose_preconditioned([info.rule for info in single], all_outputs)
        self.layers = [info for info in single if info.rule.indices in self.preconditioned]

    def check_objective(self, objective: Any, scorer: Any) -> None:
        """`plan_probes` refuses what cannot be probed, and a derivative needs no more."""

    @property
    def sigma_rule(self) -> SigmaRule:
        probes = self._problem.probes
        return probes.sigma_rule if probes else SigmaRule()

    def init(self, state: State, restore: Restore, is_new: bool) -> State:
        if not self._scales_loss:
            return state
        return state.with_extras(loss_scale=restore("loss_scale", loss_scaling.init()))

    def unbiased(self) -> Estimator:
        estimator = copy.copy(self)
        estimator._scales_loss = False  # or an overflow would be hidden as a gradient of zero
        return estimator

    # One step.

    def run_clean(self, state: State, batch: Batch, key: Key) -> Any:
        return _Deferred(state, batch, key)

    def estimate(self, deferred: Any, key: Key, sigma: Tensor) -> Estimate:
        state, batch, pass_key = deferred.state, deferred.batch, deferred.key

        def compute_loss(weights: list[Tensor]) -> tuple[Tensor, _Findings]:
            with self._hard_parts.smoothing(NoiseStreams(key)):
                traced_state = state._replace(weights=weights)
                clean = BatchPass(self._problem, traced_state, batch, pass_key, self.layers)
            probed = self._probe_score(clean, state, sigma)
            loss = -clean.score if probed is None else _linearize_loss(clean, probed)
            input_rows = [record.sample_input_rows(ROWS) for record in clean.records]
            if self._scales_loss:
                loss = ops.cast(loss, "float32") * state.extras["loss_scale"]
            return loss, _Findings(clean.result, clean.observed(traced_state), input_rows, probed)

        # The copies keep TensorFlow from recording the probes, which read the state's own weights.
        gradients, found = backend.gradient(compute_loss, [ops.copy(w) for w in state.weights])
        extras = {}
        if self._scales_loss:
            gradients, extras["loss_scale"] = loss_scaling.unscale(
                gradients, state.extras["loss_scale"]
            )
        deferred.result = found.result
        deferred.seen = found.observed
        layer_inputs = []
        for info, rows in zip(self.layers, found.input_rows, strict=True):
            layer_inputs.append(LayerInputs(info.rule.indices, rows, is_precise=True))
        estimate = Estimate(
            gradients=gradients,
            scores=ops.zeros((0,)),
            has_finite_score=ops.isfinite(found.result.score),
            extras=extras,
            passes=np.uint32(1),
            layer_inputs=layer_inputs,
            is_flat=False,
        )
        if found.probed is None:
            return estimate
        return self._add_probe_results(estimate, found.probed, state)

    def _probe_score(self, clean: BatchPass, state: State, sigma: Tensor) -> Probed | None:
        probes = self._problem.probes
        if probes is None:
            return None
        undifferentiated = copy.copy(clean)
        undifferentiated.state = state
        units = [ops.stop_gradient(end) for end in clean.scored]
        scope = undifferentiated.scope
        outputs = Outputs(clean.predictions, units, undifferentiated.predict_from, scope)
        with scope():
            return probes.run(clean.batch, outputs, clean.key, sigma)

    def _add_probe_results(self, estimate: Estimate, probed: Probed, state: State) -> Estimate:
        assert self._problem.probes
        gradients = []
        variables = self.source.pure.weights
        for gradient, variable, weight in zip(estimate.gradients, variables, state.weights, strict=True):
            gradients.append(gradient + separable_gradient(variable, weight, _TINY))
        is_flat = ops.all(ops.stack([ops.all(g == 0) for g in probed.linearization.gradients]))
        return estimate._replace(
            gradients=gradients,
            has_finite_score=ops.array(True),
            passes=np.uint32(1 + 2 * self._problem.probes.pairs),
            harm=probed.harm,
            is_flat=ops.logical_and(is_flat, probed.harm.excess == 0),
            logs={"probe_noise": probed.noise},
        )

    # The first batch.

    def _trace_paths(self, streams: NoiseStreams) -> Paths:
        """The paths from the weights to what is differentiated. Regularisers do not count."""
        source = self.source
        weights, buffers = backend.read((source.pure.weights, source.pure.buffers))
        key = noise.key_of(0)

        def list_targets(weights: list[Tensor]) -> list[Tensor]:
            with self._hard_parts.smoothing(streams):
                with source.pure.scope(list(weights), buffers, source.pure.random_state(key)) as scope:
                    with self._problem.ends.noting() as units:
                        predictions = source.pure.run(source.batch.x, {})
                    if units:
                        return [*units, *scope.losses]
                    objective = self._problem.objective
                    try:
                        score = objective.total_without_penalties(source.batch, predictions)
                    except NotPerExample:
                        score = objective.total(source.batch, predictions)
                    return [score, *scope.losses]

        return join_paths(derivatives.trace_paths(list_targets, weights))

    def _refuse_unreached_weights(self, paths: Paths) -> None:
        variables = self.source.pure.weights
        unreached = [v.path for index, v in enumerate(variables) if index not in paths.differentiable]
        if unreached:
            raise ValueError(
                "Neither a derivative nor noise leads from the score to some trainable weights, so "
                "`Hybrid` would leave them untrained. They are unused, or behind a `stop_gradient`, "
                "or feed only an output without a loss. Set `trainable = False` on their layers, "
                f"or use `strategy='auto'`. Received: {', '.join(unreached)}"
            )

    # The summary.

    def describe(self, layer: keras.Layer, indices: set[int]) -> str:
        return "derivatives"


def _linearize_loss(clean: BatchPass, probed: Probed) -> Tensor:
    """A scalar with the gradient that the probes have found, and that of the joint penalty."""
    loss = 0.0 if clean.penalty is None else clean.penalty
    for units, gradient in zip(clean.scored, probed.linearization.gradients, strict=True):
        examples = ops.cast(ops.shape(units)[0], units.dtype)
        loss -= ops.sum(ops.stop_gradient(gradient) * units) / examples
    return loss
