"""The network as a quick function of NumPy arrays, on given weights."""

import contextlib
import functools
import itertools
import warnings
from collections.abc import Callable, Iterator
from typing import NamedTuple

import keras
import numpy as np
from keras import activations, layers, ops
from scipy import special

from keras_es.backends import backend
from keras_es.core import Tensor, Tree, compat, trees
from keras_es.core.compat import Scope, call_network, overriding
from keras_es.core.trees import agrees


def check_kinds(network: keras.Model, has_episodes: bool) -> None:
    """Refuse Keras's own such layers, which are known without any input."""
    for layer in compat.layers_of(network):
        is_carried = has_episodes and isinstance(layer, keras.layers.RNN)
        if getattr(layer, "stateful", False) and not is_carried:
            raise _keeps_state(layer)
        if isinstance(layer, keras.layers.SpectralNormalization) and layer.trainable_weights:
            raise _assigns_weights(layer)


class Effects(NamedTuple):
    """What a pass of the network does besides giving outputs."""

    assigned: list[int]  # the ids of variables
    losses: int  # the number of `add_loss` terms, with those of activity regularisers


def check_effects(network: keras.Model, run: Callable[[bool], Tree]) -> Effects:
    """Refuse layers that keep state, or that act only in training, which a simulator never does.

    `run` calls the network, and is told whether it is training. The result is that of a pass in
    inference, whose assigned variables are then the seeds that it uses.
    """
    acting = _effects_of(run, training=False)
    training = acting
    with contextlib.suppress(Exception):  # a policy need not have a training mode that works
        training = _effects_of(run, training=True)
    if training.losses > acting.losses:
        raise ValueError(
            "A simulator runs the network in inference mode, so it would drop the terms that this "
            "network passes to `add_loss` only in training. Add them whatever `training` is, or "
            f"remove them. Received: network={network.name!r}"
        )
    for layer in compat.layers_of(network):
        for variable in compat.own_variables(layer):
            if id(variable) in acting.assigned:
                raise _keeps_state(layer)
            if id(variable) in training.assigned and variable.trainable:
                raise _assigns_weights(layer)
    return acting


def _effects_of(run: Callable[[bool], Tree], training: bool) -> Effects:
    with Scope() as scope:
        run(training)
    return Effects(list(scope.state_mapping), len(scope.losses))


def _keeps_state(layer: keras.Layer) -> ValueError:
    return ValueError(
        "This simulator cannot run this stateful layer: no call of the policy would see what the "
        "last one left. A `Gym` carries the state of an RNN with `stateful=True`. For any other "
        "state, make it an input and an output of the network, and keep it in a `BlackBox` "
        f"function. Received: {_named(layer)}"
    )


def _assigns_weights(layer: keras.Layer) -> ValueError:
    return ValueError(
        "A simulator runs the network in inference mode, so a layer that assigns its own weights "
        "in training would never do so. Give the weights a constraint instead, such as "
        f"`kernel_constraint='max_norm'`. Received: {_named(layer)}"
    )


def _named(layer: keras.Layer) -> str:
    return f"{type(layer).__name__} layer {layer.name!r}"


class Recurrence:
    """For a network without such layers, the state is empty."""

    def __init__(self, network: keras.Model) -> None:
        within = [one for one in compat.layers_of(network) if isinstance(one, keras.layers.RNN)]
        self._network, self._within = network, within
        self.layers = [layer for layer in within if layer.stateful]

    def first_states(self, episodes: int) -> Tree:
        return trees.to_numpy([layer.get_initial_state(episodes) for layer in self.layers])

    def call(self, x: Tree, states: Tree, training: bool = False) -> tuple[Tree, Tree]:
        """The network's outputs, and the next states."""
        with self.carrying(states := list(states)):
            return call_network(self._network, x, training), states

    @contextlib.contextmanager
    def carrying(self, states: list[Tree]) -> Iterator[None]:
        """Meanwhile, each layer starts from its entry of `states`, and leaves the next there."""
        with contextlib.ExitStack() as stack:
            for place, layer in enumerate(self.layers):
                call = functools.partial(_carrying, layer, states, place)
                stack.enter_context(overriding(layer, call=call))
            yield

    def warn_of_forgetting(self) -> None:
        for layer in self._within:
            x = getattr(layer, "input", None)
            if isinstance(x, keras.KerasTensor) and x.shape[1] == 1 and not layer.stateful:
                warnings.warn(
                    f"The layer {layer.name!r} reads one time step at each call, and then forgets "
                    "it. To remember within an episode, give it `stateful=True`, and give the "
                    "network's `keras.Input` a `batch_size` of 1.",
                    stacklevel=2,
                )


