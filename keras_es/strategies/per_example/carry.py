"""Follows a movement of a recurrent cell's gates through the states that the cell carries along.

An LSTM or a GRU keeps a part of each unit's state from one time step to the next. That part differs
between examples, so a feedback matrix, which is a mean over examples, cannot learn it. But the
cell's rule has probed it. For each unit, with `s` as the movements of its states,

    s_t = s_(t-1) + A_t s_(t-1) + effects_t * (the movement of its gates at time t)

The matrix then starts from the movement of the cell's output at each time step, and is left with
what passes between units. E-prop (Bellec et al. 2020) divides the work in the same way.
"""

from collections.abc import Callable, Sequence
from typing import TypeAlias, cast

import keras
from keras import ops

from keras_es.core import Tensor, Tree, compat
from keras_es.core.trees import zero_non_finite
from keras_es.graph.records import RepeatedRecord
from keras_es.rules.cells import CellRule
from keras_es.rules.rnn_loop import ANY_LENGTH

_States: TypeAlias = list[Tensor]  # one tensor for each of the cell's states; the output is first


class Carry:
    """For a cell whose RNN is called once. `backward` is the transpose of `forward`.

    The outputs are listed from the RNN's last step to its first, so that a row of a feedback matrix
    means the same in sequences of any length.
    """

    def __init__(self, record: RepeatedRecord) -> None:
        rule = cast(CellRule, record.rule)
        self._goes_backwards = cast(keras.layers.RNN, record.info.loop).go_backwards
        # Each effect is (examples, time, units). They are of each use and each gate on each state,
        # and of each old state on each new one, which is `A`.
        self._gate_effects = keras.tree.map_structure(_to_float, rule.probe_gates(record.uses))
        self._state_effects = keras.tree.map_structure(_to_float, rule.probe_states(record.uses))

    def forward(self, gate_movement: Tensor) -> Tensor:
        """From a movement shaped like `z` to that of the outputs, as (examples, time, units)."""
        movements = []
        effects = []
        by_use = ops.split(_to_float(gate_movement), len(self._gate_effects), 1)
        for movement, by_gate in zip(by_use, self._gate_effects, strict=True):
            movements.extend(ops.split(movement, len(by_gate), -1))
            effects.extend(by_gate)
        pushes = _multiply(_transpose(effects), movements)

        def advance(step: Tree, states: _States) -> tuple[Tensor, _States]:
            state_effects, step_pushes = step
            kept = _add(states, _multiply(state_effects, states))
            states = _add(kept, step_pushes)
            return states[0], states

        steps = (_transpose(self._state_effects), pushes)
        return self._run(advance, steps, self._goes_backwards)[:, ::-1]

    def backward(self, output_gradient: Tensor) -> Tensor:
        """From a gradient at the outputs, as (examples, time, units), to the gradient of `z`."""

        def retreat(step: Tree, later: Sequence[Tensor]) -> tuple[Tensor, _States]:
            state_effects, at_output = step
            gradients = [later[0] + at_output, *later[1:]]
            earlier = _add(gradients, _multiply(state_effects, gradients))
            return ops.concatenate(gradients, -1), earlier

        steps = (self._state_effects, self._to_order_of_inputs(output_gradient))
        joined = self._to_order_of_inputs(self._run(retreat, steps, not self._goes_backwards))
        gradients = ops.split(joined, len(self._state_effects), -1)
        by_use = []
        for by_gate in self._gate_effects:
            by_use.append(ops.concatenate(_multiply(by_gate, gradients), -1))
        return zero_non_finite(ops.concatenate(by_use, 1))

    def _run(self, step: Callable[..., Tree], sequences: Tree, go_backwards: bool) -> Tensor:
        """The outputs of a loop over time that starts from zeros, in the order of its turns."""
        effects = self._state_effects[0]
        zeros = [ops.zeros_like(effect[:, 0]) for effect in effects]
        length = effects[0].shape[1] or ANY_LENGTH
        _, outputs, _ = compat.run_rnn(
            step, sequences, zeros, go_backwards=go_backwards, input_length=length
        )
        return outputs

    def _to_order_of_inputs(self, last_step_first: Tensor) -> Tensor:
        return last_step_first if self._goes_backwards else last_step_first[:, ::-1]


def _multiply(matrix: list[list[Tensor]], vector: list[Tensor]) -> list[Tensor]:
    """`matrix @ vector`, for each unit apart."""
    results = []
    for row in matrix:
        products = [entry * value for entry, value in zip(row, vector, strict=True)]
        results.append(sum(products[1:], products[0]))
    return results


def _transpose(matrix: list[list[Tensor]]) -> list[list[Tensor]]:
    return [list(column) for column in zip(*matrix, strict=True)]


def _add(first: _States, second: _States) -> _States:
    return [one + other for one, other in zip(first, second, strict=True)]


def _to_float(values: Tensor) -> Tensor:
    return ops.cast(values, keras.config.floatx())
