"""The lines that `ESModel.summary` adds to the network's own."""

from collections.abc import Callable

import keras

from keras_es.assembly.request import Request
from keras_es.assembly.training import Training
from keras_es.fitness.layers import Plan
from keras_es.strategies.base import PopulationStrategy, Strategy

# From a layer and the positions of its own trainable weights to how it is perturbed.
_Describe = Callable[[keras.Layer, set[int]], str]


def describe(
    network: keras.Model, request: Request, strategy: Strategy, training: Training | None
) -> list[str]:
    features = filter(None, (request.swarm, request.novelty, request.sparsity))
    lines = [f"Strategy: {strategy}", *(f"With: {feature}" for feature in features)]
    if training is None:
        return [*lines, "The first batch confirms it, and settles how each layer is perturbed."]
    if isinstance(strategy, PopulationStrategy):
        lines.append(f"Candidates scored at once: {training.source.layout.chunk_size}")
    if training.adapts_sigma:
        lines.append(
            "Sigma is adapted where it does not suit the scores, until a callback sets it."
        )
    plan = training.source.plan
    how = _whole_model(training) if plan is None else _in_stages(plan)
    positions = {id(weight): index for index, weight in enumerate(training.variables.weights)}
    layers = [
        layer
        for layer in network._flatten_layers()
        if layer._trainable_variables or layer._non_trainable_variables
    ]
    order = {id(variable): index for index, variable in enumerate(network.variables)}
    for layer in sorted(layers, key=lambda layer: order[id(layer.variables[0])]):
        own = {positions[id(v)] for v in layer._trainable_variables if id(v) in positions}
        text = how(layer, own) if own else "not trainable, so not perturbed"
        if own & dict(training.source.layout.quantized).keys():
            text += "; its weights act in steps, so their noise is larger, and Gaussian"
        for indices, obstacle in training.obstacles.items():
            if own.issuperset(indices):
                text += f"; not decorrelated, since {obstacle}" if obstacle else "; decorrelated"
        lines.append(f"  {layer.name} ({type(layer).__name__}): {text}")
    return lines


def _whole_model(training: Training) -> _Describe:
    source, rank = training.source, getattr(training.strategy, "noise_rank", None)
    roles = source.survey.roles if source.survey else []
    decorrelated = {layer for layer, obstacle in training.obstacles.items() if obstacle is None}
    credits = {
        role.tap.layer: "per example"
        for role in roles
        if role.projected or role.tap.indices in decorrelated
    }
    otherwise = "per episode" if source.simulations else "per batch"

    def how(layer: keras.Layer, own: set[int]) -> str:
        noise = f"rank-{rank}" if rank and own & source.layout.factorable else "full-rank"
        return f"{noise} noise, credited {credits.get(layer, otherwise)}"

    return how


def _in_stages(plan: Plan) -> _Describe:
    texts = {}
    for number, stage in enumerate(plan.stages, 1):
        for layer in (plan.survey.layers[place] for place in stage.rules):
            where = "weights" if layer.on_weights else "units"
            text = f"stage {number}, {stage.probes} probe(s) per example on its {where}"
            texts[layer.tap.layer] = text
    return lambda layer, _: texts.get(
        layer, "no fast rule, so perturbed in the whole-variable stage"
    )
