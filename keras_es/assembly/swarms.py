"""Settles what a `Swarm` has left open."""

from collections.abc import Callable
from typing import Any

from keras import ops

from keras_es.assembly import refusals
from keras_es.assembly.request import Choices, Request
from keras_es.assembly.source import Source
from keras_es.core.protocols import Context, Evaluator, Stepper
from keras_es.core.types import Tree
from keras_es.features.swarm import distances, step_sizes
from keras_es.features.swarm.blending import BlendingStepper
from keras_es.features.swarm.settings import Swarm
from keras_es.features.swarm.stepper import SwarmStepper

_BLEND_EVERY, _COPY_EVERY = 10, 20


def blends(request: Request, choices: Choices) -> bool:
    assert request.swarm
    if request.swarm.cloning != "auto":
        return request.swarm.cloning == "blend"
    has_steps = request.strategy_under(choices)._uses_optimizer
    return has_steps and request.swarm.clone_every is not None and not choices.first_rules


def around(
    inner: Stepper,
    request: Request,
    source: Source,
    context: Context[Evaluator],
    behavior: Callable[[], Tree],
) -> Stepper:
    """A swarm of walkers that each move by `inner`."""
    assert request.swarm
    swarm, strategy = request.swarm, request.strategy_under(source.choices)
    blending = blends(request, source.choices)
    every: Any = swarm.clone_every
    if every == "auto":
        every = _BLEND_EVERY if blending else _COPY_EVERY if strategy._uses_optimizer else 1
    own = float(strategy._sigma_at(0)), float(context.learning_rate())
    return (BlendingStepper if blending else SwarmStepper)(
        inner,
        swarm,
        context,
        every,
        _distance(swarm, behavior if request.simulates else None),
        source.make_judge,
        step_sizes.ranges(swarm, *own, searches=blending),
    )


def _distance(swarm: Swarm, behavior: Callable[[], Tree] | None) -> distances.Distance:
    """`behavior` is None on data. On a simulator it costs a rollout."""
    if callable(swarm.distance):
        if behavior is not None:
            refusals.required(behavior(), "The swarm's `distance` function")
        return distances.from_function(swarm.distance)
    if swarm.distance in distances.NAMES:
        return distances.NAMES[swarm.distance]
    comparable = behavior is None or ops.is_tensor(behavior())
    return distances.NAMES["predictions" if comparable else "weights"]
