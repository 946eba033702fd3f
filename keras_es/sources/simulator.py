"""Scores from a simulator. Keras's `fit` and `evaluate` need data, so they get blank rows."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from keras import ops

from keras_es.backends import backend, descent
from keras_es.core import Batch, Clean, Key, State, Tensor, Tree, checks
from keras_es.graph.records import LayerInfo
from keras_es.sampling import noise
from keras_es.sampling.candidates import Layout, NoiseSpec, Pass
from keras_es.simulation.players import compiled_with
from keras_es.simulation.policy import Compiling
from keras_es.simulation.simulation import Simulation, SimulatorPass
from keras_es.sources import Choices, Compiled, Request, Source, planning, refusals

_DATA = ("x", "y", "sample_weight", "class_weight", "validation_data")
_EPISODES_AT_ONCE = 256
_MOST_ROWS = 10_000_000


class SimulatorSource(Source):
    def __init__(
        self, compiled: Compiled, request: Request, choices: Choices, batch: Batch
    ) -> None:
        jit_compile = compiled.jit_compile
        if jit_compile is None and not planning.prefers_xla(compiled.network, request):
            jit_compile = False
        compiling = Compiling(compiled.run_eagerly, jit_compile)
        self.simulations = [
            Simulation(compiled.network, scorer.simulator, scorer.sign, compiling)
            for scorer in (request.scorer, request.reward)
            if scorer and scorer.simulator
        ]
        super().__init__(compiled, request, choices)
        refusals.check_trainable(self.pure)
        descent.build(compiled.optimizer, self.pure.weights)
        self.choices, self._batch = Choices(sigma=planning.policy_sigma(self.pure.weights)), batch
        self.normalization = self.simulations[0].normalization(choices.normalizes_in_front)

    def run(self, state: State, batch: Batch, key: Key, layers: Sequence[LayerInfo] = ()) -> Pass:
        count = functools.partial(self.compiled.update_metrics, batch)
        return SimulatorPass(self.simulations[0], self.normalization, self.pure, count, state, key)

    def reward(self, state: State, batch: Batch, key: Key) -> Clean:
        simulation = self.simulations[1]
        return SimulatorPass(
            simulation, self.normalization, self.pure, lambda _: [], state, key
        ).clean

    def plan(
        self, spec: NoiseSpec | None, chunk_size: int | None
    ) -> tuple[Layout, list[LayerInfo]]:
        for simulation in self.simulations if chunk_size else ():
            episodes = simulation.player.episodes if chunk_size != 1 else 1
            simulation.at_once = int(chunk_size or 1) * episodes
        matrices = frozenset(
            i for i, weight in enumerate(self.pure.weights) if len(weight.shape) == 2
        )
        size = int(chunk_size or self.simulations[0].player.block_size)
        return Layout(size, matrices, bind=compiled_with), []

    @functools.cached_property
    def behavior(self) -> Tree:
        """What the network does now, if the simulator tells. It costs a rollout."""
        state = backend.read(State(self.pure.weights, self.pure.buffers, [], {}))
        if self.normalization:
            state = self.normalization.with_statistics(state, lambda _, first: first)
        return self.run(state, self._batch, noise.key_of(0)).clean.behavior

    def required_behavior(self, reader: str) -> Tensor:
        if not ops.is_tensor(self.behavior):
            raise ValueError(
                f"{reader} has no behaviour to read: the `BlackBox` function returns only a score. "
                "Return `(score, behavior)`, with a vector such as the final position."
            )
        return self.behavior


def blank_batch(rows: int = 1) -> np.ndarray:
    return np.zeros((rows, 1), "float32")


def refuse_data(given: dict[str, Any]) -> None:
    names = [name for name in _DATA if given.get(name) is not None]
    if names or given.get("validation_split"):
        raise ValueError(
            "A simulator brings its own data. Call `fit(epochs=, steps_per_epoch=, "
            "validation_steps=)` or `evaluate(steps=)`, where the last two count episodes. "
            f"Received: `{(names or ['validation_split'])[0]}`"
        )


def fit_arguments(given: dict[str, Any]) -> dict[str, Any]:
    refuse_data(given)
    steps, episodes = given.get("steps_per_epoch"), given.get("validation_steps")
    steps = 1 if steps is None else _rows("steps_per_epoch", steps)
    x = backend.row_by_row(blank_batch(steps))
    ours = {"x": x, "batch_size": 1, "shuffle": False, "steps_per_epoch": None}
    if episodes is not None:
        ours |= {
            "validation_data": (blank_batch(_rows("validation_steps", episodes)),),
            "validation_steps": None,
            "validation_batch_size": _EPISODES_AT_ONCE,
        }
    return given | ours


def evaluate_arguments(given: dict[str, Any]) -> dict[str, Any]:
    refuse_data(given)
    if given.get("steps") is None:
        raise ValueError(
            "Say how many episodes to play: `evaluate(steps=100)`. Received: steps=None"
        )
    episodes = _rows("steps", given["steps"])
    return given | {"x": blank_batch(episodes), "batch_size": _EPISODES_AT_ONCE, "steps": None}


def _rows(name: str, count: Any) -> int:
    return checks.integer(name, count, minimum=1, maximum=_MOST_ROWS)
