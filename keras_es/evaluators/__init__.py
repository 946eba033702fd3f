"""Private: who scores candidates: minibatches, or a simulator with its workers."""
