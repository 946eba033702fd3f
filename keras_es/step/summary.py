"""What `ESModel.summary` says of the strategy, and of how each layer is perturbed."""

import itertools
from collections.abc import Iterator

from keras_es.core import State, compat
from keras_es.sources import Request
from keras_es.step.update import Step
from keras_es.strategies.base import BaseStrategy, BuiltStrategy, SlopeEstimator
from keras_es.swarm.blending import BlendingSwarm


def summary_lines(
    settings: BaseStrategy, request: Request, step: Step | None, state: State | None
) -> list[str]:
    """Those that `ESModel.summary` adds to the network's own."""
    features = filter(None, (request.swarm, request.novelty, request.sparsity))
    lines = [f"Strategy: {settings}", *(f"With: {feature}" for feature in features)]
    if step is None or state is None:
        return [*lines, "The first batch confirms it, and settles how each layer is perturbed."]
    if (strategy := step.strategy).population:
        lines.append(f"Candidates scored at once: {strategy.layout.chunk_size}")
    if step.adapts_sigma:
        lines.append(
            "Sigma is adapted where it does not suit the scores, until a callback sets it."
        )
    if step.swarm:
        blends = isinstance(step.swarm, BlendingSwarm)
        lines.append("Related walkers blend." if blends else "A clone only copies its source.")
    return [*lines, *step.source.remarks, *strategy.remarks, *_layer_lines(strategy)]


def _layer_lines(strategy: BuiltStrategy) -> Iterator[str]:
    pure = strategy.source.pure
    positions = {id(weight): index for index, weight in enumerate(pure.weights)}
    factors = {layer: one.factors for layer, one in pure.factored.items()}
    layers = [layer for layer in compat.layers_of(pure.network) if compat.own_variables(layer)]
    order = {id(variable): index for index, variable in enumerate(pure.network.variables)}
    for layer in sorted(
        itertools.chain(layers, *factors.values()), key=lambda one: order[id(one.variables[0])]
    ):
        own = {positions[id(v)] for v in compat.own_weights(layer) if id(v) in positions}
        own -= {positions.get(id(v)) for factor in factors.get(layer, ()) for v in factor.weights}
        text = strategy.describe(layer, own) if own else "not trainable, so not perturbed"
        if own & dict(strategy.layout.quantized).keys():
            text += "; its weights act in steps, so their noise is larger, and Gaussian"
        reasons = strategy.undecorrelated if isinstance(strategy, SlopeEstimator) else {}
        for reason in (reason for indices, reason in reasons.items() if own.issuperset(indices)):
            text += f"; not decorrelated, since {reason}" if reason else "; decorrelated"
        yield f"  {layer.name} ({type(layer).__name__}): {text}"
