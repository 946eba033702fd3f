"""A Keras network as a pure function of its weights, and as a config that can be copied."""

import contextlib
import inspect
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import keras
import numpy as np
from keras import ops

from keras_es import layers
from keras_es.core import Calls, Key, Tensor, Tree, compat
from keras_es.core.compat import Scope, call_network, is_seed, overriding
from keras_es.rules.cells import threaded
from keras_es.rules.lora import Factored
from keras_es.sampling import noise

Lookup: TypeAlias = Callable[[keras.Variable], Tensor | None]
_TRIAL_NOISE = 0.5  # over the size of a newly initialised weight


class PureNetwork:
    """A built network, with its variables in a fixed order."""

    def __init__(self, network: keras.Model) -> None:
        self.network = network
        self.weights = list(network.trainable_variables)
        self.untrained = [v for v in network.non_trainable_variables if not is_seed(v)]
        within = compat.layers_of(network)
        frozen = {id(variable) for one in within for variable in compat.own_parameters(one)}
        # A pass reads frozen weights where they are, so only the rest is part of a step's state.
        self.buffers = [v for v in self.untrained if id(v) not in frozen]
        self.factored = {layer: Factored(layer) for layer in filter(Factored.serves, within)}
        self.calls_host = bool(layers.within(network))
        self.layers = within[1:] + [f for one in self.factored.values() for f in one.factors]
        # Layers that were given one seed, to crop an image and its mask alike, share a stream.
        seeds = {id(v): int(v.numpy()[0]) for v in network.variables if is_seed(v)}
        distinct = list(dict.fromkeys(seeds.values()))
        self._streams = {name: 1 + distinct.index(seed) for name, seed in seeds.items()}

    @property
    def frozen(self) -> list[keras.Variable]:
        changing = set(map(id, self.buffers))
        return [variable for variable in self.untrained if id(variable) not in changing]

    def call_of(self, operation: keras.Operation) -> Callable[..., Tree]:
        """What a pass runs for it, unless that is replaced."""
        return self.factored.get(operation) or getattr(operation, compat.call_name(operation))

    def random_state(self, key: Key) -> Lookup:
        """The state of each `SeedGenerator` under `key`, and None for other variables.

        So the passes of a step share their dropout masks, and there is no state to save.
        """

        def words(streams: Tree) -> Tensor:
            # 30 bits leave room to count up, in a dtype that may be signed.
            return ops.right_shift(ops.stack(noise.fold_in(key, streams), -1), np.uint32(2))

        streams = np.array(list(self._streams.values()), "uint32")
        rows = (
            dict(zip(self._streams, ops.unstack(words(streams)), strict=True))
            if len(streams)
            else {}
        )

        def state(variable: keras.Variable) -> Tensor | None:
            if not is_seed(variable):
                return None
            return ops.cast(
                rows[id(variable)] if id(variable) in rows else words(0), variable.dtype
            )

        return state

    def scope(
        self,
        weights: Sequence[Tensor | Callable[[], Tensor]],
        buffers: list[Tensor],
        random_state: Lookup,
    ) -> Scope:
        """A scope for one pass. A weight given as a function is formed only if it is read."""
        values = dict(zip(map(id, self.weights + self.buffers), [*weights, *buffers], strict=True))

        def lookup(variable: keras.Variable) -> Tensor | None:
            value = values.get(id(variable))
            if value is None:
                return random_state(variable)
            return value() if callable(value) else value

        return Scope(lookup)

    def constrain(self, weights: list[Tensor]) -> list[Tensor]:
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
        """The predictions in training mode. Call it inside a scope."""
        with contextlib.ExitStack() as stack:
            for layer, call in {**self.factored, **calls}.items():
                stack.enter_context(overriding(layer, **{compat.call_name(layer): call}))
            stack.enter_context(threaded(calls.values()))
            return call_network(self.network, x, training=True)


