"""Private: one model's step on its variables: counters, logs, saving, summary and export."""