def _carrying(
    layer: keras.layers.RNN,
    states: list[Tree],
    place: int,
    sequences: Tensor,
    initial_state: Tree = None,
    **options: Tree,
) -> Tree:
    start = states[place] if initial_state is None else initial_state
    # A loop of one turn costs more than its cell.
    unroll = layer.unroll or sequences.shape[1] == 1
    with overriding(layer, stateful=False, return_state=True, unroll=unroll):
        outputs, *last = type(layer).call(layer, sequences, initial_state=start, **options)
    states[place] = last
    return (outputs, *last) if layer.return_state else outputs


_Function = Callable[[np.ndarray], np.ndarray]
_ACTIVATIONS: dict[Callable[..., object], _Function | None] = {
    activations.linear: None,
    activations.relu: lambda z: np.maximum(z, 0),
    activations.tanh: np.tanh,
    activations.sigmoid: special.expit,
    activations.softmax: lambda z: special.softmax(z, -1),
}


class _Dense(NamedTuple):
    kernel: int  # its place among the network's weights
    bias: int | None
    activation: _Function | None


class Perceptron(NamedTuple):
    """A plain stack of Dense layers, in NumPy.

    One call into a backend takes longer than such a policy does, and than many environments' steps.
    """

    stack: list[_Dense]

    @classmethod
    def of(cls, network: keras.Model) -> "Perceptron | None":
        """None for any other network."""
        if type(network) is not keras.Sequential or not network.built:
            return None
        places = {id(weight): place for place, weight in enumerate(network.weights)}
        stack = []
        for layer in network.layers:
            if layer.dtype_policy.name != "float32" or keras.config.floatx() != "float32":
                return None
            if layer.activity_regularizer is not None:
                return None
            if type(layer) is layers.Flatten and layer.data_format == "channels_last":
                continue
            is_dense = type(layer) is layers.Dense and len(layer.input.shape) == 2
            if not is_dense or layer.activation not in _ACTIVATIONS:
                return None
            if layer.lora_enabled or compat.is_quantized(layer):
                return None
            bias = places.get(id(layer.bias))
            stack.append(_Dense(places[id(layer.kernel)], bias, _ACTIVATIONS[layer.activation]))
        return cls(stack)

    def bound(self, weights: list[np.ndarray]) -> _Function:
        """From (candidates, episodes, ...) to outputs. Any weight may be a stack of candidates."""
        steps = [
            (weights[kernel], None if bias is None else weights[bias][..., None, :], activation)
            for kernel, bias, activation in self.stack
        ]

        @np.errstate(all="ignore")  # outputs that are not finite end their episodes
        def policy(x: np.ndarray) -> np.ndarray:
            x = x.reshape(*x.shape[:2], -1)
            for kernel, bias, activation in steps:
                x = x @ kernel
                if bias is not None:
                    x += bias
                if activation is not None:
                    x = activation(x)
            return x

        return policy


_ROUNDING = 2e-5  # of float32, over a few layers


class Compiling(NamedTuple):
    """What `compile` was told. A `jit_compile` of None means XLA where that can run."""

    run_eagerly: bool
    jit_compile: bool | None


class Action(NamedTuple):
    """What one call of a policy gives."""

    outputs: Tree
    penalties: np.ndarray | None = None  # the sum of the network's `add_loss` terms, if it has any


