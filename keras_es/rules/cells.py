"""The rules for the cells of SimpleRNN, LSTM and GRU, and the way into an RNN's loop.

Each cell computes its gates as products of one matrix: its kernel, recurrent kernel and bias,
stacked. A product's input is a whole row of that matrix. The analysis checks that against Keras.
"""

import abc
import contextlib
import functools
import math
from collections.abc import Callable, Iterable, Iterator

import keras
import numpy as np
from keras import ops

from keras_es.core import Tensor, Tree, compat
from keras_es.core.compat import Scope, overriding
from keras_es.rules.base import Uses
from keras_es.rules.dense import MatrixRule, by_position

# From an input and a state to the pre-activations of all gates. The number chooses a row of a bias.
_Linear = Callable[[Tensor, Tensor, int], Tensor]
_STEP = 0.3  # by which a gate is moved either way, to see its effect on the state


class CellRule(MatrixRule, abc.ABC):
    kernel_names = ("kernel", "recurrent_kernel")
    takes_any_rank = True
    is_elementwise = False
    # For each gate, the state through which alone it acts, unit by unit; or None.
    writes: tuple[int | None, ...]

    @classmethod
    def serves(cls, layer: keras.Layer, positions: dict[int, int]) -> bool:
        trained = (id(weight) in positions for weight in layer.weights)
        return super().serves(layer, positions) and all(trained)

    def rows(self, x: Tensor) -> Tensor:
        return by_position(x, x.shape[-1])

    def input_norm(self, x: Tensor) -> Tensor:
        return ops.sqrt(
            ops.mean(ops.sum(ops.square(ops.cast(x, keras.config.floatx())), -1)) + 1e-6
        )

    def pre_activation(self, x: Tensor, **options: Tree) -> Tensor:
        parts = [ops.cast(ops.reshape(v.value, (-1, self.units)), x.dtype) for v in self.variables]
        return ops.matmul(x, ops.concatenate(parts))

    def call_through(self, uses: Uses) -> Callable[..., Tree]:
        cell, biases = self.layer, len(self.bias.shape) if self.bias is not None else 0

        def call(inputs: Tensor, states: Tree, training: bool | None = False) -> Tree:
            previous, products = keras.tree.flatten(states), []

            def linear(x: Tensor, h: Tensor, bias: int) -> Tensor:
                ones = ops.ones_like(h[:, :1])
                row = ops.concatenate([x, h, *(ones * (row == bias) for row in range(biases))], -1)
                products.append(uses.product(self.record(row), self.pre_activation(row)))
                return products[-1]

            xs, hs = [inputs], previous[:1]
            if training and cell.dropout:
                xs = [inputs * mask for mask in keras.tree.flatten(cell.get_dropout_mask(inputs))]
            if training and cell.recurrent_dropout:
                masks = keras.tree.flatten(cell.get_recurrent_dropout_mask(hs[0]))
                hs = [hs[0] * mask for mask in masks]
            count = max(len(xs), len(hs))  # more than one where each gate has masks of its own
            pairs = [(xs[gate % len(xs)], hs[gate % len(hs)]) for gate in range(count)]
            new = self._step(linear, pairs, previous)
            if uses.records:
                uses.note([self._effects(z, products, pairs, previous) for z in products])
            return new[0], new if keras.tree.is_nested(states) else new[0]

        return call

    def filtered(self, credit: Tensor, notes: Tensor) -> Tensor:
        """Gates that write one state differ only in their effects on it, so they pool their credit.

        Each gets the pool times its own effect. A gate that has little effect gets little noise.
        Without this, an LSTM on digits has 61% after 600 steps, and not 69%.
        """
        gates = ops.split(credit, len(self.writes), -1)
        effects = ops.split(ops.cast(notes, credit.dtype), len(self.writes), -1)
        for state in set(self.writes) - {None}:
            group = [gate for gate, written in enumerate(self.writes) if written == state]
            size = ops.mean(sum(ops.square(effects[gate]) for gate in group))
            pool = ops.divide_no_nan(sum(effects[gate] * gates[gate] for gate in group), size)
            gates = [effects[at] * pool if at in group else own for at, own in enumerate(gates)]
        return ops.concatenate(gates, -1)

    def _effects(
        self, moved: Tensor, products: list[Tensor], pairs: list[Tree], states: list[Tensor]
    ) -> Tensor:
        """How far each gate in one of the products, moved by `_STEP`, moves the state it writes."""
        gates = np.repeat(np.eye(len(self.writes)), self.layer.units, 1)
        steps = ops.array(np.multiply.outer([_STEP, -_STEP], gates[:, None]), moved.dtype)
        given = (z + steps if z is moved else z + 0 * steps for z in products)
        new = self._step(lambda *_: next(given), pairs, states)
        ends = (new[state or 0][:, gate] for gate, state in enumerate(self.writes))
        return ops.concatenate([end[0] - end[1] for end in ends], -1)

    @abc.abstractmethod
    def _step(self, linear: _Linear, pairs: list[Tree], states: list[Tensor]) -> list[Tensor]:
        """The next states, from one input and state for all gates, or from a pair for each."""

    def _by_gate(self, products: list[Tensor]) -> list[Tensor]:
        size = self.layer.units
        return [
            products[gate % len(products)][..., gate * size : (gate + 1) * size]
            for gate in range(len(self.writes))
        ]


