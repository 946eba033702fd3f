"""Private: a loss, function or metric, as a score for each example or batch."""
