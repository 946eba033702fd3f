"""Experiments on the first batch, which show what may be done with a layer, and what may not."""

import bisect
import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence

import keras
import numpy as np
from keras import ops

from keras_es.core import Batch, Calls, Tensor, Tree, compat, trees
from keras_es.core.compat import Scope
from keras_es.core.trees import agrees, zero_non_finite
from keras_es.graph.network import PureNetwork, merge_calls
from keras_es.graph.records import LayerRecord, Reach
from keras_es.graph.tape import Call, Tape
from keras_es.rules.base import LayerRule, WeightRule
from keras_es.rules.dense import MatrixRule
from keras_es.sampling import noise

# Repeating these is far quicker than drawing more. No side of a tensor is likely to be this prime.
_NOISE = np.random.default_rng(0).standard_normal(65_537, "float32")
_WEIGHT_NOISE = 0.5  # for `Trials.scope`, where a trial must see through kernels of zeros
_SMALL_SHIFT = 0.01  # of a layer's outputs: a movement to which most networks respond linearly
# How many times further the predictions may move when a layer's positions move apart than when
# they all move alike.
_MOST_AMPLIFICATION = 6.0
_RULE_NOISE = 0.3  # the standard deviation of the noise on the weights with which a rule is checked


class Trials:
    """Runs the network on the first batch, with some of its layers changed.

    Attributes:
        random_state: The states of the random generators, which are the same in all trials.
    """

    def __init__(self, pure: PureNetwork, batch: Batch) -> None:
        self._pure = pure
        self._x = batch.x
        self._batch_size = int(batch.size)
        self.random_state = pure.random_state(noise.key_of(0))

    def scope(self, scrambled: float = 0.0) -> Scope:
        """A scope for one trial.

        Args:
            scrambled: The size of a fixed noise on all weights, over that of a newly initialised
                weight. Without any, a kernel of zeros would hide what follows it.
        """
        values = {}
        if scrambled:
            for variable, drawn in zip(self._pure.weights, self._random_weights, strict=True):
                values[id(variable)] = variable.value + scrambled * drawn
        return self._scope_with(values)

    def scope_of_random_weights(self) -> Scope:
        """A scope with fixed random weights, for a trial that a resumed run must repeat exactly."""
        values = {}
        for variable, drawn in zip(self._pure.weights, self._random_weights, strict=True):
            values[id(variable)] = ops.convert_to_tensor(drawn)
        return self._scope_with(values)

    def run(self, calls: Calls, scrambled: float = 0.0) -> Tree:
        """The predictions with these layers' calls replaced. `scrambled` is as for `scope`."""
        with self.scope(scrambled):
            return self._pure.run(self._x, calls)

    def couples_examples(self) -> bool:
        """Whether an example's prediction depends on the rest of its batch."""
        size = self._batch_size
        if any(leaf is None or leaf.shape[:1] != (size,) for leaf in keras.tree.flatten(self._x)):
            return True

        def predict(is_replaced: np.ndarray) -> Tree:
            indices = np.arange(size)
            indices = np.where(is_replaced, np.roll(indices, 1), indices)  # by its neighbour
            with self.scope():
                return self._pure.run(trees.take(self._x, indices), {})

        try:
            return not rows_stay_apart(predict, size)
        except Exception:  # sparse and ragged inputs cannot be indexed like this
            return True

    def keeps_examples_apart(
        self, records: Sequence[LayerRecord], moved: Sequence[LayerRecord]
    ) -> bool:
        """Whether moving some examples at the `moved` layers leaves the others' predictions alone.

        All of `records`, which include `moved`, are rerun, so their BatchNorms hold the statistics.
        """

        def predict(is_nudged: np.ndarray) -> Tree:
            movements = {record: draw_large_movement(record.target, is_nudged) for record in moved}
            return self.run(
                merge_calls(record.make_calls(movements.get(record)) for record in records)
            )

        return not moved or rows_stay_apart(predict, self._batch_size)

    def all_weights_act_through(self, call: Call) -> bool:
        """Whether no weight changes the predictions while this call's output is held."""
        replay = {call.operation: call.replay}
        return same_rows(self.run(replay), self.run(replay, scrambled=1))

    def are_sole_readers(self, chains: Iterable[Sequence[Call]]) -> bool:
        """Whether, in each of these chains of calls, only the last call's output counts.

        That output is held, and the others are spoilt. The predictions must then stay as they are.
        """
        unchanged: dict[keras.Layer, Callable[..., Tree]] = {}
        spoilt: dict[keras.Layer, Callable[..., Tree]] = {}
        for chain in chains:
            for call in chain:
                unchanged[call.operation] = _make_replay([call.outputs])
            *earlier, last = chain
            spoilt[last.operation] = _make_replay([last.outputs])
            for call in earlier:
                all_rows = np.ones(call.outputs.shape[0], bool)
                moved = call.outputs + draw_large_movement(call.outputs, all_rows)
                spoilt[call.operation] = _make_replay([moved])
        return same_rows(self.run(unchanged), self.run(spoilt))

    def find_reaches(
        self, records: Sequence[LayerRecord], tokens: int | None
    ) -> dict[keras.Layer, Reach]:
        """The reach of each layer for which that is less than `Reach.ALL`.

        Args:
            records: The layers, in the order of their calls.
            tokens: How many scores an example has, if it has one for each position; else None.
        """
        if tokens is None:
            return {}
        records = [record for record in records if _has_one_row_per_token(record, tokens)]

        def holds_from(reach: Reach, start: int) -> bool:
            def predict(is_nudged: np.ndarray) -> Tree:
                calls = merge_calls(
                    record.make_calls(draw_large_movement(record.target, is_nudged, axis=1))
                    for record in records[start:]
                )
                return self.run(calls, _WEIGHT_NOISE)

            return stays_within(reach, predict, tokens)

        # A layer reaches no fewer tokens than those after it. So a reach holds from some layer to
        # the last, and bisection finds that layer.
        reach_by_layer = {}
        start = 0
        for reach in (Reach.LATER, Reach.OWN):
            holds = functools.partial(holds_from, reach)
            start = bisect.bisect_left(range(len(records)), True, lo=start, key=holds)
            for record in records[start:]:
                reach_by_layer[record.info.layer] = reach
        return reach_by_layer

    def find_differentiated_layers(self, layers: Sequence[keras.Layer]) -> list[keras.Layer]:
        """The layers whose outputs cannot be replayed, as where the network takes a derivative."""
        tape = Tape(self._pure, layers)
        with self.scope(_WEIGHT_NOISE) as scope:
            predictions = tape.run(self._x)
            plain = (predictions, list(scope.losses))

        def run_replaying(chosen: Sequence[keras.Layer]) -> Tree:
            calls = {}
            for layer in chosen:
                calls[layer] = _make_replay([call.outputs for call in tape.calls_of[layer]])
            with self.scope(_WEIGHT_NOISE) as scope:
                predictions = self._pure.run(self._x, calls)
                return predictions, list(scope.losses)

        def can_replay(chosen: Sequence[keras.Layer]) -> bool:
            return agrees(lambda: run_replaying(chosen), plain)

        return _find_failing(can_replay, layers)

    def find_finite_differences(self, layers: Sequence[keras.Layer]) -> list[keras.Layer]:
        """The layers between whose positions the network takes small differences.

        An estimate on units needs the predictions to move about as far when a layer's positions all
        move alike, as when each moves apart. A finite difference cancels the first.
        """
        if not layers:
            return []
        plain = keras.tree.flatten(self.run({}, _WEIGHT_NOISE))

        def measure_change(chosen: Sequence[keras.Layer], apart: bool) -> float:
            sign_rng = np.random.default_rng(0) if apart else None
            calls = {}
            for seed, layer in enumerate(chosen):
                call = self._pure.call_of(layer)
                calls[layer] = functools.partial(_call_and_shift, call, seed, sign_rng)
            shifted = keras.tree.flatten(self.run(calls, _WEIGHT_NOISE))
            total = 0.0
            for after, before in zip(shifted, plain, strict=True):
                change = ops.cast(after, "float32") - ops.cast(before, "float32")
                total += float(ops.mean(ops.abs(zero_non_finite(change))))
            return total

        def takes_no_differences(chosen: Sequence[keras.Layer]) -> bool:
            change_apart = measure_change(chosen, apart=True)
            change_alike = measure_change(chosen, apart=False)
            is_amplified = change_apart > _MOST_AMPLIFICATION * change_alike
            return not is_amplified

        return _find_failing(takes_no_differences, layers)

    def _scope_with(self, values: Mapping[int, Tensor]) -> Scope:
        """A scope with the trials' random state, and with `values` for variables, by their `id`."""

        def lookup(variable: keras.Variable) -> Tensor | None:
            if id(variable) in values:
                return values[id(variable)]
            return self.random_state(variable)

        return Scope(lookup)

    @functools.cached_property
    def _random_weights(self) -> list[np.ndarray]:
        rng = np.random.default_rng(0)
        return [draw_weights(weight, rng).astype(weight.dtype) for weight in self._pure.weights]


