"""The speed of training in a simulator: one of Gymnasium, and one that compiles into the step."""

from benchmarks.experiments.simulators import gym, rollouts

CASES = [*gym.CASES, *rollouts.CASES]
TABLES = {**gym.TABLES, **rollouts.TABLES}
