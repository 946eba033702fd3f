"""Runs a step on several devices, under `keras.distribution`.

The step is one program on the global batch, and XLA splits it. That leaves only two cases to handle
here: a batch that does not divide among the devices, and the first batch, which is read eagerly.
"""

import contextlib
import warnings
from collections.abc import Iterator

import jax
import keras
from jax.experimental import multihost_utils

from keras_es.core import Batch, Tree, compat
from keras_es.core.trees import to_tensors


@contextlib.contextmanager
def accepting_uneven_batches() -> Iterator[None]:
    """Within the block, a batch that does not divide among the devices goes whole to each.

    An epoch's last batch may be such a one.
    """
    distribution = keras.distribution.distribution()
    if distribution is None:
        yield
        return
    get_split_layout = distribution.get_data_layout

    def get_data_layout(shape: tuple[int, ...]) -> keras.distribution.TensorLayout:
        advice = _advise_on_batch_size(shape[0])
        if advice is None:
            return get_split_layout(shape)
        if jax.process_count() > 1:
            raise ValueError(f"In each process, {advice} Drop a short last batch as well.")
        return keras.distribution.TensorLayout([None] * len(shape), distribution.device_mesh)

    with compat.overriding(distribution, get_data_layout=get_data_layout):
        yield


def gather_batch(data: Tree) -> Tree:
    """Return the global batch, in memory that this process can read. Warn if it does not divide."""
    if keras.distribution.distribution() is None:
        return data
    data = to_tensors(multihost_utils.process_allgather(data, tiled=True))
    if jax.process_count() == 1:
        advice = _advise_on_batch_size(Batch(data).size)
        if advice is not None:
            warnings.warn(f"Every device repeats the whole step, because {advice}", stacklevel=2)
    return data


def refuse_simulator_on_several_processes() -> None:
    if keras.distribution.distribution() is not None and jax.process_count() > 1:
        raise ValueError(
            "Every JAX process would play all of a simulator's episodes. Run one process, and "
            'give the simulator `workers` and `engine="ray"`.'
        )


def _advise_on_batch_size(size: int) -> str | None:
    """Name the nearest sizes that divide among this process's devices, or None if `size` does."""
    distribution = keras.distribution.distribution()
    mesh = distribution.device_mesh
    batch_axis = mesh.axis_names.index(distribution.batch_dim_name)
    device_count = max(mesh.shape[batch_axis] // jax.process_count(), 1)
    if size % device_count == 0:
        return None
    smaller = size - size % device_count
    larger = smaller + device_count
    sizes = f"{smaller} or {larger}" if smaller > 0 else str(larger)
    return f"a batch of {size} does not divide among {device_count} devices. Use {sizes}."
