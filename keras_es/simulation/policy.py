"""The network as a quick function of NumPy arrays, on given weights."""

import functools
import itertools
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import keras
import numpy as np
from keras import ops

from keras_es.backends import backend
from keras_es.core import Tensor, Tree, trees
from keras_es.core.compat import Scope
from keras_es.core.trees import agrees
from keras_es.simulation.perceptron import Perceptron
from keras_es.simulation.recurrence import Recurrence
from keras_es.simulation.refusals import check_effects

# The weights in which some candidates differ, by their index in `network.weights`. Each has the
# shape (candidates, *weight shape). For the unperturbed network, there are none.
Stacks: TypeAlias = dict[int, np.ndarray]

_ROUNDING = 2e-5  # of float32, over a few layers


def count_candidates(stacks: Stacks) -> int:
    """The length of the stacks. The unperturbed network counts as one candidate."""
    if not stacks:
        return 1
    any_stack = next(iter(stacks.values()))
    return len(any_stack)


class Compiling(NamedTuple):
    """What `compile` was told. A `jit_compile` of None means XLA where that can run."""

    run_eagerly: bool
    jit_compile: bool | None


class PolicyResult(NamedTuple):
    """What one call of a policy gives."""

    outputs: Tree
    penalties: np.ndarray | None = None  # the sum of the network's `add_loss` terms, if it has any


class PassInputs(NamedTuple):
    """What changes from one call of a compiled policy to the next."""

    x: Tree
    seed_states: list[Tensor]  # one of shape (2,) for each seed that the network uses
    states: list[Tree]  # of the stateful RNNs


class PassResult(NamedTuple):
    """What a compiled policy returns."""

    outputs: Tree
    next_states: list[Tree]
    # One tensor, or none without `add_loss` terms. TensorFlow cannot vectorize a result of None.
    optional_penalty: list[Tensor]


