"""What differs between devices, and between settings of NumPy."""

import types

import keras
import numpy as np
import pytest
from keras import ops

from keras_es.backends import backend
from tests.helpers import jax_only, tensorflow_only


@tensorflow_only
def test_constants_that_print_alike_keep_their_own_dtypes():
    import tensorflow as tf

    def constants():
        return [tf.constant(one) for one in (np.int8(1), np.uint32(1), 1)]

    with np.printoptions(legacy="1.25"):
        made = backend.compile_pure(constants)()
    assert [one.dtype.name for one in made] == ["int8", "uint32", "int32"]


@tensorflow_only
def test_a_loop_over_chunks_runs_one_turn_at_a_time():
    loop = backend.compile_pure(lambda x: backend.loop(2, 5, lambda turn, held: held + turn, x))
    operations = loop.get_concrete_function(ops.array(0)).graph.get_operations()
    assert [op.get_attr("parallel_iterations") for op in operations if "While" in op.type] == [1]
    assert loop(ops.array(0)) == 2 + 3 + 4


@jax_only
@pytest.mark.parametrize(
    ("capability", "rounds"), [("7.5", False), ("10.0", True), ("gfx90a", False), ("gfx942", True)]
)
def test_tf32_is_known_by_nvidias_numbers_and_amds_names(capability, rounds, monkeypatch):
    device = types.SimpleNamespace(compute_capability=capability)
    monkeypatch.setattr("jax.devices", lambda: [device])
    monkeypatch.setattr(backend, "on_accelerator", lambda: True)
    assert backend.rounds_products() is rounds


@jax_only
def test_candidates_attend_side_by_side_without_cudnn(monkeypatch):
    import jax

    def attend(x, implementation="cudnn"):
        return jax.nn.dot_product_attention(x, x, x, mask=mask, implementation=implementation)

    mask = np.tril(np.ones((2, 1, 4, 4), bool))
    stack = keras.random.normal((3, 2, 4, 1, 8))
    monkeypatch.delattr(backend, "map_rows")
    wanted = [attend(x, "xla") for x in stack]
    np.testing.assert_allclose(backend.vectorized_map(attend, stack), wanted, atol=1e-5)
