"""Training for F1 and under limits, beside cross-entropy with a tuned threshold."""

from benchmarks.experiments.scores import f1_score, limits

CASES = [*f1_score.CASES, *limits.CASES]
TABLES = {**f1_score.TABLES, **limits.TABLES}
