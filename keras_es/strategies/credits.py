"""How `PerExampleES` credits one layer's share of a whole-model candidate to each example apart."""

import math
from collections.abc import Sequence
from typing import NamedTuple, cast

import keras
from keras import ops

from keras_es.backends import backend
from keras_es.core import Tensor, Tree
from keras_es.core.trees import finite_part
from keras_es.decorrelation import damped_inverse
from keras_es.graph.analysis import MIXED, NO_ROWS, Analysis
from keras_es.graph.records import LayerInfo, LayerRecord, Reach
from keras_es.rules.cells import CellRule
from keras_es.rules.dense import MatrixRule
from keras_es.rules.normalization import BatchNormalizationRule
from keras_es.rules.pooling import Followers
from keras_es.sampling.candidates import Candidates, Chunk, Direction

_MOST_ROWS = 512  # that an example may feed a layer: the cost grows with their cube
_USUAL_ROWS = 16  # are assumed where a trace does not know their number
_ROUNDING = 1e-5  # of the rows' energy: below this, float32 cannot tell a direction from none
_DAMPING = 0.01  # a direction that holds this share of it is halved
# A smaller layer does without that bias, which raised the cost of an inventory from 6.83 to 6.95.
_MOST_WEIGHTS_PER_PAIR = 16
_MOST_UNITS = 48  # beyond this, the sums cost more than the candidates' passes
_MOST_UNITS_PER_PAIR = 0.75
_LEAST_PAIRS = 16  # fewer could not tell a good fit from a lucky one
_RIDGE = 1e-4
_ITERATIONS = 16


class Credit:
    """For a layer that each score meets through one row of inputs, or through orthogonal ones.

    The step takes the `total` of each pair's `movement` and gains, and hands that to `estimate`.
    """

    def __init__(self, record: LayerRecord, norm: LayerRecord | None) -> None:
        """If a BatchNorm alone reads the layer's output, credit is gathered after that `norm`."""
        self.record, self.reach, self.indices = record, record.info.reach, record.indices
        self._end, self._norm = norm or record, norm and cast(BatchNormalizationRule, norm.rule)

    def blank(self) -> Tensor:
        return ops.zeros_like(self._end.pooled, self.record.info.layer.variable_dtype)

    def movement(
        self, candidates: Candidates, direction: Direction, response: Tensor | None
    ) -> Tree:
        """Zero where the output stays put. `response` is the layer's, if it is known already."""
        end, sigma = self._end, candidates.sigmas[self.indices[0]]
        response = self.record.response(direction, sigma) if response is None else response
        response = response * self._norm.gain(end.x) if self._norm else response
        step = ops.cast(response, end.z.dtype)
        return end.where_active(response, end.z + step, end.z - step)

    def total(self, candidates: Candidates, chunk: Chunk, movements: Tree, gains: Tensor) -> Tensor:
        """Over a chunk's pairs."""
        widened = ops.expand_dims(gains, tuple(range(ops.ndim(gains), ops.ndim(movements))))
        return ops.sum(ops.cast(widened, movements.dtype) * movements, 0)

    def estimate(self, credit: Tensor) -> list[Tensor]:
        """sum_i x_i^T credit_i / |x_i|^2, for each of `indices`."""
        slopes, x = self.record.project(finite_part(credit)), self._end.x
        if norm := self._norm:
            slopes = ops.divide_no_nan(slopes, norm.gain(x))
            slopes = norm.through_statistics(slopes, norm.standardized(x)[0])
        return self.record.to_weights(slopes)

    def needs_stand_in(self, pairs: int) -> bool:
        """Whether the estimate from so many pairs is too noisy for the optimizer as it is."""
        return False

    def stand_in(self, credit: Tensor) -> list[Tensor]:
        """An estimate with less noise and some bias."""
        raise NotImplementedError


