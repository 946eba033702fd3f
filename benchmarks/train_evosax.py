"""evosax against a clock: one jitted step of ask, score and tell, on the same network in JAX."""

from collections.abc import Callable
from typing import Any

import jax
import keras
import numpy as np
import optax
from clock import Clock
from evosax.algorithms import PGPE, Open_ES
from evosax.core.optimizer import clipup
from networks import Split
from train_keras import batches

_ACTIVATIONS = {"linear": lambda x: x, "relu": jax.nn.relu, "tanh": jax.numpy.tanh}


def _in_jax(network: keras.Model) -> Callable[[list[jax.Array], jax.Array], jax.Array]:
    def forward(weights: list[jax.Array], x: jax.Array) -> jax.Array:
        remaining = iter(weights)
        for layer in network.layers:
            if isinstance(layer, keras.layers.Flatten):
                x = x.reshape(len(x), -1)
            elif isinstance(layer, keras.layers.MaxPool2D):
                x = x.reshape(len(x), x.shape[1] // 2, 2, x.shape[2] // 2, 2, -1).max((2, 4))
            else:
                kernel, bias = next(remaining), next(remaining)
                if isinstance(layer, keras.layers.Dense):
                    x = x @ kernel
                else:
                    axes, padding = ("NHWC", "HWIO", "NHWC"), layer.padding.upper()
                    x = jax.lax.conv_general_dilated(x, kernel, (1, 1), padding, None, None, axes)
                x = _ACTIVATIONS.get(layer.activation.__name__, jax.numpy.sign)(x + bias)
        return x

    return forward


def fit(
    network: keras.Model,
    data: tuple[Split, Split],
    make_clock: Callable[[], Clock],
    seed: int,
    *,
    algorithm: str,
    population_size: int,
    batch: int,
    sigma: float,
    rate: float,
    optimizer: str = "adam",
    batching: str = "map",
) -> Clock:
    forward, weights = _in_jax(network), [jax.numpy.array(w) for w in network.get_weights()]
    base = optax.adamw(rate, weight_decay=0.05) if optimizer == "adam" else clipup(rate, 2 * rate)
    scaled = optax.chain(base, optax.inject_hyperparams(optax.scale)(step_size=1.0))
    if algorithm == "PGPE":
        es = PGPE(population_size, weights, scaled)
        params = es.default_params.replace(std_init=sigma)
    else:
        es = Open_ES(population_size, weights, True, scaled, optax.constant_schedule(sigma))
        params = es.default_params

    @jax.jit
    def step(state: Any, count: int, cosine: float, x: jax.Array, y: jax.Array) -> Any:
        def loss(candidate: list[jax.Array]) -> jax.Array:
            return optax.softmax_cross_entropy_with_integer_labels(forward(candidate, x), y).mean()

        ask, tell = jax.random.split(jax.random.fold_in(jax.random.key(seed), count))
        state = state.replace(opt_state=optax.tree.set(state.opt_state, step_size=cosine))
        population, state = es.ask(ask, state, params)
        losses = jax.vmap(loss)(population) if batching == "vmap" else jax.lax.map(loss, population)
        return es.tell(tell, population, losses, state, params)[0]

    def accuracy() -> float:
        mean, parts = es.get_mean(state), np.array_split(data[1][0], 10)
        guesses = np.concatenate([predict(mean, x).argmax(-1) for x in parts])
        return float(np.mean(guesses == data[1][1]))

    state = es.init(jax.random.key(seed), weights, params)
    predict, stream = jax.jit(forward), batches(data[0], batch, seed)
    clock = make_clock()
    for count in (2**30, 2**30 + 1):  # the first state has weak types, so it is compiled twice
        state = step(state, count, 0.0, *next(stream))
    while not clock.done:
        state = jax.block_until_ready(step(state, clock.steps, clock.cosine, *next(stream)))
        clock.step(accuracy)
    return clock
