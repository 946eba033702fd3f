"""Private parts of Keras's layers: their sublayers, variables, calls and quantisation."""

import contextlib
import importlib
import types
from collections.abc import Callable, Iterable, Iterator, Sequence

import keras

from keras_es.core import Tensor, Tree
from keras_es.core.compat.overrides import Context, overriding

# Sublayers.


def layers_of(layer: keras.Layer) -> list[keras.Layer]:
    """List the layer itself, and then the layers within it at any depth."""
    return layer._flatten_layers()


def operations_of(layer: keras.Layer) -> list[keras.Operation]:
    """List the layers directly within a layer, and a Functional model's operations between them."""
    operations = getattr(layer, "operations", None)
    if operations:
        return operations
    return layer._flatten_layers(include_self=False, recursive=False)


# Variables. Those that a layer owns exclude the ones of its sublayers.


def own_weights(layer: keras.Layer) -> list[keras.Variable]:
    """List the variables that the layer itself created as trainable, even if they are frozen."""
    return layer._trainable_variables


def own_buffers(layer: keras.Layer) -> list[keras.Variable]:
    """Return the very list in which the layer keeps the variables it created as non-trainable."""
    return layer._non_trainable_variables


def own_variables(layer: keras.Layer) -> list[keras.Variable]:
    """List the layer's `own_weights`, and then its `own_buffers`."""
    return [*own_weights(layer), *own_buffers(layer)]


def own_parameters(layer: keras.Layer) -> list[keras.Variable]:
    """List the layer's `own_weights`, and the buffers that replace a quantised layer's kernel."""
    if is_quantized(layer):
        return own_variables(layer)
    return own_weights(layer)


def list_as_state(layer: keras.Layer, variables: list[keras.Variable]) -> None:
    """Attach variables to a layer in the way of a seed generator's state.

    Keras's loops on JAX then carry the variables from step to step, and no saved file holds them.
    """
    layer._seed_generators.extend(types.SimpleNamespace(state=variable) for variable in variables)


def adopt_variables(
    layer: keras.layers.EinsumDense, kernel: keras.Variable, bias: keras.Variable | None
) -> None:
    """Build the layer on variables that exist already."""
    layer._kernel = kernel
    layer.bias = bias
    layer.built = True


def computed_dtypes(network: keras.Model) -> dict[int, str]:
    """Map each variable's `id` to the dtype in which its layer reads it.

    Under a mixed policy, that dtype is narrower than the variable's own.
    """
    dtypes = {}
    for layer in layers_of(network):
        for variable in own_variables(layer):
            dtypes[id(variable)] = layer.compute_dtype if variable._autocast else variable.dtype
    return dtypes


# Quantisation.


def is_quantized(operation: keras.Operation) -> bool:
    return getattr(operation, "quantization_mode", None) is not None


def detach_policy(layer: keras.Layer) -> None:
    """Replace the `DTypePolicyMap` that a layer shares with others by the layer's entry in it.

    Keras 3.15 cannot save a quantised layer that shares such a map.
    """
    if isinstance(layer.dtype_policy, keras.dtype_policies.DTypePolicyMap):
        layer._dtype_policy = layer.dtype_policy[layer.path]


@contextlib.contextmanager
def unquantized(layer: keras.Layer, network: keras.Model) -> Iterator[None]:
    """Within the block, the network's config describes this quantised layer as one of floats."""
    if layer.compute_dtype == layer.variable_dtype:
        float_policy = keras.DTypePolicy(layer.compute_dtype)
    else:
        float_policy = keras.DTypePolicy(f"mixed_{layer.compute_dtype}")
    policies_by_id = {id(other.dtype_policy): other.dtype_policy for other in layers_of(network)}
    with contextlib.ExitStack() as stack:
        for policy in policies_by_id.values():
            if isinstance(policy, keras.dtype_policies.DTypePolicyMap):
                other_entries = dict(policy._policy_map)
                other_entries.pop(layer.path, None)
                stack.enter_context(overriding(policy, _policy_map=other_entries))
        stack.enter_context(overriding(layer, _dtype_policy=float_policy, quantization_config=None))
        yield


# Calls.


def is_stock(layer: keras.Layer, bases: Iterable[type], methods: Sequence[str]) -> bool:
    """Whether the layer is an instance of one of `bases`, and has replaced none of `methods`."""
    if "call" in vars(layer):
        return False
    for base in bases:
        if isinstance(layer, base) and _inherits_methods(type(layer), base, methods):
            return True
    return False


def _inherits_methods(cls: type, base: type, methods: Sequence[str]) -> bool:
    return all(getattr(cls, name, None) is getattr(base, name, None) for name in methods)


def call_name(operation: keras.Operation) -> str:
    """Return the name of the method that Keras runs when the operation is called."""
    return "quantized_call" if is_quantized(operation) else "call"


def added_loss_ids(layer: keras.Layer) -> set[int]:
    """Return the very set by which a layer knows its own `add_loss` terms."""
    return layer._loss_ids


def call_network(network: keras.Model, x: Tree, training: bool | None) -> Tree:
    """Call the network without cuDNN, and with `training` if it takes that argument."""
    with without_cudnn(network):
        if network._call_has_training_arg:
            return network(x, training=training)
        return network(x)


@contextlib.contextmanager
def without_cudnn(operation: keras.Operation) -> Iterator[None]:
    """Within the block, each LSTM and GRU inside the operation runs its cell, and not cuDNN.

    cuDNN would bypass the cell, and runs neither under XLA nor on a CPU.
    """
    layers = layers_of(operation) if isinstance(operation, keras.Layer) else []
    with contextlib.ExitStack() as stack:
        for layer in layers:
            if isinstance(layer, keras.layers.LSTM | keras.layers.GRU):
                stack.enter_context(overriding(layer, use_cudnn=False, supports_jit=True))
        yield


def call_cell(cell: keras.Layer, x: Tree, states: Tree, training: bool | None) -> Tree:
    """Run a recurrent cell for one time step, with `training` if it takes that argument."""
    if cell._call_has_training_arg:
        return cell(x, states, training=training)
    return cell(x, states)


def run_rnn(step: Callable[..., Tree], sequences: Tree, states: Tree, **options: Tree) -> Tree:
    """Run the loop inside an `RNN`. Return the last output, all outputs and the last states."""
    module = importlib.import_module(f"keras.src.backend.{keras.backend.backend()}.rnn")
    return module.rnn(step, sequences, states, **options)


def renormalizes(layer: keras.layers.BatchNormalization) -> bool:
    """Whether the layer uses batch renormalisation, which Keras 3.13 lacks."""
    return bool(getattr(layer, "renorm", False))


def recording_moments(layer: keras.layers.BatchNormalization, noted: list[Tensor]) -> Context:
    """Within the block, a layer that computes a batch's mean and variance puts them in `noted`."""

    def compute_moments(x: Tensor, mask: Tensor | None) -> tuple[Tensor, ...]:
        noted[:] = type(layer)._moments(layer, x, mask)
        return tuple(noted)

    return overriding(layer, _moments=compute_moments)
