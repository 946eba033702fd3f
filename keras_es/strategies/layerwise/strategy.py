"""The settings of `Layerwise`."""

import dataclasses
from collections.abc import Iterator

import keras

from keras_es.core import checks
from keras_es.sources import Request, Source
from keras_es.strategies.base import BaseStrategy, Estimator, Sigma
from keras_es.strategies.layerwise.estimator import LayerwiseEstimator
from keras_es.strategies.unit_gradients import PROBE_SIGMA, find_simulator_conflict

_MAX_PROBES = 2**12


@keras.saving.register_keras_serializable("keras_es")
@dataclasses.dataclass(frozen=True, kw_only=True)
class Layerwise(BaseStrategy):
    """Puts noise on one layer at a time. It takes no derivative, and has no population.

    It is an alternative to the default, `PerExampleES`, with no known job on which it is clearly
    ahead.

    A probe perturbs one layer, differently for each example, and reruns only what follows it. A
    stage is a group of consecutive layers that are probed together. Take P mirrored probes
    `+-s * eps_pi`, where `s` is sigma times the layer's own scale, and B examples. With `d_pi` half
    the difference in example i's loss, its gradient is `g_i = sum_p d_pi * eps_pi / (P B s)`.

    - For Dense, EinsumDense, Embedding and the cells of RNNs, `eps` is on the units, and the
      estimate is `sum_i x_i^T g_i`. That is node perturbation. A layer that is called many times
      gets other noise in each call.
    - For normalisations, `eps` is on the weights, and the estimate is `sum_i g_i`.
    - A convolution takes either form, by the sizes of its feature map and its kernel.
    - All other variables are perturbed whole, in a stage of their own.

    For a score of the whole batch, each example's share is first found by probing the last units.

    ```python
    strategy = keras_es.strategies.Layerwise(sigma=0.5)
    model = keras_es.ESModel(network, strategy)
    model.compile("adam", "mse")
    ```

    Args:
        probes: The number of mirrored probes in each stage. Defaults to `None`: stages that are
            cheap to rerun get more than the others.
        sigma: How far a probe moves a unit's pre-activation: a number, or a Keras
            `LearningRateSchedule` over steps. Defaults to `None`: it starts at 0.1, and is adapted
            to the scores. For activations with steps, such as `sign`, try `0.5`.
        decorrelate: As in `PerExampleES`. Defaults to `True`.
    """

    probes: int | None = None
    sigma: Sigma | None = None
    decorrelate: bool = True

    _default_sigma = PROBE_SIGMA

    def __post_init__(self) -> None:
        if self.probes is not None:
            checks.integer("probes", self.probes, minimum=1, maximum=_MAX_PROBES)
        checks.choice("decorrelate", self.decorrelate, (True, False))
        super().__post_init__()

    def _conflicts(self, request: Request) -> Iterator[str]:
        return find_simulator_conflict(self, request)

    def _build(self, source: Source) -> Estimator:
        return LayerwiseEstimator(self, source, self.probes, self.decorrelate)
