"""What cannot go together, each refused as early as it can be known."""

import warnings
from collections.abc import Iterator

import keras
import numpy as np

from keras_es.assembly.request import Choices, Compiled, Request
from keras_es.backends import backend
from keras_es.core import compat
from keras_es.core.compat import updaters
from keras_es.network.passes import PureNetwork

NO_EXAMPLES = (
    "credits each example apart, but a simulator gives one score for a whole episode. Use "
    "`OpenES`, or `strategy='auto'`."
)


def check_request(request: Request) -> None:
    for conflict in _conflicts(request):
        raise ValueError(conflict)


def _conflicts(request: Request) -> Iterator[str]:
    yield from request.strategy_under(Choices())._conflicts(request)
    swarm = request.swarm
    if request.novelty and not request.simulates:
        yield (
            "`Novelty` has no behaviour to read on data. Use it with `fitness.Gym`, or with a "
            "`fitness.BlackBox` whose function returns `(score, behavior)`."
        )
    if request.memory_budget and request.simulates:
        yield (
            "`memory_budget` cannot know what a simulator holds. Leave it out, and set how many "
            "candidates are played at once with the strategy's `chunk_size`."
        )
    if request.reward and (request.reward.simulator is not None) != request.simulates:
        yield "The swarm's `reward` and the model's `fitness` must both be simulators, or neither."
    if swarm and request.simulates and swarm.distance in ("predictions", "wasserstein", "entropy"):
        yield (
            "On a simulator, walkers meet different inputs, so their predictions cannot be "
            f"compared. Use 'auto', 'weights' or a function. Received: distance={swarm.distance!r}"
        )


def check_compiled(compiled: Compiled, request: Request) -> None:
    """Refuse what can be refused before any data is seen."""
    if compiled.optimizer is None:
        raise ValueError("Training needs an optimizer. Pass one to `compile`. Received: None")
    if request.calls_host and backend.HAS_GRAPH_MODE and compiled.jit_compile:
        raise ValueError(
            "XLA on TensorFlow cannot call a `fitness.NumPy`. Compile with `jit_compile=False` or "
            "'auto', or write the fitness in `keras.ops`. Received: jit_compile=True"
        )
    if request.simulates and compiled.has_loss_or_metrics:
        raise ValueError(
            "A simulator has no labels for a `loss` or `metrics`. Pass only an optimizer to "
            "`compile`."
        )
    if request.sparsity and any(part.use_ema for part in updaters(compiled.optimizer)):
        raise ValueError(
            "`Sparsity` cannot go with `use_ema=True`: `fit` would end by putting the dense "
            "average into the network. Leave one of them out."
        )
    if type(compiled.network).train_step is not keras.Model.train_step:
        warnings.warn(
            f"{type(compiled.network).__name__}.train_step is not used: `ESModel` replaces it. Put "
            "the objective in the compiled loss, `add_loss`, `compute_loss` or `fitness=`.",
            stacklevel=2,
        )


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
        if isinstance(part, kinds):
            for dtype in {weight.dtype for weight in compat.updated_weights(part)}:
                if np.asarray(part.beta_2, dtype) == 1:
                    raise ValueError(
                        f"`{type(part).__name__}` cannot move weights of dtype {dtype}, in which "
                        f"its `beta_2` rounds to 1. Use the policy 'mixed_{dtype}', or pass "
                        f"`beta_2=0.99`. Received: beta_2={part.beta_2}"
                    )