class Policies:
    """Makes policies of one network, by binding it to weights. They share what is compiled."""

    def __init__(
        self,
        network: keras.Model,
        compiling: Compiling,
        to_network_inputs: Callable[[Tree], Tree] = lambda x: x,
    ) -> None:
        """`to_network_inputs` turns what a policy is given into what the network is called on."""
        self._network = network
        self._compiling = compiling
        self._to_network_inputs = to_network_inputs
        self._recurrence = Recurrence(network)
        self._seed_ids: list[int] | None = None  # of the seeds it uses; known from the first call
        self.has_penalties = False  # whether the network calls `add_loss`; known from then too
        self._bind_batch = self._compile(self._run_batch)
        self._bind_episodes = self._compile(self.run_episodes)
        self._bind_candidates = self._compile(self._run_candidates)

    def bind_single(self, weights: list[np.ndarray], seed: int) -> Callable[[Tree], PolicyResult]:
        """One candidate, as a function of a batch of inputs. Its penalty is one number.

        `seed` is for layers that are random in inference.
        """
        run = self._bind_batch(weights)
        call_numbers = itertools.count()

        def policy(x: Tree) -> PolicyResult:
            seed_states = self._draw_seed_states(x, seed, next(call_numbers))
            result = run(PassInputs(x, seed_states, states=[]))
            return PolicyResult(result.outputs, *result.optional_penalty)

        return policy

    def bind_stacked(
        self, weights: list[np.ndarray], stacks: Stacks, seed: int, episodes: int
    ) -> Callable[[np.ndarray], PolicyResult]:
        """Several candidates, as one function of inputs of shape (candidates, episodes, ...).

        The outputs and the penalties begin with those two axes. Without `stacks`, they may lack
        the first. Recurrent layers carry their states from call to call. `seed` is for layers that
        are random in inference.
        """
        if self._perceptron is not None:
            merged = [stacks.get(index, weight) for index, weight in enumerate(weights)]
            run_in_numpy = self._perceptron.bind(merged)
            return lambda x: PolicyResult(run_in_numpy(x))

        states = self._recurrence.first_states(episodes)
        if stacks:
            candidates = count_candidates(stacks)
            states = keras.tree.map_structure(lambda state: np.stack([state] * candidates), states)
            shared = {index: weight for index, weight in enumerate(weights) if index not in stacks}
            run = self._bind_candidates((shared, stacks))
        else:
            run = self._bind_episodes(weights)
        call_numbers = itertools.count()

        def policy(x: np.ndarray) -> PolicyResult:
            nonlocal states
            seed_states = self._draw_seed_states(x[0], seed, next(call_numbers))
            if not stacks:
                x = x[0]
            result = run(PassInputs(x, seed_states, states))
            states = result.next_states
            return PolicyResult(result.outputs, *result.optional_penalty)

        return policy

    def _compile(
        self, function: Callable[[Tree, PassInputs], PassResult]
    ) -> Callable[[Tree], Callable[[PassInputs], PassResult]]:
        """`function(weights, inputs)` as `bind(weights)(inputs)`, which takes and gives NumPy."""
        if not self._compiling.run_eagerly:
            return backend.compile_policy(function, self._compiling.jit_compile)

        def run_eagerly(weights: Tree, inputs: PassInputs) -> PassResult:
            result = function(trees.to_tensors(weights), trees.to_tensors(inputs))
            return trees.to_numpy(result)

        return lambda weights: functools.partial(run_eagerly, weights)

    @functools.cached_property
    def _perceptron(self) -> Perceptron | None:
        """The network in NumPy, if it can run there and gives what the backend does."""
        if self._compiling.run_eagerly:
            return None
        perceptron = Perceptron.of(self._network)
        if perceptron is None or not self._agrees_with_backend(perceptron):
            return None
        return perceptron

    def _agrees_with_backend(self, perceptron: Perceptron) -> bool:
        """The trial has seeded random weights and inputs, so that every worker decides alike."""
        rng = np.random.default_rng(0)
        input_shape = [1 if side is None else side for side in self._network.input_shape[1:]]
        x = rng.standard_normal((4, *input_shape), "float32")
        weights = []
        for variable in self._network.weights:
            weight = rng.standard_normal(variable.shape, "float32")
            weights.append(weight / np.float32(np.sqrt(len(weight))))
        with keras.device("cpu:0"):
            inputs = PassInputs(ops.array(x), seed_states=[], states=[])
            expected = self._run_batch(trees.to_tensors(weights), inputs).outputs
        return agrees(lambda: perceptron.bind(weights)(x[None])[0], expected, _ROUNDING)

    def _draw_seed_states(self, x: Tree, seed: int, call_number: int) -> list[np.ndarray]:
        """A state for each seed that the network uses. The first call checks the layers on `x`."""
        seed_count = len(self.find_seeds(x))
        if not seed_count:
            return []
        rng = np.random.default_rng([seed, call_number])
        return list(rng.integers(2**30, size=(seed_count, 2), dtype="int32"))

    def find_seeds(self, x: Tree) -> list[int]:
        """The `id` of each seed that the network uses. One that cannot be played is refused."""
        if self._seed_ids is not None:
            return self._seed_ids
        inputs = self._to_network_inputs(trees.to_tensors(x))
        states = []
        if self._recurrence.layers:  # only then is `x` sure to be one array
            states = self._recurrence.first_states(len(x))
        call_network = functools.partial(self._recurrence.call, inputs, states)
        effects = check_effects(self._network, call_network)
        self._seed_ids = effects.assigned_ids
        self.has_penalties = effects.loss_count > 0
        return self._seed_ids

    def _run_batch(self, weights: list[Tensor | None], inputs: PassInputs) -> PassResult:
        """One candidate on `x` of shape (rows, ...). The penalty is a scalar."""
        weight_ids = [id(variable) for variable in self._network.weights]
        values = dict(zip(weight_ids, weights, strict=True))
        seed_states = {}
        if self._seed_ids is not None:
            seed_states = dict(zip(self._seed_ids, inputs.seed_states, strict=True))

        def look_up(variable: keras.Variable) -> Tensor | None:
            if id(variable) in seed_states:
                return ops.cast(seed_states[id(variable)], variable.dtype)
            return values.get(id(variable))

        with Scope(look_up) as scope:
            x = self._to_network_inputs(inputs.x)
            outputs, next_states = self._recurrence.call(x, inputs.states)
        if not scope.losses:
            return PassResult(outputs, next_states, [])
        terms = [ops.cast(ops.sum(term), keras.config.floatx()) for term in scope.losses]
        return PassResult(outputs, next_states, [sum(terms)])

    def run_episodes(self, weights: list[Tensor | None], inputs: PassInputs) -> PassResult:
        """One candidate on `x` of shape (episodes, ...). The penalty has the shape (episodes,).

        Each row has a penalty of its own, since some rows belong to no live episode.
        """
        result = self._run_batch(weights, inputs)
        if not result.optional_penalty:
            return result

        def compute_penalty(episode: tuple[Tensor, Tree]) -> Tensor:
            x, states = keras.tree.map_structure(lambda tensor: tensor[None], episode)
            alone = self._run_batch(weights, PassInputs(x, inputs.seed_states, states))
            return alone.optional_penalty[0]

        penalties = ops.vectorized_map(compute_penalty, (inputs.x, inputs.states))
        return result._replace(optional_penalty=[penalties])

    def _run_candidates(self, weights: tuple[Tree, Tree], inputs: PassInputs) -> PassResult:
        """All candidates on `x` of shape (candidates, episodes, ...).

        `weights` holds two dicts by index: the weights that the candidates share, and the stacks.
        """
        shared, stacks = weights

        def run_candidate(candidate: tuple[Tree, Tensor, Tree]) -> PassResult:
            perturbed, x, states = candidate
            by_index = {**shared, **perturbed}
            in_order = [by_index[index] for index in sorted(by_index)]
            return self.run_episodes(in_order, PassInputs(x, inputs.seed_states, states))

        return ops.vectorized_map(run_candidate, (stacks, inputs.x, inputs.states))
