"""`BackupAndRestore` writes the weights and then the epoch's number, each in place."""

import contextlib
import functools
from collections.abc import Callable, Iterator

import keras

from keras_es.core.compat import BACKUP_METHOD, BACKUP_PATHS, file_utils
from keras_es.core.overriding import overriding
from keras_es.runtime.files import replacing


@contextlib.contextmanager
def replacing_backups(callbacks: list[keras.callbacks.Callback]) -> Iterator[None]:
    """Meanwhile, neither file of a backup is replaced until both have been written."""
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
