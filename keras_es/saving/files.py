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

from keras_es.core.compat import (
    BACKUP_METHOD,
    BACKUP_PATHS,
    ask_to_proceed_with_overwrite,
    file_utils,
    overriding,
)


def write_safely(save: Callable[[Any], None], path: Any, overwrite: bool) -> None:
    """Call one of Keras's functions for saving, so that it cannot spoil the file at `path`."""
    if overwrite or not file_utils.exists(path) or ask_to_proceed_with_overwrite(str(path)):
        with replacing(path) as temporary:
            save(temporary)


@contextlib.contextmanager
def replacing(path: Any) -> Iterator[Any]:
    """A temporary path to write to. When the block ends, what was written is renamed to `path`.

    Files written beside it or under it, such as shards, are renamed too. A stream, a device or a
    remote path cannot be renamed to, so it is given back as it is.
    """
    if not _is_renamable(path):
        yield path
        return
    given_path = Path(path)
    real_path = Path(os.path.realpath(path))  # so that a symbolic link stays one
    with tempfile.TemporaryDirectory(prefix=".saving-", dir=real_path.parent) as folder:
        temporary = Path(folder, given_path.name or real_path.name)
        yield str(temporary)
        written = [file for file in Path(folder).rglob("*") if file.is_file()]
        written.sort(key=_is_shard_index)  # an index comes after the shards that it names
        for file in written:
            with open(file, "rb+") as stream:
                os.fsync(stream.fileno())
        for file in written:
            if file.is_relative_to(temporary):
                _rename(file, real_path / file.relative_to(temporary))
            else:
                _rename(file, given_path.parent / file.relative_to(folder))


def _is_renamable(path: Any) -> bool:
    if not isinstance(path, str | os.PathLike) or file_utils.is_remote_path(path):
        return False
    return os.path.isfile(path) or os.path.isdir(path) or not os.path.exists(path)


def _is_shard_index(file: Path) -> bool:
    return file.suffix == ".json"


def _rename(file: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    if target.is_file():
        shutil.copymode(target, file)
    os.replace(file, target)


@contextlib.contextmanager
def replacing_backups(callbacks: list[keras.callbacks.Callback]) -> Iterator[None]:
    """Within this block, `BackupAndRestore` replaces its two files only once both are written."""
    with contextlib.ExitStack() as stack:
        for callback in callbacks:
            if isinstance(callback, keras.callbacks.BackupAndRestore):
                save = functools.partial(_save_backup, callback, getattr(callback, BACKUP_METHOD))
                stack.enter_context(overriding(callback, **{BACKUP_METHOD: save}))
        yield


def _save_backup(callback: keras.callbacks.BackupAndRestore, save: Callable[[], None]) -> None:
    """Call the callback's own `save`, with its paths pointed at temporary files."""
    if not file_utils.exists(callback.backup_dir):
        file_utils.makedirs(callback.backup_dir)
    with contextlib.ExitStack() as stack:
        temporary_paths = {}
        for attribute in BACKUP_PATHS:
            path = getattr(callback, attribute)
            temporary = stack.enter_context(replacing(path))
            if callback.double_checkpoint and temporary != path and file_utils.exists(path):
                file_utils.copy(path, temporary)  # where Keras takes its second copy from
            temporary_paths[attribute] = temporary
        with overriding(callback, **temporary_paths):
            save()
