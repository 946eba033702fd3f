"""The scorer of a `fitness.NumPy`. To solve a prediction is to call that function on it."""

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
from keras_es.objectives.base import NotPerExample
from keras_es.objectives.base_scorer import BatchOutcomes
from keras_es.objectives.failures import Outcomes, Tally
from keras_es.objectives.function_scorer import FITNESS, FunctionScorer
from keras_es.sampling import noise
from keras_es.sampling.seeds import draw_row_seeds, key_of_state


class Solved(NamedTuple):
    """The function's float64 values, each as the sum of two numbers of the model's dtype."""

    values: Tensor  # not finite where a solve has failed
    remainders: Tensor  # what rounding has taken from the values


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
        self.host = Host(FITNESS, function, self._convert_to_rows)
        self._latest = _LatestSolve()
        # The generator never advances. A step's passes replace its state, and evaluations all get
        # the same.
        is_seeded = takes_argument(self.fn, "seed")
        self._generator = keras.random.SeedGenerator(0) if is_seeded else None

    def per_example(self, y_true: Tree, y_pred: Tree, sample_weight: Tree) -> Tensor:
        self._latest.forget()  # only a real call sets `gave_one_number`
        values = super().per_example(y_true, y_pred, sample_weight)
        if self.gave_one_number:
            raise NotPerExample("the fitness gives one number for the whole batch")
        return values

    def outcomes(self, y_true: Tree, y_pred: Tree, sample_weight: Tree) -> BatchOutcomes:
        solved = self._solve_once(y_true, y_pred, sample_weight)
        return self._weigh_solved(solved, y_pred, sample_weight)

    def count(self, tally: Tally, y_true: Tree, y_pred: Tree, sample_weight: Tree) -> Tally:
        solved = self._latest.find((y_true, y_pred, sample_weight))
        if solved is None:
            # An example's seed follows from its index in the whole set.
            solved = self._solve(y_true, y_pred, sample_weight, first_row=tally.rows)
        outcomes, batch_weight = self._weigh_solved(solved, y_pred, sample_weight)
        return tally.add(outcomes, batch_weight, Batch(y_pred).size)

    def solve_exactly(self, y_true: Tree, y_pred: Tree, sample_weight: Tree) -> np.ndarray:
        """The values in float64, as (examples,), from a new call. It works outside a trace only."""
        solved = self._solve(y_true, y_pred, sample_weight)
        values = ops.convert_to_numpy(solved.values).astype("float64")
        return values + ops.convert_to_numpy(solved.remainders)

    def solve_probes(self, batch: Batch, predictions: Tree, probes: Tree) -> Outcomes:
        """Solves the predictions and the `probes`, of shape (probes, examples, ...), in one call.

        The result's values and remainders have the shape (1 + probes, examples), with those of the
        predictions first. Its weights have the shape (examples,).
        """
        stacks = keras.tree.map_structure(
            lambda clean, probed: ops.concatenate([clean[None], probed]), predictions, probes
        )
        values, remainders = self._solve_copies(batch.y, stacks, batch.sample_weight)
        clean = Solved(values[0], remainders[0])
        self._latest.keep((batch.y, predictions, batch.sample_weight), clean)
        outcomes, _ = self._weigh_solved(clean, predictions, batch.sample_weight)
        return outcomes._replace(values=self.sign * values, remainders=self.sign * remainders)

    def _call_function(self, y_true: Tree, y_pred: Tree, sample_weight: Tree) -> Tensor:
        return self._solve_once(y_true, y_pred, sample_weight).values

    def _weigh_solved(self, solved: Solved, y_pred: Tree, sample_weight: Tree) -> BatchOutcomes:
        weights, batch_weight = self._weigh(ops.ones_like(solved.values), y_pred, sample_weight)
        outcomes = self._make_outcomes(solved.values, weights)
        outcomes = outcomes._replace(remainders=self.sign * solved.remainders)
        return BatchOutcomes(outcomes, batch_weight)

    def _solve_once(self, y_true: Tree, y_pred: Tree, sample_weight: Tree) -> Solved:
        """Solves one set of predictions, unless the latest call was on these very tensors."""
        arguments = (y_true, y_pred, sample_weight)
        solved = self._latest.find(arguments)
        if solved is None:
            solved = self._solve(*arguments)
            self._latest.keep(arguments, solved)
        return solved

    def _solve(
        self, y_true: Tree, y_pred: Tree, sample_weight: Tree, first_row: Tensor = 0
    ) -> Solved:
        """Solves predictions of shape (examples, ...), for values of shape (examples,)."""
        stacks = keras.tree.map_structure(lambda output: ops.expand_dims(output, 0), y_pred)
        values, remainders = self._solve_copies(y_true, stacks, sample_weight, first_row)
        return Solved(values[0], remainders[0])

    def _solve_copies(
        self, y_true: Tree, stacks: Tree, sample_weight: Tree, first_row: Tensor = 0
    ) -> Solved:
        """Solves predictions of shape (copies, examples, ...), for values of (copies, examples).

        All copies get the same labels, sample weights and seeds.
        """
        first_output = keras.tree.flatten(stacks)[0]
        copies = first_output.shape[0]
        seeds = self._draw_seeds(ops.shape(first_output)[1], first_row)

        def repeat(leaf: Tensor | None) -> Tensor | None:
            if leaf is None:
                return None
            return ops.stack([leaf] * copies)

        arguments = keras.tree.map_structure(self._standardize, (stacks, y_true, sample_weight))
        stacks, y_true, sample_weight = arguments
        repeated = keras.tree.map_structure(repeat, [y_true, sample_weight, seeds])
        results = self.host((stacks, *repeated), 2, self.dtype)  # (copies, examples, 2)
        values, remainders = ops.unstack(results, 2, axis=-1)
        return Solved(values, remainders)

    def _draw_seeds(self, rows: Tensor, first_row: Tensor) -> Tensor | None:
        """A seed for each of so many rows; None if the function takes no `seed`."""
        if self._generator is None:
            return None
        pass_key = key_of_state(self._generator.state.value)
        key = noise.fold_in(self.read_key(), pass_key.high)
        key = noise.fold_in(key, pass_key.low)
        return draw_row_seeds(key, rows, first_row)

    def _standardize(self, argument: Tensor | None) -> Tensor | None:
        """Casts floats to one dtype. Integers keep their width on the way to the host."""
        if argument is not None and "int" in keras.backend.standardize_dtype(argument.dtype):
            return ops.convert_to_tensor(argument)
        return super()._standardize(argument)

    def _convert_to_rows(self, result: Any, arguments: Tree) -> np.ndarray:
        """The function's result in the shape (examples, 2): each value, and its remainder."""
        y_pred, y_true, sample_weight, _ = arguments
        to_float64 = functools.partial(np.asarray, dtype="float64")
        values = self._check_result(result, to_float64, y_true, y_pred, sample_weight)
        if values.ndim == 0:
            examples = len(keras.tree.flatten(y_pred)[0])
            values = np.full(examples, values)
        with np.errstate(invalid="ignore", over="ignore"):
            values = values.reshape(len(values), -1).mean(1)
            rounded = values.astype(self.dtype)
            remainders = np.where(np.isfinite(rounded), values - rounded, 0)
        return np.stack([rounded, remainders], 1)


def _call_fitness(fn: Callable[..., Any], takes_weights: bool, arguments: Tree) -> Any:
    """Calls the user's function on NumPy arrays, in this process or in a worker."""
    y_pred, y_true, sample_weight, seeds = arguments
    options = {}
    if takes_weights:
        options["sample_weight"] = sample_weight
    if seeds is not None:
        options["seed"] = seeds.astype("int64")
    return fn(join_wide_integers(y_true), y_pred, **options)


class _LatestSolve:
    """Remembers one result, since the step and its logs ask for the values of the same tensors."""

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self._arguments: list[Tensor] = []

    def keep(self, arguments: Tree, solved: Solved) -> None:
        self._arguments = keras.tree.flatten(arguments)
        self._solved = solved
        self._trace = backend.current_trace()

    def find(self, arguments: Tree) -> Solved | None:
        """The kept result, if it is of these very tensors and of the current trace."""
        leaves = keras.tree.flatten(arguments)
        are_immutable = all(leaf is None or ops.is_tensor(leaf) for leaf in leaves)
        are_same = [id(leaf) for leaf in leaves] == [id(leaf) for leaf in self._arguments]
        if are_immutable and are_same and self._trace == backend.current_trace():
            return self._solved
        return None
