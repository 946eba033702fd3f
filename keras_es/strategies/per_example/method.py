"""The interface of a way in which some weights get their gradient, and what it writes to."""

import abc
from collections.abc import Collection, Sequence

from keras_es.core import Harm, Tensor, Tree
from keras_es.graph.records import LayerRecord
from keras_es.preconditioning import AVERAGED_SHARE, ROWS, LayerInputs
from keras_es.sources.passes import BatchPass
from keras_es.strategies.gradient_sum import GradientSum
from keras_es.strategies.per_example.pairs import Pair, ScoredChunk


class GradientMethod(abc.ABC):
    """One way to get gradients from a step's candidates. It lives for one step.

    The candidates run a chunk of mirrored pairs at a time, and are then forgotten. So a method
    keeps running sums, and the estimator calls it in this order:

    1. `zeros`, for the sums before the first chunk.
    2. `measure`, once for each pair, with the two candidates at hand.
    3. `sum_chunk`, once for each chunk, when its scores are known. The results are added up.
    4. `finish`, with the totals.

    All four are traced, so they must be written in `keras.ops`.

    To add a method, subclass this. Then, in `PerExampleEstimator`:

    - `_build_methods` makes it, and takes its weights out of `remaining`. If it is to serve a layer
      that feedback could, leave that layer out in `FeedbackPlanner._may_have_matrix`.
    - `layers` must list each layer of which it needs a record, here and in `unbiased`.
    - `_choose_preconditioned_layers` lists the layers that get gradients at their units.
    - `_choose_sigmas` sizes its noise. Unless changed, that is the size for a weight per batch.
    - `_describe_credit` tells the summary. Any state is made in `init`, and changed in `finish`.
    """

    # The layers whose pre-activations `measure` needs from the candidates' passes. Each must have a
    # record, and be called once in a pass.
    watched: Sequence[LayerRecord] = ()

    def zeros(self) -> Tree:
        """Tensors of zeros, in the form that `sum_chunk` returns."""
        return []

    def measure(self, pair: Pair) -> Tree:
        """The tensors that the method needs of one pair, beside its scores."""
        return []

    def sum_chunk(self, chunk: ScoredChunk, measurements: Tree) -> Tree:
        """The sums over one chunk. `measurements` are those of `measure`, stacked by pair."""
        return []

    @abc.abstractmethod
    def finish(self, sums: Tree, result: "StepResult") -> None:
        """Turns the sums over all pairs into gradients of the mean loss, and adds them."""


class StepResult:
    """What a step's methods have found. A layer's gradient is the sum of what they add.

    Attributes:
        gradients: The sum so far, for every trainable weight.
        extras: The entries of the state's extras that a method has changed.
        harm: What the candidates' noise has done to the scores.
    """

    def __init__(
        self,
        clean: BatchPass,
        sigmas: list[Tensor],
        preconditioned: Collection[tuple[int, ...]],
        harm: Harm,
    ) -> None:
        self.harm = harm
        self.gradients = GradientSum(clean, sigmas)
        self.extras: dict[str, Tree] = {}
        self._preconditioned = [r for r in clean.records if r.indices in preconditioned]
        self._precise: set[LayerRecord] = set()
        self._smoothed_shares: dict[LayerRecord, float] = {}
        # For the preconditioner: the layers' gradients, with each noisy one in its smoothed form.
        self._smoothed = GradientSum(clean, sigmas)

    def is_preconditioned(self, record: LayerRecord) -> bool:
        return record in self._preconditioned

    def add(self, record: LayerRecord, gradients: list[Tensor], is_precise: bool = False) -> None:
        """Adds a gradient for each of a layer's weights. `is_precise`: it needs no averaging."""
        self.gradients.add(record.indices, gradients)
        self._smoothed.add(record.indices, gradients)
        if is_precise:
            self._precise.add(record)

    def add_noisy(
        self, record: LayerRecord, gradients: list[Tensor], smoothed: list[Tensor], share: float
    ) -> None:
        """Adds gradients so noisy that the preconditioner should take the `smoothed` ones instead.

        `share` is their weight in the layer's whole estimate.
        """
        self.gradients.add(record.indices, gradients)
        self._smoothed.add(record.indices, smoothed)
        self._smoothed_shares[record] = share

    def layer_inputs(self) -> list[LayerInputs]:
        """What the preconditioner needs of each layer that it serves."""
        layers = []
        for record in self._preconditioned:
            rows = record.sample_input_rows(ROWS)
            layer = LayerInputs(record.indices, rows, is_precise=record in self._precise)
            if record in self._smoothed_shares:
                layer = layer._replace(
                    smoothed=[self._smoothed.totals[index] for index in record.indices],
                    averaged_share=AVERAGED_SHARE * self._smoothed_shares[record],
                )
            layers.append(layer)
        return layers
