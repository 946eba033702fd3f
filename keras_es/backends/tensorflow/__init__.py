"""The step on TensorFlow, where a compiled function reads and assigns variables itself."""