class WhitenedCredit(Credit):
    """For a layer that an example meets at many positions, through rows that are not orthogonal.

    The example is credited with the noise within the span of its rows, by an orthonormal basis.
    """

    def __init__(self, record: LayerRecord, norm: LayerRecord | None) -> None:
        super().__init__(record, None)
        self._rule = cast(MatrixRule, record.rule)
        self._rows = self._axes = self._rule.rows(record.x)
        if self.reach is Reach.LATER:  # a token must not be credited with what earlier ones met
            self._axes = self._whitened(self._rows)

    def blank(self) -> Tensor:
        return ops.zeros((*ops.shape(self._rows)[:2], self._rule.units), self._rows.dtype)

    def movement(
        self, candidates: Candidates, direction: Direction, response: Tensor | None
    ) -> Tree:
        if self._sums_noise_first(candidates):
            return []
        return candidates.sigmas[self.indices[0]] * self._rule.rows_times(self._axes, direction)

    def total(self, candidates: Candidates, chunk: Chunk, movements: Tree, gains: Tensor) -> Tensor:
        if not self._sums_noise_first(candidates):
            return super().total(candidates, chunk, movements, gains)
        sigma = candidates.sigmas[self.indices[0]]
        return sigma * self._rule.rows_times_sum(self._axes, chunk.directions, gains)

    def _sums_noise_first(self, candidates: Candidates) -> bool:
        """Whether a sum of the noise for each example is smaller than the chunk's movements."""
        positions, fan_in = self._rows.shape[1] or _USUAL_ROWS, self._rows.shape[2]
        is_formed = self.reach is Reach.ALL and not candidates.spec.rank
        return is_formed and fan_in < candidates.width * positions

    def estimate(self, credit: Tensor) -> list[Tensor]:
        both = [self._axes, finite_part(credit)]
        if self.reach is not Reach.LATER:
            both = ops.split(self._whitened(ops.concatenate(both, -1)), [both[0].shape[-1]], -1)
        return self._rule.rows_to_weights(*both)

    def needs_stand_in(self, pairs: int) -> bool:
        weights = self._rows.shape[2] * self._rule.units
        return isinstance(self._rule, CellRule) or weights > _MOST_WEIGHTS_PER_PAIR * pairs

    def stand_in(self, credit: Tensor) -> list[Tensor]:
        """Without the directions in which the example's rows hardly vary: they hold only noise."""
        products = finite_part(credit)
        if self.reach is Reach.LATER:
            products = ops.matmul(ops.matmul(self._rows, ops.swapaxes(self._axes, 1, 2)), products)
        slopes = _in_rows(self._rows, products)
        if isinstance(self._rule, CellRule):
            slopes = self._rule.filtered(slopes, self.record.notes)
        return self._rule.rows_to_weights(self._rows, slopes)

    def _whitened(self, values: Tensor) -> Tensor:
        rows, wide = (ops.cast(v, "float32") for v in (self._rows, values))
        return ops.cast(_whitened(rows, wide), values.dtype)


class CreditPlan(NamedTuple):
    layers: list[LayerInfo]  # that candidates follow, and the BatchNorms whose statistics they hold
    kinds: dict[keras.Layer, type[Credit]]  # of those that are credited per example
    norms: dict[keras.Layer, keras.Layer]  # the BatchNorm that alone reads such a layer's output
    last: keras.Layer | None  # through whose one row of units all weights reach the predictions

    def credits(self, records: Sequence[LayerRecord]) -> list[Credit]:
        of = {record.info.layer: record for record in records}
        return [
            kind(of[layer], of.get(self.norms.get(layer))) for layer, kind in self.kinds.items()
        ]


def plan_credits(analysis: Analysis, tokens: int | None) -> CreditPlan:
    """`tokens` is how many scores an example has, if it has one for each of its positions."""
    infos = [i for i in analysis.layers if i.rule.is_followed_by_candidates or _is_norm(i)]
    records = [r for r in map(analysis.record, infos) if r.has_statistics or not _is_norm(r.info)]
    held = [record for record in records if record.has_statistics]
    kinds = {r: kind for r in records if r not in held and (kind := _kind(analysis, r))}

    def apart(*moved: LayerRecord) -> bool:
        return analysis.trials.stay_apart([*held, *moved], moved)

    if not apart(*kinds):
        kept = list(filter(apart, kinds))
        analysis.obstacles |= {record.info.layer: MIXED for record in kinds if record not in kept}
        kinds = {record: kind for record, kind in kinds.items() if record in kept}
    first = min((analysis.start_of(record.rule) for record in kinds), default=math.inf)
    if all(analysis.start_of(record.rule) <= first for record in held):
        records, held = [record for record in records if record not in held], []
    norms = _norms(analysis, [r for r in kinds if kinds[r] is not WhitenedCredit], held)
    reaches = analysis.trials.reaches(list(kinds), None if held else tokens)
    followers = analysis.followers(record.info.rule for record in norms.values())
    last = next((r.info.layer for r in reversed(kinds) if ops.ndim(r.z) == 2), None)
    if last and (call := analysis.tape.of[last][0]).outputs is not analysis.predictions:
        last = last if analysis.trials.screens_off(call) else None

    layers = []
    for record in records:
        info, kind = record.info, kinds.get(record)
        if kind is WhitenedCredit:
            info = info._replace(reach=reaches.get(info.layer, Reach.ALL))
            kinds[record] = Credit if info.reach is Reach.OWN else kind
        if kind or record in held:
            info = info._replace(
                shared_input=info.shared_input and record not in held,
                followers=followers.get(info.layer, Followers()),
                elementwise=record in held or info.rule.is_elementwise,
            )
        layers.append(info)
    by_layer = {record.info.layer: kind for record, kind in kinds.items()}
    return CreditPlan(
        layers, by_layer, {r.info.layer: n.info.layer for r, n in norms.items()}, last
    )


