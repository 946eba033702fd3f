"""The settings of the hybrid strategy."""

import dataclasses
from collections.abc import Iterator

import keras

from keras_es.core import checks
from keras_es.smoothing.jacobian import PAIRS, WIDTH
from keras_es.sources import Request, Source
from keras_es.strategies.base import BaseStrategy, Estimator, Sigma
from keras_es.strategies.hybrid.estimator import HybridEstimator


@keras.saving.register_keras_serializable("keras_es")
@dataclasses.dataclass(frozen=True, kw_only=True)
class Hybrid(BaseStrategy):
    """Backprop, with seeded noise across the parts that have no derivative.

    Try it first when only a part of the network, or only the score, lacks a derivative. Unlike the
    default strategy, it uses automatic differentiation. It cannot train on a simulator.

    The first batch shows where those hard parts are. One may be an activation such as sign, a
    `Lambda`, the code of your own layer or model, an operation of a functional model, or a
    `layers.NumPy`. Each gets its gradient from probes: it is run again with noise added to its
    inputs or weights, and with that noise subtracted. A gradient that you wrote is kept. A fitness,
    or a loss that changes in steps, is probed at the last layer's units. `model.summary()` lists
    what was found.

    ```python
    signs = keras.Sequential([keras.layers.Dense(16, keras.ops.sign), keras.layers.Dense(3)])
    model = keras_es.ESModel(signs, keras_es.strategies.Hybrid())
    model.compile("adam", "mse")
    model.fit(x, y)
    ```

    Args:
        sigma: How far the probes of a score move the last layer's units, relative to their spread:
            a number, or a Keras `LearningRateSchedule` over steps. Defaults to `None`: it starts at
            0.3, and is adapted to the scores.
        width: How far the probes of a hard part move its input, relative to that input's standard
            deviation. Weights are moved further, and probes that hardly change the output are
            widened until they do. Defaults to `0.5`.
        pairs: The most mirrored pairs of probes for a hard part. A part that acts on each unit
            alone needs only one. Defaults to `8`.
        decorrelate: Whether each layer's gradient is preconditioned, as under `PerExampleES`.
            Defaults to `True`.
    """

    sigma: Sigma | None = None
    width: float = WIDTH
    pairs: int = PAIRS
    decorrelate: bool = True

    _default_sigma = 0.3

    def __post_init__(self) -> None:
        checks.positive("width", self.width)
        checks.integer("pairs", self.pairs, minimum=1)
        checks.choice("decorrelate", self.decorrelate, (True, False))
        super().__post_init__()

    def _conflicts(self, request: Request) -> Iterator[str]:
        if request.simulates:
            yield (
                "`Hybrid` takes derivatives on minibatches, so it cannot train on a simulator. "
                "Use `strategy='auto'`."
            )

    def _build(self, source: Source) -> Estimator:
        return HybridEstimator(self, source)
