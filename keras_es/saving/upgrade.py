"""Reads the files of earlier releases as if they were of today's format. It never writes one.

Keras hands a model's file over in three parts, and each goes from its format through every later
one. An entry that is None afterwards is one that the old file cannot tell.

Format 1: of version 0.1.0 at 765b2cd, and with more entries at 4fd658f. A policy's network takes
    normalised observations, and their statistics stand beside it.
Format 2: of version 0.1.0 at 69cb5a3. The statistics are folded into the network. A default sigma
    or population is saved as its number and a flag.
Format 3: of version 0.2.0. Such a default is None. Chains have no format 3.
"""

import dataclasses
import functools
import re
import warnings
from collections.abc import Callable, MutableMapping
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from keras_es.backends import backend, descent
from keras_es.core import State, Tensor, Tree, compat, trees
from keras_es.core.compat import Scope
from keras_es.fitness import Gym
from keras_es.graph.network import PureNetwork
from keras_es.objectives.scorers import resolve
from keras_es.saving.damage import damage_error, require_entries
from keras_es.saving.statistics import (
    find_input_function,
    find_player,
    has_folded_statistics,
    read_moments,
)
from keras_es.simulation.gym_player import GymPlayer
from keras_es.simulation.normalization import (
    change_averages,
    find_first_layers,
    fold_weights,
    normalized_entry,
)
from keras_es.simulation.player import Player
from keras_es.simulation.recurrence import Recurrence
from keras_es.sources import Request
from keras_es.step.run import Run
from keras_es.step.variables import INPUT_STATISTICS

FORMAT_VERSION = 3


def upgrade_config(config: dict[str, Any]) -> dict[str, Any]:
    version = _check_version(config.get("format_version"))
    if version < 2:
        config = _upgrade_config_1_to_2(config)
    if version < 3:
        config = _upgrade_config_2_to_3(config)
    return config


def upgrade_compile_config(config: dict[str, Any]) -> dict[str, Any]:
    if "format_version" not in config:  # format 1 has its version in the other two parts alone
        config = _upgrade_compile_config_1_to_2(config)
    return config


def upgrade_variables(arrays: dict[str, np.ndarray], network: keras.Model) -> dict[str, np.ndarray]:
    """Upgrade a model's own variables. `fold_statistics` follows, once the weights are loaded."""
    version = arrays["format_version"][()] if "format_version" in arrays else None
    if _check_version(version) < 2:
        arrays = _upgrade_variables_1_to_2(arrays, network)
    return arrays


def upgrade_chain_header(header: dict[str, Any]) -> dict[str, Any]:
    if header["format_version"] < 2:
        header = {"constrained": None, "checksum": None, "normalized": [], **header}
    return header


def _check_version(version: Any) -> int:
    if not isinstance(version, int | np.integer) or version < 1:
        raise ValueError(
            "The file has no keras_es format version: it is damaged, or it holds a plain network. "
            "Load a plain network's weights with `model.network.load_weights`."
        )
    if version > FORMAT_VERSION:
        raise ValueError(
            f"The file has format version {version}, but this keras_es reads up to version "
            f"{FORMAT_VERSION}. A newer release wrote it: upgrade keras_es."
        )
    return int(version)


# From format 1 to format 2.

# The arguments that a file may lack, with the values that give the behaviour that it had.
_ADDED_ARGUMENTS: dict[str, dict[str, Any]] = {
    "Swarm": {"cloning": "copy"},
    "NumPy": {"probes": 16, "workers": 1, "timeout": None, "engine": "processes", "address": None},
}

# A pattern in a variable's name, and its replacement. They apply in this order.
_RENAMINGS = (
    (r"^memory\.", "extras."),
    (r"^(extras\.swarm\.(?:walkers|past\.0)\.)memory\.", r"\1extras."),
    (r"extras\.spreads\.", "extras.strategy.scales."),
)


def _upgrade_config_1_to_2(config: dict[str, Any]) -> dict[str, Any]:
    config = {"alterations": {}, "default_sigma": False, "default_population": False, **config}
    for name in ("fitness", "swarm"):
        if name in config:
            config[name] = _add_missing_arguments(config[name])
    return config


def _add_missing_arguments(config: Any) -> Any:
    """The config of a fitness or a swarm, with the `_ADDED_ARGUMENTS` at any depth."""
    has_fields = isinstance(config, dict) and isinstance(config.get("value"), dict)
    if not has_fields or config.get("kind") == "keras":
        return config
    fields = {}
    for name, value in _ADDED_ARGUMENTS.get(str(config.get("kind")), {}).items():
        fields[name] = {"kind": "value", "value": value}
    for name, field_config in config["value"].items():
        fields[name] = _add_missing_arguments(field_config)
    return {**config, "value": fields}


def _upgrade_compile_config_1_to_2(config: dict[str, Any]) -> dict[str, Any]:
    choices = {"population_size": None, **config["choices"]}
    chosen_strategy = str(choices.get("strategy"))
    choices["per_example"] = {"open_es": False, "per_example_es": True}.get(chosen_strategy)
    return {"trainable": None, **config, "choices": choices}


