"""Turns a score of the whole batch, such as F1, into a score for each example.

Probes perturb the clean outputs alone, which takes no pass through the network. They give the slope
of the smoothed score along each output, and slope times output is the example's share.

A score that changes in steps has no slope at an example that is far on the wrong side of one, and
would give that example up. So further probes move a few outputs far, and count what they gain.
"""

import functools
import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

import keras
import numpy as np
from keras import ops

from keras_es.backends import backend
from keras_es.core import Batch, Key, Tensor, Tree, compat, trees
from keras_es.core.compat import Scope, get_keras_mask, set_keras_mask
from keras_es.core.trees import agrees
from keras_es.graph.network import PureNetwork
from keras_es.objectives import Local, NotPerExample, Objective
from keras_es.sampling import noise
from keras_es.sampling.adaptation import OF_EXAMPLES, harm_sums, judge_harm
from keras_es.sampling.shaping import orthogonal_signs, probe

_TINY = 1e-7  # float32 cannot tell a probability that is nearer to 1 from it
_SIZES = (1.0, -3.0, 30.0, -30.0)  # of weights, over their usual size


class Link(NamedTuple):
    """The way from an output to logits, and back."""

    to_logits: Callable[[Tensor], Tensor]
    from_logits: Callable[[Tensor], Tensor]


def _log(p: Tensor) -> Tensor:
    return ops.log(ops.maximum(p, _TINY**4))


IDENTITY = Link(lambda z: z, lambda z: z)
SIGMOID = Link(lambda p: _log(p) - ops.log(ops.maximum(1 - p, _TINY)), ops.sigmoid)
SOFTMAX = Link(_log, ops.softmax)


def under_random_weights(network: keras.Model, run: Callable[[], Tree]) -> list[np.ndarray]:
    """Each output of `run`, with the rows of several passes. They do not depend on its weights."""
    rng, noise, passes = np.random.default_rng(0), {}, []
    for layer in compat.layers_of(network):
        for v in compat.own_weights(layer):
            if keras.backend.is_float_dtype(v.dtype):
                drawn = rng.standard_normal(v.shape, "float32") / math.sqrt(math.prod(v.shape[:-1]))
                noise[id(v)] = ops.cast(drawn, v.dtype)
    for size in _SIZES:
        with Scope.of({name: size * drawn for name, drawn in noise.items()}):
            passes.append([ops.cast(part, "float32") for part in keras.tree.flatten(run())])
    return [
        np.concatenate(list(map(ops.convert_to_numpy, rows))) for rows in zip(*passes, strict=True)
    ]


def link_of(values: np.ndarray) -> Link:
    """Outputs are taken for probabilities only if the way through logits gives all of them back."""
    values = np.where(np.isfinite(values), values, 0)
    plain = ops.array(values[values.reshape(len(values), -1).any(1)])
    competes = values.ndim > 1 and values.shape[-1] > 1
    for link in (SOFTMAX, SIGMOID)[not competes :] if len(plain) else ():
        if agrees(lambda link=link: link.from_logits(link.to_logits(plain)), plain, 0.01):  # type: ignore[misc]
            return link
    return IDENTITY


_MOST_PROBES, _MOST_HOST_PROBES = 256, 64
_MOST_NUMBERS = 2**22  # in the probes that are scored side by side
_STREAM, _FAR_STREAM = 2**20, 2**21
_FAR_SHARE = 1 / 4  # of the outputs are moved far. More would change what each one is worth.
_FAR_WEIGHT = 0.5  # of a gain far away, against one nearby


class Shares(NamedTuple):
    """The labels of a `LinearObjective`. Each has a row for each example."""

    slopes: list[Tensor]  # for each output, times the batch's size
    logits: list[Tensor]  # the clean ones
    score: Tensor  # the batch's


class LinearObjective(Objective):
    """The smoothed score of the batch, to first order around the clean outputs."""

    sign = 1.0

    def __init__(self, links: list[Link]) -> None:
        self._links = links

    def total(self, batch: Batch, predictions: Tree) -> Tensor:
        return ops.mean(self.per_example(batch, predictions))

    def of_outputs(self, batch: Batch, predictions: Tree) -> Tensor:
        return self.total(batch, predictions)

    def per_output(self, batch: Batch, predictions: Tree) -> list[Tensor]:
        return [batch.y.score + self._change(batch.y, predictions, 1)]

    def per_token(self, batch: Batch, predictions: Tree) -> Tensor:
        change = self._change(batch.y, predictions, 2)
        return change + batch.y.score[:, None] / ops.cast(ops.shape(change)[1], change.dtype)

    def has_slopes(self, batch: Batch) -> Tensor:
        return ops.any(ops.stack([ops.any(slope != 0) for slope in batch.y.slopes]))

    def _change(self, shares: Shares, predictions: Tree, axes: int) -> Tensor:
        parts = zip(shares.slopes, logits_of(self._links, predictions), shares.logits, strict=True)
        changes = (slope * (new - old) for slope, new, old in parts)
        return sum(ops.sum(change, tuple(range(axes, ops.ndim(change)))) for change in changes)


