"""The image file that a callback draws into."""

import os
from pathlib import Path
from typing import Any

from keras_es.core import checks
from keras_es.saving.files import replacing


class Picture:
    """A matplotlib figure, and the path to which it is saved.

    The constructor checks for matplotlib and the file's format, and makes the folder. Those would
    otherwise fail only when training ends.
    """

    def __init__(self, filepath: str | os.PathLike[str], callback_name: str) -> None:
        try:
            from matplotlib.figure import Figure
        except ImportError as error:
            message = f"{callback_name} needs matplotlib. Run: pip install matplotlib"
            raise ImportError(message) from error
        self.path = Path(filepath)
        self._figure = Figure(layout="constrained")
        extensions = [f".{name}" for name in self._figure.canvas.get_supported_filetypes()]
        checks.choice("filepath extension", self.path.suffix.lower(), extensions)
        self.path.parent.mkdir(parents=True, exist_ok=True)

    def start_figure(self, width: float, height: float) -> Any:
        """Return the figure, emptied and with this size in inches."""
        self._figure.clear()
        self._figure.set_size_inches(width, height)
        return self._figure

    def save(self) -> None:
        """Write the figure. An earlier file is replaced only once the new one is complete."""
        with replacing(self.path) as path:
            self._figure.savefig(path)
