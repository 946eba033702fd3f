"""What a training step is given: a batch, the state to change, and the step's own settings."""

from typing import NamedTuple

import keras
from keras import ops

from keras_es.core.aliases import Tensor, Tree


class Batch(NamedTuple):
    """One minibatch, as `fit` passes it. Every leaf has the shape (examples, ...)."""

    x: Tree  # the network's inputs
    y: Tree = None  # the targets, if the data has any
    sample_weight: Tree = None  # each example's weight in the loss and the metrics, if given

    @property
    def size(self) -> Tensor:
        """The number of examples: an int, or a scalar tensor where the trace does not know it."""
        first_input = next(x for x in keras.tree.flatten(self.x) if x is not None)
        return ops.shape(first_input)[0]


class State(NamedTuple):
    """All that a step changes in one network. The leaves are variables, or their values."""

    # The trainable weights, which are the ones that candidates perturb.
    weights: list[Tensor]
    # What layers update themselves, such as BatchNorm statistics. Frozen weights are left out.
    buffers: list[Tensor]
    # The optimizer's variables, such as Adam's moments and the count of its iterations.
    slots: list[Tensor]
    # Whatever else is kept between steps, under the name of the part that owns it. The names are
    # part of the saved format.
    extras: dict[str, Tree]

    def with_extras(self, **entries: Tree) -> "State":
        """Return a copy in which these entries of `extras` are added or replaced."""
        return self._replace(extras={**self.extras, **entries})

    def without(self, entry: str) -> "State":
        """Return a copy whose `extras` lack the entry of this name."""
        extras = {name: value for name, value in self.extras.items() if name != entry}
        return self._replace(extras=extras)


class Key(NamedTuple):
    """The 64 bits that name a stream of noise, as two uint32 tensors of one shape."""

    high: Tensor  # the key's upper 32 bits
    low: Tensor  # the key's lower 32 bits


class StepInfo(NamedTuple):
    """What sets one step apart from another. Every tensor is a scalar."""

    # The step's number, from 0, as uint32.
    step: Tensor
    # The key from which all of the step's noise is drawn.
    key: Key
    # The standard deviation of the step's noise.
    sigma: Tensor
    # A factor on the optimizer's learning rate. None leaves the rate as it is.
    rate_factor: Tensor | None = None
    # The factor by which adaptation or a swarm has multiplied sigma. The update makes up for it,
    # so that the step keeps its size. None where there is nothing to make up for.
    sigma_factor: Tensor | None = None
    # The largest `Harm.excess` with which the step still moves the weights. None sets no limit.
    max_excess: Tensor | None = None
    # The index of the swarm's walker that takes the step, or 0 without a swarm.
    walker: Tensor | int = 0
