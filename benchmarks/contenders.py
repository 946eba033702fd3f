"""Who runs in the benchmark, for how long, and which settings are tried for each."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

Settings = dict[str, Any]
NETWORKS = {"mlp": "mnist", "sign": "mnist", "spiking": "mnist", "cnn": "mnist", "lenet": "cifar10"}


class Contender(NamedTuple):
    label: str
    trainer: str  # a module here, and its function
    seeds: int
    first: Settings  # where the search starts
    ways: list[Settings]  # of batching or compiling: the fastest is kept
    # Each list of changes is tried on the best settings so far, and the winner again while it
    # wins. A number multiplies.
    changes: list[list[Settings]]
    tuned: Mapping[str, Settings] = MappingProxyType({})  # by network, on held-out images
    # Short runs favour steps that are too large for a long one, so long runs try this change last.
    slower: Settings | None = None


_BATCHING = [{"batching": "map"}, {"batching": "vmap"}]
_POPULATION = {"population_size": 32, "batch": 16, "sigma": 0.02}
_RATE = [{"rate": 2.5}, {"rate": 0.4}]
_SIGMA = [{"sigma": 2.5}, {"sigma": 0.4}]
_WIDTH = [{"width": 2.5}, {"width": 0.4}]  # of a straight-through or surrogate gradient
_SHAPE: list[Settings] = [{"population_size": 0.5}, {"batch": 0.5}, {"batch": 2}]
_DRAWS_ARE_DEAR = {"mlp": {"batch": 128}}

CONTENDERS = {
    "layerwise": Contender(
        "Layerwise",
        "train_keras.fit",
        3,
        {"strategy": "Layerwise", "batch": 128, "rate": 0.005},
        [],
        [],
        {
            "mlp": {"batch": 256, "rate": 0.01},
            "sign": {"batch": 256, "rate": 0.005, "sigma": 0.5},
            "spiking": {"batch": 256, "rate": 0.005, "sigma": 0.5},
            "lenet": {"rate": 0.005, "decay": 0.15},
        },
    ),
    "per_example_es": Contender(
        "PerExampleES",
        "train_keras.fit",
        3,
        {"strategy": "PerExampleES", "population_size": 16, "noise_rank": 4, "batch": 64},
        [],
        [],
        {
            "mlp": {"population_size": 96, "batch": 256, "rate": 0.007},
            "sign": {"population_size": 96, "batch": 256, "rate": 0.005},
            "spiking": {"population_size": 32, "batch": 128, "rate": 0.005},
            "cnn": {"population_size": 2, "noise_rank": None, "rate": 0.006},
            "lenet": {"population_size": 2, "noise_rank": None, "rate": 0.004, "decay": 0.15},
        },
    ),
    "open_es": Contender(
        "OpenES",
        "train_keras.fit",
        3,
        {"strategy": "OpenES", "population_size": 64, "sigma": 0.01, "noise_rank": 1, "batch": 32},
        [],
        [],
        {
            "mlp": {"population_size": 256, "batch": 64, "rate": 0.004},
            "cnn": {"rate": 0.008},
            "lenet": {"rate": 0.003},
        },
    ),
    "evosax_open_es": Contender(
        "evosax Open_ES",
        "train_evosax.fit",
        1,
        {"algorithm": "Open_ES", **_POPULATION, "rate": 0.01},
        _BATCHING,
        [_RATE, _SIGMA, _SHAPE],
        _DRAWS_ARE_DEAR,
        {"rate": 0.4},
    ),
    "evosax_pgpe": Contender(
        "evosax PGPE",
        "train_evosax.fit",
        1,
        {"algorithm": "PGPE", **_POPULATION, "rate": 0.1, "optimizer": "clipup"},
        _BATCHING,
        [[{"optimizer": "adam", "rate": 0.1}], _RATE, _SIGMA, _SHAPE],
        _DRAWS_ARE_DEAR,
        {"rate": 0.4},
    ),
    "pygad": Contender(
        "PyGAD",
        "train_pygad.fit",
        1,
        {"population_size": 16, "batch": 256, "sigma": 0.01},
        [{"batching": "compiled"}, {"batching": "predict"}],
        [_SIGMA, [{"batch": 0.25}]],
        slower={"sigma": 0.4},
    ),
    "backprop": Contender(
        "backprop",
        "train_keras.fit",
        3,
        {"batch": 128, "rate": 0.004},
        [{"jit_compile": False}, {"jit_compile": True}],
        [_RATE, _WIDTH, [{"batch": 0.5}, {"batch": 2}]],
        {
            "lenet": {"decay": 0.15},
            "sign": {"batch": 256, "rate": 0.01, "width": 1.0},
            "spiking": {"batch": 256, "rate": 0.01, "width": 0.2},
        },
    ),
    "inference": Contender(
        "inference",
        "train_keras.infer",
        1,
        {"batch": 1024},
        [{"jit_compile": False}, {"jit_compile": True}],
        [],
    ),
}
