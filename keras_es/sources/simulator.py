"""Scores from a simulator. Keras's `fit` and `evaluate` need data, so they get blank rows."""

import abc
import functools
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_es.backends import backend, descent
from keras_es.core import Batch, Clean, Key, State, Tensor, Tree, checks
from keras_es.graph.records import LayerInfo
from keras_es.sampling import noise
from keras_es.sampling.candidates import Layout, NoiseSpec, Pass
from keras_es.simulation.policy import Compiling
from keras_es.simulation.runner import bind_and_compile
from keras_es.simulation.simulation import (
    HostSimulation,
    Simulation,
    draw_episode_seeds,
    make_job,
    make_simulation,
)
from keras_es.simulation.simulator_pass import SimulatorPass
from keras_es.sources import Choices, Compiled, Request, Source, no_metrics, planning, refusals

_DATA_ARGUMENTS = ("x", "y", "sample_weight", "class_weight", "validation_data")
_EPISODES_AT_ONCE = 256
_MOST_ROWS = 10_000_000


class SimulatorSource(Source):
    """Scores the network and its candidates by the episodes that they play."""

    def __init__(
        self, compiled: Compiled, request: Request, choices: Choices, batch: Batch
    ) -> None:
        jit_compile = compiled.jit_compile
        if jit_compile is None and not planning.prefers_xla(compiled.network, request):
            jit_compile = False
        compiling = Compiling(compiled.run_eagerly, jit_compile)
        simulations = []
        for scorer in (request.scorer, request.reward):
            if scorer and scorer.simulator:
                simulations.append(
                    make_simulation(compiled.network, scorer.simulator, scorer.sign, compiling)
                )
        self.simulations = simulations

        super().__init__(compiled, request, choices)
        refusals.check_trainable(self.pure)
        descent.build(compiled.optimizer, self.pure.weights)
        self.choices = Choices(sigma=planning.choose_policy_sigma(self.pure.weights))
        self.normalization = self.simulations[0].make_normalization()
        self._blank_batch = batch

    def run(self, state: State, batch: Batch, key: Key, layers: Sequence[LayerInfo] = ()) -> Pass:
        update_metrics = functools.partial(self.compiled.update_metrics, batch)
        return self._make_pass(self.simulations[0], update_metrics, state, key)

    def reward(self, state: State, batch: Batch, key: Key) -> Clean:
        skip_metrics = functools.partial(no_metrics, batch)
        return self._make_pass(self.simulations[1], skip_metrics, state, key).result

    @abc.abstractmethod
    def play(self, episodes: int, make_key: Callable[[Tensor], Key], draw: Tensor) -> Tensor:
        """The returns of the network as it stands, as (episodes,), under `make_key(draw)`."""

    @abc.abstractmethod
    def _make_pass(
        self,
        simulation: Simulation,
        update_metrics: Callable[[Tensor], list[Tensor]],
        state: State,
        key: Key,
    ) -> Pass: ...

    def _make_layout(self, chunk_size: int) -> Layout:
        weights = self.pure.weights
        matrices = frozenset(i for i, weight in enumerate(weights) if len(weight.shape) == 2)
        return Layout(chunk_size, matrices, bind=bind_and_compile)

    @functools.cached_property
    def behavior(self) -> Tree:
        """What the network does as it stands, if the simulator tells. It costs a rollout."""
        state = backend.read(State(self.pure.weights, self.pure.buffers, [], {}))
        if self.normalization:
            state = self.normalization.with_statistics(state, restore=lambda _, first: first)
        return self.run(state, self._blank_batch, noise.key_of(0)).result.behavior

    def required_behavior(self, reader: str) -> Tensor:
        """The `behavior`, for a `reader` that cannot do without one and is named in the refusal."""
        if not ops.is_tensor(self.behavior):
            raise ValueError(
                f"{reader} has no behaviour to read: the `BlackBox` function returns only a score. "
                "Return `(score, behavior)`, with a vector such as the final position."
            )
        return self.behavior


class HostSource(SimulatorSource):
    """A simulator in Python, whose passes run eagerly."""

    simulations: Sequence[HostSimulation]

    def plan(
        self, spec: NoiseSpec | None, chunk_size: int | None
    ) -> tuple[Layout, list[LayerInfo]]:
        if chunk_size:
            chunk_size = int(chunk_size)
            for simulation in self.simulations:
                # A chunk of one means one environment, whatever the episodes of a candidate.
                episodes = 1 if chunk_size == 1 else simulation.player.episodes
                simulation.at_once = chunk_size * episodes
        else:
            chunk_size = int(self.simulations[0].player.block_size)
        return self._make_layout(chunk_size), []

    def play(self, episodes: int, make_key: Callable[[Tensor], Key], draw: Tensor) -> Tensor:
        seeds = draw_episode_seeds(make_key(draw), episodes)
        state = backend.read(State(self.pure.weights, self.pure.buffers, [], {}))
        returns = self.simulations[0].returns(make_job(self.pure, state), seeds)
        return ops.cast(returns, keras.config.floatx())

    def _make_pass(
        self,
        simulation: Simulation,
        update_metrics: Callable[[Tensor], list[Tensor]],
        state: State,
        key: Key,
    ) -> Pass:
        assert isinstance(simulation, HostSimulation)
        return SimulatorPass(simulation, self.normalization, self.pure, update_metrics, state, key)


def blank_batch(rows: int = 1) -> np.ndarray:
    """Stands for data: a row for each training step, or for each episode of an evaluation."""
    return np.zeros((rows, 1), "float32")


def refuse_data(arguments: dict[str, Any]) -> None:
    """Refuse any data among these arguments of `fit`, `evaluate` or a method for one batch."""
    names = [name for name in _DATA_ARGUMENTS if arguments.get(name) is not None]
    if arguments.get("validation_split"):
        names.append("validation_split")
    if names:
        raise ValueError(
            "A simulator brings its own data. Call `fit(epochs=, steps_per_epoch=, "
            "validation_steps=)` or `evaluate(steps=)`, where the last two count episodes. "
            f"Received: `{names[0]}`"
        )


def fit_arguments(given: dict[str, Any]) -> dict[str, Any]:
    """The arguments for Keras's `fit`, from those that the user has given."""
    refuse_data(given)
    steps = 1
    if given.get("steps_per_epoch") is not None:
        steps = _check_rows("steps_per_epoch", given["steps_per_epoch"])
    arguments = dict(given)
    arguments["x"] = backend.row_by_row(blank_batch(steps))
    arguments.update(batch_size=1, shuffle=False, steps_per_epoch=None)
    if given.get("validation_steps") is not None:
        episodes = _check_rows("validation_steps", given["validation_steps"])
        arguments["validation_data"] = (blank_batch(episodes),)
        arguments.update(validation_batch_size=_EPISODES_AT_ONCE, validation_steps=None)
    return arguments


def evaluate_arguments(given: dict[str, Any]) -> dict[str, Any]:
    """The arguments for Keras's `evaluate`, from those that the user has given."""
    refuse_data(given)
    if given.get("steps") is None:
        raise ValueError(
            "Say how many episodes to play: `evaluate(steps=100)`. Received: steps=None"
        )
    episodes = _check_rows("steps", given["steps"])
    return given | {"x": blank_batch(episodes), "batch_size": _EPISODES_AT_ONCE, "steps": None}


def _check_rows(name: str, count: Any) -> int:
    return checks.integer(name, count, minimum=1, maximum=_MOST_ROWS)
