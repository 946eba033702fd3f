"""A `RandomWalk` walker as a file of seeds. docs/saving.md has the format."""

import io
import json
import math
import os
import zipfile
import zlib
from pathlib import Path
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_es.backends import backend
from keras_es.core import Key, Tensor, checks, trees
from keras_es.graph.network import PureNetwork, constrained
from keras_es.model import ESModel, run_of
from keras_es.sampling import noise
from keras_es.saving.exporting import policy_folds
from keras_es.saving.files import replacing
from keras_es.saving.lora import check_finite
from keras_es.saving.upgrade import upgrade
from keras_es.simulation.normalization import Fold, folded
from keras_es.strategies.random_walk import RandomWalk, follow, seeded_weights

CHAIN_VERSION = 2
_BFLOAT16 = np.dtype("V2")  # as an .npy file describes it
_Arrays = dict[str, np.ndarray]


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
        raise ValueError(
            "Only a `RandomWalk` walker is a chain of seeds. Pass an `ESModel` with that strategy, "
            f"or use `model.save`. Received: {type(strategy or model).__name__}"
        )
    extras, pure = run_of(model).extras, PureNetwork(model.network)
    if (length := extras.array("chain.length")) is None:
        raise ValueError("There is no chain yet. Call `fit` before `save_chain`.")
    if run_of(model).normalizes_in_front:
        raise ValueError(
            "A chain rebuilds the network alone, and this one, from a file of format 1, cannot "
            "hold the statistics of its observations. Save `model.export_policy()` instead."
        )
    folds = policy_folds(run_of(model))
    base, arrays = extras.arrays("chain.base"), {}
    for name in ("seeds", "sigmas"):
        arrays[name] = np.asarray(extras.array(f"chain.{name}"))[: int(length)]
    if trees.differ(
        backend.read(pure.weights), folded(folds, extras.arrays("swarm.shown.weights"))
    ):
        base, folds = trees.to_numpy(pure.weights), []
        arrays = {name: values[:0] for name, values in arrays.items()}
    for number, fold in enumerate(folds):
        arrays[f"statistics_{number}"] = np.array([fold.mean, fold.deviation])
    places = {id(variable): place for place, variable in enumerate(model.network.weights)}
    held = {places[id(v)]: v.numpy() for v in pure.untrained if id(v) in places}
    moved = [places[id(variable)] for variable in pure.weights]
    key = None if strategy.initial_seed is None else noise.key_of(strategy.initial_seed)
    if key is None or trees.differ(base, seeded_weights(key, base)):
        held |= dict(zip(moved, base, strict=True))
    else:
        arrays["base_seed"] = np.array(trees.to_numpy(key))
    header = {
        "format_version": CHAIN_VERSION,
        "capacity": int(strategy.capacity),
        "shapes": _shapes(model.network),
        "moved": moved,
        "constrained": _constrained(model.network, moved),
        "normalized": [[fold.kernel, fold.bias] for fold in folds],
    }
    arrays |= {f"weight_{place}": value for place, value in held.items()}
    header["checksum"] = _checksum(header, arrays)
    with replacing(path) as temporary, open(temporary, "wb") as file:
        np.savez_compressed(file, allow_pickle=False, header=json.dumps(header), **arrays)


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
    header, arrays = _read(path)
    if header["shapes"] != _shapes(network):
        raise ValueError(
            f"{path} is a chain for another architecture. Build the network that it was saved "
            f"from, whose weights have the shapes {header['shapes']}. Received: {_shapes(network)}"
        )
    limited = _constrained(network, header["moved"])
    if len(arrays["sigmas"]) and header["constrained"] not in (None, limited):
        raise ValueError(
            f"{path} is a chain for a network with other constraints, so its seeds would lead to "
            "other weights. Build the network that it was saved from, whose weights at the places "
            f"{header['constrained']} have constraints. Received: {limited}"
        )
    moved = [network.weights[place] for place in header["moved"]]
    values = [_as_held(arrays.get(f"weight_{p}"), v) for p, v in enumerate(network.weights)]
    if "base_seed" in arrays:
        base = seeded_weights(Key(*trees.to_tensors(list(arrays["base_seed"]))), moved)
    else:
        base = [ops.cast(values[p], v.dtype) for p, v in zip(header["moved"], moved, strict=True)]

    def replay(base: list[Tensor], seeds: Tensor, sigmas: Tensor) -> list[Tensor]:
        def link(i: Tensor, weights: list[Tensor]) -> list[Tensor]:
            return follow(weights, seeds[i], sigmas[i], lambda w: constrained(moved, w))

        return ops.fori_loop(0, seeds.shape[0], link, base)

    if len(arrays["sigmas"]):
        base = backend.compile_pure(replay)(base, arrays["seeds"], arrays["sigmas"])
    weights = folded(_folds(header, arrays), trees.to_numpy(base))
    for place, weight in zip(header["moved"], weights, strict=True):
        values[place] = weight
    check_finite(network.weights, values)
    network.set_weights(values)
    return network


