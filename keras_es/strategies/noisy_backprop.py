"""Backprop and then seeded noise: the one move that takes a derivative."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import keras
import numpy as np
from keras import ops

from keras_es.backends import backend, descent
from keras_es.core import Batch, Report, State, StepInfo, Tensor, checks, trees
from keras_es.sampling import noise
from keras_es.sources import Request, Source
from keras_es.strategies.base import NOISE_STREAM, PASS_STREAM, BaseStrategy, Sigma, Walk

_MAX_STEPS = 10**6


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
        counts = self._step_counts
        if not counts:  # an empty list is refused as 0 is
            counts = [0]
        counts = [checks.integer("steps", count, minimum=1, maximum=_MAX_STEPS) for count in counts]
        steps = tuple(counts) if np.ndim(self.steps) else counts[0]
        object.__setattr__(self, "steps", steps)  # the dataclass is frozen
        if self.sigma is None:  # it is refused, since no score tells how sigma should adapt
            checks.positive("sigma", self.sigma)
        super().__post_init__()

    @property
    def _step_counts(self) -> list[int]:
        return np.ravel(self.steps).tolist()

    def _conflicts(self, request: Request) -> Iterator[str]:
        if request.scorer is not None:
            yield (
                "`NoisyBackprop` needs the derivative of the compiled loss, so it takes no "
                "`fitness` and no simulator. Pass the score as `Swarm(reward=...)`, or use "
                "`OpenES`."
            )

    def _build(self, source: Source) -> Walk:
        return _NoisyBackprop(self._step_counts, source)


class _Outcome(NamedTuple):
    """A state after one pass or one backprop step, with what that pass has measured."""

    state: State
    metrics: list[Tensor]
    score: Tensor


class _NoisyBackprop(Walk):
    """`NoisyBackprop`, built for one network."""

    def __init__(self, step_counts: list[int], source: Source) -> None:
        super().__init__(source)
        self._step_counts = step_counts
        self._optimizer = source.compiled.optimizer

    def move(self, state: State, batch: Batch, info: StepInfo) -> tuple[State, Report]:
        turn = ops.cast(info.walker, "int32") % len(self._step_counts)
        step_count = ops.take(np.array(self._step_counts, "int32"), turn)

        def take_further_step(index: Tensor, current: State) -> State:
            return self._take_backprop_step(current, batch, info, index).state

        first = self._take_backprop_step(state, batch, info, 0)  # the logs are of this step
        moved = first.state
        if max(self._step_counts) > 1:
            moved = ops.fori_loop(1, step_count, take_further_step, moved)
        moved = moved._replace(weights=self._add_noise(moved.weights, info))

        applied = trees.all_finite([moved.weights, moved.slots])
        report = Report(
            metrics=first.metrics,
            scores=ops.zeros((0,)),
            applied=applied,
            passes=ops.cast(step_count, "uint32"),
            score=first.score,
        )
        return trees.select(applied, moved, state), report

    def _take_backprop_step(
        self, state: State, batch: Batch, info: StepInfo, index: Tensor
    ) -> _Outcome:
        key = noise.fold_in(noise.fold_in(info.key, PASS_STREAM), index)

        def compute_loss(weights: list[Tensor]) -> tuple[Tensor, _Outcome]:
            forward = self.source.run(state._replace(weights=weights), batch, key)
            clean = forward.result
            return -clean.score, _Outcome(forward.observed(state), clean.metrics, clean.score)

        gradients, outcome = backend.gradient(compute_loss, state.weights)
        variables = self.source.pure.weights
        moved = descent.descend(
            self._optimizer, variables, outcome.state, gradients, info.rate_factor
        )
        return outcome._replace(state=moved)

    def _add_noise(self, weights: list[Tensor], info: StepInfo) -> list[Tensor]:
        """Moves each weight by `+-sigma * learning_rate`, and applies the constraints."""
        size = info.sigma * ops.cast(descent.learning_rate(self._optimizer), info.sigma.dtype)
        if info.rate_factor is not None:
            size = size * info.rate_factor
        key = noise.fold_in(info.key, NOISE_STREAM)
        return self.source.pure.constrain(noise.added(weights, key, size))
