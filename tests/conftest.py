import gc
import os
from pathlib import Path

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")  # else importing an example would change it
# The tests' models are tiny, so XLA spends its time on compiling them, not on running them.
os.environ.setdefault(
    "XLA_FLAGS",
    "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true"
    " --xla_cpu_parallel_codegen_split_count=1"
    + " --xla_cpu_use_fusion_emitters=false"
    * (os.environ.get("KERAS_BACKEND") == "jax"),
)
# Ray stays on loopback, and reports nothing.
os.environ.update(RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0", RAY_USAGE_STATS_ENABLED="0")

import keras
import pytest

# Four virtual CPU devices. A test that asks for no distribution runs on the first.
if keras.backend.backend() == "jax":
    import jax

    jax.config.update("jax_num_cpu_devices", 4)
else:
    import tensorflow as tf

    virtual = [tf.config.LogicalDeviceConfiguration()] * 4
    tf.config.set_logical_device_configuration(tf.config.list_physical_devices("CPU")[0], virtual)

# Tracing is most of the suite's time, and both of these slow it.
keras.config.disable_traceback_filtering()
gc.set_threshold(200_000)


@pytest.fixture(autouse=True)
def seeded():
    keras.utils.set_random_seed(0)


# `make test` leaves these files and folders out: they train for long, or start processes.
SLOW = (
    "backends/test_shapes",
    "examples/",
    "graph/test_families",
    "graph/test_lora",
    "hub/",
    "objectives/test_failures",
    "objectives/test_random_functions",
    "objectives/test_solves",
    "sampling/test_adaptation",
    "saving/test_saving",
    "saving/test_upgrade",
    "scaling/",
    "simulation/test_layers",
    "simulation/test_normalization",
    "simulation/test_workers",
    "strategies/test_contract",
    "strategies/test_layerwise",
    "strategies/test_local_heads",
    "strategies/test_maps",
    "strategies/test_sep_cma",
    "swarm/test_blending",
    "test_changes",
    "test_docs",
    "test_dtypes",
    "test_frozen",
    "test_large",
    "test_memory",
    "test_scales",
)


def pytest_itemcollected(item):
    if item.path.relative_to(Path(__file__).parent).as_posix().startswith(SLOW):
        item.add_marker(pytest.mark.slow)
