"""What `fit` was given, kept so that the weights at an epoch's end can be scored on it."""

import collections
import types
from collections.abc import Iterator
from typing import Any

from keras_es.core.compat import can_convert_arrays, get_data_adapter, train_validation_split
from keras_es.core.types import Tree

_MOST_KEPT = 100


class TrainingData:
    """A generator gives each batch once, so the latest of its batches are kept as they pass."""

    def __init__(self, given: dict[str, Any]) -> None:
        self._given = dict(given)
        self._steps = max(given.get("steps_per_epoch") or 0, 0) or None  # -1 is "all" too
        self._kept: collections.deque[Tree] = collections.deque(maxlen=0)
        x = given["x"]
        self.x = self._keeping(x) if isinstance(x, types.GeneratorType) else x  # for `fit` to read

    def keep(self) -> None:
        """Call this before the first batch is read. Without it, none is kept."""
        self._kept = collections.deque(maxlen=min(self._steps or _MOST_KEPT, _MOST_KEPT))

    def for_evaluate(self) -> dict[str, Any]:
        given, steps = self._given, self._steps
        data = tuple(given.get(name) for name in ("x", "y", "sample_weight"))
        if given.get("validation_split") and given.get("validation_data") is None:
            data, _ = train_validation_split(data, given["validation_split"])
        if can_convert_arrays(data):
            steps = None
        elif kept := list(self._kept):
            data, steps = ((batch for batch in kept), None, None), len(kept)
        arguments = dict(zip(("x", "y", "sample_weight"), data, strict=True))
        arguments["batch_size"] = given.get("batch_size")
        if given.get("class_weight") is None:
            return arguments | {"steps": steps}
        adapter = get_data_adapter(**arguments, class_weight=given["class_weight"])
        return {"x": adapter, "steps": steps}

    def _keeping(self, batches: Iterator[Tree]) -> Iterator[Tree]:
        for batch in batches:
            self._kept.append(batch)
            yield batch
