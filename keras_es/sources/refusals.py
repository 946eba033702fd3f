"""What cannot go together, each refused as early as it can be known."""

import contextlib
import itertools
import math
import re
import traceback
import warnings
from collections.abc import Iterator

import keras
import numpy as np
from keras import ops

from keras_es.backends import backend
from keras_es.core import Tree, compat
from keras_es.core.compat import updaters
from keras_es.graph.analysis import Analysis
from keras_es.graph.network import PureNetwork
from keras_es.sources import Compiled, Request
from keras_es.sources.request import is_rollout

_SAMPLED_WEIGHTS = 100_000  # at most, for the check of sigma
_TF32_COARSENESS = 2**13  # it keeps only 10 of a float32's 23 bits
_NUMPY_LOSS = (
    "A loss or a metric must be written in `keras.ops`, since a compiled step has no numbers to "
    "give to NumPy. To train on a loss in NumPy, leave it out of `compile`, and pass "
    "`fitness=keras_es.fitness.Minimize(keras_es.fitness.NumPy(loss))` to `ESModel`."
)


def check_request(request: Request, of_strategy: Iterator[str]) -> None:
    """Refuse the first conflict among the model's arguments. The strategy's own come first."""
    conflict = next(itertools.chain(of_strategy, _find_conflicts(request)), None)
    if conflict is not None:
        raise ValueError(conflict)


def _find_conflicts(request: Request) -> Iterator[str]:
    swarm = request.swarm
    if request.limits:
        yield from _find_conflicts_with_limits(request)
    if request.novelty and not request.simulates:
        yield (
            "`Novelty` has no behaviour to read on data. Use it with `fitness.Gym` or "
            "`fitness.Rollout`, or with a `fitness.BlackBox` whose function returns "
            "`(score, behavior)`."
        )
    if request.memory_budget and request.simulates:
        yield (
            "`memory_budget` cannot know what a simulator holds. Leave it out, and set how many "
            "candidates are played at once with the strategy's `chunk_size`."
        )
    if request.reward and (request.reward.simulator is not None) != request.simulates:
        yield "The swarm's `reward` and the model's `fitness` must both be simulators, or neither."
    if request.reward and is_rollout(request.reward) != is_rollout(request.scorer):
        yield "The swarm's `reward` and the model's `fitness` must both be a `Rollout`, or neither."
    if swarm and request.simulates and swarm.distance in ("predictions", "wasserstein", "entropy"):
        yield (
            "On a simulator, walkers meet different inputs, so their predictions cannot be "
            f"compared. Use 'auto', 'weights' or a function. Received: distance={swarm.distance!r}"
        )


