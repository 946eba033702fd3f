"""Private: what may be added to any strategy: the swarm, novelty, sparsity and an adapted sigma."""
