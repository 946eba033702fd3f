"""The fractal swarm. `Swarm` holds its settings; the rest is private."""
