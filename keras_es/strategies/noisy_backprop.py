"""Backprop and then seeded noise: the one move that takes a derivative."""

import dataclasses
from collections.abc import Iterator, Sequence

import keras
import numpy as np
from keras import ops

from keras_es.backends import backend, descent
from keras_es.core import Batch, Report, State, StepInfo, Tensor, Tree, checks, trees
from keras_es.sampling import noise
from keras_es.sources import Request, Source
from keras_es.strategies.base import NOISE_STREAM, PASS_STREAM, BaseStrategy, Sigma, Walk


@keras.saving.register_keras_serializable("keras_es")
@dataclasses.dataclass(frozen=True, kw_only=True)
class NoisyBackprop(BaseStrategy):
    """A few backprop steps on the minibatch, then `+-sigma * learning_rate` on each weight.

    It descends the compiled loss. To select walkers by another score, use `Swarm(reward=...)`.

    ```python
    strategy = keras_es.strategies.NoisyBackprop(steps=[1, 2, 4])
    model = keras_es.ESModel(network, strategy, swarm=keras_es.Swarm())
    model.compile("sgd", "mse")
    ```

    Args:
        steps: The number of backprop steps; or a list of them, which is dealt out to the walkers
            in turn. Defaults to `1`.
        sigma: The size of the noise, in learning rates: a number, or a Keras
            `LearningRateSchedule` over steps. Defaults to `0.1`.
    """

    steps: int | Sequence[int] = 1
    sigma: Sigma = 0.1

    def __post_init__(self) -> None:
        counts = [checks.integer("steps", n, minimum=1, maximum=10**6) for n in self._counts or [0]]
        object.__setattr__(self, "steps", tuple(counts) if np.ndim(self.steps) else counts[0])
        if self.sigma is None:  # no score tells how it should adapt
            checks.positive("sigma", self.sigma)
        super().__post_init__()

    @property
    def _counts(self) -> list[int]:
        return np.ravel(self.steps).tolist()

    @property
    def _given_sigma(self) -> Sigma | None:
        return self.sigma

    def _conflicts(self, request: Request) -> Iterator[str]:
        if request.scorer is not None:
            yield (
                "`NoisyBackprop` needs the derivative of the compiled loss, so it takes no "
                "`fitness` and no simulator. Pass the score as `Swarm(reward=...)`, or use "
                "`OpenES`."
            )

    def _build(self, source: Source) -> Walk:
        return _NoisyBackprop(self._counts, source)


class _NoisyBackprop(Walk):
    def __init__(self, counts: list[int], source: Source) -> None:
        super().__init__(source)
        self._counts, self._optimizer = counts, source.compiled.optimizer

    def move(self, state: State, batch: Batch, info: StepInfo) -> tuple[State, Report]:
        count = ops.take(
            np.array(self._counts, "int32"), ops.cast(info.walker, "int32") % len(self._counts)
        )
        moved, (metrics, score) = self._descend(state, batch, info, 0)
        if max(self._counts) > 1:
            moved = ops.fori_loop(1, count, lambda i, s: self._descend(s, batch, info, i)[0], moved)
        size = info.sigma * ops.cast(descent.learning_rate(self._optimizer), info.sigma.dtype)
        size = size if info.rate is None else size * info.rate
        weights = noise.added(moved.weights, noise.fold_in(info.key, NOISE_STREAM), size)
        moved = moved._replace(weights=self.source.pure.constrain(weights))
        applied = trees.all_finite([moved.weights, moved.slots])
        report = Report(metrics, ops.zeros((0,)), applied, ops.cast(count, "uint32"), score=score)
        return trees.select(applied, moved, state), report

    def _descend(
        self, state: State, batch: Batch, info: StepInfo, count: Tensor
    ) -> tuple[State, Tree]:
        key = noise.fold_in(noise.fold_in(info.key, PASS_STREAM), count)

        def loss(weights: list[Tensor]) -> tuple[Tensor, Tree]:
            own = self.source.run(state._replace(weights=weights), batch, key)
            clean = own.clean
            return -clean.score, (own.observed(state), (clean.metrics, clean.score))

        gradients, (observed, figures) = backend.gradient(loss, state.weights)
        return descent.descend(
            self._optimizer, self.source.pure.weights, observed, gradients, info.rate
        ), figures