def with_own_statistics(plan: CreditPlan, analysis: Analysis) -> CreditPlan:
    """The plan for candidates that take their own batch statistics, so that nothing is left out.

    It is the same where only a credited layer that feeds one BatchNorm directly comes before it.
    """
    held = list(filter(_is_norm, plan.layers))
    end = max((analysis.start_of(info.rule) for info in held), default=-math.inf)
    direct = [i for i in plan.layers if i.layer in plan.norms and plan.kinds[i.layer] is Credit]
    covered = {index for info in direct if len(held) == 1 for index in info.rule.indices}
    if covered >= {index for index, time in analysis.first_read.items() if time < end}:
        return plan
    before = {info.layer for info in plan.layers if analysis.start_of(info.rule) < end}
    plain = {"followers": Followers(), "elementwise": False, "reach": Reach.ALL}
    layers = [i._replace(**plain) if i.layer in before else i for i in plan.layers if i not in held]  # type: ignore[arg-type]
    kinds = {layer: kind for layer, kind in plan.kinds.items() if layer not in before}
    return CreditPlan(layers, kinds, {}, plan.last if plan.last in kinds else None)


def _is_norm(info: LayerInfo) -> bool:
    return isinstance(info.rule, BatchNormalizationRule)


def _kind(analysis: Analysis, record: LayerRecord) -> type[Credit] | None:
    rule, x = record.rule, record.x
    if x.shape[0] != analysis.batch.size:
        analysis.obstacles[rule.layer] = NO_ROWS
    elif rule.can_project(x):
        return Credit
    elif isinstance(rule, MatrixRule):
        if rule.rows(x).shape[1] <= _MOST_ROWS:
            return WhitenedCredit
        analysis.obstacles[rule.layer] = f"an example feeds it over {_MOST_ROWS} rows"
    return None


def _norms(
    analysis: Analysis, records: list[LayerRecord], held: list[LayerRecord]
) -> dict[LayerRecord, LayerRecord]:
    """For each layer whose pre-activation one of the `held` BatchNorms alone reads, that one."""
    calls = analysis.tape.of
    unmasked = {r.info.layer: r for r in held if calls[r.info.layer][0].options.get("mask") is None}
    linear = {
        record.info.layer: record
        for record in records
        if record.rule.has_one_matrix
        and not record.info.is_repeated
        and record.info.layer.activation is keras.activations.linear
    }
    readers = {layer: analysis.reader_of(layer) for layer in linear}
    chains = {layer: [reader] for layer, reader in readers.items() if reader in unmasked}
    return {linear[layer]: unmasked[readers[layer]] for layer in analysis.read_only_by(chains)}


def _whitened(rows: Tensor, values: Tensor) -> Tensor:
    """`values`, one for each row, mixed in the way that makes the rows orthonormal.

    Rows come as (examples, rows, fan-in). Each is mixed with earlier ones only, so the first t new
    rows span the first t old ones.
    """
    norms = _norm(rows, (2,))
    norms *= _norm(rows / norms, (1, 2))
    gram = _gram(rows / norms)
    lower = ops.cholesky(gram + _ROUNDING * _identity(gram))
    return ops.solve_triangular(lower, values / norms, lower=True)


def _in_rows(rows: Tensor, products: Tensor) -> Tensor:
    """From `rows G`, the U for which `rows^T U` is G along the rows' main directions."""
    norm = _norm(rows, (1, 2))
    gram = _gram(rows / norm)
    inverse = damped_inverse(gram, _identity(gram), _DAMPING)
    return ops.matmul(inverse, products / norm) / norm


