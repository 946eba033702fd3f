"""Scores from a simulator."""

import functools
from typing import NoReturn

from keras_es.assembly import descent, planning, refusals
from keras_es.assembly.request import Choices, Compiled, Request
from keras_es.assembly.source import Scoring, Source, no_metrics
from keras_es.core.candidates import Layout, NoiseSpec
from keras_es.core.protocols import CandidateEvaluator, Evaluator, MakeEvaluator
from keras_es.evaluators.simulation.evaluator import SimulatorEvaluator
from keras_es.evaluators.simulation.policy import Compiling
from keras_es.evaluators.simulation.runner import compiled as bind
from keras_es.evaluators.simulation.simulation import Simulation
from keras_es.network.passes import PureNetwork
from keras_es.objectives.scorer import Scorer


class SimulatorSource(Source):
    def __init__(self, compiled: Compiled, request: Request, choices: Choices) -> None:
        jit_compile = compiled.jit_compile
        if jit_compile is None and not planning.prefers_xla(compiled.network, request):
            jit_compile = False
        compiling = Compiling(compiled.run_eagerly, jit_compile)
        self.simulations = [
            Simulation(compiled.network, scorer.simulator, scorer.sign, compiling)
            for scorer in (request.scorer, request.reward)
            if scorer and scorer.simulator
        ]
        self.pure = pure = PureNetwork(compiled.network)
        refusals.check_trainable(pure)
        descent.build(compiled.optimizer, pure.weights)
        self.choices = Choices(
            sigma=planning.policy_sigma(pure.weights), first_rules=choices.first_rules
        )
        self.simulations[0].normalize(choices.normalizes_in_front)
        self.normalization = self.simulations[0].normalization
        matrices = frozenset(i for i, weight in enumerate(pure.weights) if len(weight.shape) == 2)
        self._block_layout = Layout(self.simulations[0].player.block_size, matrices, bind=bind)
        self._update_metrics = compiled.update_metrics
        self.make_plain = self._maker(self._block_layout)
        for simulation in self.simulations[1:]:
            judge = functools.partial(
                SimulatorEvaluator,
                simulation,
                self.normalization,
                pure,
                self._block_layout,
                no_metrics,
            )
            self.make_judge = judge

    def clean_scores(self) -> Scoring[Evaluator]:
        return Scoring(self.make_plain, self._block_layout)

    def batch_scores(self, spec: NoiseSpec, chunk_size: int | None) -> Scoring[CandidateEvaluator]:
        for simulation in self.simulations if chunk_size else ():
            episodes = simulation.player.episodes if chunk_size != 1 else 1
            simulation.at_once = int(chunk_size or 1) * episodes
        layout = self._block_layout._replace(
            chunk_size=int(chunk_size or self._block_layout.chunk_size)
        )
        return Scoring(self._maker(layout), layout, spec)

    def example_scores(self, *args: object, **kwargs: object) -> NoReturn:
        raise ValueError(f"The strategy {refusals.NO_EXAMPLES}")

    probe_scores = head_scores = example_scores

    def finish(self) -> None:
        """It keeps nothing for the assembly."""

    def check_fitness(self, scorer: Scorer | None) -> None:
        """Nothing is known of data."""

    def _maker(self, layout: Layout) -> MakeEvaluator[CandidateEvaluator]:
        parts = self.simulations[0], self.normalization, self.pure, layout, self._update_metrics
        return functools.partial(SimulatorEvaluator, *parts)
