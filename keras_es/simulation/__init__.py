"""Private: scoring candidates in a simulator, in the step, in this process or in workers.

A step's `SimulatorPass` hands a job and its tasks to the `Simulation`, which gives them to a
`Runner`, here or in each worker. The runner forms the candidates, and a `Player` plays them.
A `fitness.Rollout` needs none of that, since `rollout/` plays it inside the compiled step.
"""
