"""The settings of `LocalHeads`."""

import dataclasses
from collections.abc import Iterator

import keras

from keras_es.core import checks
from keras_es.sources import Request, Source
from keras_es.strategies.base import BaseStrategy, Estimator, Sigma
from keras_es.strategies.local_heads.estimator import LocalHeadsEstimator
from keras_es.strategies.unit_gradients import PROBE_SIGMA, find_simulator_conflict


@keras.saving.register_keras_serializable("keras_es")
@dataclasses.dataclass(frozen=True, kw_only=True)
class LocalHeads(BaseStrategy):
    """For deep convolutional classifiers: each block learns from a small classifier of its own.

    A block is a layer with a kernel, and the normalisation, activation, pooling and residual sum
    that follow it. Each block has a head: a linear map from its output, averaged over a coarse
    grid, to predictions like the network's. Mirrored probes of a head's logits show how they should
    move for each example, and one more pair shows how each activation responds. No derivative is
    taken, and no gradient passes through a kernel of the network.

    So a block learns what helps its own head, and **the estimate is of these local losses, not of
    the model's**. Only the last layer learns from the model's. The heads are saved with the run,
    and are never part of the network.

    The network must put out one vector for each example, and the objective must score each example
    apart. For anything else, use the default strategy.

    ```python
    strategy = keras_es.strategies.LocalHeads()
    model = keras_es.ESModel(network, strategy)
    model.compile(keras.optimizers.Adam(0.01), "mse")
    ```

    Args:
        sigma: How far a probe moves a logit, and how far it moves a unit relative to its layer's
            standard deviation. Functions with steps, such as `sign` and accuracy, get wider probes.
            It is a number, or a Keras `LearningRateSchedule` over steps. Defaults to `None`: it
            starts at 0.1, and is adapted to the scores.
        decorrelate: As in `PerExampleES`. Defaults to `True`.
    """

    sigma: Sigma | None = None
    decorrelate: bool = True

    _default_sigma = PROBE_SIGMA

    def __post_init__(self) -> None:
        checks.choice("decorrelate", self.decorrelate, (True, False))
        super().__post_init__()

    def _conflicts(self, request: Request) -> Iterator[str]:
        return find_simulator_conflict(self, request)

    def _build(self, source: Source) -> Estimator:
        return LocalHeadsEstimator(self, source, self.decorrelate)
