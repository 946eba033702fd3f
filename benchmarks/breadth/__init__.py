"""The benchmark of breadth: many small jobs of unlike kinds. Run `python -m benchmarks.breadth`."""
