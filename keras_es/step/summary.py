"""What `ESModel.summary` says of the strategy, and of how each layer is perturbed."""

import keras

from keras_es.core import compat
from keras_es.graph.network import PureNetwork
from keras_es.sources import Request
from keras_es.step.update import Step
from keras_es.strategies.base import BaseStrategy, BuiltStrategy
from keras_es.strategies.unit_gradients import UnitGradientEstimator
from keras_es.swarm.blending import BlendingSwarm


def summary_lines(settings: BaseStrategy, request: Request, step: Step | None) -> list[str]:
    """The lines that `ESModel.summary` adds to the network's own."""
    lines = [f"Strategy: {settings}"]
    for feature in (request.swarm, request.novelty, request.sparsity):
        if feature is not None:
            lines.append(f"With: {feature}")
    for limit in request.limits:
        lines.append(f"Subject to: {limit.describe()}")
    if step is None:
        lines.append("The first batch confirms it, and settles how each layer is perturbed.")
        return lines

    strategy = step.strategy
    if strategy.population:
        lines.append(f"Candidates scored at once: {strategy.layout.chunk_size}")
    if step.adapts_sigma:
        lines.append(
            "Sigma is adapted where it does not suit the scores, until a callback sets it. "
            f"It starts from {settings._sigma:.3g}."
        )
    if isinstance(step.swarm, BlendingSwarm):
        lines.append("Related walkers blend.")
    elif step.swarm:
        lines.append("A clone only copies its source.")
    if step.swarm:
        lines += step.swarm.layout.remarks
    lines += step.source.remarks
    lines += strategy.remarks
    return lines + _layer_lines(strategy)


def _layer_lines(strategy: BuiltStrategy) -> list[str]:
    pure = strategy.source.pure
    index_by_id = {id(weight): index for index, weight in enumerate(pure.weights)}
    lines = []
    for layer in _list_layers(pure):
        weight_ids = {id(weight) for weight in compat.own_weights(layer)}
        if layer in pure.factored:  # its factors of LoRA have lines of their own
            for factor in pure.factored[layer].factors:
                weight_ids -= {id(weight) for weight in factor.weights}
        indices = {index_by_id[key] for key in weight_ids if key in index_by_id}
        description = _describe_layer(strategy, layer, indices)
        lines.append(f"  {layer.name} ({type(layer).__name__}): {description}")
    return lines


def _list_layers(pure: PureNetwork) -> list[keras.Layer]:
    """The layers with variables, and the factors of LoRA, in the order of the variables."""
    layers = [layer for layer in compat.layers_of(pure.network) if compat.own_variables(layer)]
    for factored in pure.factored.values():
        layers += factored.factors
    order = {id(variable): index for index, variable in enumerate(pure.network.variables)}
    return sorted(layers, key=lambda layer: order[id(layer.variables[0])])


def _describe_layer(strategy: BuiltStrategy, layer: keras.Layer, indices: set[int]) -> str:
    """How a layer is perturbed, whose weights have these indices among the trainable ones."""
    description = (
        strategy.describe(layer, indices) if indices else "not trainable, so not perturbed"
    )
    if any(index in indices for index, _ in strategy.layout.quantized):
        description += "; its weights act in steps, so their noise is larger, and Gaussian"
    if isinstance(strategy, UnitGradientEstimator):
        for weight_indices, reason in strategy.preconditioning_obstacles.items():
            if indices.issuperset(weight_indices):
                description += _describe_preconditioning(reason)
    return description


def _describe_preconditioning(obstacle: str | None) -> str:
    if obstacle:
        return f"; not preconditioned, since {obstacle}"
    return "; preconditioned"
