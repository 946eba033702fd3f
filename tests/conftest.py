import collections
import gc
import os
import zlib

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


def pytest_addoption(parser):
    parser.addoption("--share", action="store_true", help="run only this backend's part for CI")


def pytest_collection_modifyitems(config, items):
    """All cases on both backends would take CI too long. There, every test runs with a third of
    its cases, and at least one. Each runs on one backend: three in four on JAX, which is faster.

    The tests of `core` and of saved files keep all their cases. That of peak memory is left out.
    """
    if not config.getoption("share"):
        return
    seen, kept = collections.Counter(), set()
    for lot, name, item in sorted((zlib.crc32(i.nodeid.encode()), i.nodeid, i) for i in items):
        test = name.partition("[")[0]
        is_due = seen[test] % 3 == 0 or "format_version" in test
        seen[test] += 1
        dealt = "jax" if lot % 4 else "tensorflow"
        is_here = dealt == keras.backend.backend() or item.get_closest_marker("skipif")
        if test.startswith("tests/core") or (is_due and is_here and "test_memory" not in test):
            kept.add(item)
    config.hook.pytest_deselected(items=[item for item in items if item not in kept])
    items[:] = [item for item in items if item in kept]


@pytest.fixture(autouse=True)
def seeded():
    keras.utils.set_random_seed(0)
