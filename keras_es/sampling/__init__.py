"""Private: seeded noise, the candidates that it makes, and the weights that their scores get."""
