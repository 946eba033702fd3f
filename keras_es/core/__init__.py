"""Private: the protocols, the noise and the mathematics. Imports no sibling package."""
