"""The lines that `ESModel.summary` adds to the network's own."""

import itertools
from collections.abc import Callable

import keras

from keras_es.assembly import swarms
from keras_es.assembly.source import Scoring
from keras_es.core import compat
from keras_es.network.blocks import Blocks
from keras_es.network.credits import PatchCredit
from keras_es.network.tokens import Reach
from keras_es.runtime.run import Run

_NO_ADAPTER = "there is no rule for this kind of layer"
# From a layer and the positions of its own trainable weights to how it is perturbed.
_Describe = Callable[[keras.Layer, set[int]], str]


def describe(run: Run) -> list[str]:
    network, request, training = run.network, run.request, run.training
    features = filter(None, (request.swarm, request.novelty, request.sparsity))
    lines = [f"Strategy: {run.strategy}", *(f"With: {feature}" for feature in features)]
    if training is None:
        return [*lines, "The first batch confirms it, and settles how each layer is perturbed."]
    if (scoring := training.scoring).population:
        lines.append(f"Candidates scored at once: {scoring.layout.chunk_size}")
    if training.adapts_sigma:
        lines.append(
            "Sigma is adapted where it does not suit the scores, until a callback sets it."
        )
    if request.swarm:
        blends = swarms.blends(request, run.choices)
        lines.append("Related walkers blend." if blends else "A clone only copies its source.")
    lines += training.source.remarks
    if scoring.blocks:
        lines.append("The estimate is of each block's local loss, and not of the model's.")
        how = _in_blocks(scoring.blocks)
    else:
        how = _whole_model(run) if scoring.stages is None else _in_stages(scoring)
    positions = {id(weight): index for index, weight in enumerate(training.variables.weights)}
    pure = training.source.pure
    factors = {} if scoring.blocks else {layer: one.factors for layer, one in pure.factored.items()}
    layers = [layer for layer in compat.layers_of(network) if compat.own_variables(layer)]
    layers += itertools.chain(*factors.values())
    order = {id(variable): index for index, variable in enumerate(network.variables)}
    for layer in sorted(layers, key=lambda layer: order[id(layer.variables[0])]):
        own = {positions[id(v)] for v in compat.own_weights(layer) if id(v) in positions}
        own -= {positions.get(id(v)) for factor in factors.get(layer, ()) for v in factor.weights}
        text = how(layer, own) if own else "not trainable, so not perturbed"
        if own & dict(scoring.layout.quantized).keys():
            text += "; its weights act in steps, so their noise is larger, and Gaussian"
        for indices, obstacle in training.obstacles.items():
            if own.issuperset(indices):
                text += f"; not decorrelated, since {obstacle}" if obstacle else "; decorrelated"
        lines.append(f"  {layer.name} ({type(layer).__name__}): {text}")
    return lines


def _whole_model(run: Run) -> _Describe:
    scoring, undecorrelated = run.prepared.scoring, run.prepared.obstacles
    rank = scoring.population and scoring.population.rank
    unbiased = {info.adapter.layer for info in (scoring.unbiased or scoring).layers if info.credit}
    credits = {layer: f"per batch, since {why}" for layer, why in scoring.obstacles.items()}
    for info in filter(lambda info: info.credit, scoring.layers):
        layer = info.adapter.layer
        if info.credit is PatchCredit and undecorrelated[info.adapter.indices]:
            credits[layer] = "per batch"
            continue
        credits[layer] = f"per {info.reach.value}"
        if layer not in unbiased:
            credits[layer] += ", with the batch's statistics held"
    otherwise = "per episode" if run.request.simulates else "per batch"
    if scoring.credits_examples:
        otherwise += f", since {_NO_ADAPTER}"

    def how(layer: keras.Layer, own: set[int]) -> str:
        noise = f"rank-{rank}" if rank and own & scoring.layout.factorable else "full-rank"
        return f"{noise} noise, credited {credits.get(layer, otherwise)}"

    return how


def _in_stages(scoring: Scoring) -> _Describe:
    texts = {}
    for number, stage in enumerate(scoring.stages or (), 1):
        for info in (scoring.layers[place] for place in stage.layers):
            where = "weights" if info.kind.on_weights else "units"
            text = f"stage {number}, {stage.probes} probe(s) per example on its {where}"
            if info.reach is not Reach.ALL:
                text += f", credited per {info.reach.value}"
            texts[info.adapter.layer] = text

    def how(layer: keras.Layer, own: set[int]) -> str:
        why = scoring.obstacles.get(layer, _NO_ADAPTER)
        return texts.get(layer, f"in the whole-variable stage: it cannot be probed, since {why}")

    return how


def _in_blocks(blocks: Blocks) -> _Describe:
    texts: dict[int, str] = {}
    for learner in blocks.learners:
        end = blocks.nearest_end(learner.places[0])
        text = "scored by the model's objective"
        if end in blocks.heads:
            number, units = list(blocks.heads).index(end) + 1, blocks.heads[end].units
            text = f"scored by head {number}, which reads {units} units"
        if learner.adapter is None:
            text += f"; its variables are perturbed whole, since {_NO_ADAPTER}"
        texts |= dict.fromkeys(learner.indices, text)
    return lambda layer, own: texts.get(min(own), "not used, so not perturbed")
