"""Plays several policies in a `Rollout`, side by side, in one loop that can be traced.

The loop is over time. Each turn is vectorised over the policies, so the user's `step` sees the
episodes of one of them, and all get the same random numbers.
"""

import functools
import math
from typing import NamedTuple

import keras
import numpy as np
from keras import ops

from keras_es.backends import backend
from keras_es.core import Key, Tensor, Tree, trees
from keras_es.fitness import Rollout
from keras_es.sampling import noise
from keras_es.sampling.seeds import draw_row_seeds
from keras_es.simulation.normalization import Sums
from keras_es.simulation.policy import Compiling, PassInputs, Policies
from keras_es.simulation.recurrence import Recurrence
from keras_es.simulation.refusals import try_network
from keras_es.simulation.rollout.functions import Functions, Start, join_columns
from keras_es.simulation.rollout.inputs import TensorInputs
from keras_es.simulation.rollout.narrow_layers import find_narrow_layers, unrolling_products

# The streams of keys under that of some episodes. Each but the first has a key for each time step.
_RESET_STREAM = 0
_STEP_STREAM = 1
_POLICY_STREAM = 2

_TRIAL_ROWS = 8


class Wanted(NamedTuple):
    """What is gathered besides the returns. Each costs time in every turn of the loop."""

    behaviors: bool = False
    observations: bool = False


class Played(NamedTuple):
    """What the policies have done. What was not `Wanted` has no columns."""

    returns: Tensor  # (policies, episodes): NaN where an episode has failed
    penalties: Tensor  # (policies,): the mean of the network's `add_loss` terms
    behaviors: Tensor  # (policies, length), averaged over the episodes
    observations: Sums  # sizes of (policies,), which count the time steps, and (policies, entries)


class _Episodes(NamedTuple):
    """One policy's episodes between two time steps. Each tensor has a row for each."""

    state: list[Tensor]  # the leaves of the simulator's
    rows: Tensor  # the latest observations
    memory: list[Tensor]  # the leaves of the states of the network's RNNs
    is_live: Tensor
    lengths: Tensor
    # The sums of "returns" and of any "penalties", any "behaviors" at the latest time step, and any
    # "mean" and "squares" of the observations.
    records: dict[str, Tensor]


