"""A Keras network as a pure function of its weights."""

import contextlib
import math
from collections.abc import Callable, Iterable, Sequence
from typing import TypeAlias

import keras
import numpy as np
from keras import ops

from keras_es import layers
from keras_es.core import Calls, Key, Tensor, Tree, compat
from keras_es.core.compat import Scope, call_network, is_seed, overriding
from keras_es.rules.lora import FactoredCall
from keras_es.rules.rnn_loop import replacing_rnn_loops
from keras_es.sampling import noise

# Gives a variable's value in some pass, or None to leave the variable as it is.
Lookup: TypeAlias = Callable[[keras.Variable], Tensor | None]

_TRIAL_NOISE = 0.5  # over the size of a newly initialised weight


class PureNetwork:
    """A built network, with its variables in a fixed order. A pass changes none of them.

    Attributes:
        weights: The trainable variables. "A weight's index" is its index in this list.
        untrained: The other variables, but for the states of random generators.
        buffers: Those of `untrained` that layers keep up to date, such as a BatchNorm's statistics.
        factored: For each layer with LoRA, the call that runs its factors as layers of their own.
        layers: The network's layers at any depth, and then those factors.
        calls_host: Whether any layer calls NumPy.
    """

    def __init__(self, network: keras.Model) -> None:
        self.network = network
        self.weights = list(network.trainable_variables)
        self.untrained = [
            variable for variable in network.non_trainable_variables if not is_seed(variable)
        ]
        network_and_layers = compat.layers_of(network)
        parameter_ids: set[int] = set()
        for layer in network_and_layers:
            parameter_ids.update(id(variable) for variable in compat.own_parameters(layer))
        # A pass reads frozen weights where they are, so only the rest is part of a step's state.
        self.buffers = [
            variable for variable in self.untrained if id(variable) not in parameter_ids
        ]
        self.factored = {
            layer: FactoredCall(layer) for layer in network_and_layers if FactoredCall.serves(layer)
        }
        self.layers = network_and_layers[1:]
        for call in self.factored.values():
            self.layers.extend(call.factors)
        self.calls_host = bool(layers.within(network))
        self._streams = _number_random_streams(network)

    @property
    def frozen(self) -> list[keras.Variable]:
        """The `untrained` variables that are not `buffers`."""
        buffer_ids = {id(variable) for variable in self.buffers}
        return [variable for variable in self.untrained if id(variable) not in buffer_ids]

    def call_of(self, operation: keras.Operation) -> Callable[..., Tree]:
        """The function that a pass runs for the operation, unless the pass replaces it."""
        if operation in self.factored:
            return self.factored[operation]
        return getattr(operation, compat.call_name(operation))

    def random_state(self, key: Key) -> Lookup:
        """A lookup for the state of each `SeedGenerator` under `key`, and for no other variable.

        So the passes of a step share their dropout masks, and there is no state to save.
        """
        states = {}
        if self._streams:
            streams = np.array(list(self._streams.values()), "uint32")
            rows = ops.unstack(_derive_seed_states(key, streams))
            states = dict(zip(self._streams, rows, strict=True))

        def lookup(variable: keras.Variable) -> Tensor | None:
            if not is_seed(variable):
                return None
            if id(variable) in states:
                return ops.cast(states[id(variable)], variable.dtype)
            # A generator that the network does not list, such as Keras's global one.
            return ops.cast(_derive_seed_states(key, 0), variable.dtype)

        return lookup

    def scope(
        self,
        weights: Sequence[Tensor | Callable[[], Tensor]],
        buffers: list[Tensor],
        random_state: Lookup,
    ) -> Scope:
        """A scope for one pass. A weight given as a function is formed only if it is read."""
        variable_ids = [id(variable) for variable in self.weights + self.buffers]
        values = dict(zip(variable_ids, [*weights, *buffers], strict=True))

        def lookup(variable: keras.Variable) -> Tensor | None:
            value = values.get(id(variable))
            if value is None:
                return random_state(variable)
            return value() if callable(value) else value

        return Scope(lookup)

    def constrain(self, weights: list[Tensor]) -> list[Tensor]:
        """Applies each trainable variable's constraint to its value in `weights`."""
        return constrained(self.weights, weights)

    def predict_perturbed(self, x: Tree) -> Tree:
        """The predictions under fixed random noise on every weight, within its constraint."""
        rng = np.random.default_rng(0)
        weights = []
        for variable in self.weights:
            size = _TRIAL_NOISE / math.sqrt(math.prod(variable.shape[:-1]))
            drawn = size * rng.standard_normal(variable.shape, "float32")
            weights.append(variable.value + ops.cast(drawn, variable.dtype))
        buffers = [variable.value for variable in self.buffers]
        with self.scope(self.constrain(weights), buffers, self.random_state(noise.key_of(0))):
            return self.run(x, {})

    def run(self, x: Tree, calls: Calls) -> Tree:
        """The predictions in training mode, with some layers' `calls` replaced. Needs a scope."""
        with contextlib.ExitStack() as stack:
            for layer, call in {**self.factored, **calls}.items():
                stack.enter_context(overriding(layer, **{compat.call_name(layer): call}))
            stack.enter_context(replacing_rnn_loops(calls.values()))
            return call_network(self.network, x, training=True)


def _number_random_streams(network: keras.Model) -> dict[int, int]:
    """A number from 1 upwards for each `SeedGenerator` of the network, by the `id` of its state.

    Layers that were given one seed, to crop an image and its mask alike, share a number.
    """
    stream_by_seed: dict[int, int] = {}
    streams = {}
    for variable in network.variables:
        if is_seed(variable):
            seed = int(variable.numpy()[0])
            streams[id(variable)] = stream_by_seed.setdefault(seed, len(stream_by_seed) + 1)
    return streams


def _derive_seed_states(key: Key, streams: np.ndarray | int) -> Tensor:
    """A generator's state for each of these streams under `key`: uint32 of (*streams.shape, 2)."""
    words = ops.stack(noise.fold_in(key, streams), -1)
    # 30 bits leave room to count up, in a dtype that may be signed.
    return ops.right_shift(words, np.uint32(2))


def merge_calls(replacements: Iterable[Calls]) -> dict[keras.Layer, Callable[..., Tensor]]:
    """Joins several sets of replaced calls into one. For the same layer, the later call wins."""
    joined: dict[keras.Layer, Callable[..., Tensor]] = {}
    for calls in replacements:
        joined.update(calls)
    return joined


def constrained(variables: list[keras.Variable], weights: list[Tensor]) -> list[Tensor]:
    """Applies each variable's constraint, if it has one, to its value in `weights`."""
    results = []
    for variable, weight in zip(variables, weights, strict=True):
        if variable.constraint is not None:
            weight = variable.constraint(weight)
        results.append(weight)
    return results
