"""The user's code in a run, by how a change of what it reads must reach it.

Traced code must be traced again. Code that runs in NumPy is sent to its workers again.
"""

from keras_es.fitness import Rollout
from keras_es.step.run import Run
from keras_es.workers.solvers import refresh_solvers


def traced_code(run: Run) -> list[object]:
    """The fitness, the limits, and the swarm's reward and distance, unless they run in NumPy."""
    request = run.request
    code = []
    if request.scorer and request.scorer not in request.solvers:
        code.append(run.given["fitness"])
    for limit in request.limits:
        if limit.scorer not in request.solvers:
            code.append(limit.settings.score)
    if request.swarm:
        code.append(request.swarm.distance)
        if request.reward not in request.solvers:
            code.append(request.swarm.reward)
    for scorer in (request.scorer, request.reward):
        if scorer and isinstance(scorer.simulator, Rollout):
            code += [scorer.simulator.reset, scorer.simulator.step, scorer.simulator.behavior]
    return code


def refresh_untraced_code(run: Run) -> None:
    """Have workers and open environments take over what has changed in this process."""
    if run.step:
        for simulation in run.step.source.simulations:
            simulation.refresh()
    for scorer in run.request.solvers:
        refresh_solvers(scorer.host)
