"""Whole-model candidates, with each example's score credited apart."""

import copy
import dataclasses
import functools
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import keras
from keras import ops

from keras_es.backends import backend
from keras_es.core import Batch, Key, State, Tensor, Tree, checks
from keras_es.core.checks import Default, DefaultCount
from keras_es.core.trees import finite_part
from keras_es.decorrelation import ROWS, LayerInputs
from keras_es.graph.network import merged
from keras_es.graph.records import LayerRecord, Reach, Seen
from keras_es.objectives import joint_penalty
from keras_es.rules.cells import CellRule
from keras_es.sampling import noise, scales
from keras_es.sampling.adaptation import harm_sums, judge_harm
from keras_es.sampling.candidates import Candidates, Chunk, Direction, NoiseSpec
from keras_es.sampling.shaping import demote_non_finite, mirrored_gains, probe
from keras_es.sources import Request, Source, planning
from keras_es.sources.passes import BatchPass, ExampleScores
from keras_es.strategies.base import (
    NO_RULE,
    BaseStrategy,
    Estimate,
    Estimator,
    Gradients,
    Sigma,
    SlopeEstimator,
    needing_examples,
)
from keras_es.strategies.credits import (
    Credit,
    CreditPlan,
    PatchCredit,
    RegressionSums,
    blank_sums,
    can_fit,
    fitted_slopes,
    own_credit,
    plan_credits,
    regression_sums,
    with_own_statistics,
)

# Each layer's noise blurs the estimates of all the others, so most get only a share of sigma. A
# narrow layer has few units to search: its share is a power of its width over the widest's.
_WIDTH_POWER = 1 / 3
# A variable that is not projected gains less from its noise than the others lose.
_UNPROJECTED_SHARE = 0.3
# The last layer is fitted to the movement that all layers cause, so it needs little of its own.
_LAST_SHARE = 0.4
# A cell meets the same noise at every time step, and its state adds the effects up.
_RECURRENT_SHARE = 0.1
_SIGMA, _POPULATION = Default(0.3), DefaultCount(128)


@keras.saving.register_keras_serializable("keras_es")
@dataclasses.dataclass(frozen=True, kw_only=True)
class PerExampleES(BaseStrategy):
    """The candidates of `OpenES`, but far more is learnt from each of them.

    Example i, with input `x_i` to a Dense layer, meets that layer's noise `E` only through
    `x_i E`, so it is credited with that part alone. With P mirrored pairs, B examples and `d_pi`
    half the difference in example i's loss across pair p, the layer's estimate is

        1 / (P B) * sum_i x_i^T [sum_p d_pi * x_i E_p] / (sigma_layer * |x_i|^2)

    A layer that an example meets at many positions, as on a sequence, in attention or in an RNN,
    is credited with the noise within the span of those inputs. A narrow last layer is fitted by
    least squares; where the pairs are too few for that, its units are moved one at a time. Every
    other variable gets `1 / (P sigma_layer) * sum_p mean_i(d_pi) * E_p`. For a score of the whole
    batch, each example's share is first found by perturbing the outputs.

    Where decorrelation acts, two more things happen. A convolution is credited per example too,
    with each patch of its input in the place of `x_i`. That learns faster, but is exact only where
    the patches are orthogonal. And in a network with fewer units than there are pairs, a least
    squares fit tells each unit's effect from those of the others.

    ```python
    strategy = keras_es.strategies.PerExampleES(population_size=32, noise_rank=4)
    model = keras_es.ESModel(network, strategy)
    model.compile("adam", "mse")
    ```

    Args:
        population_size: The number of candidates in a step; even. Where none is given, it is
            `128`, or as few as `32` for a network with convolutions on a CPU, and `16` for one
            with over 2**23 weights.
        sigma: How far the noise moves a unit's pre-activation: a number, or a Keras
            `LearningRateSchedule` over steps. A layer's weights get a share of this, divided by
            the norm of the layer's input. Defaults to `0.3`, which is adapted to the scores.
        noise_rank: If set, the noise on Dense kernels has this rank, which is much faster for
            wide layers. Defaults to `None`, full rank.
        distribution: `"rademacher"` (the default: +1 or -1) or `"gaussian"`.
        decorrelate: Whether the optimizer gets each estimate on units damped along the main
            directions of that layer's input, which speeds learning. It does not act under SGD,
            with penalties, or on `estimate_gradient`. Defaults to `True`.
        chunk_size: The most candidates that are scored at once. It changes the result by rounding
            only. Defaults to `None`, a fixed rule on the network and the batch.
    """

    population_size: int = _POPULATION
    chunk_size: int | None = None
    sigma: Sigma = _SIGMA
    noise_rank: int | None = None
    distribution: str = "rademacher"
    decorrelate: bool = True

    def __post_init__(self) -> None:
        checks.choice("decorrelate", self.decorrelate, (True, False))
        checks.population(self.population_size, self.chunk_size)
        checks.pairs(self.population_size)
        checks.rank(self.noise_rank)
        checks.choice("distribution", self.distribution, noise.DISTRIBUTIONS)
        super().__post_init__()

    @property
    def _sigma(self) -> Sigma:
        return self.sigma

    def _conflicts(self, request: Request) -> Iterator[str]:
        return needing_examples(self, request)

    def _build(self, source: Source) -> Estimator:
        return _PerExample(self, source)


