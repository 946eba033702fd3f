"""Writing a file so that a kill or an error leaves the earlier one whole."""

import contextlib
import functools
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import keras

from keras_es.core.compat import BACKUP_METHOD, BACKUP_PATHS, file_utils, overriding


@contextlib.contextmanager
def replacing(path: Any) -> Iterator[Any]:
    """A temporary path to write to. When the block ends, what was written is renamed to `path`.

    Files written beside it or under it, such as shards, are renamed too. A stream, a device or a
    remote path cannot be renamed to, so it is given back as it is.
    """
    if not _is_renamable(path):
        yield path
        return
    given, real = Path(path), Path(os.path.realpath(path))  # a symbolic link stays one
    with tempfile.TemporaryDirectory(prefix=".saving-", dir=real.parent) as folder:
        temporary = Path(folder, given.name or real.name)
        yield str(temporary)
        # An index of shards comes after the shards that it names.
        written = sorted(filter(Path.is_file, Path(folder).rglob("*")), key=_is_index)
        for file in written:
            with open(file, "rb+") as stream:
                os.fsync(stream.fileno())
        for file in written:
            if file.is_relative_to(temporary):
                _rename(file, real / file.relative_to(temporary))
            else:
                _rename(file, given.parent / file.relative_to(folder))


def _is_renamable(path: Any) -> bool:
    if not isinstance(path, str | os.PathLike) or file_utils.is_remote_path(path):
        return False
    return os.path.isfile(path) or os.path.isdir(path) or not os.path.exists(path)


def _is_index(file: Path) -> bool:
    return file.suffix == ".json"


def _rename(file: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    if target.is_file():
        shutil.copymode(target, file)
    os.replace(file, target)


@contextlib.contextmanager
def replacing_backups(callbacks: list[keras.callbacks.Callback]) -> Iterator[None]:
    """Meanwhile, `BackupAndRestore` replaces neither of its two files until both are written."""
    with contextlib.ExitStack() as stack:
        for callback in callbacks:
            if isinstance(callback, keras.callbacks.BackupAndRestore):
                save = functools.partial(_save, callback, getattr(callback, BACKUP_METHOD))
                stack.enter_context(overriding(callback, **{BACKUP_METHOD: save}))
        yield


def _save(callback: keras.callbacks.BackupAndRestore, save: Callable[[], None]) -> None:
    if not file_utils.exists(callback.backup_dir):
        file_utils.makedirs(callback.backup_dir)
    with contextlib.ExitStack() as stack:
        paths = {}
        for name in BACKUP_PATHS:
            path = getattr(callback, name)
            paths[name] = stack.enter_context(replacing(path))
            if callback.double_checkpoint and paths[name] != path and file_utils.exists(path):
                file_utils.copy(path, paths[name])  # where Keras takes its second copy from
        with overriding(callback, **paths):
            save()
