"""The plan for a GPU, forced where there is none."""

import keras
import numpy as np
import pytest
from keras import layers, ops

import keras_es
from keras_es.backends import backend
from keras_es.strategies import NoisyBackprop, OpenES, PerExampleES, RandomWalk
from tests.helpers import (
    BACKEND,
    ESTIMATING,
    Descent,
    assert_close,
    compiled,
    numbers,
    prepare,
    regression_data,
    sized,
    summary_of,
    tensorflow_only,
)

RNG = np.random.default_rng(0)
DATA = RNG.normal(size=(4, 5, 2)).astype("float32"), RNG.normal(size=(4, 1)).astype("float32")


@pytest.fixture
def force(monkeypatch):
    return lambda: monkeypatch.setattr(backend, "on_accelerator", lambda: True)


def network():
    """It convolves, and it is recurrent."""
    keras.utils.set_random_seed(0)
    maps = (layers.Conv1D(2, 2, activation="tanh") for _ in range(2))
    return keras.Sequential([keras.Input((5, 2)), *maps, layers.LSTM(2), layers.Dense(1)])


def operations(graph):
    for op in graph.get_operations():
        yield op
        for name in {"body", "cond", "f", "then_branch", "else_branch"} & set(op.node_def.attr):
            yield from operations(graph._get_function(op.get_attr(name).name).graph)


def has_kernel(op, device):
    from tensorflow.python.framework.kernels import get_registered_kernels_for_op

    def admits(rule):
        given = op.get_attr(rule.name)
        kinds = given if isinstance(given, list) else [given]
        return all(kind.as_datatype_enum in rule.allowed_values.list.type for kind in kinds)

    kernels = get_registered_kernels_for_op(op.type).kernel
    return any(one.device_type == device and all(map(admits, one.constraint)) for one in kernels)


def step_for_a_gpu(model, data=DATA):
    """Checks the traced step, and then runs it here."""
    data = tuple(map(ops.convert_to_tensor, data))
    assert prepare(model, *data).jit_compile
    if BACKEND == "jax":
        import jax

        model.compute_metrics(*data, data[1])
        state = keras.tree.map_structure(lambda v: v.value, model._step_variables)
        step = jax.jit(model.train_step)
        assert "f64" not in jax.export.export(step, platforms=["cuda"])(state, data).mlir_module()
        after = step(state, data)[1]
        return keras.tree.map_structure(keras.Variable.assign, model._step_variables, after)
    import tensorflow as tf

    step = tf.function(model.train_step, autograph=False).get_concrete_function(data)
    whole = tf.function(lambda data: step(data), jit_compile=True, autograph=False)
    if isinstance(model.strategy, NoisyBackprop):  # its derivative needs a trace of its own
        whole = tf.function(model.train_step, jit_compile=True, autograph=False)
    assert "f64" not in whole.experimental_get_compiler_ir(data)(stage="hlo")
    calls = ("Placeholder", "PartitionedCall", "StatefulPartitionedCall")
    found = (op for op in operations(step.graph) if op.type not in calls)
    assert not {op.type for op in found if not has_kernel(op, "XLA_GPU_JIT")}
    return model.train_on_batch(*data) if isinstance(model.strategy, NoisyBackprop) else step(data)


CASES = {kind.__name__: (sized(kind, population_size=8), None) for kind in ESTIMATING}
CASES |= {
    "RandomWalk": (RandomWalk(), keras_es.Swarm(walkers=2)),
    "NoisyBackprop": (NoisyBackprop(), None),
    "Swarm": (OpenES(population_size=8), keras_es.Swarm(walkers=2)),
}


@pytest.mark.parametrize(("strategy", "swarm"), CASES.values(), ids=CASES)
def test_the_step_suits_a_gpu_and_equals_the_cpus(strategy, swarm, force, monkeypatch):
    here = compiled(network(), strategy, swarm=swarm, optimizer=Descent(1.0), run_eagerly=True)
    here.train_on_batch(*DATA)
    force()
    loops, loop = [], backend.map_rows
    monkeypatch.setattr(backend, "map_rows", lambda f, rows: loops.append(f) or loop(f, rows))
    there = compiled(network(), strategy, swarm=swarm, optimizer=Descent(1.0), jit_compile="auto")
    step_for_a_gpu(there)
    # TensorFlow cannot vectorise an RNN for the walkers once it has done so for the candidates.
    walkers_take_turns = BACKEND == "tensorflow" and swarm and isinstance(strategy, OpenES)
    assert [f.__name__ for f in loops] == (["run_walker"] if walkers_take_turns else [])
    if hasattr(strategy, "population_size"):
        assert "scored at once: 8" in summary_of(there)
    assert_close(there.network.get_weights(), here.network.get_weights(), 0.01)


