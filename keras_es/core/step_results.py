"""What a training step finds out: the clean pass's result, the noise's harm, and the report."""

from collections.abc import Mapping
from typing import NamedTuple

from keras_es.core.aliases import NOTHING, Tensor, Tree


class Harm(NamedTuple):
    """What a step's noise has done to its scores. Both fields are scalars.

    The harm of a mirrored pair is how far the mean of its two scores lies below the score of the
    unperturbed network.
    """

    # The harm divided by the harm that is tolerated. Above 1, sigma is too large. A negative ratio
    # means that the noise improves the scores.
    excess: Tensor = 0.0
    # Whether the score moves in jumps, as accuracy does. The sign of a jump is that only one
    # candidate of a mirrored pair changes the score.
    score_has_jumps: Tensor = False


class Clean(NamedTuple):
    """The result of running the unperturbed network."""

    # The network's score, a scalar.
    score: Tensor
    # The network's predictions, of shape (examples, ...), or what it did in a simulator.
    behavior: Tree
    # The values of the model's metric variables, with this batch counted.
    metrics: list[Tensor]
    # What a simulator's score has lost by being rounded into `score`, a scalar.
    remainder: Tensor = 0.0
    # The examples' `Outcomes`, where a fitness function scores them one by one. Otherwise None.
    outcomes: Tree = None


class Report(NamedTuple):
    """What a step has to tell the logs and the adaptation of sigma."""

    # The values of the model's metric variables, with this batch counted.
    metrics: list[Tensor]
    # The population's scores, of shape (candidates,). Empty where a strategy has no population.
    scores: Tensor
    # A boolean scalar. False where nothing was finite, so that the step changed nothing.
    applied: Tensor
    # How many times each example was scored in the step, as a uint32 scalar.
    passes: Tensor
    # The logs that are averaged over an epoch: for each name, the step's value and its weight.
    means: Mapping[str, tuple[Tensor, Tensor]] = NOTHING
    # The logs that show the latest step's value, by name.
    latest: Mapping[str, Tensor] = NOTHING
    # What the step's noise has done to the scores.
    harm: Harm = Harm()
    # A boolean scalar: whether the noise has changed no score at all.
    is_flat: Tensor = False
    # The unperturbed network's score, a scalar. The logs use it to tell why a step was skipped.
    score: Tensor = 0.0