def _gram(rows: Tensor) -> Tensor:
    return backend.exact_matmul(rows, ops.swapaxes(rows, 1, 2))


def _identity(gram: Tensor) -> Tensor:
    places = ops.arange(ops.shape(gram)[1], dtype="int")
    return ops.cast(places[:, None] == places, gram.dtype)


def _norm(rows: Tensor, axes: tuple[int, ...]) -> Tensor:
    """1 for zeros. The largest entry is taken out first, so that the squares stay in range."""
    most = ops.max(ops.abs(rows), axes, keepdims=True)
    squares = ops.sum(ops.square(ops.divide_no_nan(rows, most)), axes, keepdims=True)
    return ops.where(most > 0, most * ops.sqrt(squares), 1.0)


class RegressionSums(NamedTuple):
    """Over pairs, for each example: for a regression of its gains on its units' movements.

    Pairs move all units at once, so by chance each unit is credited with some of the others'
    effects. With more pairs than units, least squares removes that.
    """

    gram: Tensor  # (examples, units, units): of the movements
    cross: Tensor  # (examples, units, outputs): of the movements and the gains
    energy: Tensor  # (examples, 1, outputs): of the gains


def can_fit(units: int, pairs: int) -> bool:
    return pairs >= _LEAST_PAIRS and 0 < units <= min(_MOST_UNITS, _MOST_UNITS_PER_PAIR * pairs)


def blank_sums(examples: Tensor, units: int, outputs: int) -> RegressionSums:
    sides = ((units, units), (units, outputs), (1, outputs))
    return RegressionSums(*(ops.zeros((examples, *side)) for side in sides))


def regression_sums(movements: Tensor, gains: Tensor) -> RegressionSums:
    """From movements of (pairs, examples, units) and gains of (pairs, outputs, examples)."""
    movements, gains = ops.transpose(movements, (1, 2, 0)), ops.transpose(gains, (2, 0, 1))
    gram = ops.matmul(movements, ops.transpose(movements, (0, 2, 1)))
    return RegressionSums(
        gram, ops.matmul(movements, gains), ops.sum(ops.square(gains), 1, keepdims=True)
    )


def own_credit(total: RegressionSums, pairs: int) -> Tensor:
    """`total.cross`, less what each unit owes to the others' movements.

    A fit amplifies what it leaves unexplained, so where that is much, `cross` stays as it is.
    """
    units = total.gram.shape[-1]
    slopes, target, lengths, size = _standardized_fit(total)
    # The variance of a fitted slope, over that of a plain one.
    variance = (1 - ops.sum(slopes * target, 1, keepdims=True)) / (1 - units / pairs) ** 2
    fitted = total.cross + ops.clip(2 - 2 * variance, 0.0, 1.0) * (slopes - target) * lengths * size
    return ops.where(ops.isfinite(fitted), fitted, total.cross)


def fitted_slopes(total: RegressionSums) -> Tensor:
    """The gains' slope along each unit, as (examples, units, outputs)."""
    slopes, _, lengths, size = _standardized_fit(total)
    return finite_part(ops.divide_no_nan(slopes * size, lengths))


def _standardized_fit(total: RegressionSums) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The slopes and the correlations with the gains; and the norms of movements and of gains."""
    identity = ops.eye(total.gram.shape[-1])
    lengths = ops.sqrt(ops.sum(total.gram * identity, -1, keepdims=True))
    inverse, size = ops.divide_no_nan(1.0, lengths), ops.sqrt(total.energy)
    correlations = total.gram * inverse * ops.transpose(inverse, (0, 2, 1))
    target = ops.divide_no_nan(total.cross * inverse, size)
    return _solved(correlations + _RIDGE * identity, target), target, lengths, size


def _solved(matrices: Tensor, targets: Tensor) -> Tensor:
    """By conjugate gradients, which cannot raise as a solver could."""

    def dot(a: Tensor, b: Tensor) -> Tensor:
        return ops.sum(a * b, 1, keepdims=True)

    def improve(_: Tensor, held: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        solution, residual, direction = held
        image = ops.sum(matrices[..., None] * direction[:, None], 2)  # quicker than small matmuls
        before = dot(residual, residual)
        step = before / (dot(direction, image) + 1e-20)
        residual = residual - step * image
        turned = residual + dot(residual, residual) / (before + 1e-20) * direction
        return solution + step * direction, residual, turned

    return ops.fori_loop(0, _ITERATIONS, improve, (ops.zeros_like(targets), targets, targets))[0]
