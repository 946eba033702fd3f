"""The lines that `ESModel.summary` adds to the network's own."""

import keras

from keras_es.assembly import Training
from keras_es.strategies.base import Strategy


def describe(network: keras.Model, strategy: Strategy, training: Training | None) -> list[str]:
    lines = [f"Strategy: {strategy}"]
    if training is None:
        return [*lines, "The first batch confirms it, and settles how each layer is perturbed."]
    lines.append(f"Candidates scored at once: {training.layout.chunk_size}")
    positions = {id(weight): index for index, weight in enumerate(training.variables.weights)}
    roles = training.problem.survey.roles if strategy._per_example else []
    projected = {role.tap.layer for role in roles if role.projected}
    layers = [
        layer
        for layer in network._flatten_layers()
        if layer._trainable_variables or layer._non_trainable_variables
    ]
    order = {id(variable): index for index, variable in enumerate(network.variables)}
    for layer in sorted(layers, key=lambda layer: order[id(layer.variables[0])]):
        own = {positions[id(v)] for v in layer._trainable_variables if id(v) in positions}
        low_rank = strategy.noise_rank and own & training.layout.factorable
        noise = f"rank-{strategy.noise_rank}" if low_rank else "full-rank"
        credit = "per example" if layer in projected else "per batch"
        how = f"{noise} noise, credited {credit}" if own else "not trainable, so not perturbed"
        lines.append(f"  {layer.name} ({type(layer).__name__}): {how}")
    return lines
