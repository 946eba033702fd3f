"""The name of the device that Keras computes on."""

import os
import platform

import keras

from keras_es.backends import backend


def device_name() -> str:
    if not backend.on_accelerator():
        return f"CPU ({platform.machine()}, {os.cpu_count()} cores)"
    if keras.backend.backend() == "jax":
        import jax

        return str(jax.devices()[0].device_kind)
    import tensorflow as tf

    gpu = tf.config.get_visible_devices("GPU")[0]
    return str(tf.config.experimental.get_device_details(gpu).get("device_name", gpu.name))
