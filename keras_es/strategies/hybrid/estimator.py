"""`Hybrid`, built for one network: `__init__` finds what has no derivative, and `run` is a step."""

import copy
from typing import TYPE_CHECKING, NamedTuple

import keras
import numpy as np
from keras import ops

from keras_es.backends import backend
from keras_es.core import Batch, Clean, Key, Restore, State, Tensor
from keras_es.core.compat import Scope
from keras_es.objectives import NotPerExample, Objective, separable_gradient
from keras_es.objectives.base_scorer import Scorer
from keras_es.objectives.lagrangian import Derivative, read_multipliers
from keras_es.objectives.probes import Outputs, Probed
from keras_es.preconditioning import ROWS, LayerInputs
from keras_es.sampling import noise
from keras_es.sampling.adaptation import SigmaRule
from keras_es.smoothing.function import NoiseStreams
from keras_es.sources import Source
from keras_es.sources.limited import LimitedSource
from keras_es.sources.passes import BatchPass
from keras_es.sources.scoring import Scoring
from keras_es.strategies.base import NOISE_STREAM, PASS_STREAM, Estimate, Estimator, Outcome
from keras_es.strategies.hybrid import loss_scaling
from keras_es.strategies.hybrid.finder import HardPartFinder
from keras_es.strategies.hybrid.own_code import HardParts
from keras_es.strategies.hybrid.reach import refuse_unreached_weights, trace_reach
from keras_es.strategies.hybrid.score import plan_probes
from keras_es.strategies.unit_gradients import UnitGradientEstimator

if TYPE_CHECKING:
    from keras_es.strategies.hybrid.strategy import Hybrid

_NO_SMOOTHING = 1e-12  # the sigma for a regulariser's exact gradient


class _DifferentiatedPass(NamedTuple):
    """What a step needs of its pass, beside the gradient. On JAX, only tensors can leave it."""

    result: Clean
    assigned: State  # the weights and the buffers as the layers have left them
    input_rows: list[Tensor]  # of each preconditioned layer
    probed: Probed | None
    state: State | None = None  # that the step started from

    def observed(self, state: State) -> State:
        return state._replace(weights=self.assigned.weights, buffers=self.assigned.buffers)


