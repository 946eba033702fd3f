"""The rules for the cells of SimpleRNN, LSTM and GRU. The analysis checks them against Keras."""

import abc
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import keras
import numpy as np
from keras import ops

from keras_es.core import Tensor, Tree
from keras_es.rules.dense import MatrixRule, by_position
from keras_es.rules.uses import WeightUses

# One use of a cell's weights: `linear(x, h, bias_row)` is `x W + h U + b[bias_row]`, as (examples,
# gates * units). Only the bias of a GRU with `reset_after` has a second row.
_Linear: TypeAlias = Callable[[Tensor, Tensor, int], Tensor]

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
            products = []

            def linear(x: Tensor, h: Tensor, bias_row: int) -> Tensor:
                row = self._join_row(x, h, bias_row)
                z = uses.record_and_move(self.record(row), self.pre_activation(row))
                products.append(z)
                return z

            gate_inputs = self._apply_dropout(inputs, old_states[0], training)
            new_states = self._advance(linear, gate_inputs, old_states)
            if uses.is_recording:
                uses.add_effects(
                    [self._measure_effects(z, products, gate_inputs, old_states) for z in products]
                )
            output = new_states[0]
            if keras.tree.is_nested(states):
                return output, new_states
            return output, output

        return call

    def pool_gate_gradients(self, gradient: Tensor, effects_by_state: Tensor) -> Tensor:
        """A gradient with less noise, from pooling the gates that write the same state.

        Such gates differ only in their effects on that state. So their gradients are pooled into
        one for the state, and each gate gets the pool times its own effect. A gate that has little
        effect gets little noise. Without this, an LSTM on digits has 61% after 600 steps, and not
        69%. `gradient` and the result are shaped like `z`. The effects are a record's `notes`.
        """
        gates = len(self.written_states)
        gradients = list(ops.split(gradient, gates, -1))
        effects_by_state = ops.cast(effects_by_state, gradient.dtype)
        for state in set(self.written_states) - {None}:
            effects = ops.split(effects_by_state[:, :, state, : self.units], gates, -1)
            group = [gate for gate in range(gates) if self.written_states[gate] == state]
            mean_square = ops.mean(sum(ops.square(effects[gate]) for gate in group))
            weighted_sum = sum(effects[gate] * gradients[gate] for gate in group)
            state_gradient = ops.divide_no_nan(weighted_sum, mean_square)
            for gate in group:
                gradients[gate] = effects[gate] * state_gradient
        return ops.concatenate(gradients, -1)

    @abc.abstractmethod
    def _advance(
        self, linear: _Linear, gate_inputs: list[_GateInputs], states: list[Tensor]
    ) -> list[Tensor]:
        """The cell's next states. `gate_inputs` has one item for all gates, or one for each."""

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

    def _measure_effects(
        self,
        moved: Tensor,
        products: list[Tensor],
        gate_inputs: list[_GateInputs],
        states: list[Tensor],
    ) -> Tensor:
        """How far each gate in the product `moved`, and each old state, changes each new state.

        The cell's step is run again on the same `products`, with each of those causes in turn moved
        by `_PROBE_SIZE` either way. The result is (examples, states, causes * units), gates first.
        An old state's own movement is left out, so zeros describe a time step that a mask skips.
        """
        gates = len(self.written_states)
        causes = np.eye(gates + len(states))
        steps = np.multiply.outer([_PROBE_SIZE, -_PROBE_SIZE], causes[:, None])
        gate_steps = ops.array(np.repeat(steps[..., :gates], self.layer.units, -1), moved.dtype)
        moved_products = []  # each is (2 signs, causes, examples, gates * units)
        for z in products:
            moved_products.append(z + gate_steps if z is moved else z + 0 * gate_steps)
        moved_states = []
        for cause, state in enumerate(states, gates):
            moved_states.append(state + ops.array(steps[..., cause, None], state.dtype))

        remaining = iter(moved_products)
        new_states = self._advance(lambda *_: next(remaining), gate_inputs, moved_states)
        changes = ops.stack(new_states) - ops.stack(moved_states)
        effects = (changes[:, 0] - changes[:, 1]) * (0.5 / _PROBE_SIZE)
        by_example = ops.transpose(effects, (2, 0, 1, 3))
        return ops.reshape(by_example, (-1, len(states), len(causes) * self.layer.units))

    def _split_gates(self, products: list[Tensor]) -> list[Tensor]:
        """Each gate's (..., units), from one product for all gates, or from one for each."""
        units = self.layer.units
        gates = []
        for gate in range(len(self.written_states)):
            product = products[gate % len(products)]
            gates.append(product[..., gate * units : (gate + 1) * units])
        return gates


class SimpleRNNCellRule(CellRule):
    layer_types = (keras.layers.SimpleRNNCell,)
    written_states = (0,)

    def _advance(
        self, linear: _Linear, gate_inputs: list[_GateInputs], states: list[Tensor]
    ) -> list[Tensor]:
        return [self.activate(linear(x, h, 0)) for x, h in gate_inputs]


class LSTMCellRule(CellRule):
    layer_types = (keras.layers.LSTMCell,)
    written_states = (1, 1, 1, 0)  # the states are the output and the carry

    def _advance(
        self, linear: _Linear, gate_inputs: list[_GateInputs], states: list[Tensor]
    ) -> list[Tensor]:
        squash = self.layer.recurrent_activation
        products = [linear(x, h, 0) for x, h in gate_inputs]
        input_gate, forget_gate, content, output_gate = self._split_gates(products)
        carry = squash(forget_gate) * states[1] + squash(input_gate) * self.activate(content)
        return [squash(output_gate) * self.activate(carry), carry]


class GRUCellRule(CellRule):
    layer_types = (keras.layers.GRUCell,)

    def __init__(self, layer: keras.Layer, positions: dict[int, int]) -> None:
        super().__init__(layer, positions)
        # Without `reset_after`, the reset gate acts through a further product, on every unit.
        self.written_states = (0, 0, 0) if layer.reset_after else (0, None, 0)

    def _advance(
        self, linear: _Linear, gate_inputs: list[_GateInputs], states: list[Tensor]
    ) -> list[Tensor]:
        squash = self.layer.recurrent_activation
        if self.layer.reset_after:
            from_input = [linear(x, ops.zeros_like(h), 0) for x, h in gate_inputs]
            from_state = [linear(ops.zeros_like(x), h, 1) for x, h in gate_inputs]
            x_update, x_reset, x_content = self._split_gates(from_input)
            h_update, h_reset, h_content = self._split_gates(from_state)
            update = x_update + h_update
            content = x_content + squash(x_reset + h_reset) * h_content
        else:
            update, reset, _ = self._split_gates([linear(x, h, 0) for x, h in gate_inputs[:2]])
            x, h = gate_inputs[-1]
            _, _, content = self._split_gates([linear(x, squash(reset) * h, 0)])
        kept = squash(update)
        return [kept * states[0] + (1 - kept) * self.activate(content)]
