"""Private: running a network on given weights, and reading or nudging its layers on the way."""
