"""The rules for the cells of SimpleRNN, LSTM and GRU. The analysis checks them against Keras."""

import abc
import functools
import itertools
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import keras
from keras import ops

from keras_es.core import Tensor, Tree
from keras_es.core.trees import zero_non_finite
from keras_es.rules.base import split_columns
from keras_es.rules.dense import MatrixRule, by_position
from keras_es.rules.uses import Use, WeightUses

_Gates: TypeAlias = list[Tensor]  # a product of the cell's weights, cut into (..., units) by gate
# One use of a cell's weights: `linear(x, h, bias_row)` is `x W + h U + b[bias_row]`. Only the bias
# of a GRU with `reset_after` has a second row.
_Linear: TypeAlias = Callable[[Tensor, Tensor, int], _Gates]

_PROBE_SIZE = 0.3  # by which a gate or a state is moved either way, to see its effects


class _GateInputs(NamedTuple):
    """What a gate reads at one time step, after dropout."""

    x: Tensor  # the cell's input: (examples, features)
    h: Tensor  # its previous output: (examples, units)


class CellRule(MatrixRule, abc.ABC):
    """A cell computes its gates as `[x, h, 1] M`, where M stacks kernel, recurrent kernel and bias.

    So for this rule the layer's input is that whole row, as (examples, uses, fan-in), and its
    pre-activation is that of all gates, as (examples, uses, gates * cell's units). A subclass
    writes the cell's step in terms of such products.
    """

    kernel_names = ("kernel", "recurrent_kernel")
    takes_any_rank = True
    is_elementwise = False
    # For each gate, the index of the state through which alone it acts, unit by unit; or None.
    written_states: tuple[int | None, ...]

    @property
    def carries_state(self) -> bool:
        """Whether gates keep each unit's state over time, and all act on their own unit alone."""
        return len(self.written_states) > 1 and None not in self.written_states

    @classmethod
    def serves(cls, layer: keras.Layer, positions: dict[int, int]) -> bool:
        if not super().serves(layer, positions):
            return False
        return all(id(weight) in positions for weight in layer.weights)

    def rows(self, x: Tensor) -> Tensor:
        return by_position(x, x.shape[-1])  # `x` has the bias's constant input already

    def input_norm(self, x: Tensor) -> Tensor:
        squared_norms = ops.sum(ops.square(ops.cast(x, keras.config.floatx())), -1)
        return ops.sqrt(ops.mean(squared_norms) + 1e-6)

    def pre_activation(self, x: Tensor, **options: Tree) -> Tensor:
        blocks = [
            ops.cast(ops.reshape(variable.value, (-1, self.units)), x.dtype)
            for variable in self.variables
        ]
        return ops.matmul(x, ops.concatenate(blocks))

    def make_call(self, uses: WeightUses) -> Callable[..., Tree]:
        def call(inputs: Tensor, states: Tree, training: bool | None = False) -> Tree:
            old_states = keras.tree.flatten(states)

            def linear(x: Tensor, h: Tensor, bias_row: int) -> _Gates:
                row = self._join_row(x, h, bias_row)
                z = uses.record_and_move(self.record(row), self.pre_activation(row))
                return self._split_gates(z)

            gate_inputs = self._apply_dropout(inputs, old_states[0], training)
            new_states = self._combine(self._multiply(linear, gate_inputs), old_states)
            if uses.is_recording:
                uses.end_time_step(old_states)
            output = new_states[0]
            if keras.tree.is_nested(states):
                return output, new_states
            return output, output

        return call

    def pool_gate_gradients(self, gradient: Tensor, gate_effects: Tensor) -> Tensor:
        """A gradient with less noise, from pooling the gates that write the same state.

        Such gates differ only in their effects on that state. So their gradients are pooled into
        one for the state, and each gate gets the pool times its own effect. A gate that has little
        effect gets little noise. Without this, an LSTM on digits has 61% after 600 steps, and not
        69%. Both arguments and the result are shaped like `z`.
        """
        gates = len(self.written_states)
        gradients = list(ops.split(gradient, gates, -1))
        effects = ops.split(ops.cast(gate_effects, gradient.dtype), gates, -1)
        for state in set(self.written_states) - {None}:
            group = [gate for gate in range(gates) if self.written_states[gate] == state]
            mean_square = ops.mean(sum(ops.square(effects[gate]) for gate in group))
            weighted_sum = sum(effects[gate] * gradients[gate] for gate in group)
            state_gradient = ops.divide_no_nan(weighted_sum, mean_square)
            for gate in group:
                gradients[gate] = effects[gate] * state_gradient
        return ops.concatenate(gradients, -1)

    def measure_gate_effects(self, uses: list[Use]) -> Tensor:
        """How far each gate moves the state that it writes, shaped like `z` of all these uses."""
        ends = [index + 1 for index, use in enumerate(uses) if use.states]
        effects = []
        for start, end in itertools.pairwise([0, *ends]):
            for by_gate in self.probe_gates(uses[start:end]):
                pairs = zip(by_gate, self.written_states, strict=True)
                written = [by_state[state or 0] for by_state, state in pairs]
                effects.append(ops.concatenate(written, -1))
        return zero_non_finite(ops.concatenate(effects, 1))

    def probe_gates(self, step: list[Use]) -> list[list[list[Tensor]]]:
        """How far the new states move with the gates, in the uses of one call or one loop.

        The result has a tensor of (examples, time steps, units) for each use, gate and state.
        """
        products = [self._split_gates(use.z) for use in step]

        def move_gate(use: int, gate: int, size: float) -> list[Tensor]:
            moved = [list(gates) for gates in products]
            moved[use][gate] = products[use][gate] + size
            return self._combine(moved, list(step[-1].states))

        effects = []
        for use, gates in enumerate(products):
            moves = [functools.partial(move_gate, use, gate) for gate in range(len(gates))]
            effects.append([_probe(move, step[-1].is_active) for move in moves])
        return effects

    def probe_states(self, step: list[Use]) -> list[list[Tensor]]:
        """How far a time step's changes of state move with the old states, while gates are held.

        The result has a tensor of (examples, time steps, units) for each old state and new state.
        """
        products = [self._split_gates(use.z) for use in step]

        def move_state(state: int, size: float) -> list[Tensor]:
            moved = list(step[-1].states)
            moved[state] = moved[state] + size
            pairs = zip(self._combine(products, moved), moved, strict=True)
            return [new - old for new, old in pairs]

        moves = [functools.partial(move_state, state) for state in range(len(step[-1].states))]
        return [_probe(move, step[-1].is_active) for move in moves]

    def _multiply(self, linear: _Linear, gate_inputs: list[_GateInputs]) -> list[_Gates]:
        """The products of a time step. `gate_inputs` has an item for all gates, or one for each."""
        return [linear(x, h, 0) for x, h in gate_inputs]

    @abc.abstractmethod
    def _combine(self, products: list[_Gates], states: list[Tensor]) -> list[Tensor]:
        """The cell's next states, unit by unit."""

    def _join_row(self, x: Tensor, h: Tensor, bias_row: int) -> Tensor:
        """`[x, h]`, and a column for each row of the bias: 1 for `bias_row`, and 0 for another."""
        bias_rows = 0 if self.bias is None else len(self.bias.shape)  # a matrix has two rows
        ones = ops.ones_like(h[:, :1])
        constants = [ones * float(row == bias_row) for row in range(bias_rows)]
        return ops.concatenate([x, h, *constants], -1)

    def _apply_dropout(self, x: Tensor, h: Tensor, training: bool | None) -> list[_GateInputs]:
        """One item for all gates; or one for each, where each gate has masks of its own."""
        cell = self.layer
        masked_xs = [x]
        if training and cell.dropout:
            masks = keras.tree.flatten(cell.get_dropout_mask(x))
            masked_xs = [x * mask for mask in masks]
        masked_hs = [h]
        if training and cell.recurrent_dropout:
            masks = keras.tree.flatten(cell.get_recurrent_dropout_mask(h))
            masked_hs = [h * mask for mask in masks]
        return [
            _GateInputs(masked_xs[gate % len(masked_xs)], masked_hs[gate % len(masked_hs)])
            for gate in range(max(len(masked_xs), len(masked_hs)))
        ]

    def _split_gates(self, z: Tensor) -> _Gates:
        return split_columns(z, [self.layer.units] * len(self.written_states))


