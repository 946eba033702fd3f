"""Several devices and processes on JAX.

Under `keras.distribution`, the step is one program on the global batch, and XLA splits it. What is
left to do here is for batches that do not divide, and for the eager look at the first batch.
"""

import contextlib
import warnings
from collections.abc import Iterator

import jax
import keras
from jax.experimental import multihost_utils

from keras_es.core.overriding import overriding
from keras_es.core.trees import to_tensors
from keras_es.core.types import Batch, Tree


@contextlib.contextmanager
def taking_any_batch() -> Iterator[None]:
    """A batch that does not divide among the devices goes whole to each, as an epoch's last may."""
    distribution = keras.distribution.distribution()
    if distribution is None:
        yield
        return
    split = distribution.get_data_layout

    def layout(shape: tuple[int, ...]) -> keras.distribution.TensorLayout:
        if not (advice := _advice(shape[0])):
            return split(shape)
        if jax.process_count() > 1:
            raise ValueError(f"In each process, {advice} Drop a short last batch as well.")
        return keras.distribution.TensorLayout([None] * len(shape), distribution.device_mesh)

    with overriding(distribution, get_data_layout=layout):
        yield


def whole(data: Tree) -> Tree:
    """The global batch, where this process can read all of it."""
    if keras.distribution.distribution() is None:
        return data
    data = to_tensors(multihost_utils.process_allgather(data, tiled=True))
    if jax.process_count() == 1 and (advice := _advice(Batch(data).size)):
        warnings.warn(f"Every device repeats the whole step, because {advice}", stacklevel=2)
    return data


def _advice(size: int) -> str | None:
    distribution = keras.distribution.distribution()
    mesh = distribution.device_mesh
    shares = mesh.shape[mesh.axis_names.index(distribution.batch_dim_name)]
    count = max(shares // jax.process_count(), 1)
    if size % count == 0:
        return None
    nearest = filter(None, (size - size % count, size + -size % count))
    return (
        f"a batch of {size} does not divide among {count} devices. "
        f"Use {' or '.join(map(str, nearest))}."
    )