def _find_conflicts_with_limits(request: Request) -> Iterator[str]:
    if any(scorer.simulator for scorer in request.scorers):
        yield (
            "`subject_to` scores predictions on data, so neither the fitness nor a limit can be a "
            "`Gym`, a `BlackBox` or a `Rollout`. Subtract a penalty from the simulator's reward."
        )
    if request.swarm:
        yield (
            "`subject_to` cannot go with a `Swarm`, whose walkers would each need multipliers of "
            "their own and are compared without any. Leave one of them out."
        )
    if request.sparsity:
        yield (
            "`subject_to` cannot go with `Sparsity`: the network gets a mean of the latest "
            "weights, which would not be sparse. Leave one of them out."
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
    if request.sparsity and any(updater.use_ema for updater in updaters(compiled.optimizer)):
        raise ValueError(
            "`Sparsity` cannot go with `use_ema=True`: `fit` would end by putting the dense "
            "average into the network. Leave one of them out."
        )
    _check_train_step(compiled.network, request)


def _check_train_step(network: keras.Model, request: Request) -> None:
    """A `train_step` of the user's may hold the objective, or a part of it, and is never run.

    It is let pass where a fitness or the network's own `compute_loss` states the objective.
    """
    module = str(getattr(network.train_step, "__module__", ""))
    package = module.partition(".")[0]
    if package in ("keras", "keras_hub"):
        return
    cause = f"{type(network).__name__}.train_step is not used: `ESModel` replaces it"
    has_own_loss = type(network).compute_loss is not keras.Model.compute_loss
    if request.scorer or has_own_loss:
        warnings.warn(f"{cause}. The fitness or `compute_loss` is the objective.", stacklevel=2)
        return
    raise ValueError(
        f"{cause}, so whatever that method adds to the loss would be lost. Move its objective "
        "into the network's `compute_loss`, or pass it as `fitness=`. If the compiled loss is the "
        "whole objective, remove the method, or wrap the network: `keras.Sequential([network])`."
    )


def check_preprocessed(network: keras.Model, x: Tree) -> None:
    """A task of keras-hub takes raw texts, but only in its own `fit`."""
    if getattr(network, "preprocessor", None) is None or x is None:
        return
    leaves = keras.tree.flatten(getattr(x, "element_spec", x))  # of a dataset, or of arrays
    if leaves and _is_text(leaves[0]):
        raise ValueError(
            "`ESModel` does not run the network's `preprocessor`, so it cannot take raw texts. "
            "Pass what `network.preprocessor(texts)` returns, or map a dataset through it."
        )


def _is_text(leaf: object) -> bool:
    """Whether it is a string, or an array, tensor or spec of strings."""
    dtype = str(getattr(leaf, "dtype", ""))
    return isinstance(leaf, str) or any(mark in dtype for mark in ("str", "object", "<U", "|S"))


@contextlib.contextmanager
def naming_untraceable_layers(network: keras.Model, has_data: bool = True) -> Iterator[None]:
    """A layer or a loss in plain NumPy fails as the step is traced, before any weight has moved."""
    try:
        yield
    except Exception as error:
        numpy_errors = [cause for cause in _list_error_chain(error) if _wants_numpy(cause)]
        layer = _find_failing_layer(network, numpy_errors)
        if layer is None:
            notes = getattr(error, "__notes__", ())
            if has_data and numpy_errors and not any("fitness.NumPy" in note for note in notes):
                error.add_note(_NUMPY_LOSS)
            raise
        raise ValueError(
            f"{_describe(layer)} needs plain numbers, as NumPy does, but a compiled step has none "
            "to give. Write it in `keras.ops`, or put the NumPy code in a `keras_es.layers.NumPy`."
        ) from error


def _list_error_chain(error: BaseException) -> list[BaseException]:
    """The error, and then each earlier one during whose handling it was raised."""
    chain = [error]
    earlier = error.__context__
    while earlier and earlier not in chain:
        chain.append(earlier)
        earlier = earlier.__context__
    return chain


def _find_failing_layer(network: keras.Model, errors: list[BaseException]) -> keras.Layer | None:
    """The last of the network's layers whose method appears in these errors' tracebacks."""
    layer_ids = {id(layer) for layer in compat.layers_of(network)}
    failing_layer = None
    for error in errors:
        for frame, _ in traceback.walk_tb(error.__traceback__):
            owner = frame.f_locals.get("self")
            if id(owner) in layer_ids:
                failing_layer = owner
    return failing_layer


def _wants_numpy(error: BaseException) -> bool:
    """Whether code has treated a tensor as a NumPy array: read its numbers, or called a method."""
    if isinstance(error, AttributeError) and ops.is_tensor(error.obj):
        return error.name is not None and hasattr(np.ndarray, error.name)
    assigns_item = re.search("'\\S*Tensor' object does not support item|JAX arrays are", str(error))
    return backend.lacks_values(error) or bool(assigns_item)


def check_trainable(pure: PureNetwork) -> None:
    """Refuse a network with nothing to train, or with trainable weights that noise cannot train."""
    _check_needs_no_backward_pass(pure.network)
    _check_quantized(pure)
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


def _check_needs_no_backward_pass(network: keras.Model) -> None:
    for layer in compat.layers_of(network):
        for weight in compat.own_weights(layer):
            if weight.trainable and weight.overwrite_with_gradient:
                raise ValueError(
                    f"The layer {layer.name!r} needs a backward pass to set its {weight.name!r}, "
                    "which is no weight: Keras overwrites it with its gradient, as it does the "
                    "scales of float8. Freeze that layer, or train it without float8 and quantise "
                    f"it afterwards. Received: {weight.path} with overwrite_with_gradient=True"
                )


def _check_quantized(pure: PureNetwork) -> None:
    """Without LoRA, a quantised layer can train only its bias."""
    quantized = [layer for layer in pure.layers if compat.is_quantized(layer)]
    if not quantized or any(getattr(layer, "lora_enabled", False) for layer in pure.layers):
        return
    cause = "Quantised kernels are integers, so they cannot be trained"
    advice = "Call `enable_lora` on those layers or on the backbone, and `compile` again."
    if not pure.weights:
        raise ValueError(f"{cause}, and the network has no other trainable weights. {advice}")
    if any(layer.trainable_variables for layer in quantized):
        warnings.warn(f"{cause}: only their layers' biases will change. {advice}", stacklevel=3)


def check_sigma(sigma: float, pure: PureNetwork, is_rounded: bool, on_units: bool = False) -> None:
    """Refuse a noise that rounding would take off most of the weights, as their layers read them.

    `is_rounded` says whether the device's products keep only 10 of a float32's 23 bits.
    With `on_units`, sigma is that of the layers' units, whose values are near 1.
    """
    samples = _sample_weights(pure, on_units)
    gaps = []  # from each sampled weight to the next number that its layer can tell from it
    for sample in samples:
        gap = np.spacing(np.abs(sample)).astype("float64")
        if is_rounded and sample.dtype == "float32":
            gap = gap * _TF32_COARSENESS
        gaps.append(gap)
    # Half a gap is where rounding starts to keep the noise.
    half_gap = float(np.median(np.hstack(gaps))) / 2
    if sigma <= half_gap:
        dtypes = sorted({sample.dtype.name for sample in samples})
        cause = f"weights that their layers read as {' and '.join(dtypes)}"
        way_out = ""
        if is_rounded and dtypes == ["float32"]:
            cause = "this device, which multiplies weights in TF32"
            way_out = f" Or call `{backend.WITHOUT_TF32}`."
        elif "float16" in dtypes or "bfloat16" in dtypes:
            way_out = " Or give the layers the dtype policy 'float32'."
        raise ValueError(
            f"`sigma` is too small for {cause}: rounding would undo the noise on most of them. The "
            f"smallest that works is {1.01 * half_gap:.3g}.{way_out} Received: sigma={sigma:.3g}"
        )


def _sample_weights(pure: PureNetwork, as_ones: bool) -> list[np.ndarray]:
    """For each variable, a vector of evenly spaced weights, in the dtype that its layer reads."""
    weight_count = sum(math.prod(weight.shape) for weight in pure.weights)
    stride = 1 + weight_count // _SAMPLED_WEIGHTS
    computed_dtypes = compat.computed_dtypes(pure.network)
    samples = []
    for weight in pure.weights:
        sample = ops.convert_to_numpy(ops.ravel(weight)[::stride])
        if as_ones:
            sample = np.ones_like(sample)
        samples.append(sample.astype(computed_dtypes.get(id(weight), weight.dtype)))
    return samples


def check_precision(optimizer: keras.Optimizer) -> None:
    """Refuse weights of a dtype in which Keras's Adam and its kin would make steps of zero."""
    kinds = (keras.optimizers.Adam, keras.optimizers.Nadam, keras.optimizers.Lamb)
    for updater in updaters(optimizer):
        if not isinstance(updater, kinds):
            continue
        for dtype in {weight.dtype for weight in compat.updated_weights(updater)}:
            if np.asarray(updater.beta_2, dtype) == 1:
                raise ValueError(
                    f"`{type(updater).__name__}` cannot move weights of dtype {dtype}, in which "
                    f"its `beta_2` rounds to 1. Use the policy 'mixed_{dtype}', or pass "
                    f"`beta_2=0.99`. Received: beta_2={updater.beta_2}"
                )


def assigning_own_weights(analysis: Analysis) -> list[str]:
    """A sentence on each trainable weight that its own layer assigns during a pass."""
    sentences = []
    for variable, layer in analysis.assigned.values():
        if id(variable) in analysis.positions:
            sentences.append(
                f"{_describe(layer)} assigns its own trainable weight {variable.name!r}"
            )
    return sentences


def add_unlisted_state(pure: PureNetwork, analysis: Analysis, request: Request) -> bool:
    """Add to the buffers what Keras does not list, such as a stateful RNN's state.

    Returns whether there was any. Frozen weights become buffers too, if a layer assigns one.
    """
    if any(id(variable) in analysis.assigned for variable in pure.frozen):
        pure.buffers = list(pure.untrained)  # all, so that their number tells which they are
    listed = pure.weights + pure.buffers + pure.network.metrics_variables
    listed_ids = {id(variable) for variable in listed}
    unlisted = []
    for variable, layer in analysis.assigned.values():
        if id(variable) not in listed_ids:
            _check_can_keep_state(layer, variable, request)
            unlisted.append(variable)
    pure.buffers += unlisted
    return bool(unlisted)


def _check_can_keep_state(layer: keras.Layer, variable: keras.Variable, request: Request) -> None:
    cause = f"{_describe(layer)} is stateful: it keeps {variable.name!r} from one batch to the next"
    if request.swarm:
        raise ValueError(
            f"{cause}, and a swarm's walkers cannot share it. Leave `swarm` out, or pass "
            "whole sequences with `stateful=False`."
        )
    if keras.backend.backend() == "jax":
        raise ValueError(
            f"{cause}, which Keras's loops drop on JAX. Use TensorFlow, or pass whole "
            "sequences with `stateful=False`."
        )


def _describe(layer: keras.Layer) -> str:
    return f"The layer {layer.name!r} ({type(layer).__name__})"
