"""Short runs that must end alike on any devices. As a script, one process of two on JAX."""

import contextlib
import sys

import keras
import numpy as np
from keras import layers

from keras_es import Swarm, strategies
from tests.helpers import BACKEND, compiled, regression_data

CASES = {
    "open_es": {"strategy": strategies.OpenES(population_size=14)},  # which does not divide
    "per_example_es": {"strategy": strategies.PerExampleES(population_size=16)},
    "layerwise": {"strategy": strategies.Layerwise(probes=4)},
    "pgpe": {"strategy": strategies.PGPE(population_size=8)},
    "snes": {"strategy": strategies.SNES(population_size=8)},
    "ars": {"strategy": strategies.ARS(population_size=8)},
    "random_walk": {"strategy": "random_walk", "swarm": Swarm(walkers=4)},
    "local_heads": {"strategy": "local_heads"},
    "noisy_backprop": {"strategy": "noisy_backprop"},
    "hybrid": {"strategy": "hybrid"},
    "swarm": {"strategy": strategies.OpenES(population_size=4), "swarm": Swarm(walkers=3)},
}
BATCH = 48


@contextlib.contextmanager
def on_devices(count):
    names = [f"cpu:{index}" for index in range(count)]
    if BACKEND == "jax":
        scope = keras.distribution.DataParallel(devices=names).scope()
    else:
        import tensorflow as tf

        scope = tf.distribute.MirroredStrategy(names).scope()
    with scope:
        yield


def model_for(case, normalizes=True, **options):
    keras.utils.set_random_seed(0)
    activation = keras.ops.sign if case == "hybrid" else "tanh"
    body = [
        layers.Dense(20, activation),
        *[layers.BatchNormalization()] * normalizes,
        layers.Dense(3),
    ]
    network = keras.Sequential([keras.Input((4,)), *body])
    optimizer = keras.optimizers.SGD(0.02, momentum=0.5)
    return compiled(network, optimizer=optimizer, metrics=["mae"], **CASES[case], **options)


def outcome(model, *data, **options):
    """The weights and the logs after a step on each of two batches."""
    data = data or regression_data(2 * BATCH)
    options = {"batch_size": BATCH if len(data) == 2 else None, "shuffle": False} | options
    logs = model.fit(*data, verbose=0, **options).history
    return [
        *model.network.get_weights(),
        *(np.array(logs[k]) for k in ("loss", "mae", "evaluations")),
    ]


def copies(variable):
    if BACKEND == "jax":
        return [np.asarray(shard.data) for shard in variable.value.addressable_shards]
    return [copy.numpy() for copy in variable.value.values]


if __name__ == "__main__":
    address, rank, folder, *cases = sys.argv[1:]
    import jax

    jax.distributed.initialize(address, 2, int(rank), coordinator_bind_address=address)
    keras.distribution.set_distribution(keras.distribution.DataParallel(auto_shard_dataset=False))
    x, y = regression_data(2 * BATCH)
    own = [part.reshape(2, 2, BATCH // 2, -1)[:, int(rank)] for part in (x, y)]
    batches = list(zip(*own, strict=True))
    for case in cases:
        model = model_for(case, normalizes=case != "layerwise")
        results = outcome(model, (batch for batch in batches))
        model.fit((batch for batch in 10 * batches), verbose=0, shuffle=False)
        np.savez(f"{folder}/{case}{rank}.npz", *results, *model.network.get_weights())
