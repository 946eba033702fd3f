"""Private: one model's training step, the variables that it acts on, and its logs."""