class _Sums(NamedTuple):
    """Over a step's pairs."""

    noise: list[Tensor]  # each variable's, weighted by the gains that no credit accounts for
    movements: list[Tensor]  # each credit's, weighted by each example's gains
    finite: Tensor  # above 0 if any score was
    harm: Tensor
    fits: dict[
        str, RegressionSums
    ]  # for the "last" layer's units, and for "all" of a small network


class _PerExample(SlopeEstimator):
    """Finds each example's slopes from how whole-model candidates move it at each layer."""

    population: NoiseSpec

    def __init__(self, strategy: PerExampleES, source: Source) -> None:
        super().__init__(strategy, source, strategy.decorrelate)
        rank, analysis = strategy.noise_rank and int(strategy.noise_rank), self.source.analysis
        self.population = spec = NoiseSpec(
            int(strategy.population_size), True, strategy.distribution, rank
        )
        self._reaches = self.source.score_examples()
        self._plan = plan = plan_credits(analysis, self.source.tokens)
        self._settle_layout(
            self.source.footprint(spec, strategy.decorrelate), spec, strategy.chunk_size
        )
        rules = [info.rule for info in plan.layers if info.layer in plan.kinds]
        self._settle_decorrelation(rules, self._reaches)
        # Holding the batch's statistics adds a bias, which only decorrelation pays for.
        self._unbiased = with_own_statistics(plan, analysis)
        lost = [rule for rule in rules if rule.layer not in self._unbiased.kinds]
        if not any(rule.indices in self.decorrelated for rule in lost):
            reason = "it comes before a BatchNorm and is not decorrelated"
            self._plan, self.obstacles = (
                self._unbiased,
                {r.layer: reason for r in lost} | self.obstacles,
            )

    def run(self, state: State, batch: Batch, key: Key) -> BatchPass:
        return self.source.run(state, batch, key, self._plan.layers)

    def estimate(self, clean: BatchPass, key: Key, sigma: Tensor) -> Estimate:
        step = _Step(self, self._plan, clean, sigma)
        candidates = Candidates(clean.state.weights, step.sigmas, key, self.population, self.layout)
        scores, sums = candidates.scan(functools.partial(step.chunk_sums, candidates), step.blank())
        gradients, inputs = step.gradients(sums)
        harm = judge_harm(sums.harm).joined(step.examples.harm)
        return Estimate(
            gradients,
            ops.ravel(scores),
            sums.finite > 0,
            inputs=inputs,
            harm=harm,
            has_slopes=step.examples.has_slopes,
        )

    def unbiased(self) -> Estimator:
        other = copy.copy(self)
        other._plan = self._unbiased
        return other

    def _credit_of(self, layer: keras.Layer) -> str:
        if (kind := self._plan.kinds.get(layer)) is None:
            return f"per batch, since {self.obstacles.get(layer, NO_RULE)}"
        info = next(info for info in self._plan.layers if info.layer is layer)
        if kind is PatchCredit and info.rule.indices not in self.decorrelated:
            return "per batch"
        held = "" if layer in self._unbiased.kinds else ", with the batch's statistics held"
        return f"per {info.reach.value}{held}"