class Policies:
    def __init__(
        self,
        network: keras.Model,
        compiling: Compiling,
        prepare: Callable[[Tree], Tree] = lambda x: x,
    ) -> None:
        """`prepare` turns what a policy is given into the network's inputs."""
        self._network, self._prepare, self._recurrence = network, prepare, Recurrence(network)
        self._effects: Effects | None = None  # known after the first call
        compiler: Callable[..., Tree] = _eagerly
        if not compiling.run_eagerly:
            compiler = functools.partial(backend.compile_policy, jit_compile=compiling.jit_compile)
        self._single = compiler(self._run)
        self._episodes = compiler(self._run_episodes)
        self._stacked = compiler(self._run_stacked)
        self._needs_backend = compiling.run_eagerly

    def single(self, weights: list[np.ndarray], seed: int) -> Callable[[Tree], Action]:
        """A function of a batch of inputs. `seed` is for layers that are random in inference."""
        policy = self._single(weights)
        calls = itertools.count()

        def call(x: Tree) -> Action:
            outputs, _, penalty = policy((x, self._draw(x, seed, next(calls)), []))
            return Action(outputs, *penalty)

        return call

    def stacked(
        self, weights: list[np.ndarray], stacks: dict[int, np.ndarray], seed: int, width: int
    ) -> Callable[[np.ndarray], Action]:
        """From `width` inputs for each candidate to their outputs, in one call.

        Each is an episode's, and has a penalty of its own. Recurrent layers carry their state from
        call to call.
        """
        if self._perceptron:
            bound = self._perceptron.bound([stacks.get(i, w) for i, w in enumerate(weights)])
            return lambda x: Action(bound(x))
        states, calls = self._recurrence.first_states(width), itertools.count()
        if stacks:
            count = len(next(iter(stacks.values())))
            states = keras.tree.map_structure(lambda one: np.stack([one] * count), states)
            shared = {index: weight for index, weight in enumerate(weights) if index not in stacks}
            policy = self._stacked((shared, stacks))
        else:
            policy = self._episodes(weights)

        def call(x: np.ndarray) -> Action:
            nonlocal states
            seeds = self._draw(x[0], seed, next(calls))
            outputs, states, penalties = policy((x if stacks else x[0], seeds, states))
            return Action(outputs, *penalties)

        return call

    @functools.cached_property
    def _perceptron(self) -> Perceptron | None:
        """It is tried on random weights and inputs, so that every worker decides alike."""
        network, rng = self._network, np.random.default_rng(0)
        if self._needs_backend or (perceptron := Perceptron.of(network)) is None:
            return None
        shapes = [
            (4, *(side or 1 for side in network.input_shape[1:])),
            *(w.shape for w in network.weights),
        ]
        x, *weights = (rng.standard_normal(shape, "float32") for shape in shapes)
        weights = [weight / np.float32(np.sqrt(len(weight))) for weight in weights]
        with keras.device("cpu:0"):
            plain = self._run(trees.to_tensors(weights), (ops.array(x), [], []))[0]
        is_alike = agrees(lambda: perceptron.bound(weights)(x[None])[0], plain, _ROUNDING)
        return perceptron if is_alike else None

    def _draw(self, x: Tree, seed: int, call: int) -> list[np.ndarray]:
        """A state for each seed that the network uses. The first call checks its layers."""
        if self._effects is None:
            inputs = self._prepare(trees.to_tensors(x))
            states = self._recurrence.first_states(len(x)) if self._recurrence.layers else []
            run = functools.partial(self._recurrence.call, inputs, states)
            self._effects = check_effects(self._network, run)
        if not self._effects.assigned:
            return []
        rng = np.random.default_rng([seed, call])
        return list(rng.integers(2**30, size=(len(self._effects.assigned), 2), dtype="int32"))

    def _run(self, weights: list[Tensor], inputs: Tree) -> Tree:
        """The outputs, the next states, and a list of the penalty, which is empty without one."""
        values = dict(zip(map(id, self._network.weights), weights, strict=True))
        x, drawn, states = inputs
        seeds = dict(zip(self._effects.assigned if self._effects else (), drawn, strict=True))

        def lookup(variable: keras.Variable) -> Tensor | None:
            if id(variable) in seeds:
                return ops.cast(seeds[id(variable)], variable.dtype)
            return values.get(id(variable))

        with Scope(lookup) as scope:
            outputs, states = self._recurrence.call(self._prepare(x), states)
        terms = [ops.cast(ops.sum(term), keras.config.floatx()) for term in scope.losses]
        return outputs, states, [sum(terms)] if terms else []

    def _run_episodes(self, weights: list[Tensor], inputs: Tree) -> Tree:
        """As `_run`, with a penalty for each row, since some rows belong to no live episode."""
        outputs, next_states, penalty = self._run(weights, inputs)
        if not penalty:
            return outputs, next_states, []
        x, seeds, states = inputs

        def penalty_of(episode: Tree) -> Tensor:
            row, row_states = keras.tree.map_structure(lambda part: part[None], episode)
            return self._run(weights, (row, seeds, row_states))[2][0]

        return outputs, next_states, [ops.vectorized_map(penalty_of, (x, states))]

    def _run_stacked(self, weights: Tree, inputs: Tree) -> Tree:
        (shared, stacks), (x, seeds, states) = weights, inputs

        def one(row: Tree) -> Tree:
            merged = {**shared, **row[0]}
            own = [merged[index] for index in sorted(merged)]
            return self._run_episodes(own, (row[1], seeds, row[2]))

        return ops.vectorized_map(one, (stacks, x, states))


def _eagerly(function: Callable[[Tree, Tree], Tree]) -> Callable[[Tree], Callable[[Tree], Tree]]:
    return lambda weights: lambda x: trees.to_numpy(function(*trees.to_tensors((weights, x))))
