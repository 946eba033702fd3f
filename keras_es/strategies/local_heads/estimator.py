"""One step of `LocalHeads`: probe each head's logits, and pass the gradient back into its block."""

import functools
from collections.abc import Mapping
from typing import NamedTuple, NoReturn

import keras
import numpy as np
from keras import ops

from keras_es.backends import backend, descent
from keras_es.core import Batch, Harm, Key, Restore, State, Tensor, Tree
from keras_es.core.compat import Scope, supports_xla
from keras_es.core.trees import zero_non_finite
from keras_es.graph.blocks import BlockFinder, Edge, Elementwise, Learner, NoBlocks, Place
from keras_es.graph.tape import Call
from keras_es.objectives import NotPerExample, Objective
from keras_es.objectives.base_scorer import Scorer
from keras_es.preconditioning import ROWS, LayerInputs
from keras_es.rules.normalization import NormalizationRule
from keras_es.sampling import noise
from keras_es.sampling.adaptation import harm_sums, judge_harm
from keras_es.sources import Source, planning
from keras_es.sources.passes import BatchPass
from keras_es.strategies.base import BaseStrategy, Estimate, Estimator
from keras_es.strategies.gradient_sum import ProbedGradientSum
from keras_es.strategies.local_heads.heads import Head, choose_grids, train_heads
from keras_es.strategies.local_heads.logits import LogitProber, measure_scales
from keras_es.strategies.unit_gradients import NO_RULE, UnitGradientEstimator

_FULL_RATE = 0.01  # from this rate of the optimizer on, the heads learn at their own full rate

# The streams of a step's key.
_PROBE_STREAM = 0
_PENALTY_STREAM = 1
_FIRST_WHOLE_STREAM = 2  # a layer without a rule adds its index among the learners


class _HeadResults(NamedTuple):
    """What the probes of all heads have shown."""

    output_gradients: dict[Place, Tensor]  # of the losses, for the blocks' outputs and the logits
    scores: Tensor  # under the probes of the network's own logits, as (probes, 2, examples)
    harm: Harm  # that those probes did
    heads: Tree  # the entry `heads` of the extras, after this step


class _BlockResults(NamedTuple):
    """What the layers need for their estimates, once the gradients have passed the blocks."""

    unit_gradients: dict[Place, Tensor]  # for the outputs of all learners but normalisations
    # For the variables of each normalisation, by its index among the learners.
    normalization_gradients: dict[int, list[Tensor]]
    # Of each layer that is preconditioned, by its weights' indices, as (ROWS, fan-in).
    input_samples: dict[tuple[int, ...], Tensor]
    scores: Tensor  # as in `_HeadResults`, like the next two
    harm: Harm
    heads: Tree


