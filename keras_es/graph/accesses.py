"""Notes which layer reads or assigns which variable during a pass, and when."""

import collections

import keras

from keras_es.core import Tensor, Tree
from keras_es.core.compat import Scope, is_seed, overriding
from keras_es.graph.network import Lookup
from keras_es.graph.tape import Tape


class AccessLog:
    """What a tape's pass does with variables. All times are on the tape's clock.

    Args:
        network: The network. What no recorded operation does is put down to it.
        tape: A tape that has not been run, and that records every layer.
        positions: The index of each trainable variable among the network's weights, by its `id`.

    Attributes:
        readers: The operations that read each trainable variable, by the variable's `id`.
        first_read: When each trainable variable is first read, by its index.
        assigned: By its `id`, each variable that the pass assigns, with the layer that does.
        side_effect_times: When a variable was assigned, or a loss was added.
    """

    def __init__(self, network: keras.Model, tape: Tape, positions: dict[int, int]) -> None:
        self._network = network
        self._tape = tape
        self._positions = positions
        self.readers: dict[int, set[keras.Operation]] = collections.defaultdict(set)
        self.first_read: dict[int, int] = {}
        self.assigned: dict[int, tuple[keras.Variable, keras.Layer]] = {}
        self.side_effect_times: list[int] = []

    def run(self, x: Tree, random_state: Lookup) -> Tree:
        """Runs the tape's pass in a scope that reports here, and returns the predictions."""

        def read(variable: keras.Variable) -> Tensor | None:
            if id(variable) in self._positions:
                self.readers[id(variable)].add(self._innermost_operation)
                self.first_read.setdefault(self._positions[id(variable)], self._tape.clock)
            return random_state(variable)

        def assign(update: tuple[keras.Variable, Tensor]) -> None:
            variable, _ = update
            if not is_seed(variable):
                self.side_effect_times.append(self._tape.clock)
                self.assigned[id(variable)] = (variable, self._innermost_operation)
            Scope.add_update(scope, update)

        def add_loss(loss: Tensor) -> None:
            self.side_effect_times.append(self._tape.clock)
            Scope.add_loss(scope, loss)

        scope = Scope(read)
        with overriding(scope, add_update=assign, add_loss=add_loss), scope:
            return self._tape.run(x)

    @property
    def _innermost_operation(self) -> keras.Operation:
        """The operation that is running at the moment."""
        return self._tape.open[-1] if self._tape.open else self._network
