"""How far a run has come: its seed and its counters."""

import random
from collections.abc import Callable

import keras
import numpy as np
from keras import ops

from keras_es.core import checks, noise
from keras_es.core.types import Key, Tensor

_TRAINING_STREAM, _DRAW_STREAM = 0, 1


class Progress:
    """The state that a model adds to its network's. It is uint32 for the reason in `noise`."""

    def __init__(self, add_weight: Callable[..., keras.Variable], seed: int | None) -> None:
        self.given_seed = seed if seed is None else checks.integer("seed", seed, minimum=0)
        # `keras.utils.set_random_seed` seeds Python's generator.
        entropy = random.getrandbits(64) if seed is None else seed

        def counter(name: str, shape: tuple[int, ...]) -> keras.Variable:
            return add_weight(shape, "zeros", "uint32", trainable=False, name=name)

        self.seed = counter("seed", (2,))
        self.seed.assign(ops.stack(noise.key_of(entropy)))
        self.step = counter("step", ())
        # The high word, then the low one.
        self.evaluations = counter("evaluations", (2,))
        self.environment_steps = counter("environment_steps", (2,))
        # What callbacks have made of the strategy's own sigma.
        self.sigma_scale = add_weight(
            (), "ones", keras.config.floatx(), trainable=False, autocast=False, name="sigma_scale"
        )
        # Not a weight of the model, because `estimate_gradient` and `evaluate` change none.
        self.draws = keras.Variable(np.uint32(0), dtype="uint32", trainable=False, name="draws")

    def saved_variables(self) -> dict[str, keras.Variable]:
        """The keys are part of the file format."""
        names = ("seed", "step", "evaluations", "environment_steps", "sigma_scale", "draws")
        return {name: getattr(self, name) for name in names}

    def step_key(self, step: Tensor) -> Key:
        return self._key(_TRAINING_STREAM, step)

    def draw_key(self, draw: Tensor) -> Key:
        """A key that no training step uses."""
        return self._key(_DRAW_STREAM, draw)

    def next_draw(self) -> Tensor:
        count = ops.convert_to_tensor(self.draws.value)
        self.draws.assign(count + np.uint32(1))
        return count

    def count(self, name: str, rows: Tensor, each: Tensor = 1) -> Tensor:
        """Add `rows * each` to a counter of two words. Returns its total, as a float."""
        counter = getattr(self, name)
        high, low = ops.unstack(counter.value, 2)
        added = ops.cast(rows, "uint32") * ops.cast(each, "uint32")
        low = low + added
        high = high + ops.cast(low < added, "uint32")
        counter.assign(ops.stack([high, low]))
        return ops.cast(high, "float32") * 2.0**32 + ops.cast(low, "float32")

    def _key(self, stream: int, count: Tensor) -> Key:
        return noise.fold_in(noise.fold_in(Key(*ops.unstack(self.seed.value, 2)), stream), count)
