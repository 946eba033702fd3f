"""Perturbs variables whole, for a strategy that has no finer way to probe them."""

from collections.abc import Callable, Sequence

from keras import ops

from keras_es.core import noise
from keras_es.core.candidates import Candidates, Chunk, Layout, NoiseSpec
from keras_es.core.settings import Default
from keras_es.core.shaping import mirrored_gains
from keras_es.core.types import Key, Tensor, Tree

SIGMA = Default(0.1)  # of the strategies that probe units
_PAIRS = 32
_SHARE = 0.2  # of that sigma, for a variable


def noise_spec(pairs: int | None) -> NoiseSpec:
    return NoiseSpec(2 * int(pairs or _PAIRS), True, "rademacher", None)


class WholeVariables:
    def __init__(
        self,
        weights: list[Tensor],
        sizes: list[Tensor],
        sigma: Tensor,
        key: Key,
        spec: NoiseSpec,
        layout: Layout,
    ) -> None:
        self._weights, self._key, self._spec, self._chunks = weights, key, spec, layout
        self._quantized = quantized = dict(layout.quantized)
        parts = (quantized[i] / SIGMA if i in quantized else _SHARE for i in range(len(weights)))
        self.sigmas = [
            ops.cast(sigma, w.dtype) * part * size
            for w, part, size in zip(weights, parts, sizes, strict=True)
        ]

    def slopes(
        self,
        indices: Sequence[int],
        stream: int,
        score: Callable[[dict[int, Tensor]], Tensor],
        clean: Tensor,
    ) -> tuple[dict[int, Tensor], Tensor]:
        """The slopes of the mean of `score` along these variables, and each candidate's scores."""
        weights, sigmas = ([values[i] for i in indices] for values in (self._weights, self.sigmas))
        sizes = self._quantized
        places = tuple((at, sizes[index]) for at, index in enumerate(indices) if index in sizes)
        key, layout = noise.fold_in(self._key, stream), self._chunks._replace(quantized=places)
        candidates = Candidates(weights, sigmas, key, self._spec, layout)

        def pair(direction: Tree) -> Tensor:
            parts = list(zip(indices, weights, candidates.sigmas, direction, strict=True))
            moved = ({i: w + sign * s * e.formed() for i, w, s, e in parts} for sign in (1, -1))
            return ops.stack([score(values) for values in moved])

        def visit(chunk: Chunk) -> tuple[Tensor, list[Tensor]]:
            scores = chunk.map(pair)
            gains = ops.where(chunk.live, ops.mean(mirrored_gains(scores, clean), 1), 0.0)
            return ops.mean(scores, -1), [e.weighted_sum(gains) for e in chunk.directions]

        scores, sums = candidates.scan(visit, list(map(ops.zeros_like, weights)))
        parts = zip(indices, sums, candidates.sigmas, strict=True)
        slopes = {index: total / (self._spec.directions * s) for index, total, s in parts}
        return slopes, scores[..., None] + ops.zeros_like(clean)
