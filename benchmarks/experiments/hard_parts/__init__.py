"""`Hybrid` beside straight-through and surrogate gradients, on networks with a hard part."""

from benchmarks.experiments.hard_parts.cases import CASES, TABLES

__all__ = ["CASES", "TABLES"]
