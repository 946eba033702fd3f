"""Whole-model candidates, with each example's score credited apart."""

import copy
import dataclasses
import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterator
from typing import NamedTuple

import keras
from keras import ops

from keras_es.backends import backend
from keras_es.core import Key, Restore, State, Tensor, Tree, checks
from keras_es.core.trees import finite_part
from keras_es.decorrelation import AVERAGED_SHARE, ROWS, LayerInputs
from keras_es.graph.network import merged
from keras_es.graph.records import LayerRecord, Reach, Seen
from keras_es.objectives import joint_penalty
from keras_es.rules.cells import CellRule
from keras_es.sampling import noise, scales
from keras_es.sampling.adaptation import harm_sums, judge_harm
from keras_es.sampling.candidates import Candidates, Chunk, Direction, NoiseSpec
from keras_es.sampling.shaping import demote_non_finite, mirrored_gains, orthogonal_signs, probe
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
    with_probes,
)
from keras_es.strategies.credits import (
    Credit,
    CreditPlan,
    RegressionSums,
    WhitenedCredit,
    blank_sums,
    can_fit,
    fitted_slopes,
    own_credit,
    plan_credits,
    regression_sums,
    with_own_statistics,
)
from keras_es.strategies.map_plan import MapChoice, choose_maps
from keras_es.strategies.maps import Maps, map_changes

# Each layer's noise blurs the estimates of all the others, so most get only a share of sigma. A
# narrow layer has few units to search: its share is a power of its width over the widest's.
_WIDTH_POWER = 1 / 3
# A variable that is not projected gains less from its noise than the others lose.
_UNPROJECTED_SHARE = 0.3
# The last layer is fitted to the movement that all layers cause, so it needs little of its own.
_LAST_SHARE = 0.4
# A cell meets the same noise at every time step, and its state adds the effects up.
_RECURRENT_SHARE = 0.1
_WITH_MAPS = 32  # candidates, on a processor
_MOST_PROBES = 64  # of a last layer
_PROBE_STREAM = 2**31 - 1  # lower numbers are the pairs'
_SIGMA = 0.3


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
    batch, each example's share is first found by probes of the last units.

    A convolution, an embedding, attention or a very wide layer has more directions than one step's
    pairs can resolve. It learns mostly from a map instead: a regression, kept over many steps, of
    the last layer's movement on its own. A map is a mean over examples and so has a bias, which a
    larger population lessens. A layer whose effect changes sign between examples, as in a product
    of two branches, gets none. `estimate_gradient` uses no maps.

    ```python
    strategy = keras_es.strategies.PerExampleES(population_size=32, noise_rank=4)
    model = keras_es.ESModel(network, strategy)
    model.compile("adam", "mse")
    ```

    Args:
        population_size: The number of candidates in a step; even. Where none is given, it is
            `128`. On a CPU it falls to `32` for a network with maps, and to `2` where those serve
            convolutions. Over 2**23 weights get as few as `16`. A `Swarm` divides that number
            among its walkers.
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

    population_size: int | None = None
    chunk_size: int | None = None
    sigma: Sigma | None = None
    noise_rank: int | None = None
    distribution: str = "rademacher"
    decorrelate: bool = True

    _default_sigma = _SIGMA

    def __post_init__(self) -> None:
        checks.choice("decorrelate", self.decorrelate, (True, False))
        population_size = 2 if self.population_size is None else self.population_size
        checks.population(population_size, self.chunk_size)
        checks.pairs(population_size)
        checks.rank(self.noise_rank)
        checks.choice("distribution", self.distribution, noise.DISTRIBUTIONS)
        super().__post_init__()

    @property
    def _given_sigma(self) -> Sigma | None:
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
    fits: dict[str, RegressionSums]  # for the "last" layer's units, or "all" of a small network
    maps: list[Tensor]  # the changes of each