class RolloutPlayer:
    """The `Player` of a `fitness.Rollout`. Making one refuses functions or a network that fail.

    Attributes:
        behavior_length: The length of a policy's behaviour.
        episode_size: How many numbers one episode holds.
    """

    counts_steps = False  # the count is a tensor, which comes with the step's report

    def __init__(self, rollout: Rollout, network: keras.Model, compiling: Compiling) -> None:
        self.episodes = rollout.episodes
        self._rollout = rollout
        self._network = network
        self._functions = Functions(rollout)
        self._map = backend.map_rows if compiling.run_eagerly else backend.vectorized_map

        # Tracing costs less than a run, and finds what cannot be traced.
        key = list(noise.key_of(0))
        backend.trace(self._read_observations, key)
        rows = np.random.default_rng(0).random((_TRIAL_ROWS, *self.inputs.shape))
        rows = rows.astype(self.inputs.dtype)
        outputs = try_network(network, self.inputs, rows)
        self._policies = Policies(network, compiling, self.inputs.of_rows)
        self._seed_count = len(self._policies.find_seeds(rows))
        self._first_memory = Recurrence(network).first_states(1)
        backend.trace(functools.partial(self._try_functions, outputs), key)

        self._narrow_layers = []
        if not compiling.run_eagerly and compiling.jit_compile is not False:
            self._narrow_layers = find_narrow_layers(network)
        with unrolling_products(self._narrow_layers):
            is_same = trees.agrees(lambda: try_network(network, self.inputs, rows), outputs, 1e-4)
        if not is_same:
            self._narrow_layers = []

    def export(self, network: keras.Model) -> keras.Model:
        return network  # the user's `step` turns its outputs into actions

    def close(self) -> None:
        pass

    def play(
        self, stacks: list[Tensor], buffers: dict[int, Tensor], key: Key, count: int, wanted: Wanted
    ) -> Played:
        """Play `count` episodes with each policy, until all have ended.

        Args:
            stacks: Each trainable weight for raw observations, as (policies, *shape).
            buffers: The values of other weights, by the `id` of their variables.
            key: All that is random follows from it.
            count: The number of episodes.
            wanted: What to gather besides the returns.
        """
        policy_count = stacks[0].shape[0]
        max_steps = self._rollout.max_steps
        start = self._functions.reset(count, noise.fold_in(key, _RESET_STREAM))
        first = trees.repeat(self._begin(start, wanted), policy_count)
        keeps_rewards = wanted.behaviors and self._rollout.behavior == "reward_to_go"
        no_returns = ops.zeros((policy_count, max_steps + 1 if keeps_rewards else 0))
        step_key = noise.fold_in(key, _STEP_STREAM)
        policy_key = noise.fold_in(key, _POLICY_STREAM)

        def goes_on(time: Tensor, episodes: _Episodes, _: Tensor) -> Tensor:
            return ops.logical_and(time < max_steps, ops.any(episodes.is_live))

        def advance_all(time: Tensor, episodes: _Episodes, returns_by_time: Tensor) -> Tree:
            time_key = noise.fold_in(step_key, time)
            seed_states = self._draw_seed_states(policy_key, time)

            def advance(row: tuple[list[Tensor], _Episodes]) -> _Episodes:
                weights = self._list_weights(row[0], buffers)
                return self._advance(start, weights, row[1], seed_states, time_key)

            advanced = self._map(advance, (stacks, episodes))
            # TensorFlow may lose the number of policies, which a loop must keep.
            advanced = keras.tree.map_structure(_reshape_like, advanced, episodes)
            if keeps_rewards:
                so_far = ops.mean(advanced.records["returns"], 1, keepdims=True)
                returns_by_time = ops.slice_update(returns_by_time, [0, time + 1], so_far)
            return time + 1, advanced, returns_by_time

        first_time = ops.zeros((), "int32")
        time, last, returns_by_time = ops.while_loop(
            goes_on, advance_all, (first_time, first, no_returns)
        )
        played = _summarize(last)
        if not keeps_rewards:
            return played
        to_go = ops.mean(played.returns, 1, keepdims=True) - returns_by_time[:, :-1]
        was_played = ops.arange(max_steps, dtype="int32") < time
        return played._replace(behaviors=ops.where(was_played, to_go, 0.0))

    def _begin(self, start: Start, wanted: Wanted) -> _Episodes:
        rows = self.inputs.to_rows(start.observation.tensors)
        count = rows.shape[0]
        memory = [np.repeat(leaf, count, 0) for leaf in keras.tree.flatten(self._first_memory)]
        records = {"returns": ops.zeros((count,))}
        if self._policies.has_penalties:
            records["penalties"] = ops.zeros((count,))
        if wanted.behaviors and self._rollout.behavior != "reward_to_go":
            records["behaviors"] = ops.zeros((count, self.behavior_length))
        if wanted.observations:
            records["mean"] = ops.zeros((count, math.prod(self.inputs.shape)), self.inputs.dtype)
            records["squares"] = records["mean"]
        return _Episodes(
            state=start.state.tensors,
            rows=rows,
            memory=trees.to_tensors(memory),
            is_live=ops.ones((count,), "bool"),
            lengths=ops.zeros((count,), "float32"),
            records=records,
        )

    def _advance(
        self,
        start: Start,
        weights: list[Tensor | None],
        episodes: _Episodes,
        seed_states: list[Tensor],
        key: Key,
    ) -> _Episodes:
        """One time step of one policy.

        An episode that has ended keeps the state before its last step. So `step` never has to go on
        from one that it has called done.
        """
        memory = keras.tree.pack_sequence_as(self._first_memory, episodes.memory)
        with unrolling_products(self._narrow_layers):
            acted = self._policies.run_episodes(
                weights, PassInputs(episodes.rows, seed_states, memory)
            )
        after = self._functions.step(start, episodes.state, acted.outputs, key)
        rows = self.inputs.to_rows(after.observation)
        has_failed = _has_nan([after.reward, rows, *keras.tree.flatten(acted.outputs)])

        old = episodes.records
        new = {"returns": old["returns"] + ops.where(has_failed, np.nan, after.reward)}
        if "penalties" in old:
            new["penalties"] = old["penalties"] + acted.optional_penalty[0]
        if "behaviors" in old:
            new["behaviors"] = self._compute_behaviors(start, after.state, rows, key)
        if "mean" in old:  # by Welford's rule, which keeps the digits of a large offset
            seen = join_columns([episodes.rows], self.inputs.dtype)
            gap = seen - old["mean"]
            new["mean"] = old["mean"] + gap / ops.cast(episodes.lengths[:, None] + 1, gap.dtype)
            new["squares"] = old["squares"] + gap * (seen - new["mean"])

        has_ended = ops.logical_or(after.done, has_failed)
        is_live = ops.logical_and(episodes.is_live, ops.logical_not(has_ended))
        return _Episodes(
            state=_select_rows(is_live, after.state, episodes.state),
            rows=_select_rows(is_live, rows, episodes.rows),
            memory=_select_rows(is_live, keras.tree.flatten(acted.next_states), episodes.memory),
            is_live=is_live,
            lengths=episodes.lengths + ops.cast(episodes.is_live, "float32"),
            records=_select_rows(episodes.is_live, new, old),
        )

    def _compute_behaviors(
        self, start: Start, state: list[Tensor], rows: Tensor, key: Key
    ) -> Tensor:
        """The behaviours of episodes that end here, as (episodes, length)."""
        if callable(self._rollout.behavior):
            return self._functions.behavior(start, state, key)
        return join_columns([rows], keras.config.floatx())

    def _list_weights(
        self, trainable: list[Tensor], buffers: dict[int, Tensor]
    ) -> list[Tensor | None]:
        """A value for each of `network.weights`. None leaves a frozen one as it is."""
        ids = [id(variable) for variable in self._network.trainable_variables]
        values = buffers | dict(zip(ids, trainable, strict=True))
        return [values.get(id(variable)) for variable in self._network.weights]

    def _draw_seed_states(self, key: Key, time: Tensor) -> list[Tensor]:
        """A state for each seed of a layer that is random in inference."""
        if not self._seed_count:
            return []
        seeds = draw_row_seeds(noise.fold_in(key, time), 2 * self._seed_count)
        return list(ops.unstack(ops.reshape(seeds, (-1, 2)), self._seed_count))

    def _read_observations(self, key: list[Tensor]) -> list[Tensor]:
        """Notes, in a trace, what the observations are like."""
        start = self._functions.reset(self.episodes, Key(*key))
        self.inputs = TensorInputs(start.observation, self._network)
        return []

    def _try_functions(self, like_outputs: Tree, key: list[Tensor]) -> list[Tensor]:
        """Checks `step` and `behavior` in a trace, and notes the sizes of their results."""
        start = self._functions.reset(self.episodes, Key(*key))
        first_row = ops.cast(key[0], "int32") * 0  # unlike a constant, it has no number to read
        outputs = trees.repeat(trees.take(like_outputs, first_row), self.episodes)
        after = self._functions.step(start, start.state.tensors, outputs, Key(*key))
        rows = self.inputs.to_rows(after.observation)
        self.behavior_length = self._compute_behaviors(start, after.state, rows, Key(*key)).shape[1]
        if self._rollout.behavior == "reward_to_go":
            self.behavior_length = self._rollout.max_steps
        self.episode_size = sum(math.prod(leaf.shape[1:]) for leaf in [*after.state, rows])
        return []