class _Step:
    """The sums of one step, and the estimate that they make."""

    def __init__(
        self, built: _PerExample, plan: CreditPlan, clean: BatchPass, sigma: Tensor
    ) -> None:
        self.examples = ExampleScores(clean, built._strategy._narrowing(sigma))
        self._built, self._clean, self._sigma = built, clean, sigma
        self._credits, self._pairs = plan.credits(clean.records), built.population.directions
        self._size = ops.shape(self.examples.clean_parts)[1]
        shapes = {credit: credit.blank().shape for credit in self._credits if credit.is_exact}
        # Of the layers that give an example one row of units, as a sequence does not.
        self._widths = widths = {credit: s[1] for credit, s in shapes.items() if len(s) == 2}
        narrow = (credit for credit in widths if widths[credit] <= planning.MOST_FITTED_OUTPUTS)
        self._last = last = next((c for c in narrow if c.record.info.layer is plan.last), None)
        self._fits_last = bool(last and planning.can_fit_outputs(widths[last], self._pairs))
        self._fits_all = (
            built._decorrelate
            and can_fit(sum(widths.values()), self._pairs)
            and list(widths) != [last]
        )
        pairs = zip(self._noise_sizes(), clean.state.weights, strict=True)
        self.sigmas = [ops.cast(ops.cast(sigma, s.dtype) * s, weight.dtype) for s, weight in pairs]

    def blank(self) -> _Sums:
        fits, outputs = {}, 1 if self.examples.by_token else self.examples.clean_parts.shape[0]
        if self._fits_all:
            fits["all"] = blank_sums(self._size, sum(self._widths.values()), outputs)
        if self._last and self._fits_last:
            fits["last"] = blank_sums(self._size, self._widths[self._last], 1)
        noise = list(map(ops.zeros_like, self._clean.state.weights))
        return _Sums(
            noise, [c.blank() for c in self._credits], ops.zeros(()), ops.zeros((1, 3)), fits
        )

    def chunk_sums(self, candidates: Candidates, chunk: Chunk) -> tuple[Tensor, _Sums]:
        """One chunk's scores, and its part of the sums."""
        parts, penalties, movements, outputs = chunk.map(functools.partial(self._pair, candidates))
        reaches, live = self._built._reaches, chunk.live[:, None, None]
        by_part = ops.where(live, mirrored_gains(parts, self.examples.clean_parts), 0.0)
        by_output = ops.sum(by_part, 1, keepdims=True) if self.examples.by_token else by_part
        # A weight is credited with the outputs that it reaches: the others would only add noise.
        gain = {
            fed: sum((by_output[:, place] for place in fed), ops.zeros_like(by_output[:, 0]))
            for fed in set(reaches)
        }
        examples, shared = ops.sum(parts, 2), None
        scores, mean_gain = ops.mean(examples, -1), {k: ops.mean(v, -1) for k, v in gain.items()}
        for terms in penalties:
            finite = demote_non_finite(terms, axis=1)
            shared = ops.where(chunk.live, (finite[:, 0] - finite[:, 1]) / 2, 0.0)
            scores, mean_gain = scores + terms, {k: v + shared for k, v in mean_gain.items()}
        projected = {i for credit in self._credits if credit.is_exact for i in credit.indices}
        noise = []
        for index, (drawn, weight) in enumerate(
            zip(chunk.directions, candidates.weights, strict=True)
        ):
            own = shared if index in projected else mean_gain[reaches[index]]
            noise.append(ops.zeros_like(weight) if own is None else drawn.weighted_sum(own))
        totals = []
        for credit, movement in zip(self._credits, movements, strict=True):
            own = (
                gain[reaches[credit.indices[0]]]
                if credit.reach is Reach.ALL
                else credit.reach.gains(by_part)
            )
            totals.append(credit.total(candidates, chunk, movement, own))
        fits = {}
        if self._fits_all:
            moved = (movements[self._credits.index(credit)] for credit in self._widths)
            units = ops.concatenate([ops.cast(part, by_output.dtype) for part in moved], -1)
            fits["all"] = regression_sums(ops.where(live, units, 0.0), by_output)
        for units in outputs:
            fits["last"] = regression_sums(
                ops.where(live, finite_part(units), 0.0), ops.sum(by_output, 1, keepdims=True)
            )
        finite = ops.cast(ops.any(ops.logical_and(ops.isfinite(examples), live)), scores.dtype)
        harm = ops.where(live[:, 0], harm_sums(examples, self.examples.clean), 0.0)
        return scores, _Sums(noise, totals, finite, ops.sum(harm, 0, keepdims=True), fits)

    def gradients(self, sums: _Sums) -> tuple[list[Tensor], list[LayerInputs]]:
        """The estimate, and what decorrelation needs of each layer."""
        gradients, inputs = Gradients(self._clean, self.sigmas), []
        means = (
            -total / (self._pairs * s) for total, s in zip(sums.noise, self.sigmas, strict=True)
        )
        gradients.add(range(len(self.sigmas)), means)
        fitted = self._fitted(sums.fits["all"]) if self._fits_all else {}
        for credit, total in zip(self._credits, sums.movements, strict=True):
            if credit is self._last:
                slopes = (
                    fitted_slopes(sums.fits["last"])[..., 0]
                    if self._fits_last
                    else self._probed(credit.record)
                )
                gradients.add(
                    credit.indices,
                    credit.record.to_weights(slopes / -ops.cast(self._size, slopes.dtype)),
                )
            elif credit.is_exact:
                gradients.add(credit.indices, self._scaled(credit, credit.estimate(total)))
            if credit.indices in self._built.decorrelated:
                other = (
                    credit.estimate(ops.cast(fitted[credit], total.dtype))
                    if credit in fitted
                    else credit.stand_in(total)
                )
                rows, is_fitted = (
                    credit.record.some_inputs(ROWS),
                    credit in fitted or credit is self._last,
                )
                inputs.append(
                    LayerInputs(
                        credit.indices,
                        rows,
                        self._scaled(credit, other),
                        is_fitted,
                        credit.averaged,
                    )
                )
        return gradients.parts, inputs

    def _pair(self, candidates: Candidates, direction: Direction) -> Tree:
        """Runs both candidates along a direction.

        The result has their scores as (2, parts, examples); a list with their terms that belong to
        no example, if any; each credit's movement; and a list with that of the last layer's units.
        """
        clean, last = self._clean, self._last.record if self._last and self._fits_last else None
        responses = clean.responses(candidates, direction)
        watched = list(dict.fromkeys(filter(None, [*(c.watched for c in self._credits), last])))

        def side(sign: float | Tensor) -> Tree:
            seen = {record: list[Seen]() for record in watched}
            with clean.candidate(candidates, direction, sign, responses, seen) as (scope, outputs):
                parts = self.examples.parts(outputs)
                penalty = joint_penalty(scope, clean.problem.pure.weights)
            return (
                parts,
                [] if penalty is None else [-penalty],
                [own.pooled for (own,) in seen.values()],
            )

        parts, penalties, pooled = zip(*clean.sides(candidates, side), strict=True)
        ends = dict(zip(watched, map(list, zip(*pooled, strict=True)), strict=True))
        movements = [
            c.movement(
                candidates, direction, responses.get(c.record), ends[c.watched] if c.watched else []
            )
            for c in self._credits
        ]
        return (
            ops.stack(parts),
            [ops.stack(both) for both in zip(*penalties, strict=True)],
            movements,
            [ops.cast(ends[last][0] - ends[last][1], keras.config.floatx()) / 2] if last else [],
        )

    def _probed(self, last: LayerRecord) -> Tensor:
        """Each example's slope along each of the last layer's units, by moving that unit alone.

        Nothing before that layer can change the result, so a compiled step drops those layers.
        """
        held = merged(record.rerun() for record in self._clean.records if record.has_statistics)
        size = self._sigma * ops.cast(scales.of_units(last.extent()), self._sigma.dtype)

        def score(axis: Tensor) -> Tensor:
            return ops.sum(self.examples.under({**held, **last.rerun(size * axis, last.z)}), 0)

        axes = ops.eye(last.z.shape[-1], dtype=size.dtype)
        over = backend.vectorized_map if self._built.layout.chunk_size > 2 else backend.map_rows
        return probe(functools.partial(over, score), axes, self.examples.clean)[0] / size

    def _fitted(self, sums: RegressionSums) -> dict[Credit, Tensor]:
        """Each hidden layer's credit, less what its units owe to the others' movements.

        On single examples with targets near 5,000, the error after 1,280 steps is 2 with this, and
        415 without. On targets near 1 it gains nothing.
        """
        total, fitted = own_credit(sums, self._pairs), {}
        spans = itertools.pairwise(itertools.accumulate(self._widths.values(), initial=0))
        for credit, (start, end) in zip(self._widths, spans, strict=True):
            own, fed = total[:, start:end], self._built._reaches[credit.indices[0]]
            fitted[credit] = sum((own[..., place] for place in fed), ops.zeros_like(own[..., 0]))
        return {credit: part for credit, part in fitted.items() if credit is not self._last}

    def _scaled(self, credit: Credit, parts: list[Tensor]) -> list[Tensor]:
        """From sums of gains times movements, to the loss's mean slopes."""
        sigma = self.sigmas[credit.indices[0]]
        scale = -self._pairs * ops.cast(self._size, sigma.dtype) * sigma
        return [
            part / scale / sigma for part in parts
        ]  # the square of a small sigma could underflow

    def _noise_sizes(self) -> list[Tensor]:
        """Each variable's sigma, over the strategy's: a share of 1/|x|, or else of its own size.

        With equal shares, two hidden layers on digits have 90.9% after 500 steps, and not 91.4%.
        Without a cell's small share, an LSTM has 36% after 600 steps, and not 69%.
        """
        units = self._clean.variable_sizes()
        records = [record for record in self._clean.records if not record.has_statistics]
        for record, size in zip(
            records, scales.of_layers(r.extent() for r in records), strict=True
        ):
            unit = size / record.input_norm()
            for index in record.indices:
                units[index] = unit
        shares = [_UNPROJECTED_SHARE] * len(units)
        widths = {i: c.blank().shape[-1] for c in self._credits if c.is_exact for i in c.indices}
        for index, width in widths.items():
            shares[index] = (width / max(widths.values())) ** _WIDTH_POWER
        for index in (
            self._last.indices if self._last and len(self._last.indices) < len(units) else ()
        ):
            shares[index] *= _LAST_SHARE
        if any(isinstance(credit.record.rule, CellRule) for credit in self._credits):
            shares = [_RECURRENT_SHARE * share for share in shares]
        for index, size in self._built.layout.quantized:
            shares[index] = size / _SIGMA
        return [share * unit for share, unit in zip(shares, units, strict=True)]
