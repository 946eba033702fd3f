"""The user's code in a run, by how a change of what it reads must reach it."""

from keras_es.simulation.workers import refresh_solvers
from keras_es.step.run import Run


def traced_code(run: Run) -> list[object]:
    """The fitness, and the swarm's reward and distance, but for those that run in NumPy."""
    request = run.request
    code = []
    if request.scorer and request.scorer not in request.solvers:
        code.append(run.given["fitness"])
    if request.swarm:
        code.append(request.swarm.distance)
        if request.reward not in request.solvers:
            code.append(request.swarm.reward)
    return code


def refresh_untraced_code(run: Run) -> None:
    """Have workers and open environments take over what has changed in this process."""
    for simulation in run.step.source.simulations if run.step else ():
        simulation.refresh()
    for scorer in run.request.solvers:
        refresh_solvers(scorer.host)
