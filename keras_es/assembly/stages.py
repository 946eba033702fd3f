"""The automatic choice of stages and probes: a fixed rule on shapes."""

import itertools
import math
from typing import NamedTuple

import numpy as np
from keras import ops

from keras_es.backends import backend
from keras_es.core.candidates import Layout
from keras_es.core.types import Batch, Tensor, Tree
from keras_es.evaluators.clean import Problem
from keras_es.evaluators.probes import ProbePlan, Stage
from keras_es.network.analysis import Analysis, LayerInfo
from keras_es.network.passes import Scope
from keras_es.network.perturbations import Perturbation
from keras_es.network.tokens import Reach
from keras_es.network.tracer import convolves
from keras_es.objectives.objective import Objective

# Each stage of `Layerwise` traces and runs all that follows it, so deep networks share stages.
_MOST_STAGES = 6
# On a CPU, a network with more layers to probe takes far longer to trace than to run. Its probes
# then run one after the other, which needs the least tracing.
_MANY_LAYERS = 24
_MOST_PROBES = 32  # more were not worth their time, unless they leave next to no noise
_MOST_EXACT_PROBES = 128
_FEW_UNITS = 16  # a stage with no more than these gets the probes that make it exact
_PASSES = 12.0  # what all probes may cost together, in forward passes of Dense layers
_CONVOLUTION_COST = 2  # of a stage that reruns one, over what `Tracer.work` says
_KERNEL_VARIANCE = 1 / 8  # of a kernel's noise: patches vary along few of its directions
# What a step, and a probe, cost for each example whatever their size, in `Tracer.work`.
_STEP_OVERHEAD, _OVERHEAD = 4000, 200


class _Cost(NamedTuple):
    """Of probing one layer, for one example."""

    dimensions: int  # of the noise
    weights: int
    variance: float  # that the noise gives each weight
    work: float  # of one mirrored probe
    precedes_convolution: bool


class Planner:
    def __init__(
        self,
        problem: Problem,
        local: tuple[Objective, Batch],
        analysis: Analysis,
        tokens: int | None,
    ) -> None:
        """`local` is what scores a probe."""
        (self._objective, self._batch), self._analysis = local, analysis
        self._records, self._tracer = analysis.for_probes(tokens), analysis.tracer
        by_token = any(info.reach is not Reach.ALL for info in self._records)
        self._problem = problem._replace(by_token=by_token)
        probed = {index for record in self._records.values() for index in record.indices}
        self.is_deep = len(self._records) > _MANY_LAYERS and not backend.on_accelerator()
        self.rest = sorted(set(range(len(problem.pure.weights))) - probed)

    def plan(
        self, layout: Layout, asked: int | None, most: int | None, fuses: bool, run_eagerly: bool
    ) -> ProbePlan:
        """Consecutive layers in even groups. The last is alone, since it is nearly free to rerun.

        `asked` is the user's number of probes, and `most` how many fit in memory side by side.
        """
        tracer, records = self._tracer, list(self._records.values())
        count, costs = len(records), list(map(self._cost, self._records, records))
        edges = [*np.linspace(0, count - 1, min(count, _MOST_STAGES)).round().astype(int), count]
        spans = [range(*pair) for pair in itertools.pairwise(edges)]
        groups = [costs[span.start : span.stop] for span in spans]
        budget = _PASSES * (tracer.work / int(self._batch.size) + _STEP_OVERHEAD)
        stages = []
        for span, group, automatic in zip(
            spans, groups, _share_probes(groups, budget), strict=True
        ):
            probes = int(asked or automatic)
            blur = max(0.0, 1 - probes / sum(layer.dimensions for layer in group))
            convolving = group[0].precedes_convolution or records[span.start].on_weights
            stages.append(Stage(span, probes, blur, fuses and not convolving))
        several = [records[stage.layers.start] for stage in stages if stage.probes > 1]
        fit = most is None or all(stage.probes <= most for stage in stages)
        wanted = fit and bool(several) and not (run_eagerly or self.is_deep)
        vectorized = wanted and self._can_vectorize(several[0])
        # The last layer tells each example's importance, if all of the score passes through it. A
        # chosen few would have other statistics than the batch, and exact probes gain nothing.
        resamples = (
            ops.is_tensor(tracer.predictions)
            and any(stage.blur for stage in stages[:-1])
            and not any(record.has_statistics for record in records)
            and not self._analysis.trials.couples_examples()
        )
        start = min((tracer.first_read.get(index, math.inf) for index in self.rest), default=0)
        before = sum(tracer.start_of(record.adapter) < start for record in records)
        layers = list(self._records)
        return ProbePlan(
            self._problem,
            layout,
            layers,
            stages,
            self.rest,
            before,
            vectorized,
            self.is_deep,
            resamples,
        )

    def _cost(self, info: LayerInfo, record: Perturbation) -> _Cost:
        tracer, layer = self._tracer, record.adapter.layer
        dimensions = math.prod(record.noise_shape[2 if info.reach is Reach.OWN else 1 :])
        if record.adapter.is_repeated:  # a probe reruns the layer itself
            end = tracer.start_of(record.adapter)
            after, own = tracer.work - end, 0.0
        else:
            end = tracer.work_until[layer]
            after = tracer.work - tracer.work_until[record.followers.pool or layer]
            own = tracer.work_of[layer] if record.on_weights else 0
        return _Cost(
            dimensions,
            record.adapter.weights_reached(dimensions),
            dimensions * (_KERNEL_VARIANCE if record.on_weights and convolves(layer) else 1),
            (own + 2 * (after + math.prod(record.target.shape))) / int(self._batch.size),
            any(work > end and convolves(other) for other, work in tracer.work_until.items()),
        )

    def _can_vectorize(self, record: Perturbation) -> bool:
        def two_probes(batch: Batch) -> Tree:
            def score(size: Tensor) -> Tensor:
                calls = record.probing(size * ops.ones_like(record.target, size.dtype), False, {})
                with Scope():
                    predictions = self._problem.pure.run(batch.x, calls)
                    return self._objective.per_example(batch, predictions)

            return ops.vectorized_map(score, ops.ones((2,)))

        return backend.can_vectorize(two_probes, self._batch)


def _share_probes(groups: list[list[_Cost]], budget: float) -> list[int]:
    """Each weight of a stage gets a variance of about `dimensions / probes`. Their sum is least,
    for the budget, with probes in proportion to `sqrt(weights * dimensions / cost)`.

    They are rounded to powers of two, for which they are orthogonal.
    """
    costs = list(map(_probe_cost, groups))
    shares = [math.sqrt(_variance(group) / cost) for group, cost in zip(groups, costs, strict=True)]
    total, counts = np.dot(shares, costs), []
    for group, share in zip(groups, shares, strict=True):
        exact = 1 << (sum(layer.dimensions for layer in group) - 1).bit_length()
        wanted = 1 << round(math.log2(max(budget * share / total, 1)))
        most = exact if exact <= _MOST_EXACT_PROBES else _MOST_PROBES
        counts.append(exact if exact <= _FEW_UNITS else min(wanted, most))
    return counts


def _probe_cost(group: list[_Cost]) -> float:
    factor = _CONVOLUTION_COST if group[0].precedes_convolution else 1
    return factor * max(layer.work for layer in group) + _OVERHEAD


def _variance(group: list[_Cost]) -> float:
    return sum(layer.weights for layer in group) * sum(layer.variance for layer in group)
