"""Runs candidates on the minibatch of a clean pass.

A candidate has the weights `w + sign * sigma * E`, for a direction E. Both candidates of a mirrored
pair are run in three steps:

1. `compute_responses` computes what the pair shares.
2. `run_each_sign` calls a function once for each sign.
3. That function opens `run_candidate`, which runs the network, and scores the result.
"""

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple, TypeAlias

import keras
from keras import ops

from keras_es.backends import backend
from keras_es.core import Calls, Tensor, Tree
from keras_es.core.compat import Scope
from keras_es.graph.records import LayerRecord, PerturbedCall
from keras_es.objectives.failures import compare_candidates
from keras_es.objectives.scorers import FitnessObjective
from keras_es.rules.base import LayerRule
from keras_es.sampling.candidates import Candidates, Direction, Full, LowRank, Scores
from keras_es.sources.passes.clean import CleanPass
from keras_es.sources.passes.singly import score_singly

# 1.0 or -1.0; or a scalar tensor, where both sides of a pair are vectorised.
Sign: TypeAlias = float | Tensor
# From a layer's inputs to its pre-activation.
_Product: TypeAlias = Callable[[Tensor], Tensor]


class CandidateRun(NamedTuple):
    """One candidate's pass, while its scope is open."""

    scope: Scope  # has the candidate's weights and its `add_loss` terms
    scored: Tree  # its predictions; or its ends' units, where the score is probed


class BatchPass(CleanPass):
    """The `Pass` on a minibatch: a clean pass that can also run the candidates around it."""

    def scores(self, candidates: Candidates) -> Scores:
        """Gives each candidate one score for the whole batch."""
        clean_outcomes = self.outcomes
        result_shape = ()  # of `_score_batch`
        if clean_outcomes is not None:
            result_shape = ops.shape(clean_outcomes.pack())

        def score_direction(direction: Direction) -> Tensor:
            responses = self.compute_responses(candidates, direction)

            def score_side(sign: Sign) -> Tensor:
                with self.run_candidate(candidates, direction, sign, responses, {}) as run:
                    return self._score_batch(run.scored)

            return ops.stack(self.run_each_sign(candidates, score_side))

        if candidates.layout.regenerates:
            results = score_singly(self, candidates, self._score_batch)
        else:
            results = candidates.map(score_direction, result_shape)

        if clean_outcomes is not None:
            packed = ops.reshape(results, (candidates.spec.size, *result_shape))
            return compare_candidates(packed, clean_outcomes)
        scores = ops.ravel(results)
        return Scores(compared=scores, logged=scores, beside_clean=lambda: (scores, self.score))

    def compute_responses(
        self, candidates: Candidates, direction: Direction
    ) -> dict[LayerRecord, Tensor]:
        """Computes how a direction moves the pre-activations of the first trainable layers.

        All candidates feed such a layer the same input x, so its pre-activation is the clean one
        plus or minus `sigma * x E`, and a mirrored pair needs that product only once. Each result
        has the shape of the layer's pre-activation, (examples, ..., units).
        """
        responses = {}
        for record in self.records:
            if record.info.has_fixed_input:
                sigma = candidates.sigmas[record.indices[0]]
                responses[record] = record.response(direction, sigma)
        return responses

    def run_each_sign(self, candidates: Candidates, run: Callable[[Sign], Tree]) -> list[Tree]:
        """Calls `run` for each sign, and returns `[plus, minus]`, or `[plus]` without mirroring.

        Where a pass calls NumPy, the signs are vectorised, so that NumPy gets both at once.
        """
        signs = candidates.spec.signs
        if not (self.problem.calls_host and candidates.width > 1):
            return [run(sign) for sign in signs]
        stacked = backend.vectorized_map(run, ops.array(signs, keras.config.floatx()))
        results = []
        for side in range(len(signs)):
            results.append(keras.tree.map_structure(operator.itemgetter(side), stacked))
        return results

    @contextlib.contextmanager
    def run_candidate(
        self,
        candidates: Candidates,
        direction: Direction,
        sign: Sign,
        responses: Mapping[LayerRecord, Tensor],
        seen: Mapping[LayerRecord, list[PerturbedCall]],
    ) -> Iterator[CandidateRun]:
        """Runs the network with the weights `w + sign * sigma * direction`.

        Score the result inside the `with` block. The candidate's scope is open there, so that
        regularisers see its weights.

        Args:
            direction: The noise E of each trainable variable, in full or as two factors.
            responses: What `compute_responses` has computed for this direction.
            seen: An empty list for each layer to watch. The layer adds its call to that list.
        """
        signed_sigmas = [_apply_sign(sign, sigma) for sigma in candidates.sigmas]
        weights = _move_weights(candidates.weights, signed_sigmas, direction)
        products = self._make_low_rank_products(candidates.weights, signed_sigmas, direction)
        calls = self._replace_calls(sign, products, responses, seen)
        with self.scope(weights) as scope:
            yield CandidateRun(scope, self.rerun_for_scoring(calls))

    def _score_batch(self, predictions: Tree) -> Tensor:
        """A scalar score under a loss; packed `Outcomes` of (4, examples) under a fitness."""
        objective = self.problem.objective
        if isinstance(objective, FitnessObjective):
            return objective.outcomes(self.batch, predictions).pack()
        return objective.total(self.batch, predictions)

    def _make_low_rank_products(
        self, weights: list[Tensor], signed_sigmas: list[Tensor], direction: Direction
    ) -> dict[keras.Layer, _Product]:
        """For each Dense layer with low-rank noise, a product that never forms the noisy kernel."""
        products: dict[keras.Layer, _Product] = {}
        for rule in self.problem.low_rank:
            kernel = rule.indices[0]
            factors = direction[kernel]
            if isinstance(factors, LowRank):
                products[rule.layer] = functools.partial(
                    rule.low_rank_product, weights[kernel], factors, signed_sigmas[kernel]
                )
        return products

    def _replace_calls(
        self,
        sign: Sign,
        products: Mapping[keras.Layer, _Product],
        responses: Mapping[LayerRecord, Tensor],
        seen: Mapping[LayerRecord, list[PerturbedCall]],
    ) -> Calls:
        """The calls that replace some layers' own in a candidate's pass.

        All other layers run as usual, and read the candidate's weights from the scope.
        """
        calls: dict[keras.Layer, Callable[..., Tensor]] = {}
        for rule in self.problem.low_rank:
            if rule.layer in products:
                calls[rule.layer] = functools.partial(_call_by_product, rule, products[rule.layer])
        for record in self.records:
            if record in responses:
                response = ops.cast(responses[record], record.z.dtype)
                pre_activation = _add_signed(record.z, sign, response)
                calls.update(record.make_calls(z=pre_activation, seen=seen.get(record)))
            elif record.has_statistics or record in seen:
                product = products.get(record.info.layer)
                calls.update(record.make_calls(z=product, seen=seen.get(record)))
        return calls