def _summarize(episodes: _Episodes) -> Played:
    """What the episodes of all policies have come to. They begin with (policies, episodes)."""
    records = episodes.records
    lengths = episodes.lengths
    no_columns = ops.zeros((*lengths.shape, 0))
    penalties = records.get("penalties", 0.0) / ops.cast(lengths, keras.config.floatx())
    sums = Sums(lengths, records.get("mean", no_columns), records.get("squares", no_columns))
    return Played(
        returns=records["returns"],
        penalties=ops.mean(penalties, 1),
        behaviors=ops.mean(records.get("behaviors", no_columns), 1),
        observations=sums.pooled(axis=1),
    )


def _has_nan(tensors: list[Tensor]) -> Tensor:
    """For each row, whether any of the tensors has a NaN in it."""
    flags = []
    for tensor in tensors:
        if keras.backend.is_float_dtype(tensor.dtype):
            flags.append(ops.any(ops.isnan(ops.reshape(tensor, (tensor.shape[0], -1))), 1))
    return functools.reduce(ops.logical_or, flags)


def _select_rows(is_chosen: Tensor, chosen: Tree, other: Tree) -> Tree:
    """The rows of `chosen` where the vector `is_chosen` holds, and else those of `other`."""

    def select(chosen_leaf: Tensor, other_leaf: Tensor) -> Tensor:
        mask = ops.reshape(is_chosen, (-1,) + (1,) * (len(other_leaf.shape) - 1))
        return ops.where(mask, ops.cast(chosen_leaf, other_leaf.dtype), other_leaf)

    return keras.tree.map_structure(select, chosen, other)


def _reshape_like(tensor: Tensor, like: Tensor) -> Tensor:
    return ops.reshape(tensor, like.shape)
