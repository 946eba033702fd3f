"""Measures whether a layer acts alike on all examples, so that a mean over them says something.

Raise a layer's units by the same amounts for every example. Activations, pooling and sums pass
that on with one sign. A product, a distance or attention passes it on with the sign of the other
branch, which differs between examples, so that the mean effect is next to nothing.
"""

import functools
import math
from collections.abc import Collection, Iterator

import keras
import numpy as np
from keras import ops

from keras_es.core import Tensor, Tree, compat
from keras_es.core.trees import is_dense
from keras_es.graph.analysis import Analysis
from keras_es.graph.tape import Call

# Activations and pooling have over 0.9, and a product has 0, give or take 0.1.
_LEAST_AGREEMENT = 0.7
# That precision takes this many examples, divided by the root of the size of a last layer's input.
_SAMPLES = 32
_NOISE = np.random.default_rng(0).standard_normal(262_139, "float32")  # of a prime length

Inputs = dict[keras.Layer, np.ndarray]  # of each layer's calls, as (examples, numbers)


class Agreement:
    """Cuts the network at every layer with weights, and tries each stretch between two cuts.

    A cut layer puts out random numbers, so the outcome does not depend on depth or on training.
    """

    def __init__(
        self, analysis: Analysis, ends: Collection[keras.Layer], rnns: Collection[keras.Layer] = ()
    ) -> None:
        """`ends` are the last layers before the network's outputs. The `rnns` are cut as well."""
        self._analysis = analysis
        self._ends = ends
        self._cuts = [layer for layer in analysis.pure.layers if _can_cut(analysis, layer)]
        self._cuts.extend(rnns)
        self._obstacles: dict[keras.Layer, str | None] = {}
        self._outputs: dict[tuple[int, int], Tensor] = {}  # by a call's start, and the draw
        inputs = [analysis.tape.calls_of[layer][0].x for layer in ends]
        narrowest = min(math.prod(x.shape[1:]) for x in inputs)
        examples = max(_SAMPLES / math.sqrt(narrowest), 2)
        self._draws = math.ceil(examples / int(analysis.batch.size))

    def obstacle(self, layer: keras.Layer) -> str | None:
        """Why the layer's mean effect on the ends would mislead; or None."""
        if layer in self._ends or layer not in self._cuts:
            return None
        if layer not in self._obstacles:
            self._obstacles[layer] = None  # a layer that is called many times may read itself
            self._obstacles[layer] = self._find_obstacle(layer)
        return self._obstacles[layer]

    def _find_obstacle(self, layer: keras.Layer) -> str | None:
        readers = []
        for reader, agreement in self._measure(layer):
            if agreement < _LEAST_AGREEMENT:
                return f"its effect on {reader.name} changes sign from one example to another"
            if reader is not layer:
                readers.append(reader)
        if not readers or any(self.obstacle(reader) is None for reader in reversed(readers)):
            return None
        return f"it acts through {readers[-1].name}, whose effect differs between examples"

    def _measure(self, layer: keras.Layer) -> Iterator[tuple[keras.Layer, float]]:
        """Each layer whose input it moves, and how far the examples agree on the direction."""
        moved = self._collect_inputs(layer)
        for reader, plain in self._unraised_inputs.items():
            if not np.array_equal(moved[reader], plain, equal_nan=True):
                yield reader, sign_agreement(moved[reader] - plain)

    @functools.cached_property
    def _unraised_inputs(self) -> Inputs:
        return self._collect_inputs(None)

    def _collect_inputs(self, raised: keras.Layer | None) -> Inputs:
        """The inputs of all cut layers over several passes, in which one layer may be raised."""
        passes = [self._run(raised, draw) for draw in range(self._draws)]
        stacked = {}
        for layer in passes[0]:
            stacked[layer] = np.vstack([inputs[layer] for inputs in passes])
        return stacked

    def _run(self, raised: keras.Layer | None, draw: int) -> Inputs:
        seen: dict[keras.Layer, list[Tensor]] = {layer: [] for layer in self._cuts}

        def cut(layer: keras.Layer, inputs: Tensor, /, *args: Tree, **options: Tree) -> Tensor:
            call = self._analysis.tape.calls_of[layer][len(seen[layer])]
            seen[layer].append(inputs)
            if layer is raised:
                return _random_output(call, draw, is_raised=True)
            key = (call.span.start, draw)
            if key not in self._outputs:
                self._outputs[key] = _random_output(call, draw, is_raised=False)
            return self._outputs[key]

        calls = {layer: functools.partial(cut, layer) for layer in self._cuts}
        with self._analysis.trials.scope_of_random_weights():
            self._analysis.pure.run(self._analysis.batch.x, calls)
        rows = {}
        for layer, inputs in seen.items():
            if inputs:
                rows[layer] = np.hstack([_to_rows(x) for x in inputs])
        return rows


def _random_output(call: Call, draw: int, is_raised: bool) -> Tensor:
    """The layer's activation of normal noise. `is_raised` adds the same to every example."""
    like = call.outputs if call.pre_activation is None else call.pre_activation
    shift = np.random.default_rng([call.span.start, draw]).integers(len(_NOISE))
    units = np.resize(np.roll(_NOISE, shift), like.shape)
    if is_raised:
        units += np.random.default_rng(call.span.start).random(like.shape[1:], "float32")
    units = ops.cast(units, like.dtype)
    activation = getattr(call.operation, "activation", None)
    # The pre-activation of a frozen layer is not recorded, and its activation may change the shape.
    outputs = activation(units) if activation else units
    if outputs.shape != call.outputs.shape:
        return units
    return outputs


def sign_agreement(changes: np.ndarray) -> float:
    """From (examples, numbers): 1 if each number changes one way in all examples, 0 if at random.

    It is the sum of `a * b` over all pairs of different examples, divided by that of `|a * b|`.
    """
    changes = np.where(np.isfinite(changes), changes, 0).astype("float64")
    squares = np.square(changes).sum()
    signed = np.square(changes.sum(0)).sum() - squares
    unsigned = np.square(np.abs(changes).sum(0)).sum() - squares
    return float(signed / unsigned) if unsigned > 0 else 1.0


def _can_cut(analysis: Analysis, layer: keras.Layer) -> bool:
    """A user's own layer is part of a stretch, since it may hide a product."""
    is_stock = type(layer).call.__module__.startswith("keras.")
    calls = analysis.tape.calls_of[layer]
    has_weights = compat.own_parameters(layer) and layer not in analysis.pure.factored
    if not (is_stock and has_weights and calls):
        return False
    return all(_is_plain(call) for call in calls)


def _is_plain(call: Call) -> bool:
    if call.is_looped or any(isinstance(outer, keras.layers.RNN) for outer in call.within):
        return False
    return is_dense(call.x) and is_dense(call.outputs) and len(call.x.shape) > 0


def _to_rows(x: Tensor) -> np.ndarray:
    return np.reshape(ops.convert_to_numpy(ops.cast(x, "float32")), (x.shape[0], -1))
