"""Reads the statistics of a policy's observations from a run's extras, without needing a step."""

from collections.abc import Callable

import numpy as np

from keras_es.core import Tensor, Tree
from keras_es.simulation.normalization import Fold, Moments, find_first_layers
from keras_es.simulation.observations import has_one_input, make_input_adapter
from keras_es.simulation.player import Player
from keras_es.simulation.policy import Compiling
from keras_es.simulation.simulation import make_simulation
from keras_es.step.run import Run


def has_folded_statistics(run: Run) -> bool:
    """Whether the network's first layers hold the statistics of its observations."""
    return "normalized.is_trained" in run.extras.variables


def read_moments(run: Run, walker: int | None = None) -> Moments:
    """The moments of the observations that a walker has seen. None stands for the elite."""
    fields = []
    for field in Moments._fields:
        if walker is None:
            fields.append(np.asarray(run.extras.array(f"observations.{field}")))
        else:
            stack = np.asarray(run.extras.array(f"swarm.walkers.extras.observations.{field}"))
            fields.append(stack[walker])
    return Moments(*fields)


def find_folds(run: Run, walker: int | None = None) -> list[Fold]:
    """What turns the weights that the run searches among into the network's."""
    if not has_folded_statistics(run):
        return []
    moments = read_moments(run, walker)
    shape = moments.mean.shape
    layers = find_first_layers(run.network, find_input_function(run, shape), shape)
    return [layer.fold(moments) for layer in layers]


def find_idle_inputs(run: Run, walker: int | None) -> dict[int, np.ndarray]:
    """The result of `Normalization.idle_inputs` for a walker. It needs the simulator."""
    if not has_folded_statistics(run) or not run.request.simulates:
        return {}
    inputs = find_player(run).inputs
    if inputs is None:
        return {}
    moments = read_moments(run, walker)
    known_variances = inputs.known_variances
    layers = find_first_layers(run.network, inputs.of_rows, inputs.shape)
    return {layer.kernel: layer.idle_channels(moments, known_variances) for layer in layers}


def find_input_function(run: Run, shape: tuple[int, ...]) -> Callable[[Tensor], Tree]:
    """The function from observations, of shape (rows, *shape), to the network's inputs.

    Only a network with several inputs needs the environment to tell their order.
    """
    if has_one_input(run.network):
        return make_input_adapter(run.network, shape)
    if run.request.simulates:
        inputs = find_player(run).inputs
        if inputs is not None:
            return inputs.of_rows
    raise ValueError(
        "This needs the `Gym` or `Rollout` that the model was trained in. Set `model.fitness`."
    )


def find_player(run: Run) -> Player:
    """The step's player if there is one, since a second environment may be one too many."""
    scorer = run.request.scorer
    if scorer is None or scorer.simulator is None:
        raise ValueError(
            "`export_policy` is for a model whose `fitness` is a `Gym`, a `BlackBox` or a "
            "`Rollout`. If the model's file could not hold it, set `model.fitness`; on data, use "
            "`model.network`."
        )
    if run.step:
        return run.step.source.simulations[0].player
    compiling = Compiling(run_eagerly=True, jit_compile=False)
    return make_simulation(run.network, scorer.simulator, scorer.sign, compiling).player