class _PerExample(SlopeEstimator):
    """Finds each example's slopes from how whole-model candidates move it at each layer."""

    population: NoiseSpec

    def __init__(self, strategy: PerExampleES, source: Source) -> None:
        super().__init__(strategy, source, strategy.decorrelate)
        source, analysis = self.source, self.source.analysis
        is_open = strategy.population_size is None or source.choices.population_size is not None
        solves = source.solve_candidates_if_fewer() if is_open else None
        self._reaches = source.score_examples()
        self._plan = plan = plan_credits(analysis, source.tokens)
        self._unbiased = with_own_statistics(plan, analysis)
        maps_for = functools.cache(functools.partial(choose_maps, analysis, plan, self._reaches))
        if source.problem.objective.calls_host and not source.problem.probes:
            maps_for = functools.cache(lambda _: MapChoice(None, "it would cost further solves"))
        size, rank = (
            int(strategy.population_size or 0),
            strategy.noise_rank and int(strategy.noise_rank),
        )
        if solves or not size:
            size = solves or self._default_population(maps_for)
            source.choices = source.choices._replace(population_size=size)
            size = source.request.for_each_walker(size)
        self.population = spec = NoiseSpec(size, True, strategy.distribution, rank)
        maps, why_none, self._misled = maps_for(spec.directions)
        self._maps = maps
        self._with_rules = {info.layer for info in analysis.layers}
        self.remarks = [] if maps else [f"No layer has a map, since {why_none}."]
        self.layers = (maps or plan).layers
        footprint = source.footprint(
            spec, strategy.decorrelate, None, maps.first_maps() if maps else ()
        )
        self._settle_layout(footprint, spec, strategy.chunk_size)
        learners = {*plan.kinds, *([*maps.mapped, *maps.ends] if maps else ())}
        rules = [info.rule for info in self.layers if info.layer in learners]
        self._settle_decorrelation(rules, self._reaches)
        # Holding the batch's statistics adds a bias, which only maps or decorrelation pay for.
        lost = [rule for rule in rules if rule.layer not in self._unbiased.kinds]
        if not (maps or any(rule.indices in self.decorrelated for rule in lost)):
            reason = "it comes before a BatchNorm and is not decorrelated"
            self._plan, self.layers = self._unbiased, self._unbiased.layers
            self.obstacles = {rule.layer: reason for rule in lost} | self.obstacles

    def init(self, state: State, restore: Restore, is_new: bool) -> State:
        maps = {"maps": restore("maps", self._maps.first_maps())} if self._maps else {}
        return super().init(state, restore, is_new).with_extras(**maps)

    def estimate(self, clean: BatchPass, key: Key, sigma: Tensor) -> Estimate:
        step = _Step(self, self._plan, clean, key, sigma)
        candidates = Candidates(clean.state.weights, step.sigmas, key, self.population, self.layout)
        scores, sums = candidates.scan(functools.partial(step.chunk_sums, candidates), step.blank())
        gradients, inputs, extras = step.gradients(sums)
        estimate = Estimate(
            gradients,
            ops.ravel(scores),
            sums.finite > 0,
            extras,
            inputs=inputs,
            harm=judge_harm(sums.harm),
        )
        return with_probes(estimate, step.examples)

    def unbiased(self) -> Estimator:
        other = copy.copy(self)
        other._plan, other._maps, other.layers = self._unbiased, None, self._unbiased.layers
        return other

    def _default_population(self, maps_for: Callable[[int], MapChoice]) -> int:
        """Where maps serve the whole network, a processor's time is better spent on more steps."""
        source, network = self.source, self.source.pure.network
        usual = planning.population_size(network, source.predictions)
        rules = (i.rule for i in source.analysis.layers if not isinstance(i.rule, CellRule))
        is_served = sum(len(rule.indices) for rule in rules) == len(source.pure.weights)
        if not is_served or source.has_joint_penalty or backend.on_accelerator():
            return usual
        # The map of a layer on a sequence has only that layer's own noise to learn from.
        if planning.runs_singly(network) and WhitenedCredit not in self._plan.kinds.values():
            pairs, fewer = 1, 2
        else:
            pairs, fewer = usual // 2, min(usual, _WITH_MAPS)
        choice = maps_for(pairs)
        return fewer if choice.plan and not choice.misled else usual

    def _credit_of(self, layer: keras.Layer) -> str:
        if self._maps and (mapped := self._maps.mapped.get(layer)):
            own = f", and for {mapped.share:.0%} by the step's own scores" if mapped.share else ""
            return f"by a map{own}, since it is wide and acts alike on all examples"
        credit = self._own_credit_of(layer)
        if layer in self._misled:
            return f"{credit}; no map, since {self._misled[layer]}"
        return credit

    def _own_credit_of(self, layer: keras.Layer) -> str:
        if self._maps and layer in self._maps.ends and layer not in self._plan.kinds:
            return "per example"
        if layer not in self._plan.kinds:
            if layer in self._misled and layer not in self.obstacles:
                return "per batch"
            reason = "it has no map" if layer in self._with_rules else NO_RULE
            return f"per batch, since {self.obstacles.get(layer, reason)}"
        info = next(info for info in self._plan.layers if info.layer is layer)
        held = "" if layer in self._unbiased.kinds else ", with the batch's statistics held"
        return f"per {info.reach.value}{held}"


