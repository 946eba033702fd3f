"""Reads the files of earlier releases as if they were of today's format. It never writes one.

Format 1 has two forms: that of 765b2cd, and that of 4fd658f with more entries.
"""

import functools
import re
import warnings
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_es.backends import backend, descent
from keras_es.core import State, Tensor, Tree, compat, trees
from keras_es.core.compat import Scope
from keras_es.core.trees import agrees, named_leaves
from keras_es.graph.network import PureNetwork
from keras_es.saving.exporting import inputs_of, policy_moments
from keras_es.simulation.normalization import first_layers, folded, remembered, with_averages
from keras_es.simulation.policy import Recurrence
from keras_es.step.run import Run

# The parts of a variable's name that format 1 spells otherwise: (after what, then, now).
_SPELLINGS = (
    (r"^", "memory.", "extras."),
    (r"^(extras\.swarm\.(?:walkers|past\.0)\.)", "memory.", "extras."),
    (r"(extras\.)", "spreads.", "strategy.scales."),
)

_ARGUMENTS: dict[str, dict[str, Any]] = {
    "Swarm": {"cloning": "copy"},  # all that walkers did at first
    "NumPy": {"probes": 16, "workers": 1, "timeout": None, "engine": "processes", "address": None},
}

_ROUNDING = 1e-3


def upgrade(
    part: str, old: Mapping[str, Any], network: keras.Model | None = None
) -> dict[str, Any]:
    """One part of a file of format 1, with the entries and the names of today's.

    The parts are a model's "config", "compile_config" and "vars", and a chain's "header". Keras
    hands a model's over one by one. An entry that is None is one that the old file cannot tell.
    """
    if part == "config":
        new = {"alterations": {}, **old}
        return new | {name: _completed(new[name]) for name in ("fitness", "swarm") if name in new}
    if part == "compile_config":
        choices = {"population_size": None, **old["choices"]}
        found = {"open_es": False, "per_example_es": True}.get(str(choices.get("strategy")))
        return {"trainable": None, **old, "choices": choices | {"per_example": found}}
    if part == "header":
        return {"constrained": None, "checksum": None, "normalized": [], **old}
    assert part == "vars" and network is not None
    if "memory_size" in old and old["memory_size"] != sum(
        name.startswith("memory.") for name in old
    ):
        raise ValueError("The file is damaged: it lacks some of keras_es's state. Use a backup.")
    new = {_respelled(name): value for name, value in old.items()}
    if "extras.swarm.rewards" in new:
        new.setdefault("extras.swarm.remainders", np.zeros_like(new["extras.swarm.rewards"]))
        new = _without_frozen_copies(new, PureNetwork(network))
    return new | {"extras_size": np.array(sum(name.startswith("extras.") for name in new))}


def reopen_defaults(config: Mapping[str, Any]) -> dict[str, Any]:
    """Formats 1 and 2 hold a default as its number and a flag. Today it is None."""
    strategy = config.get("strategy")
    if not (isinstance(strategy, dict) and isinstance(strategy.get("config"), dict)):
        return dict(config)
    arguments = dict(strategy["config"])
    sigma_name = "initial_sigma" if "initial_sigma" in arguments else "sigma"
    for flag, name in (("default_sigma", sigma_name), ("default_population", "population_size")):
        if config.get(flag) and name in arguments:
            arguments[name] = None
    return {**config, "strategy": strategy | {"config": arguments}}


class AfterLoading(compat.Saveable):
    """A part of a model that holds nothing. Keras visits it last, which calls `function`."""

    def __init__(self, function: Callable[[], None]) -> None:
        self._function = function

    def load_own_variables(self, store: MutableMapping[str, Any]) -> None:
        self._function()


def fold_statistics(run: Run, optimizer: keras.Optimizer | None) -> None:
    """Format 1 kept the statistics beside the network. Fold them in, if no action changes."""
    if not run.normalizes_in_front:
        return
    held, network = policy_moments(run), run.network
    try:
        of_rows = inputs_of(run, held.mean.shape)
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
    run.extras.load(run.extras.values() | added)


def _respelled(name: str) -> str:
    for before, then, now in _SPELLINGS:
        name = re.sub(before + re.escape(then), lambda match: match[0][: -len(then)] + now, name)  # noqa: B023
    return name


def _completed(config: Any) -> Any:
    """A fitness or a swarm, with the arguments that format 1 may lack."""
    if not (isinstance(config, dict) and isinstance(fields := config.get("value"), dict)):
        return config
    if config.get("kind") == "keras":
        return config
    added = _ARGUMENTS.get(str(config.get("kind")), {})
    values = {name: {"kind": "value", "value": value} for name, value in added.items()}
    return config | {"value": values | {name: _completed(part) for name, part in fields.items()}}


def _without_frozen_copies(arrays: dict[str, Any], pure: PureNetwork) -> dict[str, Any]:
    """In a swarm of 765b2cd, each walker has a copy of the frozen weights among its buffers."""
    frozen = set(map(id, pure.frozen))
    for owner in ("walkers", "past.0", "shown"):
        names = [f"extras.swarm.{owner}.buffers.{index}" for index in range(len(pure.untrained))]
        if all(name in arrays for name in names):
            copies = {
                id(v): arrays.pop(name) for v, name in zip(pure.untrained, names, strict=True)
            }
            arrays |= zip(
                names, (v for key, v in copies.items() if key not in frozen), strict=False
            )
    return arrays


def _warn() -> None:
    warnings.warn(
        "This file of format 1 keeps the statistics of its observations beside the network, and "
        "they could not be folded into it. Act with `model.export_policy()`, which has both.",
        stacklevel=2,
    )
