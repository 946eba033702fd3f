"""A `RandomWalk` walker as a file of seeds. docs/saving.md has the format.

A chain is base weights and a list of moves. Each move is a seed and a sigma.
"""

import functools
import os
from typing import NamedTuple

import keras
import numpy as np
from keras import ops

from keras_es.backends import backend
from keras_es.core import Key, Tensor, trees
from keras_es.graph.network import PureNetwork, constrained
from keras_es.model import ESModel, run_of
from keras_es.sampling import noise
from keras_es.saving.chain_file import BFLOAT16, ChainFile, read_chain, write_chain
from keras_es.saving.damage import check_finite
from keras_es.saving.statistics import find_folds
from keras_es.saving.upgrade import check_network_acts_alone
from keras_es.simulation.normalization import Fold, fold_weights
from keras_es.step.run import Run
from keras_es.strategies.random_walk import RandomWalk, draw_initial_weights, follow


def save_chain(model: ESModel, path: str | os.PathLike[str]) -> None:
    """Writes the best walker of a `RandomWalk` swarm as its chain of seeds.

    The file also holds the non-trainable state, and the chain's base weights unless
    `RandomWalk(initial_seed=...)` gives them.

    Args:
        model: An `ESModel` that has been trained with `RandomWalk`.
        path: The file to write.
    """
    strategy = getattr(model, "strategy", None)
    if not isinstance(model, ESModel) or not isinstance(strategy, RandomWalk):
        received = strategy if strategy else model
        raise ValueError(
            "Only a `RandomWalk` walker is a chain of seeds. Pass an `ESModel` with that strategy, "
            f"or use `model.save`. Received: {type(received).__name__}"
        )
    network = model.network
    pure = PureNetwork(network)
    chain = _find_best_chain(run_of(model), pure)
    indices = {id(variable): index for index, variable in enumerate(network.weights)}
    moved = [indices[id(variable)] for variable in pure.weights]

    arrays = {"seeds": chain.seeds, "sigmas": chain.sigmas}
    for number, fold in enumerate(chain.folds):
        arrays[f"statistics_{number}"] = np.array([fold.mean, fold.deviation])
    for variable in pure.untrained:
        if id(variable) in indices:
            arrays[f"weight_{indices[id(variable)]}"] = variable.numpy()
    base_seed = _find_base_seed(strategy, chain.base)
    if base_seed is None:
        for index, weight in zip(moved, chain.base, strict=True):
            arrays[f"weight_{index}"] = weight
    else:
        arrays["base_seed"] = base_seed

    header = {
        "capacity": int(strategy.capacity),
        "shapes": _weight_shapes(network),
        "moved": moved,
        "constrained": _constrained_indices(network, moved),
        "normalized": [[fold.kernel, fold.bias] for fold in chain.folds],
    }
    write_chain(ChainFile(header, arrays), path)


def load_chain(network: keras.Model, path: str | os.PathLike[str]) -> keras.Model:
    """Rebuilds a walker's weights from a file of `save_chain`. A bad file changes nothing.

    Args:
        network: A built network of the same architecture. It is given the weights.
        path: The file to read.

    Returns:
        The network.
    """
    if isinstance(network, ESModel) or not (isinstance(network, keras.Model) and network.built):
        raise ValueError(
            "`network` must be a plain Keras model that is built. For an `ESModel`, pass its "
            f"`.network`. Received: network={network!r}"
        )
    file = read_chain(path)
    _check_fits(network, file, path)

    values = {}  # by index into `network.weights`
    for index, variable in enumerate(network.weights):
        if f"weight_{index}" in file.arrays:
            values[index] = _cast_like(file.arrays[f"weight_{index}"], variable)

    moved = file.header["moved"]
    moved_variables = [network.weights[index] for index in moved]
    if "base_seed" in file.arrays:
        key = Key(*trees.to_tensors(list(file.arrays["base_seed"])))
        weights = draw_initial_weights(key, moved_variables)
    else:
        weights = [ops.cast(values[index], network.weights[index].dtype) for index in moved]
    if len(file.arrays["sigmas"]):
        weights = _replay(moved_variables, weights, file.arrays["seeds"], file.arrays["sigmas"])
    weights = fold_weights(_read_folds(file), trees.to_numpy(weights))
    values.update(zip(moved, weights, strict=True))

    all_weights = [values[index] for index in range(len(network.weights))]
    check_finite(network.weights, all_weights)
    network.set_weights(all_weights)
    return network


