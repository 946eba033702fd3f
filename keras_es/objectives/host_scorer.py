"""The scorer of a `fitness.NumPy`."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from keras_es.backends import backend
from keras_es.backends.host import Host, takes_argument
from keras_es.core import Batch, Key, Tensor, Tree
from keras_es.core.wide_integers import join_wide_integers
from keras_es.fitness import NumPy
from keras_es.objectives import NotPerExample
from keras_es.objectives.failures import Outcomes, Tally
from keras_es.objectives.function_scorer import FITNESS, FunctionScorer
from keras_es.sampling import noise
from keras_es.sampling.seeds import draw_row_seeds, key_of_state


class Solved(NamedTuple):
    """The function's float64 values, each as the sum of two numbers of the model's dtype."""

    values: Tensor  # not finite where a solve has failed
    remainders: Tensor


class HostScorer(FunctionScorer):
    """Calls the function on the host. One number for a batch is repeated for each of its rows.

    Attributes:
        read_key: Gives the key of the model's own seed, which the rows' seeds follow from.
    """

    host: Host

    def __init__(self, settings: NumPy, sign: float) -> None:
        super().__init__(settings.fn, sign)
        self.settings = settings
        self.read_key: Callable[[], Key] = functools.partial(noise.key_of, 0)
        function = functools.partial(_call_fitness, self.fn, self.takes_weights)
        self.host = Host(FITNESS, function, self._to_rows)
        self._latest = _Latest()
        # It never advances. A step's passes replace its state, and evaluations all get the same.
        is_seeded = takes_argument(self.fn, "seed")
        self._generator = keras.random.SeedGenerator(0) if is_seeded else None

    def per_example(self, y_true: Tree, y_pred: Tree, sample_weight: Tree) -> Tensor:
        self._latest.forget()  # only a real call tells `whole_batch`
        values = super().per_example(y_true, y_pred, sample_weight)
        if self.whole_batch:
            raise NotPerExample("the fitness gives one number for the whole batch")
        return values

    def outcomes(self, y_true: Tree, y_pred: Tree, sample_weight: Tree) -> tuple[Outcomes, Tensor]:
        solved = self._solve_once(y_true, y_pred, sample_weight)
        return self._weigh_solved(solved, y_pred, sample_weight)

    def count(self, tally: Tally, y_true: Tree, y_pred: Tree, sample_weight: Tree) -> Tally:
        solved = self._latest.find((y_true, y_pred, sample_weight))
        if solved is None:  # so an example's seed follows from its place in the whole set
            solved = self._solve(y_true, y_pred, sample_weight, first_row=tally.rows)
        outcomes, weight = self._weigh_solved(solved, y_pred, sample_weight)
        return tally.add(outcomes, weight, Batch(y_pred).size)

    def solve_exactly(self, y_true: Tree, y_pred: Tree, sample_weight: Tree) -> np.ndarray:
        """The examples' values in float64, from a new call. It works outside a trace only."""
        values, remainders = map(ops.convert_to_numpy, self._solve(y_true, y_pred, sample_weight))
        return values.astype("float64") + remainders

    def solve_probes(self, batch: Batch, predictions: Tree, probes: Tree) -> Outcomes:
        """Solves the predictions and the stacked `probes` in one call.

        The values are (1 + probes, examples), with those of the predictions first.
        """
        stacks = keras.tree.map_structure(
            lambda own, rest: ops.concatenate([own[None], rest]), predictions, probes
        )
        values, remainders = self._solve_copies(batch.y, stacks, batch.sample_weight)
        own = Solved(values[0], remainders[0])
        self._latest.keep((batch.y, predictions, batch.sample_weight), own)
        outcomes, _ = self._weigh_solved(own, predictions, batch.sample_weight)
        return outcomes._replace(values=self.sign * values, remainders=self.sign * remainders)

    def _values(self, y_true: Tree, y_pred: Tree, sample_weight: Tree) -> Tensor:
        return self._solve_once(y_true, y_pred, sample_weight).values

    def _weigh_solved(
        self, solved: Solved, y_pred: Tree, sample_weight: Tree
    ) -> tuple[Outcomes, Tensor]:
        weights, weight = self._weigh(ops.ones_like(solved.values), y_pred, sample_weight)
        outcomes = self._as_outcomes(solved.values, weights)
        return outcomes._replace(remainders=self.sign * solved.remainders), weight

    def _solve_once(self, y_true: Tree, y_pred: Tree, sample_weight: Tree) -> Solved:
        arguments = (y_true, y_pred, sample_weight)
        solved = self._latest.find(arguments)
        if solved is None:
            solved = self._solve(*arguments)
            self._latest.keep(arguments, solved)
        return solved

    def _solve(
        self, y_true: Tree, y_pred: Tree, sample_weight: Tree, first_row: Tensor = 0
    ) -> Solved:
        """Of shape (examples,)."""
        stacks = keras.tree.map_structure(lambda output: ops.expand_dims(output, 0), y_pred)
        values, remainders = self._solve_copies(y_true, stacks, sample_weight, first_row)
        return Solved(values[0], remainders[0])

    def _solve_copies(
        self, y_true: Tree, stacks: Tree, sample_weight: Tree, first_row: Tensor = 0
    ) -> Solved:
        """From predictions of (copies, examples, ...) to values of (copies, examples)."""
        first = keras.tree.flatten(stacks)[0]
        seeds = self._draw_seeds(ops.shape(first)[1], first_row)

        def repeat(value: Tensor | None) -> Tensor | None:
            return None if value is None else ops.stack([value] * first.shape[0])

        stacks, *shared = keras.tree.map_structure(self._standard, (stacks, y_true, sample_weight))
        shared = keras.tree.map_structure(repeat, [*shared, seeds])
        return Solved(*ops.unstack(self.host((stacks, *shared), 2, self.dtype), 2, axis=-1))

    def _draw_seeds(self, rows: Tensor, first_row: Tensor) -> Tensor | None:
        if self._generator is None:
            return None
        of_pass = key_of_state(self._generator.state.value)
        key = noise.fold_in(noise.fold_in(self.read_key(), of_pass.high), of_pass.low)
        return draw_row_seeds(key, rows, first_row)

    def _standard(self, value: Tensor | None) -> Tensor | None:
        """Integers keep their width on the way to the host."""
        if value is not None and "int" in keras.backend.standardize_dtype(value.dtype):
            return ops.convert_to_tensor(value)
        return super()._standard(value)

    def _to_rows(self, result: Any, arguments: Tree) -> np.ndarray:
        """As (examples, 2): the two parts of `Solved`."""
        y_pred, y_true, sample_weight, _ = arguments
        convert = functools.partial(np.asarray, dtype="float64")
        values = self._checked(convert, result, y_pred, y_true, sample_weight)
        if values.ndim == 0:
            values = np.full(len(keras.tree.flatten(y_pred)[0]), values)
        with np.errstate(invalid="ignore", over="ignore"):
            values = values.reshape(len(values), -1).mean(1)
            rounded = values.astype(self.dtype)
            return np.stack([rounded, np.where(np.isfinite(rounded), values - rounded, 0)], 1)


def _call_fitness(fn: Callable[..., Any], takes_weights: bool, arguments: Tree) -> Any:
    """It runs in a worker too."""
    y_pred, y_true, sample_weight, seeds = arguments
    options = {"sample_weight": sample_weight} if takes_weights else {}
    if seeds is not None:
        options["seed"] = seeds.astype("int64")
    return fn(join_wide_integers(y_true), y_pred, **options)


class _Latest:
    """The step and its logs ask for the values of the same tensors, which are solved once."""

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self._arguments: list[Tensor] = []

    def keep(self, arguments: Tree, solved: Solved) -> None:
        self._arguments = keras.tree.flatten(arguments)
        self._solved = solved
        self._trace = backend.current_trace()

    def find(self, arguments: Tree) -> Solved | None:
        given = keras.tree.flatten(arguments)
        is_fixed = all(x is None or ops.is_tensor(x) for x in given)
        is_same = list(map(id, given)) == list(map(id, self._arguments))
        if is_fixed and is_same and self._trace == backend.current_trace():
            return self._solved
        return None