def _upgrade_variables_1_to_2(
    arrays: dict[str, np.ndarray], network: keras.Model
) -> dict[str, np.ndarray]:
    memory_size = sum(name.startswith("memory.") for name in arrays)
    if "memory_size" in arrays and arrays["memory_size"] != memory_size:
        raise damage_error("it lacks some of keras_es's state")
    arrays = {_rename_variable(name): value for name, value in arrays.items()}
    if "extras.swarm.rewards" in arrays:
        arrays.setdefault("extras.swarm.remainders", np.zeros_like(arrays["extras.swarm.rewards"]))
        _remove_frozen_copies(arrays, PureNetwork(network))
    arrays["extras_size"] = np.array(sum(name.startswith("extras.") for name in arrays))
    return arrays


def _rename_variable(name: str) -> str:
    for pattern, replacement in _RENAMINGS:
        name = re.sub(pattern, replacement, name)
    return name


def _remove_frozen_copies(arrays: dict[str, np.ndarray], pure: PureNetwork) -> None:
    """In a swarm of 765b2cd, each walker has a copy of the frozen weights among its buffers."""
    frozen_ids = {id(variable) for variable in pure.frozen}
    for owner in ("walkers", "past.0", "shown"):
        names = [f"extras.swarm.{owner}.buffers.{index}" for index in range(len(pure.untrained))]
        if not all(name in arrays for name in names):
            continue
        buffers = []
        for variable, name in zip(pure.untrained, names, strict=True):
            value = arrays.pop(name)
            if id(variable) not in frozen_ids:
                buffers.append(value)
        for name, value in zip(names, buffers, strict=False):  # numbered anew, without gaps
            arrays[name] = value


# From format 2 to format 3.


def _upgrade_config_2_to_3(config: dict[str, Any]) -> dict[str, Any]:
    """Put None in place of each of the strategy's numbers that a flag marks as a default."""
    require_entries(config, ["strategy", "default_sigma", "default_population"], "config")
    strategy = config["strategy"]
    if not (isinstance(strategy, dict) and isinstance(strategy.get("config"), dict)):
        return config  # "auto"
    arguments = dict(strategy["config"])
    sigma_name = "initial_sigma" if "initial_sigma" in arguments else "sigma"
    if config["default_sigma"] and sigma_name in arguments:
        arguments[sigma_name] = None
    if config["default_population"] and "population_size" in arguments:
        arguments["population_size"] = None
    return {**config, "strategy": {**strategy, "config": arguments}}


# The policies of format 1, whose networks take normalised observations.
#
# Loading folds the statistics into the network, if that changes no action. It would, for instance,
# in a first layer without a bias. Such a network stays as it is, and so may a file of any later
# format hold one. It trains and is exported behind a plain `Normalization` layer, like any network
# that starts with one. Its statistics stay fixed from its next step on, as `INPUT_STATISTICS`.

_FOLDING_TOLERANCE = 1e-3  # of the outputs' norm
_TRIAL_OBSERVATIONS = 8


class AfterLoading(compat.Saveable):
    """A part of a model that holds nothing. Keras visits it last, which calls `function`."""

    def __init__(self, function: Callable[[], None]) -> None:
        self._function = function

    def load_own_variables(self, store: MutableMapping[str, Any]) -> None:
        self._function()


def fold_statistics(run: Run, optimizer: keras.Optimizer | None) -> None:
    """Fold any statistics that stand beside the network into it, or else warn."""
    if not _normalizes_in_front(run):
        return
    is_fixed = INPUT_STATISTICS in run.extras.variables
    if is_fixed or not _try_folding(run, optimizer):
        warnings.warn(
            "This file of format 1 keeps the statistics of its observations beside the network, "
            "and they could not be folded into it. Act with `model.export_policy()`, which has "
            "both.",
            stacklevel=2,
        )


def check_network_acts_alone(run: Run) -> None:
    """Refuse to write a chain for a network that needs statistics in front of it."""
    if _normalizes_in_front(run):
        raise ValueError(
            "A chain rebuilds the network alone, and this one, from a file of format 1, cannot "
            "hold the statistics of its observations. Save `model.export_policy()` instead."
        )


class TrainingSetup(NamedTuple):
    """What a step is built on."""

    network: keras.Model  # it has the very variables of the run's network
    request: Request


def set_up_training(run: Run) -> TrainingSetup:
    """The run's own network and request, unless statistics stand in front of that network."""
    unchanged = TrainingSetup(run.network, run.request)
    if not _normalizes_in_front(run):
        return unchanged
    _fix_statistics(run)
    scorer = run.request.scorer
    if scorer is None or not isinstance(scorer.simulator, Gym) or not scorer.simulator.normalize:
        run.extras.drop(INPUT_STATISTICS)
        warnings.warn(
            "The loaded file's statistics of the observations are dropped, since this model's "
            "fitness is not a `Gym` that normalises them. The network gets its inputs as they are.",
            stacklevel=2,
        )
        return unchanged
    network = prepend_statistics(run, run.network, find_player(run))
    gym = dataclasses.replace(scorer.simulator, normalize=False)  # the new first layer does that
    return TrainingSetup(network, run.request._replace(scorer=resolve(gym, scorer.sign)))