class HybridEstimator(UnitGradientEstimator):
    """Differentiates one pass, in which every hard part has been given a gradient."""

    def __init__(self, strategy: "Hybrid", source: Source) -> None:
        super().__init__(strategy, source, strategy.decorrelate)
        source = self.source
        self._problem = source.problem
        self.remarks = ["The loss has a derivative."]
        scoring = plan_probes(source)
        if isinstance(source, LimitedSource):
            scoring = _add_limit_probes(source, scoring)
        if scoring:
            self._problem = source.problem._replace(ends=scoring.ends, probes=scoring.probes)
            self.remarks = [str(scoring.remark)]

        self._hard_parts = HardParts()
        reach = trace_reach(self._problem, source.batch, self._hard_parts)
        for name, probing in dict.fromkeys(reach.smoothed):
            self.remarks.append(f"The function {name} is `smoothed`: {probing.describe()}.")
        if reach.paths.stepped:
            pairs = int(strategy.pairs)
            runs_eagerly = source.compiled.run_eagerly
            finder = HardPartFinder(source.pure, source.batch, strategy.width, pairs, runs_eagerly)
            self._hard_parts = finder.find()
        if self._hard_parts.by_operation:
            reach = trace_reach(self._problem, source.batch, self._hard_parts)
        refuse_unreached_weights(source.pure.weights, reach.paths)
        self.remarks += self._hard_parts.describe()

        self._scales_loss = loss_scaling.is_needed(source.pure.network)
        footprint = source.measure_footprint(None, strategy.decorrelate, [])
        self.layout = source.choose_layout(footprint, None, None)
        single = source.analysis.single
        one_score = [(0,)] * len(source.pure.weights)
        self._choose_preconditioned([info.rule for info in single], one_score)
        self.layers = [info for info in single if info.rule.indices in self.preconditioned]

    def check_objective(self, objective: Objective, scorer: Scorer | None) -> None:
        """A loss with a derivative needs no score for each example. `plan_probes` has the rest."""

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

    def describe(self, layer: keras.Layer, indices: set[int]) -> str:
        for operation, by_ranks in self._hard_parts.by_operation.items():
            if operation is layer and any(code.probes_weights for code in by_ranks.values()):
                return "noise where its weights act in steps, and derivatives elsewhere"
        return "derivatives"

    # One step.

    def run(self, state: State, batch: Batch, key: Key, sigma: Tensor) -> Outcome:
        pass_key = noise.fold_in(key, PASS_STREAM)
        streams = NoiseStreams(noise.fold_in(key, NOISE_STREAM))

        def compute_loss(weights: list[Tensor]) -> tuple[Tensor, _DifferentiatedPass]:
            watched = State(weights, state.buffers, [], {})
            with self._hard_parts.smoothing(streams):
                clean = BatchPass(self._problem, watched, batch, pass_key, self.layers)
            probed = self._probe_score(clean, state, sigma)
            loss = -clean.score if probed is None else _linearize_loss(clean, probed)
            if self._scales_loss:
                loss = ops.cast(loss, "float32") * state.extras["loss_scale"]
            rows = [record.sample_input_rows(ROWS) for record in clean.records]
            return loss, _DifferentiatedPass(clean.result, clean.observed(watched), rows, probed)

        # With copies, TensorFlow does not record the probes, which read the state's own weights.
        copies = [ops.copy(weight) for weight in state.weights]
        gradients, differentiated = backend.gradient(compute_loss, copies)
        extras = {}
        if self._scales_loss:
            scale = state.extras["loss_scale"]
            gradients, extras["loss_scale"] = loss_scaling.unscale(gradients, scale)

        layer_inputs = []
        for info, rows in zip(self.layers, differentiated.input_rows, strict=True):
            layer_inputs.append(LayerInputs(info.rule.indices, rows, is_precise=True))
        estimate = Estimate(
            gradients=gradients,
            scores=ops.zeros((0,)),
            has_finite_score=ops.isfinite(differentiated.result.score),
            extras=extras,
            passes=np.uint32(1),
            layer_inputs=layer_inputs,
            is_flat=False,
        )
        if differentiated.probed is not None:
            estimate = self._add_probe_results(estimate, differentiated.probed, state)
        return Outcome(differentiated._replace(state=state), estimate)

    def _probe_score(self, clean: BatchPass, state: State, sigma: Tensor) -> Probed | None:
        """Probes the score around the pass, with weights that are not being differentiated."""
        probes = self._problem.probes
        if probes is None:
            return None
        constant = copy.copy(clean)
        constant.state = state
        units = [ops.stop_gradient(end) for end in clean.scored]
        outputs = Outputs(clean.predictions, units, constant.predict_from, constant.scope)
        outputs = outputs._replace(multipliers=read_multipliers(state))
        with constant.scope():
            return probes.run(clean.batch, outputs, clean.key, sigma)

    def _add_probe_results(self, estimate: Estimate, probed: Probed, state: State) -> Estimate:
        """Adds the gradients of L1 and L2, which the probes leave out, and what sigma adapts by."""
        assert self._problem.probes
        gradients = list(estimate.gradients)
        for index, variable in enumerate(self.source.pure.weights):
            gradients[index] += separable_gradient(variable, state.weights[index], _NO_SMOOTHING)
        are_zero = [ops.all(gradient == 0) for gradient in probed.linearization.gradients]
        return estimate._replace(
            gradients=gradients,
            has_finite_score=True,  # the probes have made up for the examples that failed
            passes=np.uint32(1 + 2 * self._problem.probes.pairs),
            harm=probed.harm,
            is_flat=ops.all(ops.stack([*are_zero, probed.harm.excess == 0])),
            logs={"probe_noise": probed.noise},
            gradient_sizes=probed.gradient_sizes,
        )


def _add_limit_probes(source: LimitedSource, scoring: Scoring | None) -> Scoring:
    """`scoring` is the objective's, or None for a loss that has a derivative."""
    objective = source.problem.objective
    try:
        if scoring and scoring.probes:
            return source.add_limit_probes(scoring.probes)
        with Scope():  # it raises where the penalties cannot be told apart
            objective.total_without_penalties(source.batch, source.predictions)
        return source.add_limit_probes(Derivative(objective))
    except NotPerExample as reason:
        raise ValueError(
            "`Hybrid` weighs the limits against the objective at the last layer's units, and "
            f"cannot here, since {reason}. Use `strategy='auto'`, which takes any limit."
        ) from None


def _linearize_loss(clean: BatchPass, probed: Probed) -> Tensor:
    """A scalar with the gradient that the probes have found, and that of the joint penalty."""
    loss = 0.0 if clean.penalty is None else clean.penalty
    for units, gradient in zip(clean.scored, probed.linearization.gradients, strict=True):
        examples = ops.cast(ops.shape(units)[0], units.dtype)
        loss -= ops.sum(ops.stop_gradient(gradient) * units) / examples
    return loss
