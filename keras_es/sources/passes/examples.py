"""A score for each example, in a clean pass and in the passes near it."""

from collections.abc import Mapping

import keras
import numpy as np
from keras import ops

from keras_es.core import Batch, Calls, Tensor, Tree
from keras_es.graph.records import Reach
from keras_es.objectives.lagrangian import read_multipliers
from keras_es.objectives.linear import LinearObjective
from keras_es.objectives.probes import Outputs, Probed
from keras_es.objectives.scorers import FitnessObjective
from keras_es.sampling.failures import demote
from keras_es.sources.passes.candidates import BatchPass


class ExampleScores:
    """Scores each example, by the objective itself or by its first-order change.

    Where the score is probed, making one runs the probes, at the size `sigma`. An example's score
    is a sum of parts: one for each of its tokens if `by_token`, else one for each of its outputs.

    Attributes:
        clean_pass: The clean pass.
        by_token: Whether some layer's noise at one position changes only some tokens' scores.
        objective: The problem's objective, or a `LinearObjective` where the score is probed.
        batch: The minibatch, with the labels that `objective` takes.
        probed: What the probes have shown, where the score is probed.
        clean_parts: The clean pass's scores, of shape (parts, examples).
        clean_scores: The sum of the clean parts, of shape (examples,).
    """

    def __init__(self, clean: BatchPass, sigma: Tensor) -> None:
        self.clean_pass = clean
        self.by_token = any(record.info.reach is not Reach.ALL for record in clean.records)
        self.objective = clean.problem.objective
        self.batch = clean.batch
        self.probed: Probed | None = None
        probes = clean.problem.probes
        with clean.scope():
            if probes:
                outputs = Outputs(clean.predictions, clean.scored, clean.predict_from, clean.scope)
                outputs = outputs._replace(multipliers=read_multipliers(clean.state))
                self.probed = probes.run(clean.batch, outputs, clean.key, sigma)
                self.objective = LinearObjective()
                self.batch = Batch(clean.batch.x, self.probed.linearization)
            self.clean_parts = self.score_parts(clean.scored)
        self.clean_scores = ops.sum(self.clean_parts, 0)
        if self.objective.calls_host:
            # Fill this cache while the scorer remembers the clean solves, so that the logs reuse
            # them. The candidates' solves would displace them.
            _ = clean.result

    def score_parts(self, predictions: Tree) -> Tensor:
        """Scores one pass, for a result of shape (parts, examples). Call it in that pass's scope.

        Where the score is probed, `predictions` is the list of the ends' units.
        """
        dtype = keras.config.floatx()
        if self.by_token:
            by_token = self.objective.per_token(self.batch, predictions)  # (examples, tokens)
            return ops.transpose(ops.cast(by_token, dtype))
        by_output = self.objective.per_output(self.batch, predictions)
        return ops.stack([ops.cast(scores, dtype) for scores in by_output])

    def rerun_and_score(self, calls: Calls, weights: Mapping[int, Tensor] = {}) -> Tensor:
        """Reruns the network with changes, and returns its scores of shape (parts, examples).

        `calls` replaces some layers' calls, and `weights` the trainable variables at some indices.
        """
        with self.clean_pass.scope(weights):
            return self.score_parts(self.clean_pass.rerun_for_scoring(calls))

    def average_for_logs(self, scores: Tensor) -> Tensor:
        """Averages scores of shape (pairs, 2, examples) to (pairs, 2), for the logs.

        Under a fitness, an example that fails counts as worse than the others.
        """
        if self.probed or not isinstance(self.objective, FitnessObjective):
            return ops.mean(scores, -1)
        succeeded = ops.isfinite(scores)
        means = ops.mean(demote(scores, succeeded, (1, 2)), -1)
        return ops.where(ops.any(succeeded, -1), means, np.nan)
