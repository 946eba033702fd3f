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
    """The default strategy on data. It takes no derivative, and learns from each example's score.

    Its candidates are those of `OpenES`: copies of the network with noise on all weights. But
    example i, with the input `x_i` to a Dense layer, meets that layer's noise `E` only through
    `x_i E`, so its score is credited to that part alone. With P mirrored pairs, B examples and
    `d_pi` half the difference in example i's loss across pair p, the layer's estimate is

        1 / (P B) * sum_i x_i^T [sum_p d_pi * x_i E_p] / (sigma_layer * |x_i|^2)

    Embeddings, attention and RNNs are treated in the same way. A weight that cannot be, such as a
    custom layer's own, gets `1 / (P sigma_layer) * sum_p mean_i(d_pi) * E_p`. For a score of the
    whole batch, each example's share is first found by moving the last layer's units.

    One step's candidates tell too little about a convolution or a wide layer. Such a layer learns
    partly or wholly from a feedback matrix: a regression, kept over many steps, of how the last
    layer moves when this one does. The matrix is a mean over examples and so has a bias, which a
    larger population lessens. A layer whose effect changes sign between examples, as in a product
    of two branches, gets none. `estimate_gradient` uses no feedback matrices. `model.summary()`
    says how each layer learns.

    ```python
    strategy = keras_es.strategies.PerExampleES(population_size=32, noise_rank=4)
    model = keras_es.ESModel(network, strategy)
    model.compile("adam", "mse")
    ```

    Args:
        population_size: The number of candidates in a step; even. Defaults to `None`: it is chosen
            on the first batch, and `model.strategy` then shows it. A small network of Dense layers
            gets 128, and a very large network at most 16. A network with feedback matrices may get
            as few as 2, and on a CPU, one with convolutions gets at most 32. A `Swarm` divides the
            default among its walkers.
        sigma: How far the noise moves a unit's pre-activation: a number, or a Keras
            `LearningRateSchedule` over steps. A layer's weights get a share of this, divided by
            the norm of the layer's input. Defaults to `None`: it starts at 0.3, and is adapted to
            the scores.
        noise_rank: As in `OpenES`. Defaults to `None`, full rank.
        distribution: `"rademacher"` (the default: +1 or -1) or `"gaussian"`.
        decorrelate: Whether each layer's estimate is preconditioned: damped along the directions
            in which the layer's inputs vary most, which speeds learning. It does not act under
            SGD, with `Sparsity` or `add_loss`, on a layer with a regulariser or a constraint, or
            in `estimate_gradient`. Defaults to `True`.
        chunk_size: As in `OpenES`. Defaults to `None`.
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