def _shapes(network: keras.Model) -> list[list[int]]:
    return [list(weight.shape) for weight in network.weights]


def _constrained(network: keras.Model, places: list[int]) -> list[int]:
    weights = network.weights
    return [place for place in places if weights[place].constraint is not None]


def _as_held(value: np.ndarray | None, variable: keras.Variable) -> Any:
    if value is None:
        return None
    if value.dtype == _BFLOAT16:
        value = value.view("bfloat16")
    with np.errstate(over="ignore"):
        return value.astype(variable.dtype)


def _folds(header: dict[str, Any], arrays: _Arrays) -> list[Fold]:
    pairs = enumerate(header["normalized"])
    return [Fold(kernel, bias, *arrays[f"statistics_{n}"]) for n, (kernel, bias) in pairs]


def _checksum(header: dict[str, Any], arrays: _Arrays) -> int:
    checksum = zlib.crc32(json.dumps(header["moved"] + header["normalized"]).encode())
    for name in sorted(arrays):
        checksum = zlib.crc32(np.asarray(arrays[name]).tobytes(), checksum)
    return checksum


def _array(name: str, content: bytes) -> np.ndarray:
    """NumPy would make room for whatever size an array claims, before it reads any of it."""
    stream = io.BytesIO(content)
    np.lib.format.read_magic(stream)
    shape, _, dtype = np.lib.format.read_array_header_1_0(stream)
    if math.prod(shape) * dtype.itemsize != len(content) - stream.tell():
        raise ValueError(f"{name} does not hold the {shape} values that it claims")
    return np.load(io.BytesIO(content))


def _read(path: str | os.PathLike[str]) -> tuple[dict[str, Any], _Arrays]:
    content = io.BytesIO(Path(path).read_bytes())
    try:
        with zipfile.ZipFile(content) as file:
            arrays = {n.removesuffix(".npy"): _array(n, file.read(n)) for n in file.namelist()}
        header = json.loads(str(arrays.pop("header")))
        if checks.integer("format_version", header["format_version"], minimum=1) == 1:
            header = upgrade("header", header)
        if header["format_version"] <= CHAIN_VERSION:
            _check_whole(header, arrays)
    except (zipfile.BadZipFile, zlib.error, OSError, EOFError, *_BAD_CONTENT) as error:
        raise ValueError(
            f"{path} is damaged, or is not a file of `save_chain`. Use a backup. "
            f"Reading it gave {type(error).__name__}: {error}"
        ) from error
    if header["format_version"] > CHAIN_VERSION:
        raise ValueError(
            f"{path} has chain format version {header['format_version']}, but this keras_es reads "
            f"up to version {CHAIN_VERSION}. A newer release wrote it: upgrade keras_es."
        )
    if len(arrays["sigmas"]) > header["capacity"]:
        raise ValueError(
            f"{path} holds {len(arrays['sigmas'])} seeds, which is past its stated capacity of "
            f"{header['capacity']}, so it has been damaged or edited. Use a backup."
        )
    return header, arrays


_BAD_CONTENT = (KeyError, IndexError, TypeError, ValueError, RuntimeError)


def _check_whole(header: dict[str, Any], arrays: _Arrays) -> None:
    shapes, moved = header["shapes"], header["moved"]
    wanted = {f"weight_{p}": tuple(shape) for p, shape in enumerate(shapes)}
    if "base_seed" in arrays:
        wanted = {k: v for p, (k, v) in enumerate(wanted.items()) if p not in moved}
        wanted["base_seed"] = (2,)
    wanted |= {"sigmas": (len(arrays["sigmas"]),), "seeds": (len(arrays["sigmas"]), 2)}
    for number, (kernel, _) in enumerate(header["normalized"]):
        wanted[f"statistics_{number}"] = (2, shapes[moved[kernel]][-2])
    for name, shape in wanted.items():
        if arrays[name].shape != shape:
            raise ValueError(f"`{name}` has shape {arrays[name].shape}, not {shape}")
        if arrays[name].dtype.kind not in "biuf" and arrays[name].dtype != _BFLOAT16:
            raise ValueError(f"`{name}` does not hold real numbers")
    for name in wanted.keys() & {"seeds", "base_seed"}:
        if arrays[name].dtype != np.uint32:
            raise ValueError(f"`{name}` is {arrays[name].dtype}, not uint32")
    checks.integer("capacity", header["capacity"], minimum=1)
    places = {checks.integer("moved", place, minimum=0) for place in moved}
    if not moved or len(places) != len(moved) or max(places) >= len(shapes):
        raise ValueError(f"`moved` does not name distinct weights: {moved}")
    sigmas = arrays["sigmas"]
    if sigmas.dtype.kind != "f" or not (np.isfinite(sigmas) & (sigmas >= 0)).all():
        raise ValueError("`sigmas` are not all finite floats of at least 0")
    if header["checksum"] not in (None, _checksum(header, arrays)):
        raise ValueError("its checksum is wrong, so its content has been changed")