class SimpleRNNCellRule(CellRule):
    layer_types, writes = (keras.layers.SimpleRNNCell,), (0,)

    def _step(self, linear: _Linear, pairs: list[Tree], states: list[Tensor]) -> list[Tensor]:
        return [self.activate(linear(x, h, 0)) for x, h in pairs]


class LSTMCellRule(CellRule):
    layer_types, writes = (keras.layers.LSTMCell,), (1, 1, 1, 0)

    def _step(self, linear: _Linear, pairs: list[Tree], states: list[Tensor]) -> list[Tensor]:
        gate = self.layer.recurrent_activation
        into, keep, content, out = self._by_gate([linear(x, h, 0) for x, h in pairs])
        carry = gate(keep) * states[1] + gate(into) * self.activate(content)
        return [gate(out) * self.activate(carry), carry]


class GRUCellRule(CellRule):
    layer_types = (keras.layers.GRUCell,)

    def __init__(self, layer: keras.Layer, positions: dict[int, int]) -> None:
        super().__init__(layer, positions)
        self.writes = (0, 0 if layer.reset_after else None, 0)

    def _step(self, linear: _Linear, pairs: list[Tree], states: list[Tensor]) -> list[Tensor]:
        gate = self.layer.recurrent_activation
        if self.layer.reset_after:
            fed = self._by_gate([linear(x, ops.zeros_like(h), 0) for x, h in pairs])
            held = self._by_gate([linear(ops.zeros_like(x), h, 1) for x, h in pairs])
            keep, content = fed[0] + held[0], fed[2] + gate(fed[1] + held[1]) * held[2]
        else:
            keep, reset, _ = self._by_gate([linear(x, h, 0) for x, h in pairs[:2]])
            x, h = pairs[-1]
            content = self._by_gate([linear(x, gate(reset) * h, 0)])[2]
        return [gate(keep) * states[0] + (1 - gate(keep)) * self.activate(content)]


@contextlib.contextmanager
def threaded(calls: Iterable[object]) -> Iterator[None]:
    """Meanwhile, the RNNs pass what the `Uses` among these need into their loops, and out."""
    loops: dict[keras.Layer, list[Uses]] = {}
    for call in calls:
        if isinstance(call, Uses) and call.loop:
            loops.setdefault(call.loop, []).append(call)
    with contextlib.ExitStack() as stack:
        for rnn, within in loops.items():
            loop = functools.partial(_inner_loop, rnn, within)
            stack.enter_context(overriding(rnn, inner_loop=loop))
        yield


def _inner_loop(
    rnn: keras.Layer,
    within: list[Uses],
    sequences: Tensor,
    initial_state: Tree,
    mask: Tree,
    training: bool | None = False,
) -> Tree:
    """As `RNN.inner_loop`. The uses are ordered by their turn within a time step, then by time."""
    length, before = ops.shape(sequences)[1], [(uses.place, uses.seen) for uses in within]
    times = ops.cumsum(
        ops.ones_like(sequences, "int32")[(..., *[0] * (ops.ndim(sequences) - 2))], 1
    )

    def step(inputs: Tree, states: Tree) -> Tree:
        for uses, (place, _) in zip(within, before, strict=True):
            uses.place, uses.stride, uses.seen = place + inputs[1][0, 0] - 1, length, []
        output, states = compat.call_cell(rnn.cell, inputs[0], states, training)
        return output, states if keras.tree.is_nested(states) else [states]

    def recording_step(inputs: Tree, states: Tree) -> Tree:
        states = step(inputs, states)[1]
        parts = keras.tree.flatten([uses.seen for uses in within])
        rows = [ops.reshape(ops.cast(p, "float32"), (-1, math.prod(p.shape[1:]))) for p in parts]
        return ops.concatenate(rows, -1), states

    run = functools.partial(
        compat.run_rnn,
        sequences=(sequences, times[..., None]),
        states=initial_state,
        go_backwards=rnn.go_backwards,
        mask=keras.tree.flatten(mask)[0],
        input_length=sequences.shape[1] or 2**31 - 1,  # it only limits the loop's turns
    )
    table = None
    if any(uses.records for uses in within):
        with Scope():  # so that the real run draws the same random numbers
            table = run(recording_step, zero_output_for_mask=True)[1]
        table = ops.flip(table, 1) if rnn.go_backwards else table
    result = run(
        step, zero_output_for_mask=rnn.zero_output_for_mask, return_all_outputs=rnn.return_sequences
    )

    start = 0

    def over_time(one: Tensor) -> Tensor:
        nonlocal start
        size = math.prod(one.shape[1:])
        start += size
        columns = ops.cast(table[..., start - size : start], one.dtype)  # type: ignore[index]
        return ops.reshape(columns, (-1, length, *one.shape[2:]))

    for uses, (place, seen) in zip(within, before, strict=True):
        uses.place = place + len(uses.seen) * length
        uses.seen = seen + ([] if table is None else keras.tree.map_structure(over_time, uses.seen))
    return result
