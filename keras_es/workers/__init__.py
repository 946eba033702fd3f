"""Private: runs a user's code in other processes, on this machine or on a Ray cluster.

Start at `pool.py`. What the workers compute is up to their user, who implements `messages.py`.
"""
