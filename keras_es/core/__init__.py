"""Private: the seams, the noise and the shaping. Imports no sibling package."""