def merged(parts: Iterable[Calls]) -> dict[keras.Layer, Callable[..., Tensor]]:
    return {layer: call for calls in parts for layer, call in calls.items()}


def constrained(variables: list[keras.Variable], weights: list[Tensor]) -> list[Tensor]:
    pairs = zip(variables, weights, strict=True)
    return [w if v.constraint is None else v.constraint(w) for v, w in pairs]


def network_config(network: keras.Model) -> dict[str, Any]:
    """Without what any model in it was once compiled with: a lambda there would break loading."""
    with contextlib.ExitStack() as stack:
        for layer in compat.layers_of(network):
            if getattr(layer, "compiled", False):
                stack.enter_context(overriding(layer, compiled=False))
        return keras.saving.serialize_keras_object(network)


def alterations(network: keras.Model) -> dict[str, Any]:
    """The layers' quantisation and LoRA. A config lacks those of layers within a layer."""
    found: dict[str, Any] = {}
    for place, layer in enumerate(_with_variables(network)):
        own = {}
        if compat.is_quantized(layer):
            config = getattr(layer, "quantization_config", None)
            own["quantize"] = [layer.quantization_mode, keras.saving.serialize_keras_object(config)]
        if getattr(layer, "lora_enabled", False):
            own["lora"] = [layer.lora_rank, layer.lora_alpha]
        found |= {str(place): own} if own else {}
    return found


def alter(network: keras.Model, wanted: dict[str, Any]) -> None:
    """Gives a network that was built from a config those of the `alterations` that it lacks."""
    for place, layer in enumerate(_with_variables(network)):
        own = wanted.get(str(place), {})
        if "quantize" in own and not compat.is_quantized(layer):
            mode, config = own["quantize"]
            layer.quantize(mode, config=keras.saving.deserialize_keras_object(config))
        if "quantize" in own:
            compat.detach_policy(layer)
        if "lora" in own and not layer.lora_enabled:
            layer.enable_lora(*own["lora"])


def _with_variables(network: keras.Model) -> list[keras.Layer]:
    return list(filter(compat.own_variables, compat.layers_of(network)))


class NetworkConfig(NamedTuple):
    """A config, with the user's classes and functions that it names."""

    config: dict[str, Any]
    custom_objects: dict[str, Any]
    alterations: dict[str, Any]

    @classmethod
    def of(cls, network: keras.Model) -> "NetworkConfig":
        parts = [p for layer in compat.layers_of(network) for p in (layer, *vars(layer).values())]
        code: list[Any] = [p for p in parts if inspect.isfunction(p)]
        code += [type(p) for p in parts if hasattr(type(p), "get_config")]
        own = [c for c in code if not str(c.__module__).startswith("keras.")]
        with contextlib.ExitStack() as stack:
            for function in own:
                if function.__name__ == "<lambda>":
                    stack.enter_context(_named(function, f"lambda_{id(function)}"))
            names = (keras.saving.get_registered_name, lambda thing: thing.__name__)
            known = {naming(c): c for c in own for naming in names}
            for layer in layers.within(network):  # its function may be anything that can be called
                known[name := f"fn_{id(layer)}"] = layer.fn
                stack.enter_context(layers.named(layer, name))
            return cls(network_config(network), known, alterations(network))

    def build(self) -> keras.Model:
        with keras.saving.custom_object_scope(self.custom_objects):
            network = keras.saving.deserialize_keras_object(self.config)
        alter(network, self.alterations)
        return network


def copy_network(network: keras.Model) -> keras.Model:
    copy = NetworkConfig.of(network).build()
    copy.set_weights(network.get_weights())
    return copy


@contextlib.contextmanager
def _named(function: Any, name: str) -> Iterator[None]:
    """Keras writes a lambda as bytecode, which loses its globals. A name finds the real one."""
    before, function.__name__ = function.__name__, name
    try:
        yield
    finally:
        function.__name__ = before