@pytest.mark.slow
def test_the_defaults_walkers_step_side_by_side_as_they_do_in_turn(force, monkeypatch):
    data = (
        RNG.normal(size=(8, 6, 6, 2)).astype("float32"),
        RNG.normal(size=(8, 1)).astype("float32"),
    )

    def make(**options):
        keras.utils.set_random_seed(0)
        body = [layers.Conv2D(4, 3, activation="tanh"), layers.MaxPool2D(), layers.Flatten()]
        body = keras.Sequential([keras.Input((6, 6, 2)), *body, layers.Dense(1)])
        optimizer = keras.optimizers.Adam(0.01, epsilon=0.1)  # or it would see only signs
        swarm = keras_es.Swarm(walkers=3)
        strategy = PerExampleES(population_size=4)
        return compiled(body, strategy, swarm=swarm, optimizer=optimizer, **options)

    def list_changes(model):
        moved = [model.export_walker(index).get_weights() for index in range(3)]
        return [new - old for weights in moved for new, old in zip(weights, start, strict=True)]

    here = make(run_eagerly=True)
    start = here.network.get_weights()
    here.train_on_batch(*data)
    force()
    monkeypatch.delattr(backend, "map_rows")
    there = make(jit_compile="auto")
    step_for_a_gpu(there, data)
    assert "Walkers run side by side, up to 3 at once." in summary_of(there)
    assert_close(list_changes(there), list_changes(here), 0.01)


@tensorflow_only
@pytest.mark.parametrize(
    "make",
    [
        lambda: layers.Conv2D(4, 2, strides=2, padding="same", groups=2),
        lambda: layers.DepthwiseConv2D(2, depth_multiplier=2),
        lambda: layers.SeparableConv2D(2, 2, dilation_rate=2),
        lambda: keras.Sequential([layers.Reshape((2, -1, 1, 2)), layers.Conv3D(2, (1, 2, 1))]),
    ],
)
def test_candidates_convolve_side_by_side_as_they_do_one_by_one(make, force, monkeypatch):
    body = keras.Sequential([keras.Input((6, 6, 2)), make(), make(), layers.Flatten()])
    x, strategy = (
        RNG.normal(size=(2, 6, 6, 2)).astype("float32"),
        OpenES(population_size=6, shaping=None),
    )
    y = 0 * np.asarray(body(x))
    wanted = numbers(compiled(body, strategy, run_eagerly=True).estimate_gradient(x, y, step=0))
    force()
    monkeypatch.delattr(backend, "map_rows")
    found = compiled(body, strategy, jit_compile=True).estimate_gradient(x, y, step=0)
    assert_close(numbers(found), wanted)


@pytest.mark.parametrize("kind", [layers.LSTM, layers.GRU])
def test_cudnn_is_never_called_and_costs_neither_credit_nor_xla(kind, force):
    """With `use_cudnn=True`, Keras raises here if it reaches for cuDNN."""
    rnn = kind(2, use_cudnn=True)
    rnn.supports_jit = False  # as on a GPU
    body = keras.Sequential([keras.Input((5, 2)), rnn, layers.Dense(1)])
    force()
    model = prepare(compiled(body, jit_compile="auto"), *DATA)
    assert model.jit_compile and "per batch" not in summary_of(model)
    fitness = keras_es.fitness.BlackBox(lambda policy, seed: policy(DATA[0]).sum())
    player = compiled(body, OpenES(population_size=2), loss=None, fitness=fitness)
    assert np.isfinite(player.train_on_batch()) and rnn.use_cudnn is True


@tensorflow_only
def test_an_exact_product_survives_the_rounding_of_tf32(force, monkeypatch):
    import tensorflow as tf

    def rounding(*factors):
        return np.matmul(
            *((x.numpy().view("uint32") & 0xFFFFE000).view("float32") for x in factors)
        )

    force()
    monkeypatch.setattr(tf, "matmul", rounding)
    a, b = RNG.normal(size=(2, 8, 8)).astype("float32")
    wanted, factors = a.astype("float64") @ b, (tf.constant(a), tf.constant(b))
    assert (
        abs(backend.exact_matmul(*factors) - wanted).max()
        < 1e-5
        < 1e-3
        < abs(rounding(*factors) - wanted).max()
    )


@pytest.mark.parametrize("kind", [OpenES, PerExampleES])
def test_a_sigma_that_tf32_would_round_away_is_refused(kind, force):
    prepare(compiled(strategy=kind(sigma=1e-5)), *regression_data())
    force()
    prepare(compiled(strategy=kind(sigma=1e-2)), *regression_data())
    with pytest.raises(ValueError, match=r"TF32.*smallest that works.*sigma=1e-05"):
        prepare(compiled(strategy=kind(sigma=1e-5)), *regression_data())


@pytest.mark.parametrize(("hidden", "population"), [(layers.ReLU, 16), (layers.PReLU, 128)])
def test_a_gpu_gets_few_candidates_where_feedback_matrices_serve(hidden, population, force):
    body = [layers.Conv2D(32, 3), hidden(), layers.Flatten(), layers.Dense(1)]
    body = keras.Sequential([keras.Input((12, 12, 3)), *body])
    force()
    model = prepare(compiled(body), RNG.normal(size=(16, 12, 12, 3)), RNG.normal(size=(16, 1)))
    assert model.strategy.population_size == population
