"""The noise that a probe puts on one layer, and the way from there to the layer's weights.

The noise is either on the layer's pre-activation after any pooling, or on its weights. Either way,
each example gets noise of its own: a vector with some number of "dimensions".
"""

import collections
import math
from collections.abc import Mapping
from typing import cast

import numpy as np
from keras import ops

from keras_es.core import Key, Tensor
from keras_es.graph.records import LayerRecord
from keras_es.rules.base import WeightRule
from keras_es.sampling import noise, scales

# A kernel's noise moves every position of a feature map, so each may move less than a unit does.
_KERNEL_SHARE = 0.2


def noise_shape(record: LayerRecord) -> tuple[Tensor, ...]:
    """The shape of one probe's noise, as (examples, ...). A trace may know only its last side."""
    if not record.info.on_weights:
        return tuple(ops.shape(record.pooled))
    shapes = cast(WeightRule, record.rule).noise_shapes(record.x)
    dimensions = sum(math.prod(shape) for shape in shapes)
    return ops.shape(record.z)[0], dimensions


def noise_scale(record: LayerRecord) -> Tensor:
    """The size of a layer's noise where sigma is 1."""
    on_units = scales.of_units(record.measure_extent())
    if record.info.on_weights:
        return _KERNEL_SHARE * on_units / record.input_norm()
    return on_units


def draw_signs(records: Mapping[int, LayerRecord], key: Key, dtype: str) -> dict[int, Tensor]:
    """Random signs of (examples, dimensions) for each layer, by its index.

    Layers of one shape are drawn together, since hashing takes many operations to trace.
    """
    groups: dict[object, list[int]] = collections.defaultdict(list)
    for index, record in records.items():
        shape = noise_shape(record)
        if all(isinstance(side, int) for side in shape):
            groups[shape].append(index)
        else:  # a shape that the trace does not know cannot be compared
            groups[index].append(index)

    signs: dict[int, Tensor] = {}
    for indices in groups.values():
        shape = noise_shape(records[indices[0]])
        layer_keys = noise.fold_in(key, np.array(indices, "uint32")[:, None])
        drawn = noise.draw_row_signs(layer_keys, rows=math.prod(shape[:-1]), width=shape[-1])
        by_layer = ops.cast(ops.reshape(drawn, (len(indices), shape[0], -1)), dtype)
        signs.update(zip(indices, ops.unstack(by_layer, len(indices)), strict=True))
    return signs


def to_movement(record: LayerRecord, example_noise: Tensor) -> Tensor:
    """The movement of the record's `target`, in its shape, by noise of (examples, dimensions)."""
    if not record.info.on_weights:
        return ops.reshape(example_noise, noise_shape(record))
    rule = cast(WeightRule, record.rule)
    weight_noise = rule.split(record.x, ops.cast(example_noise, record.x.dtype))
    return rule.example_response(record.x, weight_noise)


def reduce_gradient(record: LayerRecord, gradient: Tensor, noise_size: Tensor) -> Tensor:
    """Keeps what the layer needs of a gradient along its noise, of (examples, dimensions).

    For noise on the weights, that is the sum over the examples, as (1, dimensions). For noise on
    the units, it is the gradient for the pre-activation before any pooling. A unit whose output
    ignores noise of this size gets zero, since its estimate is only the other units' noise.
    """
    if record.info.on_weights:
        return ops.sum(gradient, 0, keepdims=True)
    gradient = ops.reshape(gradient, noise_shape(record))
    plus = record.pooled + ops.cast(noise_size, record.z.dtype)
    minus = record.pooled + ops.cast(-noise_size, record.z.dtype)
    return record.unpool(record.zero_inactive_units(gradient, plus, minus))


def to_weight_gradients(record: LayerRecord, gradient: Tensor) -> list[Tensor]:
    """The gradient for each of the layer's variables, from the result of `reduce_gradient`."""
    if not record.info.on_weights:
        return record.weight_gradients(gradient)
    rule = cast(WeightRule, record.rule)
    sums = [stack[0] for stack in rule.split(record.x, gradient)]
    return rule.for_variables(sums)
