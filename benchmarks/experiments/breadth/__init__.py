"""Many small jobs of unlike kinds: the instrument for choosing a default."""

from benchmarks.experiments.breadth.cases import CASES, TABLES

__all__ = ["CASES", "TABLES"]
