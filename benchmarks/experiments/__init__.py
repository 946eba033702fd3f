"""Each experiment is a module with `CASES` to measure, and `TABLES` that show their results."""

import importlib
from types import ModuleType

# The longest cases come first, so that neither core is left alone with one at the end.
NAMES = (
    "finetuning",
    "swarm",
    "decisions",
    "hard_parts",
    "scores",
    "cma_es",
    "breadth",
    "simulators",
    "costs",
    "images",
)


def load(name: str) -> ModuleType:
    return importlib.import_module(f"{__name__}.{name}")
