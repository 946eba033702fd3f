"""The image file of a callback that draws."""

import os
from pathlib import Path
from typing import Any

from keras_es.core import checks
from keras_es.runtime.files import replacing


class Picture:
    """Making one checks what would otherwise fail only when training ends."""

    def __init__(self, filepath: str | os.PathLike[str], owner: str) -> None:
        try:
            from matplotlib.figure import Figure
        except ImportError as error:
            message = f"{owner} needs matplotlib. Run: pip install matplotlib"
            raise ImportError(message) from error
        self.path, self._figure = Path(filepath), Figure(layout="constrained")
        formats = [f".{name}" for name in self._figure.canvas.get_supported_filetypes()]
        checks.choice("filepath extension", self.path.suffix.lower(), formats)
        self.path.parent.mkdir(parents=True, exist_ok=True)

    def blank(self, width: float, height: float) -> Any:
        self._figure.clear()
        self._figure.set_size_inches(width, height)
        return self._figure

    def save(self) -> None:
        with replacing(self.path) as path:
            self._figure.savefig(path)
