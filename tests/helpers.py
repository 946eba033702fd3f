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
from keras_es.strategies import (
    ARS,
    CMAES,
    PGPE,
    SNES,
    Layerwise,
    LocalHeads,
    OpenES,
    PerExampleES,
    SepCMA,
)

ROOT = Path(__file__).parents[1]
BACKEND = keras.backend.backend()

ESTIMATING = [OpenES, PerExampleES, Layerwise, LocalHeads, PGPE, SNES, ARS, SepCMA, CMAES]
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


class Descent(keras.optimizers.Optimizer):
    """SGD in all but name, so that decorrelation acts."""

    def update_step(self, gradient, variable, learning_rate):
        self.assign_sub(variable, gradient)


class Noting(keras.optimizers.Optimizer):
    """Moves no weight, and keeps what `fit` last gave it."""

    def __init__(self):
        super().__init__(learning_rate=0.01)

    def build(self, variables):
        super().build(variables)
        self.latest = list(map(self.add_variable_from_reference, variables))

    def update_step(self, gradient, variable, learning_rate):
        self.assign(self.latest[self._get_variable_index(variable)], gradient)


# These three are the tests' way into a model's private parts.


def prepare(model, *batch):
    """Makes the automatic choices, as a first step would, and compiles nothing."""
    model._prepare(keras.tree.map_structure(ops.convert_to_tensor, batch))
    return model


def strategy_of(model):
    """As it has been built for the network."""
    return model._run.step.strategy


def extras_of(model):
    return model._run.extras


def fit_steps(model, steps, *batch):
    """Several steps on one batch, as one epoch: TensorFlow is slow to start each epoch."""
    data = [np.concatenate([part] * steps) for part in batch]
    model.fit(*data, batch_size=len(batch[0]), shuffle=False, verbose=0)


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
    if make_strategy is LocalHeads:
        options.pop("population_size", None)
    if make_strategy in (PGPE, SNES, SepCMA, CMAES) and "sigma" in options:
        options["initial_sigma"] = options.pop("sigma")
    return make_strategy(**options)


def unshaped(make_strategy, **options):
    """The strategy in the form whose estimate grows with the gradient, where it has one."""
    raw = {"shaping": None} if make_strategy in (OpenES, PGPE) else {}
    return sized(make_strategy, **options, **raw)


def summary_of(model):
    lines = []
    model.summary(print_fn=lambda line, **_: lines.append(line))
    return "\n".join(lines)


def numbers(tensors):
    return [ops.convert_to_numpy(tensor) for tensor in tensors]


def flat(arrays):
    return np.concatenate([np.ravel(array) for array in arrays]).astype("float64")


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


def loss_function(model, x, y, sample_weight=None):
    """The compiled loss, as a function of the trainable weights, by a plain Keras pass."""
    x, y = keras.tree.map_structure(ops.convert_to_tensor, (x, y))
    variables = model.network.trainable_variables

    def loss(values):
        mapping = [(v, v.value) for v in model.variables] + list(
            zip(variables, values, strict=True)
        )
        with keras.StatelessScope(mapping, collect_losses=True):
            return model.compute_loss(x, y, model(x, training=True), sample_weight)

    if BACKEND == "jax":
        import jax

        return jax.jit(loss)
    return loss


def autodiff(model, x, y, sample_weight=None):
    """The gradient of the compiled loss, by the backend's own backprop."""
    loss = loss_function(model, x, y, sample_weight)
    values = [ops.convert_to_tensor(v.numpy()) for v in model.network.trainable_variables]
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


def assert_agrees_with_autodiff(model, *batch, bias=0.05):
    """The model's estimates have backprop's gradient as their mean: see `assert_unbiased`."""
    model.estimate_gradient(*batch, step=0)  # which builds the network
    assert_unbiased(
        lambda step: numbers(model.estimate_gradient(*batch, step=step)),
        autodiff(model, *batch),
        bias,
    )


def assert_unbiased(estimate, wanted, bias=0.05):
    """The mean of `estimate(step)` is the list of arrays `wanted`, as a whole and in each array.

    Estimates are drawn until chance can move their mean by only a fifth of the whole, and cannot
    hide the absence of an array that is not negligible. That depends on their spread alone. Then
    the mean is looked at once: it may be off by what chance explains, and by the share `bias`.
    """
    negligible = 0.1 * max(np.sqrt(np.mean(part**2)) for part in wanted)
    targets = [flat(wanted), *map(np.ravel, wanted)]
    lengths = np.array([max(np.linalg.norm(t), negligible * np.sqrt(t.size)) for t in targets])
    matters = np.array([np.linalg.norm(t) for t in targets]) >= lengths
    limits = np.r_[0.2, np.where(matters[1:], 0.7, np.inf)]
    rows, chance = [], np.inf
    while not np.all(chance <= limits):
        assert len(rows) < 2000, f"the estimates are too noisy to judge: {chance}"
        steps = range(len(rows), max(16, len(rows) * 5 // 4))
        rows += [flat(estimate(step)) for step in steps]
        whole = np.array(rows)
        assert np.isfinite(whole).all()
        samples = [whole, *np.split(whole, np.cumsum([w.size for w in wanted])[:-1], 1)]
        chance = np.array([_chance_error(sample) for sample in samples]) / lengths
    errors = [np.linalg.norm(s.mean(0) - t) for s, t in zip(samples, targets, strict=True)]
    assert np.all(errors / lengths <= chance + bias), (
        f"the whole and its parts are off by {errors / lengths}, and chance explains {chance}"
    )


def _chance_error(sample):
    """The standard error of the rows' mean, and three more along the axis where they vary most."""
    spreads = np.linalg.svdvals(sample - sample.mean(0)) / np.sqrt(len(sample) * (len(sample) - 1))
    return np.linalg.norm(spreads) + 3 * spreads[0]