def draw_weights(like: keras.Variable, rng: np.random.Generator) -> np.ndarray:
    """Gaussian values for a variable, about as large as newly initialised ones: 1/sqrt(fan-in)."""
    return rng.normal(size=like.shape) / math.sqrt(math.prod(like.shape[:-1]))


def draw_large_movement(z: Tensor, rows: np.ndarray, axis: int = 0) -> Tensor:
    """A large random movement for `z`. It is zero where the mask `rows`, along `axis`, is False."""
    values = np.resize(_NOISE, z.shape)
    later_axes = [1] * (values.ndim - axis - 1)
    values *= rows.reshape(-1, *later_axes)
    return ops.cast(values, z.dtype) * (1 + ops.abs(z))


def same_rows(first: Tree, second: Tree, rows: np.ndarray | None = None) -> bool:
    """Whether two trees of (examples, ...) agree where the mask `rows` is True, or else on all."""
    for leaves in zip(keras.tree.flatten(first), keras.tree.flatten(second), strict=True):
        arrays = [ops.convert_to_numpy(ops.cast(leaf, "float32")) for leaf in leaves]
        if rows is not None and arrays[0].shape[:1] == rows.shape:
            arrays = [array[rows] for array in arrays]
        if not np.allclose(arrays[0], arrays[1], rtol=1e-6, atol=0, equal_nan=True):
            return False
    return True


