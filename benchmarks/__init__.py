"""`python -m benchmarks` measures, and `python -m benchmarks.report` writes the docs' tables."""

import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
RESULTS = ROOT / "docs/results.json"
GPU_RESULTS = ROOT / "docs/gpu.json"

# Some experiments measure the example programs, which are scripts and not a package.
sys.path.append(str(ROOT / "examples"))