class _Step:
    """The sums of one step, and the estimate that they make."""

    def __init__(
        self, built: _PerExample, plan: CreditPlan, clean: BatchPass, key: Key, sigma: Tensor
    ) -> None:
        self.examples = ExampleScores(clean, sigma)
        sigma = built.sigma_within(sigma)
        self._built, self._clean, self._key, self._sigma = built, clean, key, sigma
        # Random spikes only harm a silent network, so the scores would drive it further from its
        # thresholds. Where sigma has had to grow, it moves towards them instead.
        self._is_silent = None
        if built._strategy._has_default_sigma and not self.examples.probed:
            self._is_silent = ops.logical_and(sigma > float(_SIGMA), clean.is_silent())
        self._maps = Maps(built._maps, clean) if built._maps else None
        credits, self._pairs = plan.credits(clean.records), built.population.directions
        self._size = ops.shape(self.examples.clean_parts)[1]
        shapes = {credit: credit.blank().shape for credit in credits}
        # Of the layers that give an example one row of units, as a sequence does not.
        self._widths = widths = {credit: s[1] for credit, s in shapes.items() if len(s) == 2}
        narrow = (credit for credit in widths if widths[credit] <= planning.MOST_FITTED_OUTPUTS)
        self._last = last = next((c for c in narrow if c.record.info.layer is plan.last), None)
        self._fits_last = bool(last and planning.can_fit_outputs(widths[last], self._pairs))
        self._fits_all = (
            built._decorrelate
            and not self._maps
            and can_fit(sum(widths.values()), self._pairs)
            and list(widths) != [last]
        )
        self._ends = self._maps.ends if self._maps else [last.record] if last else []
        # For each variable, the share of its estimate that comes from the candidates' scores.
        self._shares = [1.0] * len(clean.state.weights)
        for record in clean.records:
            for index in record.indices:
                self._shares[index] = built._maps.share_of(record.info) if built._maps else 1.0
        pairs = zip(self._noise_sizes(credits), clean.state.weights, strict=True)
        self.sigmas = [ops.cast(ops.cast(sigma, s.dtype) * s, weight.dtype) for s, weight in pairs]
        self._credits = [credit for credit in credits if self._shares[credit.indices[0]]]

    def blank(self) -> _Sums:
        fits, outputs = {}, 1 if self.examples.by_token else self.examples.clean_parts.shape[0]
        if self._fits_all:
            fits["all"] = blank_sums(self._size, sum(self._widths.values()), outputs)
        if self._last and self._fits_last:
            fits["last"] = blank_sums(self._size, self._widths[self._last], 1)
        noise = list(map(ops.zeros_like, self._clean.state.weights))
        return _Sums(
            noise,
            [c.blank() for c in self._credits],
            ops.zeros(()),
            ops.zeros((1, 3)),
            fits,
            list(map(ops.zeros_like, self._clean.state.extras["maps"] if self._maps else [])),
        )

    def chunk_sums(self, candidates: Candidates, chunk: Chunk) -> tuple[Tensor, _Sums]:
        """One chunk's scores, and its part of the sums."""
        parts, penalties, movements, outputs, mapped = chunk.map(
            functools.partial(self._pair, candidates)
        )
        reaches, live = self._built._reaches, chunk.live[:, None, None]
        gains = mirrored_gains(parts, self.examples.clean_parts, self._is_silent)
        by_part = ops.where(live, gains, 0.0)
        by_output = ops.sum(by_part, 1, keepdims=True) if self.examples.by_token else by_part
        # A weight is credited with the outputs that it reaches: the others would only add noise.
        gain = {
            fed: sum((by_output[:, place] for place in fed), ops.zeros_like(by_output[:, 0]))
            for fed in set(reaches)
        }
        examples, shared = ops.sum(parts, 2), None
        scores = self.examples.means(examples)
        mean_gain = {fed: ops.mean(own, -1) for fed, own in gain.items()}
        for terms in penalties:
            finite = demote_non_finite(terms, axis=1)
            shared = ops.where(chunk.live, (finite[:, 0] - finite[:, 1]) / 2, 0.0)
            scores += terms
        projected = {i for credit in self._credits for i in credit.indices}
        noise = []
        for index, (drawn, share) in enumerate(zip(chunk.directions, self._shares, strict=True)):
            own = shared
            if share and index not in projected:
                own = share * mean_gain[reaches[index]] + (0.0 if shared is None else shared)
            noise.append(
                ops.zeros_like(candidates.weights[index])
                if own is None
                else drawn.weighted_sum(own)
            )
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
        sound = ops.all(ops.logical_and(ops.isfinite(examples), live), 1)
        maps = map_changes(self._clean.state.extras["maps"], mapped, sound) if self._maps else []
        return scores, _Sums(noise, totals, finite, ops.sum(harm, 0, keepdims=True), fits, maps)

    def gradients(self, sums: _Sums) -> tuple[list[Tensor], list[LayerInputs], dict[str, Tree]]:
        """The estimate, what decorrelation needs of each layer, and the extras that change."""
        gradients, extras = Gradients(self._clean, self.sigmas), {}
        means = (
            -total / (self._pairs * s) for total, s in zip(sums.noise, self.sigmas, strict=True)
        )
        gradients.add(range(len(self.sigmas)), means)
        slopes, found = [self._slopes_at(end, sums) for end in self._ends], {}
        if self._maps:
            extras["maps"] = self._maps.learnt(sums.maps, self._pairs)
            found = self._maps.estimate(extras["maps"], slopes)
        exact = [end for end in self._ends if end.info.reach is Reach.ALL]
        found |= {e: e.to_weights(s) for e, s in zip(self._ends, slopes, strict=True) if e in exact}
        fitted = self._fitted(sums.fits["all"]) if self._fits_all else {}
        inputs = {
            r: LayerInputs(r.indices, r.some_inputs(ROWS), fitted=r in exact)
            for r in self._clean.records
            if r.indices in self._built.decorrelated
        }
        for credit, total in zip(self._credits, sums.movements, strict=True):
            if (record := credit.record) in exact:
                continue
            mapped = found.get(record, [])
            found[record] = self._scaled(credit, credit.estimate(total), mapped)
            if record not in inputs:
                continue
            if credit in fitted:
                other = credit.estimate(ops.cast(fitted[credit], total.dtype))
                stand_in = self._scaled(credit, other, mapped)
                inputs[record] = inputs[record]._replace(stand_in=stand_in, fitted=True)
            elif credit.needs_stand_in(self._pairs):
                stand_in = self._scaled(credit, credit.stand_in(total), mapped)
                averaged = AVERAGED_SHARE * self._shares[credit.indices[0]]
                inputs[record] = inputs[record]._replace(stand_in=stand_in, averaged=averaged)
        for record, parts in found.items():
            gradients.add(record.indices, parts)
        return gradients.parts, list(inputs.values()), extras

    def _slopes_at(self, end: LayerRecord, sums: _Sums) -> Tensor:
        """The mean loss's, along a last layer's units."""
        is_fitted = self._fits_last and self._last and end is self._last.record
        slopes = fitted_slopes(sums.fits["last"])[..., 0] if is_fitted else self._probed(end)
        return slopes / -ops.cast(self._size, slopes.dtype)

    def _pair(self, candidates: Candidates, direction: Direction) -> Tree:
        """Runs both candidates along a direction.

        The result has their scores as (2, parts, examples); a list with their terms that belong to
        no example, if any; each credit's movement; and a list with that of the last layer's units.
        """
        clean, last = self._clean, self._last.record if self._last and self._fits_last else None
        responses = clean.responses(candidates, direction)
        watched = list(
            dict.fromkeys(filter(None, [*(self._maps.watched if self._maps else ()), last]))
        )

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
            c.movement(candidates, direction, responses.get(c.record)) for c in self._credits
        ]
        return (
            ops.stack(parts),
            [ops.stack(both) for both in zip(*penalties, strict=True)],
            movements,
            [ops.cast(ends[last][0] - ends[last][1], keras.config.floatx()) / 2] if last else [],
            self._maps.movements(candidates, direction, ends) if self._maps else [],
        )

    def _probed(self, last: LayerRecord) -> Tensor:
        """Each example's slope along each of a last layer's units, by moving those alone.

        Nothing before that layer can change the result, so a compiled step drops those layers.
        """
        held = merged(record.rerun() for record in self._clean.records if record.has_statistics)
        size = self._sigma * ops.cast(scales.of_units(last.extent()), self._sigma.dtype)
        shape, width = ops.shape(last.z), last.z.shape[-1]
        if len(shape) == 2 and width <= _MOST_PROBES:
            directions, signs = ops.eye(width, dtype=size.dtype), ops.ones((1,), size.dtype)
        else:
            places = ops.arange(math.prod(shape[1:]), dtype="int")
            directions = orthogonal_signs(_MOST_PROBES, places, size.dtype)
            keys = noise.fold_in(
                noise.fold_in(self._key, _PROBE_STREAM),
                ops.arange(math.prod(shape[:-1]), dtype="int"),
            )
            signs = ops.reshape(
                ops.cast(noise.draw(keys, [(width,)], "rademacher")[0], size.dtype), shape
            )

        def score(direction: Tensor) -> Tensor:
            moved = last.rerun(size * ops.reshape(direction, shape[1:]) * signs, last.z)
            return ops.sum(self.examples.under({**held, **moved}), 0)

        is_wide = self._built.layout.chunk_size > 2 or self._maps
        is_eager = self._built.source.compiled.run_eagerly
        over = backend.vectorized_map if is_wide and not is_eager else backend.map_rows
        slopes = probe(functools.partial(over, score), directions, self.examples.clean)[0]
        return ops.reshape(slopes, shape) * signs / size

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

    def _scaled(self, credit: Credit, parts: list[Tensor], mapped: list[Tensor]) -> list[Tensor]:
        """From sums of gains times movements, to the loss's mean slopes; with the map's part."""
        sigma, share = self.sigmas[credit.indices[0]], self._shares[credit.indices[0]]
        scale = -self._pairs / share * ops.cast(self._size, sigma.dtype) * sigma
        parts = [part / scale / sigma for part in parts]  # a small sigma's square could underflow
        return list(map(operator.add, parts, mapped)) if mapped else parts

    def _noise_sizes(self, credits: list[Credit]) -> list[Tensor]:
        """Each variable's sigma, over the strategy's: a share of 1/|x|, or else of its own size.

        With equal shares, two hidden layers on digits have 90.9% after 500 steps, and not 91.4%.
        Without a cell's small share, an LSTM has 36% after 600 steps, and not 69%.
        """
        units = self._clean.variable_sizes()
        records = [
            record for record in self._clean.records if record.rule.is_followed_by_candidates
        ]
        for record, size in zip(
            records, scales.of_layers(r.extent() for r in records), strict=True
        ):
            unit = size / record.input_norm()
            for index in record.indices:
                units[index] = unit
        shares = [_UNPROJECTED_SHARE] * len(units)
        widths = {i: c.blank().shape[-1] for c in credits for i in c.indices}
        for index, width in widths.items():
            shares[index] = (width / max(widths.values())) ** _WIDTH_POWER
        for index, own in enumerate(self._shares):  # a map needs no more noise than that
            shares[index] = own * shares[index] + (1 - own) * min(shares[index], _UNPROJECTED_SHARE)
        for index in (
            self._last.indices if self._last and len(self._last.indices) < len(units) else ()
        ):
            shares[index] *= _LAST_SHARE
        if any(isinstance(credit.record.rule, CellRule) for credit in credits):
            shares = [_RECURRENT_SHARE * share for share in shares]
        for index, size in self._built.layout.quantized:
            shares[index] = size / _SIGMA
            # As in the trial that found `size`. Such weights can then outgrow their noise.
            units[index] = ops.array(math.prod(self._clean.state.weights[index].shape[:-1]) ** -0.5)
        return [share * unit for share, unit in zip(shares, units, strict=True)]
