"""The one place that combines features into a step, and refuses combinations."""

import dataclasses
import functools
from typing import Any

import keras

from keras_es import planning
from keras_es.backends import backend
from keras_es.core.population import Layout
from keras_es.core.stepper import OptimizerStepper
from keras_es.core.types import Batch, State, Tree
from keras_es.fitness.loss import LossObjective
from keras_es.fitness.minibatch import MinibatchEvaluator, MinibatchExampleEvaluator, Problem
from keras_es.fitness.objective import NotPerExample, check_per_example
from keras_es.strategies import OpenES, PerExampleES
from keras_es.strategies.base import Strategy
from keras_es.taps.passes import PureNetwork
from keras_es.taps.survey import survey

_STRATEGIES = {"open_es": OpenES, "per_example_es": PerExampleES}


@dataclasses.dataclass(frozen=True)
class Training:
    """All that is settled on the first batch after `compile`."""

    strategy: Strategy
    problem: Problem
    layout: Layout
    stepper: OptimizerStepper
    variables: State  # the model's own
    state: Tree  # the stepper's


def get_strategy(identifier: Any) -> Strategy | None:
    """The strategy that `identifier` names, or None for `"auto"`."""
    if isinstance(identifier, Strategy):
        return identifier
    if isinstance(identifier, str) and identifier.lower() in ("auto", *_STRATEGIES):
        return None if identifier.lower() == "auto" else _STRATEGIES[identifier.lower()]()
    raise ValueError(
        f"Unknown `strategy`. Use one of {', '.join(map(repr, ('auto', *_STRATEGIES)))}, or an "
        f"instance such as `keras_es.strategies.OpenES()`. Received: strategy={identifier!r}"
    )


def assemble(model: keras.Model, strategy: Strategy | None, batch: Batch) -> Training:
    """Put together the step of a built and compiled `ESModel`."""
    pure = PureNetwork(model.network)
    _check_trainable(pure)
    problem = Problem(pure, survey(pure, batch), LossObjective(model), model._update_metrics)
    strategy = _settle_strategy(strategy, problem, batch)
    variables = State(pure.weights, pure.buffers, list(model.optimizer.variables))
    factorable = frozenset(tap.indices[0] for tap in problem.survey.dense)
    chunk_size = strategy.chunk_size or planning.chunk_size(
        model, problem, batch, strategy._sampling, factorable
    )
    layout = Layout(int(chunk_size), factorable)
    if model._jit_is_automatic and model.jit_compile:
        model.jit_compile = planning.can_use_xla(problem, batch)
    evaluator = MinibatchExampleEvaluator if strategy._per_example else MinibatchEvaluator
    stepper = OptimizerStepper(
        strategy,
        functools.partial(evaluator, problem, layout),
        functools.partial(backend.descend, model.optimizer, variables),
    )
    return Training(strategy, problem, layout, stepper, variables, stepper.init(variables))


def _check_trainable(pure: PureNetwork) -> None:
    if not pure.weights:
        raise ValueError(
            "The network has no trainable weights, so there is nothing to train. Add a layer with "
            "weights, or set `trainable = True` on one and call `compile` again. "
            f"Received: network={pure.network.name!r}"
        )
    for weight in pure.weights:
        if not keras.backend.is_float_dtype(weight.dtype):
            raise ValueError(
                "Only floating-point weights can be perturbed. Create this one with "
                f"`trainable=False`. Received: {weight.path} with dtype={weight.dtype}"
            )


def _settle_strategy(asked: Strategy | None, problem: Problem, batch: Batch) -> Strategy:
    if asked is not None and not asked._per_example:
        return asked
    try:
        check_per_example(problem.objective, batch, problem.survey.predictions)
    except NotPerExample as reason:
        if asked is None:
            return OpenES()
        raise ValueError(
            f"`{type(asked).__name__}` needs an objective that scores each example by its own "
            f'prediction alone, but {reason}. Use `OpenES` (`strategy="open_es"`), which takes '
            "any objective."
        ) from None
    return asked or PerExampleES()
