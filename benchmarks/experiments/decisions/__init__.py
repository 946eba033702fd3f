"""The regret of a solver's decisions, after training by keras_es and by the usual losses."""

from benchmarks.experiments.decisions.cases import CASES, TABLES

__all__ = ["CASES", "TABLES"]
