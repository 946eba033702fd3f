"""The default on the kinds of job that it once failed, each against a figure from outside it."""

import keras
import pytest

from benchmarks.experiments.breadth import architectures, hard_layers, hard_scores

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("make_job", "lowest", "highest"),
    [
        (architectures.two_towers, 95, 100),  # chance is 55%
        (hard_layers.silent_spikes, 60, 100),  # chance is 33%
        (hard_layers.inventory, 0, 7.0),  # a capped base stock costs 6.91
        (hard_scores.infeasible, 2.3, 3),  # the best constant order ships about 1.7
        (hard_scores.huge_penalty, 2.3, 3),
        (hard_scores.right_class, 92, 100),  # one class that is given up would cost 10 points
        (hard_scores.unlike_units, 0, 0.02),  # zero has an error of 0.55
    ],
)
def test_the_default_learns(make_job, lowest, highest):
    job = make_job()
    keras.utils.set_random_seed(0)
    assert lowest <= job.evaluate(job.train("auto"), job.data.validation) <= highest
