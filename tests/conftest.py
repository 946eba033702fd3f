import collections
import gc
import os
from pathlib import Path

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")  # else importing an example would change it
# The tests run in a process for each core, where further threads would only wait for each other.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ.setdefault("TF_NUM_INTRAOP_THREADS", "1")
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

from tests import tiers

# Tracing is most of the suite's time, and both of these slow it.
keras.config.disable_traceback_filtering()
gc.set_threshold(200_000)


@pytest.fixture(autouse=True)
def seeded():
    keras.utils.set_random_seed(0)


def choose_devices(wants_gpu):
    """Four virtual CPUs. A test that asks for no distribution runs on the first.

    The tests expect a CPU's choices and its exact products, so only `-m gpu` gets to see a GPU.
    """
    if not wants_gpu:
        os.environ.setdefault("CUDA_VISIBLE_DEVICES", "-1")
    if keras.backend.backend() == "jax":
        import jax

        jax.config.update("jax_num_cpu_devices", 4)
    else:
        import tensorflow as tf

        virtual = [tf.config.LogicalDeviceConfiguration()] * 4
        cpu = tf.config.list_physical_devices("CPU")[0]
        tf.config.set_logical_device_configuration(cpu, virtual)


def pytest_configure(config):
    choose_devices(wants_gpu=config.option.markexpr == "gpu")
    config.addinivalue_line("markers", "once: left out of `make test-jax`: see tests/tiers.py")
    config.option.loadscopereorder = False  # else xdist starts with the files of most tests


@pytest.hookimpl(tryfirst=True)  # before `-m` reads the markers
def pytest_collection_modifyitems(items):
    cases_by_test = collections.defaultdict(list)
    for item in items:
        cases_by_test[f"{file_of(item)}::{item.originalname}"].append(item)
    for test, cases in cases_by_test.items():
        on_jax = cases_on_jax(test, cases)
        for case in cases:
            if test.startswith(tiers.SLOW):
                case.add_marker(pytest.mark.slow)
            if case not in on_jax:
                case.add_marker(pytest.mark.once)
    ranks = {file: rank for rank, file in enumerate(tiers.LONGEST_FIRST)}
    items.sort(key=lambda item: ranks.get(file_of(item), len(ranks)))


def file_of(item):
    return item.path.relative_to(Path(__file__).parent).as_posix()


def cases_on_jax(test, cases):
    """The cases of a test function that `make test-jax` runs. `test` is `file::function`."""
    if test.startswith(tiers.NOT_ON_JAX):
        return []
    for start, words in tiers.CASES_ON_JAX.items():
        if test.startswith(start):
            return cases_named(cases, words)
    if test.startswith(tiers.ONE_CASE_ON_JAX):
        with_default = cases_named(cases, ["PerExampleES"])
        return with_default[:1] if with_default else cases[:1]
    return cases


def cases_named(cases, words):
    """The cases whose id, which follows the function's name, holds one of the words."""
    named = []
    for case in cases:
        case_id = case.name.removeprefix(case.originalname)
        if any(word in case_id for word in words):
            named.append(case)
    return named
