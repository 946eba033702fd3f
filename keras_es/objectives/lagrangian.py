"""The Lagrangian of a run with limits: the objective, plus each limit's score times a multiplier.

Each of these scores is probed apart. So a step also learns how large the gradient of each is, and
`step/multipliers.py` can weigh them against each other whatever their units.
"""

from collections.abc import Sequence

from keras import ops

from keras_es.backends import backend
from keras_es.core import Batch, Harm, Key, State, Tensor, Tree
from keras_es.objectives.base import Objective
from keras_es.objectives.linear import Linearization
from keras_es.objectives.probes import Outputs, Probed, Probes
from keras_es.sampling.adaptation import SigmaRule
from keras_es.sampling.scales import root_mean_square

LIMITS_ENTRY = "limits"  # of a state's extras


def read_multipliers(state: State) -> Tensor | None:
    """The multipliers, as (limits,); or None in a run without limits."""
    if LIMITS_ENTRY not in state.extras:
        return None
    return state.extras[LIMITS_ENTRY]["multipliers"]


class LagrangianProbes(Probes):
    """Probes the objective and each limit at the same ends. Sigma follows the objective alone."""

    remark = "The gradients of the objective and of each limit are found apart, by probes"

    def __init__(self, of_objective: Probes, of_limits: Sequence[Probes]) -> None:
        self._probes = [of_objective, *of_limits]
        self.sigma_rule = of_objective.sigma_rule
        self.pairs = sum(probes.pairs for probes in self._probes)

    def run(self, batch: Batch, outputs: Outputs, key: Key, sigma: Tensor) -> Probed:
        results = [probes.run(batch, outputs, key, sigma) for probes in self._probes]
        of_objective, *of_limits = results
        gradients = list(of_objective.linearization.gradients)
        for index, of_limit in enumerate(of_limits):
            for end, gradient in enumerate(of_limit.linearization.gradients):
                gradients[end] = gradients[end] + outputs.multipliers[index] * gradient
        return of_objective._replace(
            linearization=Linearization(gradients, outputs.units),
            noise=ops.max(ops.stack([result.noise for result in results])),
            gradient_sizes=ops.stack([_measure_gradient(result) for result in results]),
        )


class Derivative(Probes):
    """Stands in for the probes of a loss that has a derivative, under `Hybrid`."""

    sigma_rule = SigmaRule(widens_when_flat=False)
    pairs = 0

    def __init__(self, objective: Objective) -> None:
        self._objective = objective

    def run(self, batch: Batch, outputs: Outputs, key: Key, sigma: Tensor) -> Probed:
        def sum_scores(units: list[Tensor]) -> tuple[Tensor, Tree]:
            with outputs.scope():
                score = self._objective.total_without_penalties(batch, outputs.predict(units))
            return score * ops.cast(batch.size, score.dtype), ()

        gradients, _ = backend.gradient(sum_scores, outputs.units)
        no_harm = Harm(ops.zeros(()))
        return Probed(Linearization(gradients, outputs.units), no_harm, noise=ops.zeros(()))


def _measure_gradient(probed: Probed) -> Tensor:
    """Its root mean square over the units of all ends."""
    flat_gradients = [ops.ravel(gradient) for gradient in probed.linearization.gradients]
    return root_mean_square(ops.concatenate(flat_gradients))
