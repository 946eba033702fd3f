"""The step on JAX, where a compiled function is handed every variable's value."""
