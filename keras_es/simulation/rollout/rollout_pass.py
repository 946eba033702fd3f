"""Scores a step's candidates in a `Rollout`. It is all tensors, so it is part of the trace."""

import functools
import math
from collections.abc import Callable

import keras
import numpy as np
from keras import ops

from keras_es.backends import backend
from keras_es.core import Clean, Key, State, Tensor, Tree, trees
from keras_es.core.compat import Scope
from keras_es.graph.network import PureNetwork
from keras_es.sampling.candidates import Candidates, Chunk, Scores
from keras_es.sampling.failures import highest
from keras_es.simulation.actions import make_slices
from keras_es.simulation.normalization import Normalization, Sums, fold_weights
from keras_es.simulation.penalties import regularize_candidates, regularize_weights
from keras_es.simulation.rollout.functions import join_columns
from keras_es.simulation.rollout.player import Played, RolloutPlayer, Wanted
from keras_es.simulation.simulator_pass import are_all_equal


class RolloutPass:
    """A `Pass` whose data are one step's episodes, from a key that all candidates share.

    The unperturbed network plays beside the candidates, in the same loop. Only where there are
    none does it get a loop of its own.
    """

    def __init__(
        self,
        player: RolloutPlayer,
        sign: float,
        wanted: Wanted,
        normalization: Normalization | None,
        pure: PureNetwork,
        update_metrics: Callable[[Tensor], list[Tensor]],
        state: State,
        key: Key,
    ) -> None:
        self.state = state
        self._player = player
        self._sign = sign
        self._wanted = wanted
        self._normalization = normalization
        self._pure = pure
        self._update_metrics = update_metrics
        self._key = key
        self._folds = [] if normalization is None else normalization.folds(state)
        self._clean: Played | None = None  # of one policy
        self._candidates: Played | None = None

    @functools.cached_property
    def result(self) -> Clean:
        played = self._play_clean()
        with Scope():
            metrics = self._update_metrics(ops.mean(played.returns, 1))
        score = self._compute_scores(played)[0] - regularize_weights(self._pure, self.state.weights)
        behavior = played.behaviors[0] if self._wanted.behaviors else []
        return Clean(score, behavior, metrics, ops.zeros_like(score))

    @property
    def steps(self) -> Tensor:
        """The time steps of all episodes that it has played, as a uint32 scalar."""
        sizes = [played.observations.size for played in (self._clean, self._candidates) if played]
        return ops.cast(ops.sum(ops.cast(ops.concatenate(sizes), "int")), "uint32")

    def scores(self, candidates: Candidates) -> Scores:
        """Each candidate's mean return, turned so that higher is better, less its penalties."""
        played = self._play_candidates(candidates)
        scores = self._compute_scores(played)
        if any(variable.regularizer for variable in self._pure.weights):
            scores = scores - regularize_candidates(self._pure, candidates)
        best = highest(scores, ops.isfinite(scores))
        compare = functools.partial(self._compare_with_clean, ops.mean(played.returns, 1))
        behaviors = played.behaviors if self._wanted.behaviors else None
        return Scores(scores - best, scores, compare, behaviors)

    def observed(self, state: State) -> State:
        """The state, with this step's observations counted in its statistics."""
        played = self._candidates or self._clean
        if self._normalization is None or played is None:
            return state
        inputs = self._player.inputs
        size, mean, squares = played.observations.without_outliers().pooled(axis=0)
        if not self._wanted.observations:  # every entry has a known scale
            mean = squares = ops.zeros(inputs.shape)
        sums = Sums(size, ops.reshape(mean, inputs.shape), ops.reshape(squares, inputs.shape))
        return self._normalization.observed(state, sums, has_candidates=bool(self._candidates))

    def _compute_scores(self, played: Played) -> Tensor:
        return self._sign * ops.mean(played.returns, 1) - played.penalties

    def _compare_with_clean(self, returns: Tensor) -> tuple[Tensor, Tensor]:
        """The candidates' returns, and the unperturbed network's, which is NaN if all are equal."""
        clean_return = ops.mean(self._play_clean().returns)
        clean_return = ops.where(are_all_equal(returns, clean_return), np.nan, clean_return)
        return self._sign * returns, self._sign * clean_return

    def _play_clean(self) -> Played:
        if self._clean is None:
            self._clean = self._play(trees.repeat(self.state.weights, 1))
        return self._clean

    def _play_candidates(self, candidates: Candidates) -> Played:
        """The chunks hand out one table, in which a policy's row has all that it has done."""
        shapes = self._describe_rows()
        width = sum(math.prod(leaf.shape) for leaf in keras.tree.flatten(shapes))

        def play_chunk(chunk: Chunk) -> tuple[Tensor, Tree]:
            stacks = trees.append(candidates.stacked(chunk.position), list(self.state.weights))
            table = join_columns(keras.tree.flatten(self._play(stacks)), keras.config.floatx())
            rows = ops.reshape(table[:-1], (candidates.width, -1, width))
            return rows, ops.where(chunk.position == 0, table[-1:], 0.0)

        table, clean_row = candidates.scan(play_chunk, ops.zeros((1, width)), (width,))
        self._clean = _split_columns(clean_row, shapes)
        self._candidates = _split_columns(ops.reshape(table, (-1, width)), shapes)
        return self._candidates

    def _describe_rows(self) -> Played:
        """For each field of a `Played`, an array in the shape that one policy has there."""
        player = self._player
        entries = np.empty(math.prod(player.inputs.shape) if self._wanted.observations else 0)
        return Played(
            returns=np.empty(player.episodes),
            penalties=np.empty(()),
            behaviors=np.empty(player.behavior_length if self._wanted.behaviors else 0),
            observations=Sums(np.empty(()), entries, entries),
        )

    def _play(self, stacks: list[Tensor]) -> Played:
        stacks = fold_weights(self._folds, stacks, stacked=True)
        state = self.state._replace(weights=stacks)
        episodes = self._player.episodes
        return play_stacks(self._player, self._pure, state, self._key, episodes, self._wanted)


def play_stacks(
    player: RolloutPlayer, pure: PureNetwork, state: State, key: Key, episodes: int, wanted: Wanted
) -> Played:
    """Play the policies whose weights are stacked in `state`, within their constraints."""
    stacks = trees.to_tensors(list(state.weights))
    if any(variable.constraint for variable in pure.weights):
        stacks = backend.vectorized_map(pure.constrain, stacks)
    buffer_ids = [id(variable) for variable in pure.buffers]
    buffers = dict(zip(buffer_ids, state.buffers, strict=True))
    return player.play(stacks, buffers, key, episodes, wanted)


def _split_columns(table: Tensor, shapes: Played) -> Played:
    """The inverse of `join_columns`, for a table of (policies, columns)."""
    leaves = keras.tree.flatten(shapes)
    fields = []
    for leaf, columns in zip(leaves, make_slices(leaf.size for leaf in leaves), strict=True):
        fields.append(ops.reshape(table[:, columns], (table.shape[0], *leaf.shape)))
    return keras.tree.pack_sequence_as(shapes, fields)