class LocalHeadsEstimator(UnitGradientEstimator):
    """`LocalHeads`, built for one network."""

    def __init__(self, strategy: BaseStrategy, source: Source, decorrelate: bool) -> None:
        super().__init__(strategy, source, decorrelate)
        source = self.source
        finder = BlockFinder(source.analysis)
        try:
            blocks = finder.find()
        except NoBlocks as reason:
            _refuse(f"cannot cut the network into blocks, since {reason}")
        calls = finder.calls
        self._blocks = blocks
        self._grids = choose_grids(blocks.heads, calls)

        logits_shape = blocks.logits.tensor_in(calls).shape
        trial_logits = np.random.default_rng(0).standard_normal(logits_shape, "float32")
        trial_logits = trial_logits.reshape(int(source.batch.size), -1)
        self._logit_count = trial_logits.shape[1]

        rules = []
        whole_indices: list[int] = []  # of the variables that are perturbed whole
        for learner in blocks.learners:
            if learner.rule is None:
                whole_indices += learner.indices
            else:
                rules.append(learner.rule)
        self._spec = ProbedGradientSum.spec(None)
        head_tensors = keras.tree.flatten(self._create_heads())
        footprint = source.measure_footprint(self._spec, decorrelate, whole_indices, head_tensors)
        self._choose_layout(footprint, self._spec, None)
        outputs_by_weight = [(0,)] * len(source.pure.weights)  # the network has only one
        self._choose_preconditioned(rules, outputs_by_weight)

        self._prober = LogitProber(source, blocks, calls, trial_logits)
        may_fuse = planning.may_fuse(source, self.layout)
        self._is_fused = may_fuse and self._can_fuse(calls, trial_logits)
        self.remarks = ["The estimate is of each block's local loss, and not of the model's."]

    def check_objective(self, objective: Objective, scorer: Scorer | None) -> None:
        try:
            self.source.check.check_per_example(objective)
        except NotPerExample as reason:
            _refuse(f"needs a score for each example, and cannot find one, since {reason}")

    def init(self, state: State, restore: Restore, is_new: bool) -> State:
        return state.with_extras(heads=restore("heads", self._create_heads()))

    def run_clean(self, state: State, batch: Batch, key: Key) -> BatchPass:
        blocks = self._blocks
        return BatchPass(
            self.source.problem, state, batch, key, (), blocks.operations, blocks.rules
        )

    def estimate(self, clean: BatchPass, key: Key, sigma: Tensor) -> Estimate:
        calls = self._blocks.calls(clean.tape)
        rate = ops.cast(descent.learning_rate(self.source.compiled.optimizer), sigma.dtype)
        rate_factor = ops.minimum(rate / _FULL_RATE, 1.0)
        with clean.scope():
            random_responses = self._blocks.probe_random_calls(calls, sigma)

        def probe_blocks() -> _BlockResults:
            """All of a step that XLA runs faster than graph mode: all but the kernels' sums."""
            head_results = self._probe_heads(clean, calls, key, sigma, rate_factor)
            return self._pass_through_blocks(clean, calls, head_results, sigma, random_responses)

        results = backend.fused(probe_blocks) if self._is_fused else probe_blocks()

        gradients = ProbedGradientSum(clean, key, sigma, self._spec, self.layout)
        self._add_layer_gradients(gradients, clean, calls, results)
        gradients.add_penalties(_PENALTY_STREAM)

        probes = results.scores.shape[0]
        return Estimate(
            gradients.totals,
            scores=ops.ravel(ops.mean(results.scores, -1)),
            has_finite_score=ops.any(ops.isfinite(results.scores)),
            extras={"heads": results.heads},
            passes=ops.cast(2 * probes * (len(self._blocks.heads) + 1), "uint32"),
            layer_inputs=[
                LayerInputs(indices, rows) for indices, rows in results.input_samples.items()
            ],
            harm=results.harm,
        )

    def unbiased(self) -> Estimator:
        raise ValueError(
            "`LocalHeads` needs its heads to learn along with the network, and `estimate_gradient` "
            "changes no state. Use `fit` or `train_on_batch`, or else the default strategy."
        )

    def describe(self, layer: keras.Layer, indices: set[int]) -> str:
        blocks = self._blocks
        learners = [learner for learner in blocks.learners if min(indices) in learner.indices]
        if not learners:
            return "not used, so not perturbed"
        last_learner = learners[-1]
        end = blocks.nearest_end(last_learner.places[0])
        if end in blocks.heads:
            number = blocks.heads.index(end) + 1
            text = f"scored by head {number}, which reads {self._grids[end].units} units"
        else:
            text = "scored by the model's objective"
        if last_learner.rule is None:
            text += f"; its variables are perturbed whole, since {NO_RULE}"
        return text

    def _create_heads(self) -> Tree:
        """The entry `heads` of the extras, before the first step."""
        heads = [Head.create(grid.units, self._logit_count) for grid in self._grids.values()]
        return {"blocks": heads, "steps": ops.zeros(())}

    def _probe_heads(
        self, clean: BatchPass, calls: list[Call], key: Key, sigma: Tensor, rate_factor: Tensor
    ) -> _HeadResults:
        """Runs and probes the heads, passes the gradients back through them, and trains them."""
        saved = clean.state.extras["heads"]
        steps = saved["steps"] + 1

        # Each head reads its block's output.
        pooled = []
        heads = []
        head_inputs = []
        head_logits = []
        for head, (output, grid) in zip(saved["blocks"], self._grids.items(), strict=True):
            block_units = zero_non_finite(grid.pooled(output.tensor_in(calls)))
            head = head.observe(block_units, steps)
            inputs = head.make_inputs(block_units)
            pooled.append(block_units)
            heads.append(head)
            head_inputs.append(inputs)
            head_logits.append(ops.matmul(inputs, head.kernel))

        # The heads' logits and the network's are probed together.
        raw_logits = self._blocks.logits.tensor_in(calls)
        network_logits = ops.reshape(ops.cast(raw_logits, sigma.dtype), (-1, self._logit_count))
        logits = ops.stack([*head_logits, network_logits])
        scales = measure_scales(logits)
        probe_key = noise.fold_in(key, _PROBE_STREAM)
        with clean.scope():
            probed = self._prober.find_gradients(
                calls, clean.batch, logits, probe_key, sigma * scales
            )
            clean_scores = self._prober.score(calls, clean.batch, network_logits)
        harm = judge_harm(harm_sums(probed.network_scores, clean_scores))

        # One layer alone cannot reach huge targets. So the blocks then grow as the outputs should.
        scales = ops.ravel(scales)
        output_scaling_gradient = ops.sum(zero_non_finite(probed.of_network * network_logits))
        scaling_gradients = ops.unstack(output_scaling_gradient * ops.maximum(1 - 1 / scales, 0.0))

        gradients = {self._blocks.logits: ops.reshape(probed.of_network, ops.shape(raw_logits))}
        for i, (output, grid) in enumerate(self._grids.items()):
            on_grid = heads[i].pass_back(probed.of_heads[i], pooled[i], scaling_gradients[i])
            gradients[output] = grid.unpool(on_grid, output.tensor_in(calls))

        rate_factors = ops.unstack(rate_factor * scales)[:-1]  # the last scale is the network's
        heads = train_heads(heads, head_inputs, probed.of_heads, steps, rate_factors)
        updated = {"blocks": heads, "steps": steps}
        return _HeadResults(gradients, probed.network_scores, harm, updated)

    def _pass_through_blocks(
        self,
        clean: BatchPass,
        calls: list[Call],
        head_results: _HeadResults,
        sigma: Tensor,
        random_responses: Mapping[Edge, Tensor],
    ) -> _BlockResults:
        """Passes the gradients from each block's output back to its layers."""
        blocks = self._blocks
        unit_gradients = {}
        normalization_gradients = {}
        with clean.scope():
            gradients = blocks.pass_back(
                calls, head_results.output_gradients, sigma, random_responses
            )
            for index, learner in enumerate(blocks.learners):
                if isinstance(learner.rule, NormalizationRule):
                    normalization_gradients[index] = learner.weight_gradients(calls, gradients)
                    continue
                for output in learner.places:
                    unit_gradients[output] = gradients[output]

        input_samples = {}
        for learner in blocks.learners:
            if learner.rule is not None and learner.indices in self.preconditioned:
                inputs = learner.inputs(calls)
                input_samples[learner.indices] = learner.rule.sample_input_rows(inputs, ROWS)

        return _BlockResults(
            unit_gradients,
            normalization_gradients,
            input_samples,
            head_results.scores,
            head_results.harm,
            head_results.heads,
        )

    def _add_layer_gradients(
        self,
        gradients: ProbedGradientSum,
        clean: BatchPass,
        calls: list[Call],
        results: _BlockResults,
    ) -> None:
        """Adds each layer's estimate: by its rule, or else by perturbing its variables whole."""
        unit_gradients = results.unit_gradients
        for index, learner in enumerate(self._blocks.learners):
            if learner.rule is None:
                score = functools.partial(_score_locally, clean, calls, learner, unit_gradients)
                gradients.add_by_weight_noise(
                    learner.indices, _FIRST_WHOLE_STREAM + index, score, score({})
                )
            elif index in results.normalization_gradients:
                gradients.add(learner.indices, results.normalization_gradients[index])
            else:
                with clean.scope():
                    gradients.add(learner.indices, learner.weight_gradients(calls, unit_gradients))

    def _can_fuse(self, calls: list[Call], trial_logits: np.ndarray) -> bool:
        """Whether XLA can compile what probes rerun. An augmenting layer, say, need not suit it."""
        # No layer supports XLA after `enable_op_determinism`.
        if not supports_xla(self._blocks.learners[-1].layer):
            return False

        def rerun_probed_calls(arguments: Tree) -> Tree:
            batch, logits, sigma = arguments
            responses = []
            with Scope():
                scores = self._prober.score(calls, batch, logits)
                for edge in self._blocks.edges:
                    call = calls[edge.end.call]
                    if not call.seeds and isinstance(edge.way_back, Elementwise):
                        responses.append(edge.way_back.probe_response(call, sigma))
            return scores, responses

        targets = self.source.batch._replace(x=None)
        arguments = (targets, ops.array(trial_logits), ops.ones(()))
        return backend.can_use_xla(rerun_probed_calls, arguments)


def _score_locally(
    clean: BatchPass,
    calls: list[Call],
    learner: Learner,
    unit_gradients: Mapping[Place, Tensor],
    weights: Mapping[int, Tensor],
) -> Tensor:
    """To first order, how far the heads' scores rise if the layer has these weights, as (1,)."""
    variables = clean.problem.pure.weights
    values_by_id = {id(variables[index]): weight for index, weight in weights.items()}
    call = calls[learner.places[0].call]
    with clean.scope():
        new_outputs = keras.tree.flatten(call.rerun({}, values_by_id))

    loss_changes = []
    for output in learner.places:
        gradient = unit_gradients[output]
        change = ops.cast(new_outputs[output.output] - output.tensor_in(calls), gradient.dtype)
        loss_changes.append(ops.sum(zero_non_finite(gradient * change)))
    return -ops.reshape(sum(loss_changes), (1,))


def _refuse(cause: str) -> NoReturn:
    raise ValueError(
        f"`LocalHeads` {cause}. Use the default strategy, which needs no heads: wrap the network "
        "in a new `ESModel`, and name no strategy."
    ) from None
