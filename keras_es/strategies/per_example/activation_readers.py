"""Finds activations that belong to no layer: in the user's own code, or after a residual sum.

Such an activation shows only in the input of the next layer that mixes units, its "reader".
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import keras
import numpy as np
from keras import ops

from keras_es.core import Calls, Tensor, Tree, compat
from keras_es.core.trees import is_dense
from keras_es.graph.analysis import Analysis
from keras_es.graph.blocks import choose_probe_width
from keras_es.graph.network import PureNetwork, merge_calls
from keras_es.graph.records import LayerRecord
from keras_es.graph.trials import draw_large_movement
from keras_es.rules.pooling import can_unpool


class Reader(NamedTuple):
    layer: keras.Layer  # each number of its input is a function of one unit of the earlier layer
    probe_width: float  # of that function: more for a step function


def find_readers(analysis: Analysis, records: Sequence[LayerRecord]) -> dict[LayerRecord, Reader]:
    """Of the `records`, those whose units reach a later layer's input one by one."""
    readers = {}
    for record in records:
        reader = _find_next_mixing_layer(analysis, record)
        if reader:
            readers[record] = reader
    if not readers:
        return {}

    def read_inputs(move: Callable[[Tensor], Tensor]) -> dict[LayerRecord, np.ndarray]:
        calls = merge_calls(record.make_calls(z=record.z + move(record.z)) for record in readers)
        with analysis.trials.scope():
            inputs = record_inputs(analysis.pure, analysis.batch.x, readers.values(), calls)
        arrays = {}
        for record, reader in readers.items():
            arrays[record] = ops.convert_to_numpy(ops.cast(inputs[reader], "float32")).ravel()
        return arrays

    unmoved = read_inputs(ops.zeros_like)
    half_moved = read_inputs(lambda z: ops.where(_choose_half(z.shape), _move_far(z), 0.0))
    slightly_moved = read_inputs(lambda z: _move_far(z) / 64)
    confirmed = {}
    for record, reader in readers.items():
        has_changed = ~np.isclose(unmoved[record], half_moved[record], equal_nan=True)
        was_left = ~_choose_half(has_changed.shape)
        if has_changed.any() and not has_changed[was_left].any():
            width = choose_probe_width(unmoved[record], slightly_moved[record])
            confirmed[record] = Reader(reader, width)
    return confirmed


def record_inputs(
    pure: PureNetwork, x: Tree, layers: Iterable[keras.Layer], calls: Calls
) -> dict[keras.Layer, Tensor]:
    """The inputs of some layers, in a pass with these replaced `calls`. Call it inside a scope."""
    inputs = {}

    def note_and_call(
        layer: keras.Layer, layer_input: Tensor, /, *args: Tree, **options: Tree
    ) -> Tree:
        inputs[layer] = layer_input
        return originals[layer](layer_input, *args, **options)

    originals = {layer: calls.get(layer) or pure.call_of(layer) for layer in layers}
    noting_calls = {layer: functools.partial(note_and_call, layer) for layer in originals}
    pure.run(x, {**calls, **noting_calls})
    return inputs


def _find_next_mixing_layer(analysis: Analysis, record: LayerRecord) -> keras.Layer | None:
    """The next layer with weights or a window, if it reads as many numbers in another tensor."""
    earlier = analysis.tape.calls_of[record.info.layer][0]
    for call in analysis.tape.calls:
        if call.span.start > earlier.span.stop and _mixes_units(call.operation):
            break
    else:
        return None
    if not call.arguments[0] or not is_dense(call.x) or call.is_looped:
        return None
    if len(analysis.tape.calls_of[call.operation]) > 1:
        return None
    if call.x is earlier.outputs or ops.size(call.x) != ops.size(record.z):
        return None
    return call.operation


def _mixes_units(operation: keras.Operation) -> bool:
    if not isinstance(operation, keras.Layer) or len(compat.layers_of(operation)) > 1:
        return False
    has_window = hasattr(operation, "pool_size") or can_unpool(operation)
    return has_window or bool(compat.own_parameters(operation))


def _choose_half(shape: Sequence[int]) -> np.ndarray:
    """A random half of the entries: the same half for any shape of the same size."""
    return np.random.default_rng(0).random(shape, "float32") < 0.5


def _move_far(z: Tensor) -> Tensor:
    every_example = np.ones(z.shape[0], bool)
    return draw_large_movement(z, every_example)
