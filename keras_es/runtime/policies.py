"""What a run knows of its policy's statistics between steps, where no simulator need be open."""

import functools
import warnings
from collections.abc import Callable

import keras
import numpy as np
from keras import ops

from keras_es.assembly import descent
from keras_es.backends import backend
from keras_es.core import trees
from keras_es.core.shortcuts import agrees
from keras_es.core.types import State, Tensor, Tree
from keras_es.evaluators.simulation import inputs
from keras_es.evaluators.simulation.episodes import GymPlayer
from keras_es.evaluators.simulation.folding import Fold, first_layers, folded
from keras_es.evaluators.simulation.messages import Player
from keras_es.evaluators.simulation.normalization import remembered, with_averages
from keras_es.evaluators.simulation.observations import Moments
from keras_es.evaluators.simulation.policy import Compiling
from keras_es.evaluators.simulation.recurrence import Recurrence
from keras_es.evaluators.simulation.runner import Runner
from keras_es.network.passes import Scope
from keras_es.runtime.extras import named_leaves
from keras_es.runtime.run import Run

_ROUNDING = 1e-3


def player(run: Run) -> Player:
    """The run's own, if it has one: a second environment may be one too many."""
    if run.request.scorer is None or run.request.scorer.simulator is None:
        raise ValueError(
            "`export_policy` is for a model whose `fitness` is a `Gym` or a `BlackBox`. If the "
            "model's file could not hold it, set `model.fitness`; on data, use `model.network`."
        )
    if run.training:
        return run.training.source.simulations[0].player
    return Runner(run.network, run.request.scorer.simulator, Compiling(True, False)).player


def moments(run: Run, walker: int | None = None) -> Moments:
    """The elite's, or those of a walker that moves."""
    owner = "" if walker is None else "swarm.walkers.extras."
    held = (np.asarray(run.extras.array(f"{owner}observations.{f}")) for f in Moments._fields)
    return Moments(*(part if walker is None else part[walker] for part in held))


def folds(run: Run, walker: int | None = None) -> list[Fold]:
    """What turns the weights that the run searches among into the network's."""
    if "normalized.is_trained" not in run.extras.variables:
        return []
    own = moments(run, walker)
    layers = first_layers(run.network, _of_rows(run, own.mean.shape), own.mean.shape)
    return [layer.fold(own) for layer in layers]


def upgrade(run: Run, optimizer: keras.Optimizer | None) -> None:
    """Format 1 kept the statistics beside the network. Fold them in, if no action changes."""
    if not run.normalizes_in_front:
        return
    held, network = moments(run), run.network
    try:
        of_rows = _of_rows(run, held.mean.shape)
    except Exception:  # the file must open without its environment; setting `fitness` tries again
        return _warn()
    layers = first_layers(network, of_rows, held.mean.shape)
    fold = functools.partial(folded, [layer._replace(rounding=0.0).fold(held) for layer in layers])
    variables = State(network.trainable_variables, [], optimizer.variables if optimizer else [], {})
    before = backend.read(variables)
    rows = np.random.default_rng(0).standard_normal((8, *held.mean.shape), "float32")

    def outputs(weights: list[Tensor], rows: np.ndarray) -> Tree:
        values = dict(zip(map(id, variables.weights), trees.to_tensors(weights), strict=True))
        with Scope.of(values):
            recurrence = Recurrence(network)
            return recurrence.call(of_rows(ops.array(rows)), recurrence.first_states(len(rows)))[0]

    raw = functools.partial(outputs, fold(before.weights), held.mean + held.deviation * rows)
    if not agrees(raw, outputs(before.weights, rows), _ROUNDING):
        return _warn()
    averages = descent.average_slots(optimizer, variables) if optimizer else {}
    after = with_averages(before, averages, fold)._replace(weights=fold(before.weights))
    keras.tree.map_structure(keras.Variable.assign, variables, after)
    added = named_leaves({"normalized": remembered(layers, before.weights, is_trained=False)})
    run.extras.load({name: v.numpy() for name, v in run.extras.variables.items()} | added)


def _of_rows(run: Run, shape: tuple[int, ...]) -> Callable[[Tensor], Tree]:
    """Only a network with several inputs needs the environment to tell their order."""
    if inputs.has_one_input(run.network):
        return inputs.as_one_input(run.network, shape)
    if run.request.simulates and isinstance(own := player(run), GymPlayer):
        return own.inputs.of_rows
    raise ValueError("This needs the `Gym` that the model was trained in. Set `model.fitness`.")


def _warn() -> None:
    warnings.warn(
        "This file of format 1 keeps the statistics of its observations beside the network, and "
        "they could not be folded into it. Act with `model.export_policy()`, which has both.",
        stacklevel=2,
    )
