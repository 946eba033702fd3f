"""Runs a network's stateful RNNs on states that are passed in, so each episode has its own."""

import contextlib
import functools
import warnings
from collections.abc import Iterator
from typing import NamedTuple

import keras

from keras_es.core import Tensor, Tree, compat, trees
from keras_es.core.compat import call_network, overriding


class RecurrentResult(NamedTuple):
    outputs: Tree
    next_states: list[Tree]


class Recurrence:
    """The stateful RNNs of a network.

    Their states are a list with an entry for each layer, whose tensors have a first axis for the
    episodes. For a network without such layers, the list is empty.

    Attributes:
        layers: The RNNs with `stateful=True`.
    """

    def __init__(self, network: keras.Model) -> None:
        self._network = network
        all_layers = compat.layers_of(network)
        self._rnns = [layer for layer in all_layers if isinstance(layer, keras.layers.RNN)]
        self.layers = [layer for layer in self._rnns if layer.stateful]

    def first_states(self, episodes: int) -> Tree:
        """The states at the start of this many episodes, in NumPy."""
        return trees.to_numpy([layer.get_initial_state(episodes) for layer in self.layers])

    def call(self, x: Tree, states: Tree, training: bool = False) -> RecurrentResult:
        """Call the network from these states, which stay as they are."""
        next_states = list(states)
        with self.carrying(next_states):
            outputs = call_network(self._network, x, training)
        return RecurrentResult(outputs, next_states)

    @contextlib.contextmanager
    def carrying(self, states: list[Tree]) -> Iterator[None]:
        """Meanwhile, each layer starts from its entry of `states`, and leaves the next there."""
        with contextlib.ExitStack() as stack:
            for index, layer in enumerate(self.layers):
                call = functools.partial(_call_with_state, layer, states, index)
                stack.enter_context(overriding(layer, call=call))
            yield

    def warn_of_forgetting(self) -> None:
        """Warn of each RNN that reads one time step at a call, and is not stateful."""
        for layer in self._rnns:
            x = getattr(layer, "input", None)
            reads_one_step = isinstance(x, keras.KerasTensor) and x.shape[1] == 1
            if reads_one_step and not layer.stateful:
                warnings.warn(
                    f"The layer {layer.name!r} reads one time step at each call, and then forgets "
                    "it. To remember within an episode, give it `stateful=True`, and give the "
                    "network's `keras.Input` a `batch_size` of 1.",
                    stacklevel=2,
                )


def _call_with_state(
    layer: keras.layers.RNN,
    states: list[Tree],
    index: int,
    sequences: Tensor,
    initial_state: Tree = None,
    **options: Tree,
) -> Tree:
    """Stands in for an RNN's `call`. It reads and writes `states[index]`, not the layer's own."""
    if initial_state is None:
        initial_state = states[index]
    # A loop of one turn costs more than its cell.
    unroll = layer.unroll or sequences.shape[1] == 1
    with overriding(layer, stateful=False, return_state=True, unroll=unroll):
        outputs, *last_state = type(layer).call(
            layer, sequences, initial_state=initial_state, **options
        )
    states[index] = last_state
    if layer.return_state:
        return (outputs, *last_state)
    return outputs
