"""Sums a step's estimate up, layer by layer."""

from collections.abc import Callable, Iterable, Sequence

from keras import ops

from keras_es.core import Key, Tensor
from keras_es.objectives import separable_gradient, sum_joint_penalty
from keras_es.sampling import noise
from keras_es.sampling.candidates import Candidates, Chunk, Direction, Layout, NoiseSpec
from keras_es.sampling.probing import mirrored_differences
from keras_es.sources.passes import BatchPass
from keras_es.strategies.unit_gradients import PROBE_SIGMA

# Where `Layerwise` and `LocalHeads` cannot probe a layer's units, they perturb its weights.
_WEIGHT_PAIRS = 32
_WEIGHT_SIGMA_SHARE = 0.2  # of the strategy's sigma


class GradientSum:
    """A gradient for each trainable weight. It starts as that of the L1 and L2 regularisers."""

    def __init__(self, clean: BatchPass, sigmas: list[Tensor]) -> None:
        variables = clean.problem.pure.weights
        self.totals = []
        for variable, weight, sigma in zip(variables, clean.state.weights, sigmas, strict=True):
            self.totals.append(separable_gradient(variable, weight, sigma))

    def add(self, indices: Iterable[int], gradients: Iterable[Tensor]) -> None:
        for index, gradient in zip(indices, gradients, strict=True):
            self.totals[index] += ops.cast(gradient, self.totals[index].dtype)


class ProbedGradientSum(GradientSum):
    """For a strategy without whole-model candidates. It can also perturb some weights itself."""

    def __init__(
        self, clean: BatchPass, key: Key, sigma: Tensor, spec: NoiseSpec, layout: Layout
    ) -> None:
        self._clean = clean
        self._key = key
        self._spec = spec
        self._candidate_layout = layout
        self._quantized = dict(layout.quantized)
        self._sigmas = []
        sizes = clean.measure_noise_sizes()
        for index, weight in enumerate(clean.state.weights):
            share = _WEIGHT_SIGMA_SHARE
            if index in self._quantized:
                share = self._quantized[index] / PROBE_SIGMA
            self._sigmas.append(ops.cast(sigma, weight.dtype) * share * sizes[index])
        super().__init__(clean, self._sigmas)

    @staticmethod
    def spec(pairs: int | None) -> NoiseSpec:
        """The noise on weights, for so many mirrored pairs or for the usual number."""
        return NoiseSpec(2 * int(pairs or _WEIGHT_PAIRS), True, "rademacher", None)

    def add_by_weight_noise(
        self,
        indices: Sequence[int],
        stream: int,
        score: Callable[[dict[int, Tensor]], Tensor],
        clean_scores: Tensor,
    ) -> Tensor:
        """Adds the mirrored ES estimate for some weights, while all others stay as they are.

        Args:
            indices: Of the weights to perturb.
            stream: Tells this noise from the step's other noise.
            score: From other values for those weights, by index, to scores of (examples,).
            clean_scores: The scores without noise.

        Returns:
            Each candidate's mean score, as (pairs, 2).
        """
        candidates = self._make_candidates(indices, stream)

        def score_pair(direction: Direction) -> Tensor:
            scores = []
            for sign in (1, -1):
                weights = {}
                for position, index in enumerate(indices):
                    step = sign * candidates.sigmas[position] * direction[position].to_dense()
                    weights[index] = candidates.weights[position] + step
                scores.append(score(weights))
            return ops.stack(scores)

        def sum_chunk(chunk: Chunk) -> tuple[Tensor, list[Tensor]]:
            scores = chunk.map(score_pair)  # (pairs, 2, examples)
            differences = ops.mean(mirrored_differences(scores, clean_scores), 1)
            differences = ops.where(chunk.is_live, differences, 0.0)
            sums = [drawn.weighted_sum(differences) for drawn in chunk.directions]
            return ops.mean(scores, -1), sums

        zeros = [ops.zeros_like(weight) for weight in candidates.weights]
        scores, sums = candidates.scan(sum_chunk, zeros)
        gradients = []
        for total, sigma in zip(sums, candidates.sigmas, strict=True):
            gradients.append(-total / (self._spec.directions * sigma))
        self.add(indices, gradients)
        return scores

    def add_penalties(self, stream: int) -> None:
        """Adds the estimate for any terms of the loss that belong to no example."""
        clean = self._clean
        if clean.penalty is None:
            return

        def score(weights: dict[int, Tensor]) -> Tensor:
            with clean.scope(weights) as scope:
                clean.rerun({})
                penalty = sum_joint_penalty(scope, clean.problem.pure.weights)
                return -ops.reshape(penalty, (1,))

        all_indices = range(len(self.totals))
        self.add_by_weight_noise(all_indices, stream, score, -ops.reshape(clean.penalty, (1,)))

    def _make_candidates(self, indices: Sequence[int], stream: int) -> Candidates:
        """Candidates that consist of the weights at these indices alone."""
        weights = [self._clean.state.weights[index] for index in indices]
        sigmas = [self._sigmas[index] for index in indices]
        quantized = []
        for position, index in enumerate(indices):
            if index in self._quantized:
                quantized.append((position, self._quantized[index]))
        layout = self._candidate_layout._replace(quantized=tuple(quantized))
        return Candidates(weights, sigmas, noise.fold_in(self._key, stream), self._spec, layout)