def _move_weights(
    weights: list[Tensor], signed_sigmas: list[Tensor], direction: Direction
) -> dict[int, Tensor | Callable[[], Tensor]]:
    """A candidate's variables by their indices. One with low-rank noise is formed only if read."""
    moved: dict[int, Tensor | Callable[[], Tensor]] = {}
    variables = zip(weights, signed_sigmas, direction, strict=True)
    for index, (weight, signed_sigma, noise) in enumerate(variables):
        if isinstance(noise, Full):
            moved[index] = _add_noise(weight, signed_sigma, noise)
        else:
            moved[index] = functools.partial(_add_noise, weight, signed_sigma, noise)
    return moved


def _add_noise(weight: Tensor, signed_sigma: Tensor, noise: Full | LowRank) -> Tensor:
    return weight + signed_sigma * noise.to_dense()


def _call_by_product(
    rule: LayerRule, product: _Product, /, inputs: Tensor, *_: Tree, **__: Tree
) -> Tensor:
    """Stands in for the `call` of the rule's layer."""
    return rule.activate(product(inputs))


def _apply_sign(sign: Sign, x: Tensor) -> Tensor:
    """`sign * x`, without a multiplication where the sign is a constant."""
    if not isinstance(sign, float):
        return ops.cast(sign, x.dtype) * x
    return x if sign > 0 else -x


def _add_signed(x: Tensor, sign: Sign, change: Tensor) -> Tensor:
    """`x + sign * change`, in one operation where the sign is a constant."""
    if isinstance(sign, float) and sign < 0:
        return x - change
    return x + _apply_sign(sign, change)
