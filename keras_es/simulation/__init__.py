"""Private: scoring candidates in a simulator, in this process or in others."""
