"""Private: analysing a network, and running it on given weights."""
