"""Tries the shortcuts of a step on the first batch, against the network's own computation."""

import collections
import functools
from collections.abc import Callable, Sequence

import keras
import numpy as np
from keras import ops

from keras_es.core import noise, trees
from keras_es.core.shortcuts import agrees
from keras_es.core.types import Tensor, Tree
from keras_es.network.adapters.base import LayerAdapter
from keras_es.network.passes import Calls, PureNetwork, Scope
from keras_es.network.tracer import Tracer

_SMALL = 0.01  # of a layer's outputs: a movement to which most networks respond linearly
_MOST_AMPLIFIED = 6.0


class Shortcuts:
    """All its passes have `scrambled` weights, since a kernel of zeros would hide what follows."""

    def __init__(
        self, pure: PureNetwork, x: Tree, tracer: Tracer, scrambled: Callable[[float], Scope]
    ) -> None:
        self._pure, self._x, self._tracer, self._scrambled = pure, x, tracer, scrambled

    def unusable(self, adapters: Sequence[LayerAdapter]) -> dict[keras.Layer, str]:
        """The layers, among these and the prefix, that must run as they are; and why."""
        tracer = self._tracer
        around = {a.layer: tracer.loop_around(a.layer) or a.layer for a in adapters}
        around |= {layer: layer for layer in tracer.prefix}
        around = {
            k: v for k, v in around.items() if tracer.calls[v] and tracer.ran_outside_loops(v)
        }
        tried = list(dict.fromkeys(around.values()))
        outputs, plain = self._recorded(tried)

        def are_reusable(layers: Sequence[keras.Layer]) -> bool:
            return agrees(lambda: self._run({one: _giving(outputs[one]) for one in layers}), plain)

        def are_steady(layers: Sequence[keras.Layer]) -> bool:
            together, apart = (self._response(layers, plain, each) for each in (False, True))
            return not apart > _MOST_AMPLIFIED * together

        differentiated = _failing(are_reusable, tried)
        several = [a.layer for a in adapters if self._has_positions(a, outputs.get(a.layer))]
        reasons = dict.fromkeys(
            _failing(are_steady, [layer for layer in several if layer not in differentiated]),
            "the network takes small differences between its outputs",
        )
        for adapter in adapters:
            if adapter.layer in outputs and not adapter.agrees(*tracer.calls[adapter.layer][0]):
                reasons[adapter.layer] = "the rule for its kind does not hold with its options"
        reason = "the network takes a derivative through it"
        return reasons | {layer: reason for layer in around if around[layer] in differentiated}

    def _run(self, calls: Calls) -> Tree:
        with Scope(self._pure.random_state(noise.key_of(0))), self._scrambled(0.5) as scope:
            return self._pure.run(self._x, calls), list(scope.losses)

    def _recorded(
        self, layers: Sequence[keras.Layer]
    ) -> tuple[dict[keras.Layer, list[Tree]], Tree]:
        outputs = collections.defaultdict[keras.Layer, list[Tree]](list)

        def noted(layer: keras.Layer, output: Tree) -> Tree:
            outputs[layer].append(trees.copied(output))
            return output

        return outputs, self._run(self._followed_by(noted, layers))

    def _followed_by(
        self, change: Callable[[keras.Layer, Tree], Tree], layers: Sequence[keras.Layer]
    ) -> Calls:
        def call(
            layer: keras.Layer, own: Callable[..., Tree], *args: Tree, **options: Tree
        ) -> Tree:
            return change(layer, own(*args, **options))

        return {one: functools.partial(call, one, self._pure.call_of(one)) for one in layers}

    def _has_positions(self, adapter: LayerAdapter, outputs: list[Tree] | None) -> bool:
        """Whether an example meets the layer in several calls, or at several places of one."""
        return bool(
            outputs and (len(outputs) > 1 or (adapter.has_rows and ops.ndim(outputs[0]) > 2))
        )

    def _response(self, layers: Sequence[keras.Layer], plain: Tree, apart: bool) -> float:
        """How far the predictions move if the layers' positions all move alike, or each `apart`.

        Credit on units takes the two to be of one size. A finite difference cancels the first.
        """
        rng = np.random.default_rng(0)

        def moved(layer: keras.Layer, output: Tensor) -> Tensor:
            own = np.random.default_rng(layers.index(layer))
            shape = tuple(output.shape)
            step = own.standard_normal((shape[0], *[1] * (len(shape) - 2), shape[-1]))
            if apart:
                step = step * rng.choice([-1, 1], (*shape[:-1], 1))
            return output + ops.cast(_SMALL * step, output.dtype) * ops.std(
                trees.finite_part(output)
            )

        pairs = zip(
            *map(keras.tree.flatten, (self._run(self._followed_by(moved, layers))[0], plain[0])),
            strict=True,
        )
        changes = (
            trees.finite_part(ops.cast(a, "float32") - ops.cast(b, "float32")) for a, b in pairs
        )
        return sum(float(ops.mean(ops.abs(change))) for change in changes)


def _giving(outputs: list[Tree]) -> Callable[..., Tree]:
    waiting = iter(outputs)
    return lambda *_, **__: next(waiting)


def _failing(
    holds: Callable[[Sequence[keras.Layer]], bool], layers: Sequence[keras.Layer]
) -> list[keras.Layer]:
    """They are tried one by one only if they fail together."""
    return [] if not layers or holds(layers) else [one for one in layers if not holds([one])]
