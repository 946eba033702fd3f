"""Follows a movement of a recurrent cell's gates through the states that the cell carries along.

An LSTM or a GRU keeps a part of each unit's state from one time step to the next. That part differs
between examples, so a feedback matrix, which is a mean over examples, cannot learn it. But the
cell's rule has probed it. For each unit, with `s` as the movements of its states,

    s_t = s_(t-1) + A_t s_(t-1) + effects_t * (the movement of its gates at time t)

The matrix then starts from the movement of the cell's output at each time step, and is left with
what passes between units. E-prop (Bellec et al. 2020) divides the work in the same way.
"""

from typing import TypeAlias, cast

import keras
from keras import ops

from keras_es.core import Tensor, Tree
from keras_es.graph.records import RepeatedRecord
from keras_es.rules.cells import CellRule

_States: TypeAlias = list[Tensor]  # one tensor for each of the cell's states; the output is first


class Carry:
    """For a cell whose RNN is called once. `backward` is the transpose of `forward`."""

    def __init__(self, record: RepeatedRecord) -> None:
        rule = cast(CellRule, record.rule)
        self._gates = len(rule.written_states)
        self._uses_per_step = record.uses_per_step
        self._goes_backwards = cast(Tree, record.info.loop).go_backwards
        self._gate_effects = []  # on each state, shaped like `z`
        self._state_effects = []  # `A`: on each state, of each state, as (time, examples, units)
        for effects in ops.unstack(ops.cast(record.notes, keras.config.floatx()), axis=2):
            self._gate_effects.append(effects[..., : rule.units])
            of_states = ops.swapaxes(self._split_steps(effects[..., rule.units :])[:, 0], 0, 1)
            self._state_effects.append(ops.split(of_states, record.notes.shape[2], -1))

    def forward(self, gate_movement: Tensor) -> Tensor:
        """From a movement shaped like `z` to that of the outputs, as (examples, time, units)."""
        gate_movement = ops.cast(gate_movement, keras.config.floatx())
        pushes = []
        for effects in self._gate_effects:
            by_use = sum(ops.split(effects * gate_movement, self._gates, -1))
            pushes.append(ops.swapaxes(ops.sum(self._split_steps(by_use), 1), 0, 1))

        def advance(states: _States, step: Tree) -> tuple[_States, _States]:
            state_effects, step_pushes = step
            states = _add(_pass_on(state_effects, states), step_pushes)
            return states, states

        first = [ops.zeros_like(push[0]) for push in pushes]
        steps = (self._state_effects, pushes)
        _, states = ops.scan(advance, first, steps, reverse=self._goes_backwards)
        return ops.swapaxes(states[0], 0, 1)

    def backward(self, output_gradient: Tensor) -> Tensor:
        """From a gradient at the outputs, as (examples, time, units), to the gradient of `z`."""
        output_gradient = ops.swapaxes(output_gradient, 0, 1)
        transposed = [list(column) for column in zip(*self._state_effects, strict=True)]

        def retreat(later: _States, step: Tree) -> tuple[_States, _States]:
            state_effects, at_output = step
            gradients = [later[0] + at_output, *later[1:]]
            return _pass_on(state_effects, gradients), gradients

        last = [ops.zeros_like(output_gradient[0]) for _ in transposed]
        steps = (transposed, output_gradient)
        _, gradients = ops.scan(retreat, last, steps, reverse=not self._goes_backwards)
        total = 0.0
        for effects, gradient in zip(self._gate_effects, gradients, strict=True):
            repeats = (1, self._uses_per_step, self._gates)
            total += effects * ops.tile(ops.swapaxes(gradient, 0, 1), repeats)
        return total

    def _split_steps(self, values: Tensor) -> Tensor:
        """From (examples, uses, any) to (examples, a time step's uses, time, any)."""
        examples, uses, width = ops.shape(values)
        return ops.reshape(values, (examples, self._uses_per_step, uses // self._uses_per_step, width))


def _pass_on(effects: list[_States], states: _States) -> _States:
    """`states + effects @ states`, for each unit."""
    changes = []
    for row in effects:
        changes.append(sum(effect * state for effect, state in zip(row, states, strict=True)))
    return _add(states, changes)


def _add(first: _States, second: _States) -> _States:
    return [one + other for one, other in zip(first, second, strict=True)]
