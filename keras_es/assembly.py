"""The one place that combines features into a step, and refuses combinations."""

import dataclasses
import functools
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import keras

from keras_es import planning
from keras_es.backends import backend
from keras_es.core.population import Layout
from keras_es.core.stepper import OptimizerStepper
from keras_es.core.types import Batch, State, Tensor, Tree
from keras_es.fitness.loss import LossObjective
from keras_es.fitness.minibatch import MinibatchEvaluator, MinibatchExampleEvaluator, Problem
from keras_es.fitness.objective import NotPerExample, Objective
from keras_es.fitness.probe import Probe
from keras_es.fitness.scorer import FitnessObjective, Scorer
from keras_es.strategies import OpenES, PerExampleES
from keras_es.strategies.base import Strategy
from keras_es.taps.passes import PureNetwork
from keras_es.taps.survey import survey

_STRATEGIES: dict[str, Callable[[], Strategy]] = {
    "open_es": OpenES,
    "per_example_es": PerExampleES,
}


class Choices(NamedTuple):
    """The automatic choices that have been made. They are saved; None is still open."""

    strategy: str | None = None
    chunk_size: int | None = None
    jit_compile: bool | None = None


@dataclasses.dataclass(frozen=True)
class Training:
    """All that is settled on the first batch after `compile`."""

    strategy: Strategy
    choices: Choices
    problem: Problem
    probe: Probe
    layout: Layout
    stepper: OptimizerStepper
    variables: State  # the model's own
    state: Tree  # the stepper's


def get_strategy(identifier: Any) -> Strategy:
    if isinstance(identifier, Strategy):
        return identifier
    if isinstance(identifier, str) and identifier.lower() in _STRATEGIES:
        return _STRATEGIES[identifier.lower()]()
    raise ValueError(
        f"Unknown `strategy`. Use one of {', '.join(map(repr, ('auto', *_STRATEGIES)))}, or an "
        f"instance such as `keras_es.strategies.OpenES()`. Received: strategy={identifier!r}"
    )


def assemble(
    model: keras.Model,
    strategy: Strategy | None,
    scorer: Scorer | None,
    choices: Choices,
    batch: Batch,
    update_metrics: Callable[[Batch, Tree], list[Tensor]],
) -> Training:
    """Put together the step of a built and compiled `ESModel`. No strategy means "auto"."""
    pure = PureNetwork(model.network)
    _check_trainable(pure)
    problem = Problem(pure, survey(pure, batch), _objective(model, scorer), update_metrics)
    probe = Probe(batch, problem.survey.predictions)
    name = None
    if strategy is None:
        name = choices.strategy or _choose_strategy(problem.objective, probe)
        strategy = get_strategy(name)
    check_objective(model, scorer, strategy, probe)

    factorable = frozenset(tap.indices[0] for tap in problem.survey.dense)
    chunk_size = int(
        strategy.chunk_size
        or choices.chunk_size
        or planning.chunk_size(model, problem, batch, strategy._sampling, factorable)
    )
    layout = Layout(chunk_size, factorable)
    if model._jit_is_automatic and not model.run_eagerly:
        model._jit_compile = choices.jit_compile
        if choices.jit_compile is None:
            preferred = model._resolve_auto_jit_compile()
            model._jit_compile = preferred and planning.can_use_xla(problem, batch)

    variables = State(pure.weights, pure.buffers, list(model.optimizer.variables))
    evaluator = MinibatchExampleEvaluator if strategy._per_example else MinibatchEvaluator
    stepper = OptimizerStepper(
        strategy,
        functools.partial(evaluator, problem, layout),
        functools.partial(backend.descend, model.optimizer, variables),
    )
    choices = Choices(name, chunk_size, bool(model.jit_compile))
    state = stepper.init(variables)
    return Training(strategy, choices, problem, probe, layout, stepper, variables, state)


def check_compiled(model: keras.Model) -> None:
    """Refuse what can be refused before any data is seen."""
    if model.optimizer is None:
        raise ValueError("Training needs an optimizer. Pass one to `compile`. Received: None")
    if model._calls_host and backend.HAS_GRAPH_MODE and model.jit_compile:
        raise ValueError(
            "XLA on TensorFlow cannot call a `fitness.NumPy`. Compile with `jit_compile=False` or "
            "'auto', or write the fitness in `keras.ops`. Received: jit_compile=True"
        )
    if type(model.network).train_step is not keras.Model.train_step:
        warnings.warn(
            f"{type(model.network).__name__}.train_step is not used: `ESModel` replaces it. Put "
            "the objective in the compiled loss, `add_loss`, `compute_loss` or `fitness=`.",
            stacklevel=2,
        )


def check_objective(
    model: keras.Model, scorer: Scorer | None, strategy: Strategy, probe: Probe
) -> None:
    """Refuse an objective that is ill-formed, or that `strategy` cannot serve."""
    objective = _objective(model, scorer)
    if scorer is not None:
        probe.check_pairing(objective)
    if not strategy._per_example:
        return
    try:
        probe.check_per_example(objective)
    except NotPerExample as reason:
        raise ValueError(
            f"`{type(strategy).__name__}` needs an objective that scores each example by its own "
            f"prediction alone, but {reason}. Use `OpenES`, which takes any objective: wrap the "
            "network in a new `ESModel` with `strategy='open_es'`."
        ) from None


def _objective(model: keras.Model, scorer: Scorer | None) -> Objective:
    return LossObjective(model) if scorer is None else FitnessObjective(model, scorer)


def _choose_strategy(objective: Objective, probe: Probe) -> str:
    try:
        probe.check_per_example(objective)
    except NotPerExample:
        return "open_es"
    return "per_example_es"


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