def _pick_gates(products: list[_Gates]) -> _Gates:
    """Each gate's own part, from one product for all gates, or from one for each."""
    return [products[gate % len(products)][gate] for gate in range(len(products[0]))]


def _probe(move: Callable[[float], list[Tensor]], is_active: Tensor) -> list[Tensor]:
    """The central difference of each of `move`'s results. It is zero where a mask skips a step."""
    factor = is_active * (0.5 / _PROBE_SIZE)
    pairs = zip(move(_PROBE_SIZE), move(-_PROBE_SIZE), strict=True)
    return [(above - below) * factor for above, below in pairs]


class SimpleRNNCellRule(CellRule):
    layer_types = (keras.layers.SimpleRNNCell,)
    written_states = (0,)

    def _combine(self, products: list[_Gates], states: list[Tensor]) -> list[Tensor]:
        return [self.activate(gate) for gate in _pick_gates(products)]


class LSTMCellRule(CellRule):
    layer_types = (keras.layers.LSTMCell,)
    written_states = (1, 1, 1, 0)  # the states are the output and the carry

    def _combine(self, products: list[_Gates], states: list[Tensor]) -> list[Tensor]:
        squash = self.layer.recurrent_activation
        input_gate, forget_gate, content, output_gate = _pick_gates(products)
        carry = squash(forget_gate) * states[1] + squash(input_gate) * self.activate(content)
        return [squash(output_gate) * self.activate(carry), carry]


class GRUCellRule(CellRule):
    layer_types = (keras.layers.GRUCell,)

    def __init__(self, layer: keras.Layer, positions: dict[int, int]) -> None:
        super().__init__(layer, positions)
        # Without `reset_after`, the reset gate acts through a further product, on every unit.
        self.written_states = (0, 0, 0) if layer.reset_after else (0, None, 0)

    def _multiply(self, linear: _Linear, gate_inputs: list[_GateInputs]) -> list[_Gates]:
        if self.layer.reset_after:
            from_input = [linear(x, ops.zeros_like(h), 0) for x, h in gate_inputs]
            from_state = [linear(ops.zeros_like(x), h, 1) for x, h in gate_inputs]
            return from_input + from_state
        products = [linear(x, h, 0) for x, h in gate_inputs[:2]]
        _, reset, _ = _pick_gates(products)
        x, h = gate_inputs[-1]
        return [*products, linear(x, self.layer.recurrent_activation(reset) * h, 0)]

    def _combine(self, products: list[_Gates], states: list[Tensor]) -> list[Tensor]:
        squash = self.layer.recurrent_activation
        if self.layer.reset_after:
            half = len(products) // 2
            x_update, x_reset, x_content = _pick_gates(products[:half])
            h_update, h_reset, h_content = _pick_gates(products[half:])
            update = x_update + h_update
            content = x_content + squash(x_reset + h_reset) * h_content
        else:
            update = products[0][0]
            content = products[-1][-1]
        kept = squash(update)
        return [kept * states[0] + (1 - kept) * self.activate(content)]
