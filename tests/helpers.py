"""Small models, data and comparisons that many tests share."""

import os
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
from keras import layers, ops

import keras_es
from keras_es.strategies import ARS, PGPE, SNES, Layerwise, OpenES, PerExampleES

ROOT = Path(__file__).parents[1]
BACKEND = keras.backend.backend()

ESTIMATING = [OpenES, PerExampleES, Layerwise, PGPE, SNES, ARS]
every_strategy = pytest.mark.parametrize("make_strategy", ESTIMATING)
# One for each way in which a minibatch's candidates are run. The others share that of OpenES.
every_evaluator = pytest.mark.parametrize("make_strategy", ESTIMATING[:3])
whole_model = pytest.mark.parametrize("make_strategy", ESTIMATING[:2])
tensorflow_only = pytest.mark.skipif(BACKEND != "tensorflow", reason="about TensorFlow itself")
jax_only = pytest.mark.skipif(BACKEND != "jax", reason="about JAX itself")


def small_network(activation="tanh", head=None, **hidden):
    return keras.Sequential(
        [keras.Input((4,)), layers.Dense(5, activation, **hidden), layers.Dense(3, head)]
    )


def regression_data(count=16):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(count, 4)).astype("float32")
    return x, x @ rng.normal(size=(4, 3)).astype("float32") + 1


def class_data(count=16):
    x, y = regression_data(count)
    return x, y.argmax(1).astype("int32")


def compiled(network=None, strategy="auto", *, optimizer="adam", loss="mse", seed=1, **options):
    names = ("fitness", "swarm", "novelty", "sparsity", "memory_budget")
    features = {name: options.pop(name, None) for name in names}
    # XLA takes seconds for each model. Tests that are about it ask for it.
    options.setdefault("jit_compile", BACKEND == "jax" and not options.get("run_eagerly"))
    model = keras_es.ESModel(network or small_network(), strategy, seed=seed, **features)
    model.compile(optimizer=optimizer, loss=loss, **options)
    return model


def sized(make_strategy, **options):
    """Any strategy, from arguments that are named as those of `OpenES`."""
    if make_strategy is Layerwise and "population_size" in options:
        options["probes"] = min(options.pop("population_size") // 2, 256)
    if make_strategy in (PGPE, SNES) and "sigma" in options:
        options["initial_sigma"] = options.pop("sigma")
    return make_strategy(**options)


def unshaped(make_strategy, **options):
    """The strategy in the form whose estimate grows with the gradient, where it has one."""
    raw = {"shaping": None} if make_strategy in (OpenES, PGPE) else {}
    return sized(make_strategy, **options, **raw)


def numbers(tensors):
    return [ops.convert_to_numpy(tensor) for tensor in tensors]


def assert_identical(first, second):
    for a, b in zip(first, second, strict=True):
        np.testing.assert_array_equal(a, b)


def assert_close(first, second, tolerance=1e-3):
    """Each pair of arrays agrees, to a share of the second's largest entry."""
    for a, b in zip(first, second, strict=True):
        np.testing.assert_allclose(a, b, atol=tolerance * np.abs(b).max())


def cosine(a, b):
    return np.sum(a * b) / (np.linalg.norm(a) * np.linalg.norm(b))


def mean_estimate(model, *batch, steps=20):
    estimates = [numbers(model.estimate_gradient(*batch, step=step)) for step in range(steps)]
    return [np.mean(parts, 0) for parts in zip(*estimates, strict=True)]


def autodiff(model, x, y, sample_weight=None):
    """The gradient of the compiled loss, by the backend's own backprop."""
    x, y = keras.tree.map_structure(ops.convert_to_tensor, (x, y))
    variables = model.network.trainable_variables

    def loss(values):
        mapping = [(v, v.value) for v in model.variables] + list(
            zip(variables, values, strict=True)
        )
        with keras.StatelessScope(mapping, collect_losses=True):
            return model.compute_loss(x, y, model(x, training=True), sample_weight)

    values = [ops.convert_to_tensor(v.numpy()) for v in variables]
    if BACKEND == "jax":
        import jax

        return numbers(jax.jit(jax.grad(loss))(values))
    import tensorflow as tf

    with tf.GradientTape() as tape:
        tape.watch(values)
        result = loss(values)
    return numbers(tape.gradient(result, values, unconnected_gradients="zero"))


def run_python(*arguments, cwd=None, **environment):
    """Run Python in a new process, and return what it printed."""
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=cwd,
        env={**os.environ, **environment},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


def assert_agrees_with_autodiff(model, *batch):
    """For every variable whose gradient is not negligible, in direction and in length.

    Estimates are averaged until their noise allows that. A biased one never gets there.
    """
    estimates = [numbers(model.estimate_gradient(*batch))]  # which builds the network
    gradient = autodiff(model, *batch)
    sizes = [np.sqrt(np.mean(part**2)) for part in gradient]
    variables = model.network.trainable_variables
    for step in range(100):
        estimates.append(numbers(model.estimate_gradient(*batch, step=step)))
        mean = [np.mean(parts, 0) for parts in zip(*estimates, strict=True)]
        wrong = [
            variable.path
            for variable, got, want, size in zip(variables, mean, gradient, sizes, strict=True)
            if size > 0.1 * max(sizes)
            and not (
                cosine(got, want) > 0.9 and 0.75 < np.linalg.norm(got) / np.linalg.norm(want) < 1.33
            )
        ]
        if not wrong and step >= 2:
            return
    raise AssertionError(f"the mean estimate is not the gradient for {wrong}")
