"""The device that Keras computes on, and the versions of the libraries."""

import os
import platform
import sys
from typing import Any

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


def describe_machine() -> dict[str, Any]:
    library = keras.backend.backend()
    return {
        "device": device_name(),
        "system": platform.system(),
        "keras": keras.__version__,
        library: sys.modules[library].__version__,
    }
