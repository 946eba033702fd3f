"""The settings of the default strategy."""

import dataclasses
from collections.abc import Iterator

import keras

from keras_es.core import checks
from keras_es.sampling import noise
from keras_es.sources import Request, Source
from keras_es.strategies.base import BaseStrategy, Estimator, Sigma
from keras_es.strategies.per_example.estimator import PerExampleEstimator
from keras_es.strategies.per_example.noise_sizes import DEFAULT_SIGMA
from keras_es.strategies.unit_gradients import find_simulator_conflict


@keras.saving.register_keras_serializable("keras_es")
@dataclasses.dataclass(frozen=True, kw_only=True)
class PerExampleES(BaseStrategy):
    """The candidates of `OpenES`, but far more is learnt from each of them.

    Example i, with input `x_i` to a Dense layer, meets that layer's noise `E` only through
    `x_i E`, so it is credited with that part alone. With P mirrored pairs, B examples and `d_pi`
    half the difference in example i's loss across pair p, the layer's estimate is

        1 / (P B) * sum_i x_i^T [sum_p d_pi * x_i E_p] / (sigma_layer * |x_i|^2)

    A layer that an example meets at many positions, as on a sequence, in attention or in an RNN,
    is credited with the noise within the span of those inputs. A narrow last layer has its units
    moved one at a time. Every other weight gets `1 / (P sigma_layer) * sum_p mean_i(d_pi) * E_p`.
    For a score of the whole batch, each example's share is first found by probes of the last units.

    If a hidden layer has over 16 and over 4P directions to search, as a convolution or a wide Dense
    layer has, one step's pairs cannot resolve it. The hidden layers then learn partly or mostly
    from feedback matrices: regressions, kept over many steps, of the last layer's movement on their
    own. Such a matrix is a mean over examples and so has a bias, which a larger population lessens.
    A layer whose effect changes sign between examples, as in a product of two branches, gets none.
    `estimate_gradient` uses no feedback matrices.

    ```python
    strategy = keras_es.strategies.PerExampleES(population_size=32, noise_rank=4)
    model = keras_es.ESModel(network, strategy)
    model.compile("adam", "mse")
    ```

    Args:
        population_size: The number of candidates in a step; even. Defaults to `None`: the first
            batch decides, and `model.strategy` then shows the number. It is 128 for a small
            network. On a CPU it is 2 to 16 where feedback matrices serve all hidden layers. A
            `Swarm` divides that number among its walkers.
        sigma: How far the noise moves a unit's pre-activation: a number, or a Keras
            `LearningRateSchedule` over steps. A layer's weights get a share of this, divided by
            the norm of the layer's input. Defaults to `None`: it starts at 0.3, and is adapted to
            the scores.
        noise_rank: If set, the noise on Dense kernels has this rank, which is much faster for
            wide layers. Defaults to `None`, full rank.
        distribution: `"rademacher"` (the default: +1 or -1) or `"gaussian"`.
        decorrelate: Whether each layer's estimate is preconditioned: damped along the main
            directions of the layer's input, which speeds learning. It does not act under SGD,
            with penalties, or on `estimate_gradient`. Defaults to `True`.
        chunk_size: The most candidates that are scored at once. It changes the result by rounding
            only. Defaults to `None`, a fixed rule on the network and the batch.
    """

    population_size: int | None = None
    chunk_size: int | None = None
    sigma: Sigma | None = None
    noise_rank: int | None = None
    distribution: str = "rademacher"
    decorrelate: bool = True

    _default_sigma = DEFAULT_SIGMA
    _has_chosen_population = False  # whether `choose_strategy` has filled the population in

    def __post_init__(self) -> None:
        checks.choice("decorrelate", self.decorrelate, (True, False))
        population_size = 2 if self.population_size is None else self.population_size
        checks.population(population_size, self.chunk_size)
        checks.pairs(population_size)
        checks.rank(self.noise_rank)
        checks.choice("distribution", self.distribution, noise.DISTRIBUTIONS)
        super().__post_init__()

    def _conflicts(self, request: Request) -> Iterator[str]:
        return find_simulator_conflict(self, request)

    def _build(self, source: Source) -> Estimator:
        return PerExampleEstimator(self, source)
