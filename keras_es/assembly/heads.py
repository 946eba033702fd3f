"""Settles on the first batch whether heads can score a network, and how."""

import functools
from typing import NoReturn

import numpy as np
from keras import ops

from keras_es.backends import backend
from keras_es.core.candidates import Layout
from keras_es.core.compat import model_supports_jit
from keras_es.core.types import Batch, Tensor, Tree
from keras_es.evaluators.clean import Problem
from keras_es.evaluators.heads import HeadPlan, examples
from keras_es.network import passages
from keras_es.network.analysis import Analysis
from keras_es.network.block_finder import Finder, NoBlocks
from keras_es.network.heads import Head
from keras_es.network.passes import Scope
from keras_es.objectives.check import ObjectiveCheck
from keras_es.objectives.objective import NotPerExample, Objective


class Planner:
    def __init__(self, problem: Problem, batch: Batch, analysis: Analysis) -> None:
        finder = Finder(problem.pure, batch.x, analysis.tracer, analysis.adapters)
        try:
            self.blocks = finder.find()
        except NoBlocks as reason:
            _refuse(f"cannot cut the network into blocks, since {reason}")
        self._problem, self._batch, self._calls = problem, batch, finder.calls
        shape = self.blocks.logits.within(self._calls).shape
        self._logits = np.random.default_rng(0).standard_normal(shape, "float32")
        self._logits = self._logits.reshape(int(batch.size), -1)

    @property
    def whole(self) -> list[int]:
        """The weights that are perturbed whole."""
        return [i for one in self.blocks.learners if one.adapter is None for i in one.indices]

    @property
    def first_heads(self) -> Tree:
        grids, logits = self.blocks.heads.values(), self._logits.shape[1]
        return {"blocks": [Head.first(g.units, logits) for g in grids], "steps": ops.zeros(())}

    def plan(self, layout: Layout, may_fuse: bool, run_eagerly: bool) -> HeadPlan:
        def two_probes(batch: Batch) -> Tensor:
            stack = ops.stack([self._logits] * 2)
            return ops.vectorized_map(functools.partial(self._scores, batch), stack)

        width = passages.step_width(
            lambda logits: ops.convert_to_numpy(self._scores(self._batch, logits)), self._logits
        )
        vectorized = not run_eagerly and backend.can_vectorize(two_probes, self._batch)
        size, fused = self._logits.shape[1], may_fuse and self._can_fuse()
        return HeadPlan(self._problem, layout, self.blocks, size, width, vectorized, fused)

    def _scores(self, batch: Batch, logits: Tensor) -> Tensor:
        with Scope():
            return examples(self._problem, self.blocks, self._calls, batch, logits)

    def _can_fuse(self) -> bool:
        """Only what probes rerun must suit XLA, and not, say, a layer that augments the images."""
        links = [link for link in self.blocks.links if not self._calls[link.end.call].seeds]

        def probe(changing: Tree) -> Tree:
            batch, logits, sigma = changing
            with Scope():
                return self._scores(batch, logits), [
                    link.passage.response(self._calls[link.end.call], sigma)
                    for link in links
                    if isinstance(link.passage, passages.Elementwise)
                ]

        arguments = self._batch._replace(x=None), ops.array(self._logits), ops.ones(())
        # No layer supports it after `enable_op_determinism`.
        is_allowed = model_supports_jit(self.blocks.learners[-1].layer)
        return is_allowed and backend.can_use_xla(probe, arguments)


def check_objective(check: ObjectiveCheck, objective: Objective) -> None:
    try:
        check.check_per_example(objective)
    except NotPerExample as reason:
        _refuse(f"needs a score for each example, and cannot find one, since {reason}")


def _refuse(cause: str) -> NoReturn:
    raise ValueError(
        f"`LocalHeads` {cause}. Use `Layerwise`, which needs no heads: wrap the network in a new "
        "`ESModel` with `strategy='layerwise'`."
    ) from None
