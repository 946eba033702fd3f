"""What a backend provides: a module of functions, and a subclass of `BaseTrainer`."""

import contextlib
import logging
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

import keras
import numpy as np

from keras_es.core import Devices, Logs, State, Tensor, Tree, compat
from keras_es.core.closures import Watch
from keras_es.core.compat import StepFunction

_PATIENCE = 20.0  # seconds
_TOLERATED_CHANGES = 3  # of a traced objective, before the user is told what they cost
_SMALLER = "A smaller `population_size`, fewer `probes` or a smaller batch make a step quicker."


class Graph(NamedTuple):
    """A traced function. Its values go by names that the backend chooses."""

    inputs: Sequence[Hashable]
    # What each operation reads and writes, in an order in which they can run.
    operations: Sequence[tuple[Sequence[Hashable], Sequence[Hashable]]]
    outputs: Sequence[Hashable]

    def dependencies(self) -> list[set[int]]:
        """For each output, the positions of the inputs that it is computed from."""
        sources = {name: {position} for position, name in enumerate(self.inputs)}
        for reads, writes in self.operations:
            found = set[int]().union(*(sources.get(name, ()) for name in reads))
            sources |= dict.fromkeys(writes, found)
        return [sources.get(name, set()) for name in self.outputs]


class Backend(Protocol):
    HAS_GRAPH_MODE: bool  # whether a step still runs as one program without XLA
    WITHOUT_TF32: str  # the call by which a user turns that off

    def read(self, variables: Tree) -> Tree:
        """The variables' present values, which later assignments do not change."""

    def descend(
        self, optimizer: keras.Optimizer, variables: State, state: State, gradients: list[Tensor]
    ) -> State:
        """The state after one update. The variables keep their values."""

    def gradient(
        self, function: Callable[[list[Tensor]], tuple[Tensor, Tree]], weights: list[Tensor]
    ) -> tuple[list[Tensor], Tree]:
        """The derivative of `function`'s first result, and its second result."""

    def map_rows(self, function: Callable[[Tree], Tree], stack: Tree) -> Tree:
        """The stacked results of `function` on each row in turn. It is traced once."""

    def loop(
        self, start: int, stop: int, body: Callable[[Tensor, Tree], Tree], first: Tree
    ) -> Tree:
        """As `keras.ops.fori_loop`, but no turn begins before the last has freed its memory."""

    def vectorized_map(self, function: Callable[[Tree], Tree], stack: Tree) -> Tree:
        """The same with all rows side by side, unless `function` does what only a loop can."""

    def look_up(self, table: np.ndarray, places: Tensor) -> Tensor:
        """The table's rows at these places, which are known to be within it."""

    def fused(self, function: Callable[[], Tree]) -> Tree:
        """The result of `function`, by XLA, inside a step that runs in graph mode."""

    def compile_pure(self, function: Callable[..., Tree]) -> Callable[..., Tree]:
        """A function of tensors alone, compiled even inside an eager step."""

    def compile_policy(
        self, function: Callable[[Tree, Tree], Tree], jit_compile: bool | None
    ) -> Callable[[Tree], Callable[[Tree], Tree]]:
        """`function(constants, x)`, in two calls. The second takes and gives NumPy, quickly."""

    def call_on_host(
        self,
        function: Callable[[list[np.ndarray]], np.ndarray],
        stacks: list[Tensor],
        shape: tuple[int, ...],
        dtype: str,
    ) -> Tensor:
        """`function` of copies of a batch, as NumPy arrays. `vectorized_map` adds further copies.

        The first stack is (copies, examples, ...), and the result (copies, examples, *shape).
        """

    def trace(
        self, function: Callable[[list[Tensor]], list[Tensor]], arguments: list[Tensor]
    ) -> Graph: ...

    def rounds_products(self) -> bool:
        """Whether the device keeps only ten bits of each float32 factor, as a GPU does in TF32."""

    def exact_matmul(self, a: Tensor, b: Tensor) -> Tensor:
        """A product without that rounding."""

    def correlate(self, x: Tensor, maps: Tensor, layer: keras.Layer) -> Tensor | None:
        """The sum over examples and places of each of a convolution's patches times `maps` there.

        Channels are last. None where the backend has no operation of its own for that.
        """

    def row_by_row(self, rows: np.ndarray) -> object:
        """Data for `fit` with a `batch_size` of 1, in the form whose epochs start soonest."""

    def current_trace(self) -> object:
        """Something that compares as equal within one trace, and differs in its loops."""

    def lacks_values(self, error: BaseException) -> bool:
        """Whether it says that code has asked a traced tensor for its numbers."""

    def on_accelerator(self) -> bool: ...

    def can_use_xla(self, function: Callable[[Tree], Tree], arguments: Tree) -> bool:
        """Whether XLA compiles `function`, and once for any values of the arguments."""


