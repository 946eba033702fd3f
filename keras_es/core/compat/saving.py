"""Private parts of Keras's saving."""

import functools
from collections.abc import Callable
from typing import Any

from keras.src.backend.common import global_state
from keras.src.saving import saving_lib
from keras.src.saving.keras_saveable import KerasSaveable

# The attributes in which `BackupAndRestore` keeps the paths of its files.
BACKUP_PATHS = ("_training_metadata_path", "_weights_path")
# The method by which `BackupAndRestore` writes its files.
BACKUP_METHOD = "_save_model"


def notes_of_this_save() -> dict[Any, Any]:
    """Return a dict that lasts while Keras writes one model's config to a file.

    At any other time, each call returns a new dict.
    """
    shared_objects = global_state.get_global_attribute("shared_objects/id_to_config_map")
    if shared_objects is None:
        return {}
    return shared_objects.setdefault("keras_es", {})


class Saveable(KerasSaveable):
    """An object whose `save_own_variables` and `load_own_variables` Keras calls.

    Unlike in a layer, Keras tracks none of its attributes.
    """

    def _obj_type(self) -> str:
        return "Operation"


def wrap_saving(around_model: Callable[..., Any], around_weights: Callable[..., Any]) -> None:
    """Make Keras write every model's file by `around_model`, and of weights by `around_weights`.

    Each gets Keras's own function, and then that function's arguments, starting with the model.
    """
    saving_lib.save_model = functools.partial(around_model, saving_lib.save_model)
    saving_lib.save_weights_only = functools.partial(around_weights, saving_lib.save_weights_only)