class _Moves(NamedTuple):
    """Of one output, in logits. A probe takes each number to `centre + step` or `centre - step`."""

    centre: Tensor
    step: Tensor


class SharedObjective(Objective):
    """An objective without a score for each example, which finds one in each step."""

    remark = (
        "The score is of the whole batch, so each example's share in it is found by perturbing "
        "the outputs."
    )

    def __init__(
        self,
        inner: Objective,
        links: list[Link],
        probes: int,
        vectorized: bool = False,
        has_steps: bool = False,
    ) -> None:
        self._inner, self._links, self._probes, self._vectorized = inner, links, probes, vectorized
        self.sign, self._has_steps = inner.sign, has_steps

    def total(self, batch: Batch, predictions: Tree) -> Tensor:
        return self._inner.total(batch, predictions)

    def of_outputs(self, batch: Batch, predictions: Tree) -> Tensor:
        return self._inner.of_outputs(batch, predictions)

    def per_output(self, batch: Batch, predictions: Tree) -> list[Tensor]:
        raise NotPerExample("it has shares only around given predictions")

    def around(
        self, batch: Batch, predictions: Tree, key: Key, narrowing: Tensor, state: Tree
    ) -> Local:
        logits, score = logits_of(self._links, predictions), self.of_outputs(batch, predictions)
        sizes = [narrowing * size for size in map(_size, self._links, logits)]

        near = [_Moves(z, narrowing * step) for z, step in self.near(predictions, key)]
        gains, scores = self.probed(batch, predictions, near, score)
        slopes = [
            gain * ops.sign(moves.step) / size
            for gain, moves, size in zip(gains, near, sizes, strict=True)
        ]
        if self._has_steps:
            # Where outputs compete, moving any of them changes the example's prediction.
            parts = list(zip(self._links, logits, strict=True))
            shares = [_FAR_SHARE / (z.shape[-1] if link is SOFTMAX else 1) for link, z in parts]
            far = list(map(_far, logits, sizes, shares, uniform_like(logits, key, _FAR_STREAM)))
            for place, gain in enumerate(self.probed(batch, predictions, far, score)[0]):
                weight = _FAR_WEIGHT / shares[place] / sizes[place] * narrowing
                slopes[place] += weight * ops.maximum(gain, 0.0) * ops.sign(far[place].step)
        rows = ops.zeros((batch.size,), score.dtype)
        # The examples' differences add up at random, and their harms add up in full.
        tolerated = OF_EXAMPLES * ops.sqrt(ops.cast(batch.size, score.dtype))
        done = judge_harm(harm_sums(scores, score), tolerated)
        return Local(
            LinearObjective(self._links),
            Batch(batch.x, Shares(slopes, logits, rows + score)),
            done._replace(in_steps=self._has_steps),
        )

    def sketch(self, batch: Batch, predictions: Tree) -> tuple[Objective, Batch]:
        logits = logits_of(self._links, predictions)
        shares = Shares(list(map(ops.ones_like, logits)), logits, ops.zeros((batch.size,)))
        return LinearObjective(self._links), Batch(batch.x, shares)

    def near(self, predictions: Tree, key: Key) -> list[_Moves]:
        """Logistic noise, whose mean absolute size is the output's `_size`."""
        logits = logits_of(self._links, predictions)
        return [
            _Moves(z, _size(link, z) * (ops.log(u) - ops.log1p(-u)) / math.log(4))
            for link, z, u in zip(
                self._links, logits, uniform_like(logits, key, _STREAM), strict=True
            )
        ]

    def probed(
        self, batch: Batch, predictions: Tree, moves: list[_Moves], clean: Tensor = np.nan
    ) -> tuple[list[Tensor], Tensor]:
        """What the batch gains by each number's step, and the scores as (probes, 2, 1)."""
        leaves, dtype = keras.tree.flatten(predictions), moves[0].step.dtype
        # Each number takes its signs from one of as many columns as there are probes, in turn.
        starts = itertools.accumulate((ops.cast(ops.size(m.step), "int") for m in moves), initial=0)
        columns = [
            (_places(m.step) + at) % self._probes for m, at in zip(moves, starts, strict=False)
        ]

        def score(signs: Tensor) -> Tensor:
            moved = []
            for link, (z, e), at, leaf in zip(self._links, moves, columns, leaves, strict=True):
                moved.append(ops.cast(link.from_logits(z + e * ops.take(signs, at)), leaf.dtype))
                set_keras_mask(moved[-1], get_keras_mask(leaf))
            return self.of_outputs(batch, keras.tree.pack_sequence_as(predictions, moved))

        over = functools.partial(
            backend.vectorized_map if self._vectorized else backend.map_rows, score
        )
        gains, scores = probe(
            over, orthogonal_signs(self._probes, np.arange(self._probes), dtype), clean
        )
        return [ops.take(gains[0], at) * ops.cast(batch.size, dtype) for at in columns], scores