class _Chain(NamedTuple):
    """What leads to the network's trainable weights: the base, each move, and then the folds."""

    base: list[np.ndarray]
    seeds: np.ndarray  # (moves, 2) uint32
    sigmas: np.ndarray  # (moves,)
    folds: list[Fold]


def _find_best_chain(run: Run, pure: PureNetwork) -> _Chain:
    """The elite's chain. Weights that the user has set since are a chain without moves."""
    length = run.extras.array("chain.length")
    if length is None:
        raise ValueError("There is no chain yet. Call `fit` before `save_chain`.")
    check_network_acts_alone(run)
    seeds = np.asarray(run.extras.array("chain.seeds"))[: int(length)]
    sigmas = np.asarray(run.extras.array("chain.sigmas"))[: int(length)]
    folds = find_folds(run)
    elite_weights = fold_weights(folds, run.extras.arrays("swarm.shown.weights"))
    if trees.differ(backend.read(pure.weights), elite_weights):
        return _Chain(trees.to_numpy(pure.weights), seeds[:0], sigmas[:0], folds=[])
    return _Chain(run.extras.arrays("chain.base"), seeds, sigmas, folds)


def _find_base_seed(strategy: RandomWalk, base: list[np.ndarray]) -> np.ndarray | None:
    """The two uint32 that the base weights are drawn from, if they are."""
    if strategy.initial_seed is None:
        return None
    key = noise.key_of(strategy.initial_seed)
    if trees.differ(base, draw_initial_weights(key, base)):
        return None
    return np.array(trees.to_numpy(key))


def _check_fits(network: keras.Model, file: ChainFile, path: str | os.PathLike[str]) -> None:
    """Refuse a network with other shapes or constraints than the chain's."""
    header = file.header
    shapes = _weight_shapes(network)
    if header["shapes"] != shapes:
        raise ValueError(
            f"{path} is a chain for another architecture. Build the network that it was saved "
            f"from, whose weights have the shapes {header['shapes']}. Received: {shapes}"
        )
    constrained_indices = _constrained_indices(network, header["moved"])
    if len(file.arrays["sigmas"]) and header["constrained"] not in (None, constrained_indices):
        raise ValueError(
            f"{path} is a chain for a network with other constraints, so its seeds would lead to "
            "other weights. Build the network that it was saved from, whose weights at the places "
            f"{header['constrained']} have constraints. Received: {constrained_indices}"
        )


def _replay(
    variables: list[keras.Variable], base: list[Tensor], seeds: np.ndarray, sigmas: np.ndarray
) -> list[Tensor]:
    """The weights after all moves, within the constraints of their `variables`."""
    constrain = functools.partial(constrained, variables)

    def make_all_moves(base: list[Tensor], seeds: Tensor, sigmas: Tensor) -> list[Tensor]:
        def make_move(index: Tensor, weights: list[Tensor]) -> list[Tensor]:
            return follow(weights, seeds[index], sigmas[index], constrain)

        return ops.fori_loop(0, seeds.shape[0], make_move, base)

    return backend.compile_pure(make_all_moves)(base, seeds, sigmas)


def _read_folds(file: ChainFile) -> list[Fold]:
    folds = []
    for number, (kernel, bias) in enumerate(file.header["normalized"]):
        mean, deviation = file.arrays[f"statistics_{number}"]
        folds.append(Fold(kernel, bias, mean, deviation))
    return folds


def _weight_shapes(network: keras.Model) -> list[list[int]]:
    return [list(weight.shape) for weight in network.weights]


def _constrained_indices(network: keras.Model, indices: list[int]) -> list[int]:
    """Those of these indices into `network.weights` whose weight has a constraint."""
    weights = network.weights
    return [index for index in indices if weights[index].constraint is not None]


def _cast_like(value: np.ndarray, variable: keras.Variable) -> np.ndarray:
    """A file's array in the variable's dtype. What overflows is refused later, by its name."""
    if value.dtype == BFLOAT16:
        value = value.view("bfloat16")
    with np.errstate(over="ignore"):
        return value.astype(variable.dtype)
