"""Private: what a saved `ESModel` holds beside its network. docs/saving.md has the format."""

from keras_es.saving.config import (
    compile_entries,
    from_config,
    model_config,
    read_compile_config,
    read_model_config,
    to_config,
)
from keras_es.saving.files import write_safely
from keras_es.saving.state import load_state, restored_on_error, save_state

__all__ = [
    "compile_entries",
    "from_config",
    "load_state",
    "model_config",
    "read_compile_config",
    "read_model_config",
    "restored_on_error",
    "save_state",
    "to_config",
    "write_safely",
]