def shared_objective(
    objective: Objective,
    pure: PureNetwork,
    batch: Batch,
    predictions: Tree,
) -> SharedObjective:
    """Or raise `NotPerExample`."""
    leaves, read = keras.tree.flatten(predictions), set[int]()
    if any(leaf.shape[:1] != (batch.size,) for leaf in leaves):
        raise NotPerExample("the network's outputs do not have one row for each example")
    with Scope(lambda variable: read.add(id(variable))):
        clean = objective.of_outputs(batch, predictions)
    if not read.isdisjoint(map(id, pure.weights)):
        raise NotPerExample("the score reads the weights, and not only the outputs")
    links = list(map(link_of, possible_outputs(pure, batch, predictions)))
    numbers = sum(math.prod(leaf.shape) for leaf in leaves)
    most = _MOST_HOST_PROBES if objective.calls_host else _MOST_PROBES
    probes = min(1 << (numbers - 1).bit_length(), most)

    one_by_one = SharedObjective(objective, links, 2)
    moves = one_by_one.near(predictions, noise.key_of(0))
    try:
        with Scope():
            scores = ops.convert_to_numpy(one_by_one.probed(batch, predictions, moves)[1])
    except Exception as error:
        raise NotPerExample(f"the score fails on perturbed outputs ({error!r:.200})") from error
    if not np.isfinite(scores).all() and trees.all_finite(clean):
        raise NotPerExample("the score is not finite on perturbed outputs")
    vectorized = 2 * probes * numbers <= _MOST_NUMBERS
    # A new network's outputs may all be tied, so the test for steps is made at a probe.
    barely = [_Moves(z + e, 1e-3 * ops.flip(e, 0)) for z, e in moves]
    with Scope():
        nearby = ops.convert_to_numpy(one_by_one.probed(batch, predictions, barely)[1])
    has_steps = bool(np.any(nearby[:, 0] == nearby[:, 1]))
    return SharedObjective(objective, links, probes, vectorized, has_steps)


def _far(logits: Tensor, size: Tensor, share: float, uniform: Tensor) -> _Moves:
    """A share of the numbers either stay, or move up or down by more than twice their own size."""
    signs = ops.cast(uniform < share / 2, size.dtype) - ops.cast(
        uniform > 1 - share / 2, size.dtype
    )
    step = signs * (ops.abs(trees.finite_part(logits)) + size / 2)
    return _Moves(logits + step, step)


def _places(z: Tensor) -> Tensor:
    return ops.reshape(ops.arange(ops.size(z), dtype="int"), ops.shape(z))


def uniform_like(logits: list[Tensor], key: Key, stream: int) -> list[Tensor]:
    def one(place: int, z: Tensor) -> Tensor:
        keys = noise.fold_in(noise.fold_in(key, stream + place), ops.ravel(_places(z)))
        return ops.cast(ops.reshape(noise.uniform_each(keys), ops.shape(z)), z.dtype)

    return list(itertools.starmap(one, enumerate(logits)))


def possible_outputs(pure: PureNetwork, batch: Batch, predictions: Tree) -> list[np.ndarray]:
    """Many values of each output, which show its range; or raise `NotPerExample`."""
    others, found = under_random_weights(pure.network, lambda: pure.run(batch.x, {})), []
    for output, more in zip(keras.tree.flatten(predictions), others, strict=True):
        found.append(np.concatenate([ops.convert_to_numpy(ops.cast(output, "float32")), more]))
        finite = found[-1][np.isfinite(found[-1])]
        if not keras.backend.is_float_dtype(output.dtype) or np.array_equal(finite, finite.round()):
            raise NotPerExample("the network's outputs are whole numbers, which have no slope")
    return found


def logits_of(links: list[Link], predictions: Tree) -> list[Tensor]:
    pairs = zip(links, keras.tree.flatten(predictions), strict=True)
    return [link.to_logits(ops.cast(output, keras.config.floatx())) for link, output in pairs]


def _size(link: Link, logits: Tensor) -> Tensor:
    """About 1, unless the outputs are in units that make that huge or tiny."""
    if link is not IDENTITY:
        return ops.ones((), logits.dtype)
    finite = trees.finite_part(logits)
    size = ops.sqrt(ops.mean(ops.square(finite)))
    return ops.where(size > 0, ops.maximum(ops.minimum(size, 1.0), size / 16), 1.0)