class Changes:
    """Keeps a model's compiled functions up to date with what its objective reads.

    A callback may change a number in a closure, which a trace has frozen and a worker has copied.

    Attributes:
        period: Counts the epochs, evaluations and single batches. Each begins with one check.
    """

    def __init__(self, traced: Callable[[], Sequence[object]], refresh: Callable[[], None]) -> None:
        """`traced` lists the user's code within a trace, and `refresh` updates all other code."""
        self._watch = Watch(traced, reads_variables=False)
        self._refresh = refresh
        self._version = 0  # counts the changes that were found
        self.period = 0

    @property
    def variables(self) -> list[keras.Variable]:
        """Those that the traced code may read."""
        return self._watch.latest.variables

    def following(self, make: Callable[[], StepFunction]) -> StepFunction:
        """The function that `make` gives. It is made anew, and so traced anew, after a change."""
        function = make()
        checked_period: int | None = None
        traced_version: int | None = None

        def call(*args: Tree) -> Tree:
            nonlocal function, checked_period, traced_version
            if checked_period != self.period:
                self._check()
                checked_period = self.period
            if traced_version == self._version:
                return function(*args)
            if traced_version is not None:
                function = make()
            traced_version = self._version
            with self._watch.calling():
                return function(*args)

        return call

    def _check(self) -> None:
        self._refresh()
        if not self._watch.has_changed():
            return
        self._version += 1
        if self._version == _TOLERATED_CHANGES:
            logging.getLogger("keras_es").warning(
                "keras_es: a Python value that the fitness, the loss or a metric reads keeps "
                "changing, and each change has the step traced again. To save that time, keep "
                "the value in a `keras.Variable`, and change it with `assign`."
            )


class BaseTrainer(compat.Model):
    """What `ESModel` and a backend's trainer ask of each other."""

    train_function: Callable[..., Tree] | None

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._changes = Changes(self._traced_code, self._refresh_untraced_code)

    def _expect_changes(self) -> None:
        self._changes.period += 1

    def _following_changes(self, make: Callable[[], StepFunction]) -> StepFunction:
        return self._changes.following(make)

    def _compile_following_changes(self, function: StepFunction) -> StepFunction:
        return self._changes.following(lambda: self._compile_function(function))

    # From the model.

    _jit_is_automatic: bool
    _is_prepared: Callable[[], bool]
    _prepare: Callable[[Tree], None]  # assembles the step, eagerly, on a real batch
    _settle_xla: Callable[[], None]  # sets `jit_compile`, once a run has proved long
    _play: Callable[[Tree], Tensor]  # a simulator's return, for each row of a blank batch
    _count: Callable[[Tensor], Logs]  # counts those returns in the metrics
    _traced_code: Callable[[], list[object]]  # the user's fitness, loss and metrics, if traced
    _refresh_untraced_code: Callable[[], None]  # brings workers and environments up to date

    @property
    def _calls_host(self) -> bool:
        """Whether a fitness or a layer calls back into Python."""
        raise NotImplementedError

    # From the backend.

    def _stepping(self, *args: Tree) -> AbstractContextManager[tuple[Tree, Callable[[Logs], Tree]]]:
        """From the arguments of `train_step`: its batch, and what makes its result of the logs.

        Within this, variables may be read and assigned on either backend.
        """
        raise NotImplementedError

    def _compile_function(self, function: Callable[..., Tree]) -> Callable[..., Tree]:
        """`function`, compiled as the steps are. It may read variables, but not assign them."""
        raise NotImplementedError

    def _devices(self, jit_compile: bool) -> Devices:
        return Devices()

    def _undistributed(self, writes: bool = True) -> compat.Context:
        """Within this, each variable is one, however many devices hold a copy."""
        return contextlib.nullcontext()


@contextlib.contextmanager
def announcing_wait(model: keras.Model, simulates: bool, has_graph_mode: bool) -> Iterator[None]:
    """Log one warning if the block takes long. The compiler cannot be asked, or interrupted."""

    def announce() -> None:
        logging.getLogger("keras_es").warning(
            "keras_es: the first step has taken %.0f s so far. %s",
            _PATIENCE,
            _explanation(model, simulates, has_graph_mode),
        )

    timer = threading.Timer(_PATIENCE, announce)
    timer.daemon = True
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


def _explanation(model: keras.Model, simulates: bool, has_graph_mode: bool) -> str:
    if simulates:
        return (
            "It is waiting for the simulator's episodes. More `workers`, shorter episodes or a "
            "smaller `population_size` make a step quicker."
        )
    if model.run_eagerly:
        return f"It is running one operation at a time. Leave out `run_eagerly`. {_SMALLER}"
    if not model.jit_compile and has_graph_mode:
        return f"It is waiting for the step to be traced and run. {_SMALLER}"
    if not model.jit_compile:
        return f"It is running without XLA. Leave out `jit_compile=False`. {_SMALLER}"
    way_out = "jit_compile=False" if has_graph_mode else "run_eagerly=True"
    return (
        "It is waiting for the step to be traced and compiled by XLA, and run. "
        f"To start without XLA, pass `{way_out}` to `compile`. {_SMALLER}"
    )
