"""How far a run has come: its seed and counters, and the figures that it logs."""

import random
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_es.core import checks, noise
from keras_es.core.seams import Report
from keras_es.core.types import Key, Tensor

_TRAINING_STREAM, _DRAW_STREAM = 0, 1


class Progress:
    """The state that a model adds to its network's. It is uint32 for the reason in `noise`."""

    def __init__(self, model: keras.Model, seed: int | None) -> None:
        self.given_seed = seed if seed is None else checks.integer("seed", seed, minimum=0)
        # `keras.utils.set_random_seed` seeds Python's generator.
        entropy = random.getrandbits(64) if seed is None else self.given_seed

        def counter(name: str, shape: tuple[int, ...]) -> keras.Variable:
            return model.add_weight(shape, "zeros", "uint32", trainable=False, name=name)

        self.seed = counter("seed", (2,))
        self.seed.assign(np.random.SeedSequence(entropy).generate_state(2, "uint32"))
        self.step = counter("step", ())
        self.evaluations = counter("evaluations", (2,))  # the high word, then the low one
        # What callbacks have made of the strategy's own sigma.
        self.sigma_scale = model.add_weight(
            (), "ones", keras.config.floatx(), trainable=False, autocast=False, name="sigma_scale"
        )
        # Not a weight of the model, because `estimate_gradient` promises to change none.
        self.draws = keras.Variable(np.uint32(0), dtype="uint32", trainable=False, name="draws")

    def saved_variables(self) -> dict[str, keras.Variable]:
        """The keys are part of the file format."""
        names = ("seed", "step", "evaluations", "sigma_scale", "draws")
        return {name: getattr(self, name) for name in names}

    def step_key(self, step: Tensor) -> Key:
        return self._key(_TRAINING_STREAM, step)

    def draw_key(self, draw: Tensor) -> Key:
        """A key that no training step uses."""
        return self._key(_DRAW_STREAM, draw)

    def advance(self, evaluations: Tensor) -> Tensor:
        """Count one step. Returns the evaluations so far, as a float."""
        self.step.assign(self.step.value + np.uint32(1))
        high, low = ops.unstack(self.evaluations.value, 2)
        added = ops.cast(evaluations, "uint32")
        low = low + added
        high = high + ops.cast(low < added, "uint32")
        self.evaluations.assign(ops.stack([high, low]))
        return ops.cast(high, "float32") * 2.0**32 + ops.cast(low, "float32")

    def _key(self, stream: int, count: Tensor) -> Key:
        return noise.fold_in(noise.fold_in(Key(*ops.unstack(self.seed.value, 2)), stream), count)


class PopulationLog(keras.metrics.Metric):
    """The population's mean, best and spread, averaged over an epoch's examples as the loss is."""

    KEYS = ("population_mean", "population_best", "population_std")

    def __init__(self) -> None:
        super().__init__(name="population")
        self.totals = self.add_variable((len(self.KEYS),), "zeros", name="totals")
        self.examples = self.add_variable((), "zeros", name="examples")
        self.steps = self.add_variable((), "zeros", name="steps")
        self.flat_steps = self.add_variable((), "zeros", name="flat_steps")
        self.skipped_steps = self.add_variable((), "zeros", name="skipped_steps")

    def update_state(self, report: Report, sign: float, batch_size: Tensor) -> None:
        scores = ops.cast(report.scores, self.dtype)
        finite = ops.isfinite(scores)
        count = ops.sum(ops.cast(finite, self.dtype))
        mean = ops.sum(ops.where(finite, scores, 0.0)) / count
        best = ops.max(ops.where(finite, scores, -float("inf")))
        spread = ops.sqrt(ops.sum(ops.where(finite, ops.square(scores - mean), 0.0)) / count)
        figures = ops.where(count > 0, ops.stack([sign * mean, sign * best, spread]), 0.0)
        weight = ops.where(count > 0, ops.cast(batch_size, self.dtype), 0.0)
        self.totals.assign_add(weight * figures)
        self.examples.assign_add(weight)
        self.steps.assign_add(1.0)
        self.flat_steps.assign_add(ops.cast(ops.all(scores == best), self.dtype))
        self.skipped_steps.assign_add(1.0 - ops.cast(report.applied, self.dtype))

    def result(self) -> dict[str, Any]:
        means = ops.divide(self.totals, self.examples)
        return dict(zip(self.KEYS, ops.unstack(means, len(self.KEYS)), strict=True))
