"""A `fitness.Rollout`: episodes that are played inside the compiled step.

A step's `RolloutPass` forms the candidates, and the `RolloutPlayer` plays them side by side in one
loop over time. `Functions` calls the user's `reset` and `step`, and checks what they return.
"""