def prepend_statistics(run: Run, network: keras.Model, player: Player) -> keras.Model:
    """A model that normalises raw observations and calls `network`, which is the run's or a copy.

    It has the inputs that the network has. Where no statistics stand in front, it is `network`.
    """
    if not _normalizes_in_front(run) or not isinstance(player, GymPlayer):
        return network
    # For each of the network's inputs, an array (2, *input shape): the mean, then the deviation.
    statistics = player.inputs.of_rows(ops.convert_to_tensor(_read_statistics(run)))
    statistics = trees.to_numpy(statistics)
    states = keras.tree.flatten([layer.states for layer in Recurrence(network).layers])
    batch_size = states[0].shape[0] if states else None
    dtype = player.inputs.dtype  # as in training, whatever the global dtype policy

    raw_inputs = []
    normalized_inputs = []
    for path, (mean, deviation) in keras.tree.flatten_with_path(statistics):
        # Keras wants the inputs of a dict named after their keys, and allows no slash in a name.
        name = "_".join(str(key).replace("/", "_") for key in path) if path else None
        raw = keras.Input(mean.shape, batch_size, dtype, name=name)
        axes = tuple(range(1, mean.ndim + 1)) if mean.ndim else None
        layer = keras.layers.Normalization(axes, mean=mean, variance=deviation**2, dtype=dtype)
        raw_inputs.append(raw)
        normalized_inputs.append(layer(raw))
    outputs = network(keras.tree.pack_sequence_as(statistics, normalized_inputs))
    return keras.Model(keras.tree.pack_sequence_as(statistics, raw_inputs), outputs)


def _normalizes_in_front(run: Run) -> bool:
    """Whether the network takes normalised observations, by fixed statistics or the file's."""
    if INPUT_STATISTICS in run.extras.variables:
        return True
    return "observations.size" in run.extras.variables and not has_folded_statistics(run)


def _read_statistics(run: Run) -> np.ndarray:
    """The mean and the standard deviation that stand in front, as (2, *observation shape)."""
    fixed = run.extras.array(INPUT_STATISTICS)
    if fixed is not None:
        return fixed
    moments = read_moments(run)
    return np.stack([moments.mean, moments.deviation])


def _fix_statistics(run: Run) -> None:
    """Replace the running moments by `INPUT_STATISTICS`. All walkers get those of the elite."""
    if INPUT_STATISTICS in run.extras.variables:
        return
    extras = {INPUT_STATISTICS: _read_statistics(run)}
    for name, value in run.extras.values().items():
        if "observations" not in name.split("."):
            extras[name] = value
    run.extras.load(extras)


def _try_folding(run: Run, optimizer: keras.Optimizer | None) -> bool:
    """Fold the statistics into the network, if no action changes. Returns whether it did."""
    network = run.network
    moments = read_moments(run)
    shape = moments.mean.shape
    try:
        input_gradient = find_input_function(run, shape)
    except Exception:  # the file must open without its environment; setting `fitness` tries again
        return False
    layers = find_first_layers(network, input_gradient, shape)
    exact_folds = [layer._replace(rounding=0.0).fold(moments) for layer in layers]
    fold = functools.partial(fold_weights, exact_folds)

    slots = optimizer.variables if optimizer else []
    variables = State(network.trainable_variables, [], slots, {})
    before = backend.read(variables)
    folded_weights = fold(before.weights)

    normalized = np.random.default_rng(0).standard_normal((_TRIAL_OBSERVATIONS, *shape), "float32")
    raw = moments.mean + moments.deviation * normalized
    predict = functools.partial(_predict, network, input_gradient)
    outputs = predict(before.weights, normalized)
    if not trees.agrees(lambda: predict(folded_weights, raw), outputs, _FOLDING_TOLERANCE):
        return False

    averages = descent.find_average_slots(optimizer, variables) if optimizer else {}
    after = change_averages(before, averages, fold)._replace(weights=folded_weights)
    keras.tree.map_structure(keras.Variable.assign, variables, after)
    entry = normalized_entry(layers, before.weights, is_trained=False)
    run.extras.load(run.extras.values() | trees.named_leaves({"normalized": entry}))
    return True


def _predict(
    network: keras.Model,
    input_gradient: Callable[[Tensor], Tree],
    weights: list[Tensor],
    observations: np.ndarray,
) -> Tree:
    """The network's outputs at the start of an episode, under these trainable weights."""
    ids = [id(variable) for variable in network.trainable_variables]
    with Scope.of(dict(zip(ids, trees.to_tensors(weights), strict=True))):
        recurrence = Recurrence(network)
        inputs = input_gradient(ops.array(observations))
        outputs, _ = recurrence.call(inputs, recurrence.first_states(len(observations)))
    return outputs
