"""Writes, reads and checks the archive that holds a chain. docs/saving.md has the format."""

import io
import json
import math
import os
import zipfile
import zlib
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from keras_es.core import checks
from keras_es.saving.files import replacing
from keras_es.saving.upgrade import upgrade_chain_header

CHAIN_VERSION = 2
BFLOAT16 = np.dtype("V2")  # as an .npy file describes it

_BAD_ARCHIVE_ERRORS = (zipfile.BadZipFile, zlib.error, OSError, EOFError)
_BAD_CONTENT_ERRORS = (KeyError, IndexError, TypeError, ValueError, RuntimeError)


class ChainFile(NamedTuple):
    header: dict[str, Any]
    arrays: dict[str, np.ndarray]


def write_chain(chain: ChainFile, path: str | os.PathLike[str]) -> None:
    """Write the chain, with the format's version and a checksum added to its header."""
    header = {"format_version": CHAIN_VERSION, **chain.header, "checksum": _checksum(chain)}
    with replacing(path) as temporary, open(temporary, "wb") as file:
        np.savez_compressed(file, allow_pickle=False, header=json.dumps(header), **chain.arrays)


def read_chain(path: str | os.PathLike[str]) -> ChainFile:
    """Read a chain of any released format, and refuse one that is damaged."""
    content = Path(path).read_bytes()
    try:
        arrays = _read_archive(content)
        header = json.loads(str(arrays.pop("header")))
        version = checks.integer("format_version", header["format_version"], minimum=1)
        chain = ChainFile(upgrade_chain_header(header), arrays)
        if version <= CHAIN_VERSION:
            _check_arrays(chain)
            _check_values(chain)
    except (*_BAD_ARCHIVE_ERRORS, *_BAD_CONTENT_ERRORS) as error:
        raise ValueError(
            f"{path} is damaged, or is not a file of `save_chain`. Use a backup. "
            f"Reading it gave {type(error).__name__}: {error}"
        ) from error
    if version > CHAIN_VERSION:
        raise ValueError(
            f"{path} has chain format version {version}, but this keras_es reads "
            f"up to version {CHAIN_VERSION}. A newer release wrote it: upgrade keras_es."
        )
    if len(arrays["sigmas"]) > header["capacity"]:
        raise ValueError(
            f"{path} holds {len(arrays['sigmas'])} seeds, which is past its stated capacity of "
            f"{header['capacity']}, so it has been damaged or edited. Use a backup."
        )
    return chain


def _read_archive(content: bytes) -> dict[str, np.ndarray]:
    arrays = {}
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        for member in archive.namelist():
            arrays[member.removesuffix(".npy")] = _read_array(member, archive.read(member))
    return arrays


def _read_array(name: str, content: bytes) -> np.ndarray:
    """Read an .npy file. NumPy would first make room for whatever size it claims to have."""
    stream = io.BytesIO(content)
    np.lib.format.read_magic(stream)
    shape, _, dtype = np.lib.format.read_array_header_1_0(stream)
    if math.prod(shape) * dtype.itemsize != len(content) - stream.tell():
        raise ValueError(f"{name} does not hold the {shape} values that it claims")
    return np.load(io.BytesIO(content))


def _required_shapes(chain: ChainFile) -> dict[str, tuple[int, ...]]:
    """The arrays that the file must hold, by its header, and their shapes."""
    weight_shapes = chain.header["shapes"]
    moved = chain.header["moved"]
    has_base_seed = "base_seed" in chain.arrays
    required = {}
    for index, shape in enumerate(weight_shapes):
        if not (has_base_seed and index in moved):
            required[f"weight_{index}"] = tuple(shape)
    if has_base_seed:
        required["base_seed"] = (2,)
    length = len(chain.arrays["sigmas"])
    required["sigmas"] = (length,)
    required["seeds"] = (length, 2)
    for number, (kernel, _) in enumerate(chain.header["normalized"]):
        input_channels = weight_shapes[moved[kernel]][-2]
        required[f"statistics_{number}"] = (2, input_channels)
    return required


def _check_arrays(chain: ChainFile) -> None:
    """Refuse an array that is missing, or has the wrong shape or dtype."""
    for name, shape in _required_shapes(chain).items():
        array = chain.arrays[name]
        if array.shape != shape:
            raise ValueError(f"`{name}` has shape {array.shape}, not {shape}")
        if array.dtype.kind not in "biuf" and array.dtype != BFLOAT16:
            raise ValueError(f"`{name}` does not hold real numbers")
        if name in ("seeds", "base_seed") and array.dtype != np.uint32:
            raise ValueError(f"`{name}` is {array.dtype}, not uint32")


def _check_values(chain: ChainFile) -> None:
    header = chain.header
    checks.integer("capacity", header["capacity"], minimum=1)
    moved = header["moved"]
    distinct = {checks.integer("moved", index, minimum=0) for index in moved}
    if not moved or len(distinct) != len(moved) or max(distinct) >= len(header["shapes"]):
        raise ValueError(f"`moved` does not name distinct weights: {moved}")
    sigmas = chain.arrays["sigmas"]
    if sigmas.dtype.kind != "f" or not (np.isfinite(sigmas) & (sigmas >= 0)).all():
        raise ValueError("`sigmas` are not all finite floats of at least 0")
    if header["checksum"] not in (None, _checksum(chain)):
        raise ValueError("its checksum is wrong, so its content has been changed")


def _checksum(chain: ChainFile) -> int:
    indices = chain.header["moved"] + chain.header["normalized"]
    checksum = zlib.crc32(json.dumps(indices).encode())
    for name in sorted(chain.arrays):
        checksum = zlib.crc32(np.asarray(chain.arrays[name]).tobytes(), checksum)
    return checksum
