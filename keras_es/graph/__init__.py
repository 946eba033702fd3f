"""Private: runs a network on given weights, records such a pass, and analyses the record."""
