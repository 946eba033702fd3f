"""Experiments on real numbers, which show what may be done with a layer, and what may not."""

import bisect
import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_es.core import Batch, Calls, Tensor, Tree, compat, trees
from keras_es.core.compat import Scope
from keras_es.core.trees import agrees, finite_part
from keras_es.graph.network import PureNetwork, merged
from keras_es.graph.records import LayerRecord, Reach
from keras_es.graph.tape import Call, Tape
from keras_es.rules.base import LayerRule, WeightRule
from keras_es.rules.dense import MatrixRule
from keras_es.sampling import noise

# Repeating these is far quicker than drawing more. No side of a tensor is likely to be this prime.
_NOISE = np.random.default_rng(0).standard_normal(65_537, "float32")
_SMALL = 0.01  # of a layer's outputs: a movement to which most networks respond linearly
_MOST_AMPLIFIED = 6.0
# Sizes of noise, over the variable's own size. The first is about what any variable gets.
_SIZES = (0.125, 0.25, 0.5, 1.0)
_TINY = 0.003  # any smooth layer is linear over this
_TOLERANCE = 0.3
_MOST_STEEPENING = 3.0  # of a smooth layer, from the tiny noise to the largest


class Trials:
    """Runs the network on the first batch, with some of its layers changed."""

    def __init__(self, pure: PureNetwork, batch: Batch) -> None:
        self._pure, self._x, self._size = pure, batch.x, int(batch.size)
        self.random_state = pure.random_state(noise.key_of(0))

    def scope(self, scrambled: float = 0.0) -> Scope:
        """With this much noise on all weights, since a kernel of zeros would hide what follows."""
        values = {id(v): v.value + scrambled * e for v, e in self._noise} if scrambled else {}
        return Scope(lambda v: values[id(v)] if id(v) in values else self.random_state(v))

    def scope_of_random_weights(self) -> Scope:
        """For a trial that must come out the same when a run is resumed."""
        values = {id(v): ops.convert_to_tensor(e) for v, e in self._noise}
        return Scope(lambda v: values[id(v)] if id(v) in values else self.random_state(v))

    def run(self, calls: Calls, scrambled: float = 0.0) -> Tree:
        with self.scope(scrambled):
            return self._pure.run(self._x, calls)

    def couples_examples(self) -> bool:
        """Whether an example's prediction depends on the rest of its batch."""
        x, size = self._x, self._size
        if any(leaf is None or leaf.shape[:1] != (size,) for leaf in keras.tree.flatten(x)):
            return True

        def predict(rows: np.ndarray) -> Tree:
            others = np.where(rows, np.roll(np.arange(size), 1), np.arange(size))
            with self.scope():
                return self._pure.run(trees.take(x, others), {})

        try:
            return not rows_stay_apart(predict, size)
        except Exception:  # sparse and ragged inputs cannot be indexed like this
            return True

    def stay_apart(self, records: Sequence[LayerRecord], moved: Sequence[LayerRecord]) -> bool:
        """Whether moving some examples at `moved` leaves the others' predictions alone."""

        def predict(rows: np.ndarray) -> Tree:
            moves = {record: nudge(record.target, rows) for record in moved}
            return self.run(merged(record.rerun(moves.get(record)) for record in records))

        return not moved or rows_stay_apart(predict, self._size)

    def screens_off(self, call: Call) -> bool:
        """Whether no weight changes the predictions while this call's output is held."""
        return same_rows(*(self.run({call.operation: call.replay}, size) for size in (0, 1)))

    def are_sole_readers(self, chains: Iterable[Sequence[Call]]) -> bool:
        """Whether, in each of these chains of calls, only the last one's output counts."""
        held, spoilt = dict[keras.Layer, Any](), dict[keras.Layer, Any]()
        for *inner, last in chains:
            held |= {call.operation: _giving([call.outputs]) for call in (*inner, last)}
            spoilt[last.operation] = _giving([last.outputs])
            for call in inner:
                moved = call.outputs + nudge(call.outputs, np.ones(call.outputs.shape[0], bool))
                spoilt[call.operation] = _giving([moved])
        return same_rows(self.run(held), self.run(spoilt))

    def reaches(
        self, records: Sequence[LayerRecord], tokens: int | None
    ) -> dict[keras.Layer, Reach]:
        """A layer reaches no fewer tokens than those after it, so each reach is a last stretch."""
        if tokens is None:
            return {}

        def has_positions(record: LayerRecord) -> bool:
            shape, rule = tuple(record.pooled.shape), record.rule
            has_more = isinstance(rule, MatrixRule) and rule.rows(record.x).shape[1] != tokens
            return len(shape) > 2 and shape[1] == tokens and not has_more

        def holds(reach: Reach, start: int) -> bool:
            def predict(positions: np.ndarray) -> Tree:
                calls = (r.rerun(nudge(r.target, positions, 1)) for r in records[start:])
                return self.run(merged(calls), 0.5)

            return stays_within(reach, predict, tokens)

        records, found, start = list(filter(has_positions, records)), dict[keras.Layer, Reach](), 0
        for reach in (Reach.LATER, Reach.OWN):
            key = functools.partial(holds, reach)
            start = bisect.bisect_left(range(len(records)), True, start, key=key)
            found |= {record.info.layer: reach for record in records[start:]}
        return found

    def differentiated(self, layers: Sequence[keras.Layer]) -> list[keras.Layer]:
        """Those whose outputs cannot be reused, as where the network takes a derivative."""
        tape = Tape(self._pure, layers)
        with self.scope(0.5) as scope:
            plain = tape.run(self._x), list(scope.losses)

        def replayed(chosen: Sequence[keras.Layer]) -> Tree:
            calls = {one: _giving([call.outputs for call in tape.of[one]]) for one in chosen}
            with self.scope(0.5) as scope:
                return self._pure.run(self._x, calls), list(scope.losses)

        return _failing(lambda chosen: agrees(lambda: replayed(chosen), plain), layers)

    def differenced(self, layers: Sequence[keras.Layer]) -> list[keras.Layer]:
        """Those between whose positions the network takes small differences.

        Credit on units needs the predictions to move about as far when a layer's positions all
        move alike, as when each moves apart. A finite difference cancels the first.
        """
        plain = keras.tree.flatten(self.run({}, 0.5)) if layers else []

        def response(chosen: Sequence[keras.Layer], apart: bool) -> float:
            rng = np.random.default_rng(0) if apart else None
            calls = {
                layer: functools.partial(_shifted, self._pure.call_of(layer), seed, rng)
                for seed, layer in enumerate(chosen)
            }
            pairs = zip(keras.tree.flatten(self.run(calls, 0.5)), plain, strict=True)
            changes = (ops.cast(a, "float32") - ops.cast(b, "float32") for a, b in pairs)
            return sum(float(ops.mean(ops.abs(finite_part(change)))) for change in changes)

        return _failing(
            lambda chosen: not response(chosen, True) > _MOST_AMPLIFIED * response(chosen, False),
            layers,
        )

    @functools.cached_property
    def _noise(self) -> list[tuple[keras.Variable, np.ndarray]]:
        rng = np.random.default_rng(0)
        return [
            (v, (rng.normal(size=v.shape) / math.sqrt(math.prod(v.shape[:-1]))).astype(v.dtype))
            for v in self._pure.weights
        ]


