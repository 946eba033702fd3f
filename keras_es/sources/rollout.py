"""Scores from a `fitness.Rollout`, whose episodes are part of the compiled step."""

import functools
import math
from collections.abc import Callable

import numpy as np
from keras import ops

from keras_es.backends import backend
from keras_es.core import Batch, Key, Logs, State, Tensor, Tree, trees
from keras_es.graph.records import LayerInfo
from keras_es.sampling import noise
from keras_es.sampling.candidates import Layout, NoiseSpec, Pass
from keras_es.simulation.rollout.player import RolloutPlayer, Wanted
from keras_es.simulation.rollout.rollout_pass import RolloutPass, play_stacks
from keras_es.simulation.simulation import Simulation
from keras_es.sources import Choices, Compiled, Request, planning
from keras_es.sources.simulator import SimulatorSource

_CHUNK_NUMBERS = 2**24  # in the weights and the episodes of the candidates that play at once


class RolloutSource(SimulatorSource):
    """A simulator whose passes are tensors throughout."""

    def __init__(
        self, compiled: Compiled, request: Request, choices: Choices, batch: Batch
    ) -> None:
        super().__init__(compiled, request, choices, batch)
        self._player = _get_player(self.simulations[0])
        measures_observations = False
        if self.normalization:
            self.normalization.is_traced = True
            measures_observations = bool(np.isnan(self._player.inputs.known_variances).any())
        self._wanted = Wanted(bool(request.novelty or request.swarm), measures_observations)
        self._compiled_plays: dict[int, Callable[..., Tensor]] = {}  # by the number of episodes

        jit_compile = planning.settle_xla(compiled, request, choices)
        if jit_compile is None:
            jit_compile = all(self._can_use_xla(simulation) for simulation in self.simulations)
        self.choices = self.choices._replace(jit_compile=jit_compile)

    def plan(
        self, spec: NoiseSpec | None, chunk_size: int | None
    ) -> tuple[Layout, list[LayerInfo]]:
        if not chunk_size:
            weight_count = sum(math.prod(weight.shape) for weight in self.pure.weights)
            numbers = weight_count + self._player.episodes * self._player.episode_size
            chunk_size = max(min(_CHUNK_NUMBERS // numbers, spec.size if spec else 1), 1)
        devices = self.compiled.devices(bool(self.choices.jit_compile))
        return self._make_layout(int(chunk_size))._replace(devices=devices), []

    @functools.cached_property
    def behavior(self) -> Tree:
        """Zeros in the shape of a behaviour, which is known without playing."""
        return ops.zeros((self._player.behavior_length,))

    def count(self, clean: Pass) -> Logs:
        if self.request.swarm:  # which hands on the logs of only one of its walkers
            return {}
        assert isinstance(clean, RolloutPass)
        return {"environment_steps": clean.steps}

    def play(self, episodes: int, make_key: Callable[[Tensor], Key], draw: Tensor) -> Tensor:
        def play_draw(draw: Tensor) -> Tensor:
            return self._play_network(self._player, episodes, make_key(draw))

        if episodes not in self._compiled_plays:
            self._compiled_plays[episodes] = self.compiled.compile_function(play_draw)
        return self._compiled_plays[episodes](draw)

    def _make_pass(
        self,
        simulation: Simulation,
        update_metrics: Callable[[Tensor], list[Tensor]],
        state: State,
        key: Key,
    ) -> Pass:
        wanted = self._wanted if simulation is self.simulations[0] else Wanted()
        return RolloutPass(
            _get_player(simulation),
            simulation.sign,
            wanted,
            self.normalization,
            self.pure,
            update_metrics,
            state,
            key,
        )

    def _play_network(self, player: RolloutPlayer, episodes: int, key: Key) -> Tensor:
        """The returns of the network as it stands, of shape (episodes,)."""
        weights, buffers = backend.read((self.pure.weights, self.pure.buffers))
        state = State(trees.repeat(weights, 1), buffers, [], {})
        return play_stacks(player, self.pure, state, key, episodes, Wanted()).returns[0]

    def _can_use_xla(self, simulation: Simulation) -> bool:
        player = _get_player(simulation)
        play = functools.partial(self._play_network, player, player.episodes)
        return backend.can_use_xla(play, noise.key_of(0))


def _get_player(simulation: Simulation) -> RolloutPlayer:
    assert isinstance(simulation.player, RolloutPlayer)
    return simulation.player
