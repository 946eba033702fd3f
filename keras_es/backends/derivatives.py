import keras

if keras.backend.backend() == "jax":
    from keras_es.backends.jax.derivatives import eagerly, trace_paths
else:
    from keras_es.backends.tensorflow.derivatives import eagerly, trace_paths

__all__ = ["eagerly", "trace_paths"]