def rule_holds(rule: LayerRule, call: Call, for_probes: bool = False) -> bool:
    """Whether it computes what the layer does in this call, and how the weights move that."""
    layer, options, moments = rule.layer, call.options, list[Tensor]()
    x, rng = finite_part(rule.record(call.x)), np.random.default_rng(0)
    with Scope():
        with compat.noting_moments(layer, moments):
            plain = layer.call(x, **options)
        rule = rule.holding(moments)
        if not agrees(lambda: rule.activate(rule.pre_activation(x, **options)), plain):
            return False
        probed = rule if for_probes and isinstance(rule, WeightRule) else None
        shapes = probed.noise_shapes(x) if probed else [v.shape for v in rule.variables]
        drawn = [
            (0.3 * rng.standard_normal(s, "float32")).astype(layer.variable_dtype) for s in shapes
        ]
        noises, ends = probed.for_variables(drawn) if probed else drawn, []
        for sign in (1, -1):
            pairs = zip(rule.variables, noises, strict=True)
            with Scope.of({id(variable): variable.value + sign * e for variable, e in pairs}):
                ends.append(ops.cast(rule.pre_activation(x, **options), layer.variable_dtype))
        change = (ends[0] - ends[1]) / 2
        if probed:  # every example gets the same noise
            used = (e * any(e is one for one in noises) for e in drawn)
            each = [ops.array(np.stack([e] * x.shape[0])) for e in used]
            return agrees(lambda: probed.example_response(x, each), change)

        def transposed() -> Tensor:
            pairs = zip(rule.to_weights(x, change), noises, strict=True)
            return sum(ops.sum(slope * e) for slope, e in pairs)

        return agrees(transposed, ops.sum(ops.square(change)))