def rows_stay_apart(predict: Callable[[np.ndarray], Tree], size: int) -> bool:
    """Whether changing some of `size` examples leaves the predictions of the others alone.

    `predict` takes a mask of (size,), and changes the examples where that is True.
    """
    indices = np.arange(size)
    plain = predict(np.zeros(size, bool))
    masks = [indices % 2 == 0, indices < size // 2]
    return all(same_rows(plain, predict(mask), ~mask) for mask in masks)


def stays_within(reach: Reach, predict: Callable[[np.ndarray], Tree], length: int) -> bool:
    """Whether changing some of `length` positions changes no token that is out of their reach.

    `predict` takes a mask of (length,), and changes the positions where that is True. It returns a
    tree of (examples, length, ...).
    """

    def predict_by_token(mask: np.ndarray) -> Tree:
        return keras.tree.map_structure(lambda leaf: ops.swapaxes(leaf, 0, 1), predict(mask))

    positions = np.arange(length)
    plain = predict_by_token(np.zeros(length, bool))
    odd_middle = length // 2 | 1
    masks = [positions >= start for start in {1, 2, odd_middle} if start < length]
    if reach is Reach.OWN:
        masks += [positions == 0, positions < length // 2, positions % 2 == 0]
    return all(same_rows(plain, predict_by_token(mask), ~mask) for mask in masks)


def _has_one_row_per_token(record: LayerRecord, tokens: int) -> bool:
    """Whether the layer's units are (examples, tokens, ...), with one row of inputs for each."""
    rule = record.rule
    if isinstance(rule, MatrixRule) and rule.rows(record.x).shape[1] != tokens:
        return False
    shape = tuple(record.pooled.shape)
    return len(shape) > 2 and shape[1] == tokens


def _call_and_shift(
    call: Callable[..., Tensor],
    seed: int,
    sign_rng: np.random.Generator | None,
    /,
    *args: Tree,
    **options: Tree,
) -> Tensor:
    """The call's output, (examples, *positions, units), with a small shift for each example.

    All of an example's positions move alike, unless `sign_rng` gives each a sign of its own.
    """
    output = call(*args, **options)
    shape = tuple(output.shape)
    position_axes = [1] * (len(shape) - 2)
    shift = np.random.default_rng(seed).standard_normal((shape[0], *position_axes, shape[-1]))
    if sign_rng is not None:
        shift = shift * sign_rng.choice([-1, 1], (*shape[:-1], 1))
    return output + ops.cast(_SMALL_SHIFT * shift, output.dtype) * ops.std(zero_non_finite(output))


def _make_replay(outputs: list[Tree]) -> Callable[..., Tree]:
    """A layer's `call` for one pass, which ignores its inputs and returns these outputs in turn."""
    remaining = iter(outputs)
    return lambda *_, **__: next(remaining)


def _find_failing(
    passes: Callable[[Sequence[keras.Layer]], bool], layers: Sequence[keras.Layer]
) -> list[keras.Layer]:
    """The layers that fail a trial. They are tried one by one only if they fail together."""
    if not layers or passes(layers):
        return []
    return [layer for layer in layers if not passes([layer])]


# The check of a rule against its layer.


def rule_holds(rule: LayerRule, call: Call, for_probes: bool = False) -> bool:
    """Whether the rule computes what its layer does in this call, and how the weights move that.

    The second is checked on `weight_gradients`; or, `for_probes` on weights, on `example_response`.
    """
    options = call.options
    x = zero_non_finite(rule.record(call.x))
    moments: list[Tensor] = []
    with Scope():
        with compat.recording_moments(rule.layer, moments):
            plain = rule.layer.call(x, **options)
        rule = rule.with_statistics(moments)
        if not agrees(lambda: rule.activate(rule.pre_activation(x, **options)), plain):
            return False
        if for_probes and isinstance(rule, WeightRule):
            return _example_response_holds(rule, x, options)
        return _to_weights_holds(rule, x, options)


def _to_weights_holds(rule: LayerRule, x: Tensor, options: dict[str, Tree]) -> bool:
    """If noise E moves `z` by m, a true transpose has `weight_gradients(m) . E = m . m`."""
    noises = _draw_noises(rule, [variable.shape for variable in rule.variables])
    movement = _measure_response(rule, x, options, noises)

    def product_with_noise() -> Tensor:
        pairs = zip(rule.weight_gradients(x, movement), noises, strict=True)
        return sum(ops.sum(gradient * drawn) for gradient, drawn in pairs)

    return agrees(product_with_noise, ops.sum(ops.square(movement)))


def _example_response_holds(rule: WeightRule, x: Tensor, options: dict[str, Tree]) -> bool:
    """The same noise for every example must move `z` as that noise on the weights does."""
    noises = _draw_noises(rule, rule.noise_shapes(x))
    movement = _measure_response(rule, x, options, rule.for_variables(noises))
    trained = rule.for_variables(list(range(len(noises))))
    example_noises = []
    for index, drawn in enumerate(noises):
        applied = drawn if index in trained else np.zeros_like(drawn)
        example_noises.append(ops.array(np.stack([applied] * x.shape[0])))
    return agrees(lambda: rule.example_response(x, example_noises), movement)


def _draw_noises(rule: LayerRule, shapes: Sequence[tuple[int, ...]]) -> list[np.ndarray]:
    rng = np.random.default_rng(0)
    dtype = rule.layer.variable_dtype
    return [(_RULE_NOISE * rng.standard_normal(shape, "float32")).astype(dtype) for shape in shapes]


def _measure_response(
    rule: LayerRule, x: Tensor, options: dict[str, Tree], noises: list[np.ndarray]
) -> Tensor:
    """`(z(W + E) - z(W - E)) / 2`, where `noises` has the E of each of the rule's variables."""

    def pre_activation_at(sign: int) -> Tensor:
        values = {}
        for variable, drawn in zip(rule.variables, noises, strict=True):
            values[id(variable)] = variable.value + sign * drawn
        with Scope.of(values):
            return ops.cast(rule.pre_activation(x, **options), rule.layer.variable_dtype)

    return (pre_activation_at(1) - pre_activation_at(-1)) / 2
