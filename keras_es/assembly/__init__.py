"""Private: the one place that combines features into a step, and refuses combinations."""