def step_size(call: Call, variable: keras.Variable, own: list[keras.Variable]) -> float | None:
    """If the call reads the variable in steps: the size of a noise that spans them, or the largest.

    The layer's `own` weights are drawn at random, so that a resumed run finds the same.
    """
    rng = np.random.default_rng(0)

    def drawn(like: keras.Variable) -> np.ndarray:
        return rng.normal(size=like.shape) / math.sqrt(math.prod(like.shape[:-1]))

    start, direction = {id(v): drawn(v) for v in own}, drawn(variable)

    @functools.cache
    def outputs(size: float) -> np.ndarray:
        values = start | {id(variable): start[id(variable)] + size * direction}
        result = call.rerun({}, {id(v): ops.array(values[id(v)], v.dtype) for v in own})
        parts = filter(ops.is_tensor, keras.tree.flatten(result))
        return np.hstack([ops.convert_to_numpy(ops.cast(p, "float32")).ravel() for p in parts])

    def is_linear(size: float) -> bool:
        half, whole = outputs(size / 2) - outputs(0), outputs(size) - outputs(0)
        return bool(np.linalg.norm(whole - 2 * half) < _TOLERANCE * np.linalg.norm(whole))

    def slope(size: float) -> float:
        return float(np.linalg.norm(outputs(size) - outputs(0))) / size

    if not np.isfinite(outputs(0)).all() or is_linear(_SIZES[0]):
        return None
    # Tiny noise may cross no step, and still move a scale that is taken from the weights.
    if is_linear(_TINY) and slope(_SIZES[-1]) < _MOST_STEEPENING * slope(_TINY):
        return None
    if np.array_equal(outputs(4 * _SIZES[-1]), outputs(0)):  # the layer does not use it
        return None
    return next(filter(is_linear, _SIZES), _SIZES[-1])


def stays_within(reach: Reach, predict: Callable[[np.ndarray], Tree], length: int) -> bool:
    """Whether `predict`, which nudges the chosen positions, changes no token out of reach."""

    def by_token(positions: np.ndarray) -> Tree:
        return keras.tree.map_structure(lambda v: ops.swapaxes(v, 0, 1), predict(positions))

    places, plain = np.arange(length), by_token(np.zeros(length, bool))
    trials = [places >= start for start in {1, 2, length // 2 | 1} if start < length]
    if reach is Reach.OWN:
        trials += [places == 0, places < length // 2, places % 2 == 0]
    return all(same_rows(plain, by_token(some), ~some) for some in trials)


def same_rows(first: Tree, second: Tree, rows: np.ndarray | None = None) -> bool:
    """Whether two trees of per-example tensors agree on the chosen examples, or else on all."""
    for a, b in zip(keras.tree.flatten(first), keras.tree.flatten(second), strict=True):
        a, b = (ops.convert_to_numpy(ops.cast(value, "float32")) for value in (a, b))
        if rows is not None and a.shape[:1] == rows.shape:
            a, b = a[rows], b[rows]
        if not np.allclose(a, b, rtol=1e-6, atol=0, equal_nan=True):
            return False
    return True


def nudge(z: Tensor, rows: np.ndarray, axis: int = 0) -> Tensor:
    """A large random movement of the chosen rows of a pre-activation."""
    values = np.resize(_NOISE, z.shape)
    values *= rows.reshape(-1, *[1] * (values.ndim - axis - 1))
    return ops.cast(values, z.dtype) * (1 + ops.abs(z))


def rows_stay_apart(predict: Callable[[np.ndarray], Tree], size: int) -> bool:
    """Whether `predict`, which nudges the chosen examples, leaves the others' predictions alone."""
    even, first_half = np.arange(size) % 2 == 0, np.arange(size) < size // 2
    plain = predict(np.zeros_like(even))
    return all(same_rows(plain, predict(rows), ~rows) for rows in (even, first_half))


def _shifted(
    call: Callable[..., Tensor],
    seed: int,
    apart: np.random.Generator | None,
    /,
    *args: Tree,
    **options: Tree,
) -> Tensor:
    """The call's output, with all of an example's positions moved alike, or else each `apart`."""
    shape = tuple((output := call(*args, **options)).shape)
    step = np.random.default_rng(seed).standard_normal(
        (shape[0], *[1] * (len(shape) - 2), shape[-1])
    )
    if apart:
        step = step * apart.choice([-1, 1], (*shape[:-1], 1))
    return output + ops.cast(_SMALL * step, output.dtype) * ops.std(finite_part(output))


def _giving(outputs: list[Tree]) -> Callable[..., Tree]:
    waiting = iter(outputs)
    return lambda *_, **__: next(waiting)


def _failing(
    holds: Callable[[Sequence[keras.Layer]], bool], layers: Sequence[keras.Layer]
) -> list[keras.Layer]:
    """They are tried one by one only if they fail together."""
    return [] if not layers or holds(layers) else [one for one in layers if not holds([one])]
