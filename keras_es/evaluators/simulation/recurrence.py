"""Runs stateful RNNs on a state that is handed in and out, with a row for each episode."""

import contextlib
import functools
import warnings
from collections.abc import Iterator

import keras

from keras_es.core import compat, trees
from keras_es.core.compat import call_network
from keras_es.core.overriding import overriding
from keras_es.core.types import Tensor, Tree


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
