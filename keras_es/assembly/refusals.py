"""What cannot go together, each refused as early as it can be known."""

import warnings
from collections.abc import Iterator

import keras
import numpy as np

from keras_es.assembly.request import Choices, Request
from keras_es.backends import backend
from keras_es.core.updaters import updaters
from keras_es.fitness.function import SimulatorScorer
from keras_es.fitness.objective import NotPerExample, Objective
from keras_es.fitness.probe import Probe
from keras_es.strategies import NoisyBackprop, RandomWalk
from keras_es.strategies.base import PopulationStrategy, Strategy
from keras_es.taps.passes import PureNetwork


def check_request(request: Request) -> None:
    for conflict in _conflicts(request, request.strategy_under(Choices())):
        raise ValueError(conflict)


def _conflicts(request: Request, strategy: Strategy) -> Iterator[str]:
    name, swarm = type(strategy).__name__, request.swarm
    if isinstance(strategy, RandomWalk):
        if swarm is None:
            yield "`RandomWalk` learns only by cloning. Pass `swarm=keras_es.Swarm()` as well."
        elif swarm.learning_rate_range:
            yield "`RandomWalk` has no learning rate for `learning_rate_range`. Use `sigma_range`."
        if request.sparsity:
            yield (
                "`Sparsity` cannot go with `RandomWalk`: a chain of seeds could not rebuild the "
                "weights that it cuts. Use another strategy, or leave `sparsity` out."
            )
    if isinstance(strategy, NoisyBackprop) and request.scorer is not None:
        yield (
            "`NoisyBackprop` needs the derivative of the compiled loss, so it takes no `fitness` "
            "and no simulator. Pass the score as `Swarm(reward=...)`, or use `OpenES`."
        )
    if request.simulates and strategy._credit != "batch":
        yield (
            f"`{name}` credits each example apart, but a simulator gives one score for a whole "
            "episode. Use `OpenES`, or `strategy='auto'`."
        )
    if request.novelty and not request.simulates:
        yield (
            "`Novelty` has no behaviour to read on data. Use it with `fitness.Gym`, or with a "
            "`fitness.BlackBox` whose function returns `(score, behavior)`."
        )
    if request.novelty and not isinstance(strategy, PopulationStrategy):
        yield (
            f"`Novelty` compares the candidates of a population, and `{name}` has none. Use "
            "`OpenES`, or rely on the swarm's `distance`."
        )
    if request.memory_budget and request.simulates:
        yield (
            "`memory_budget` cannot know what a simulator holds. Leave it out, and set how many "
            "candidates are played at once with the strategy's `chunk_size`."
        )
    if request.reward and isinstance(request.reward, SimulatorScorer) != request.simulates:
        yield "The swarm's `reward` and the model's `fitness` must both be simulators, or neither."
    if swarm and request.simulates and swarm.distance in ("predictions", "wasserstein", "entropy"):
        yield (
            "On a simulator, walkers meet different inputs, so their predictions cannot be "
            f"compared. Use 'auto', 'weights' or a function. Received: distance={swarm.distance!r}"
        )


def check_compiled(model: keras.Model, request: Request) -> None:
    """Refuse what can be refused before any data is seen."""
    if model.optimizer is None:
        raise ValueError("Training needs an optimizer. Pass one to `compile`. Received: None")
    if model._calls_host and backend.HAS_GRAPH_MODE and model.jit_compile:
        raise ValueError(
            "XLA on TensorFlow cannot call a `fitness.NumPy`. Compile with `jit_compile=False` or "
            "'auto', or write the fitness in `keras.ops`. Received: jit_compile=True"
        )
    if request.simulates and (model._compile_loss or model._compile_metrics):
        raise ValueError(
            "A simulator has no labels for a `loss` or `metrics`. Pass only an optimizer to "
            "`compile`."
        )
    if request.sparsity and any(part.use_ema for part in updaters(model.optimizer)):
        raise ValueError(
            "`Sparsity` cannot go with `use_ema=True`: `fit` would end by putting the dense "
            "average into the network. Leave one of them out."
        )
    if type(model.network).train_step is not keras.Model.train_step:
        warnings.warn(
            f"{type(model.network).__name__}.train_step is not used: `ESModel` replaces it. Put "
            "the objective in the compiled loss, `add_loss`, `compute_loss` or `fitness=`.",
            stacklevel=2,
        )


def check_objective(objective: Objective, strategy: Strategy, probe: Probe) -> None:
    """Refuse an objective that `strategy` cannot serve."""
    if strategy._credit == "batch":
        return
    try:
        probe.check_per_example(objective)
    except NotPerExample as reason:
        raise ValueError(
            f"`{type(strategy).__name__}` needs an objective that scores each example by its own "
            f"prediction alone, but {reason}. Use `OpenES`, which takes any objective: wrap the "
            "network in a new `ESModel` with `strategy='open_es'`."
        ) from None


def check_trainable(pure: PureNetwork) -> None:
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


def check_precision(optimizer: keras.Optimizer) -> None:
    """Keras's Adam and its kin would make steps of zero."""
    kinds = (keras.optimizers.Adam, keras.optimizers.Nadam, keras.optimizers.Lamb)
    for part in updaters(optimizer):
        if isinstance(part, kinds) and part.built:
            for dtype in {weight.dtype for weight in part._trainable_variables}:
                if np.asarray(part.beta_2, dtype) == 1:
                    raise ValueError(
                        f"`{type(part).__name__}` cannot move weights of dtype {dtype}, in which "
                        f"its `beta_2` rounds to 1. Use the policy 'mixed_{dtype}', or pass "
                        f"`beta_2=0.99`. Received: beta_2={part.beta_2}"
                    )
