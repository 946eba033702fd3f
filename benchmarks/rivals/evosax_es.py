"""evosax's `Open_ES`, as its users write it: ask, score and tell in one jitted step of JAX."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import keras
import numpy as np
import optax
from evosax.algorithms import Open_ES

from benchmarks.common.clock import Clock, endless_batches
from benchmarks.common.data import Splits
from benchmarks.common.job import held_out_accuracies
from benchmarks.common.tuning import Run
from keras_es.fitness import Rollout

Weights = list[jax.Array]
_ACTIVATIONS = {"linear": lambda x: x, "sign": jax.numpy.sign, "tanh": jax.numpy.tanh}


def _in_jax(network: keras.Model) -> Callable[[Weights, jax.Array], jax.Array]:
    """The same layers in plain JAX, so that Keras costs this rival nothing."""

    def forward(weights: Weights, x: jax.Array) -> jax.Array:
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
                    axes = ("NHWC", "HWIO", "NHWC")
                    padding = layer.padding.upper()
                    x = jax.lax.conv_general_dilated(x, kernel, (1, 1), padding, None, None, axes)
                x = _ACTIVATIONS[layer.activation.__name__](x + bias)
        return x

    return forward


def _start(
    network: keras.Model, population_size: int, sigma: float, optimizer: Any, key: Any
) -> tuple[Open_ES, Any]:
    weights = [jax.numpy.array(weight) for weight in network.get_weights()]
    strategy = Open_ES(population_size, weights, True, optimizer, optax.constant_schedule(sigma))
    state = strategy.init(key, weights, strategy.default_params)
    return strategy, jax.tree.map(np.asarray, state)  # weak types would make it compile twice


def classify(
    network: keras.Model,
    data: Splits,
    seconds: float,
    seed: int,
    *,
    population_size: int,
    batch: int,
    sigma: float,
    rate: float,
    use_vmap: bool,
) -> Run:
    """Trains on cross-entropy for this long."""
    forward = _in_jax(network)
    decay = optax.inject_hyperparams(optax.scale)(step_size=1.0)
    optimizer = optax.chain(optax.adamw(rate, weight_decay=0.05), decay)
    key = jax.random.PRNGKey(seed)
    strategy, state = _start(network, population_size, sigma, optimizer, key)
    params = strategy.default_params

    @jax.jit
    def step(state: Any, key: Any, cosine: float, x: jax.Array, y: jax.Array) -> tuple[Any, Any]:
        def loss(candidate: Weights) -> jax.Array:
            return optax.softmax_cross_entropy_with_integer_labels(forward(candidate, x), y).mean()

        key, ask_key, tell_key = jax.random.split(key, 3)
        state = state.replace(opt_state=optax.tree.set(state.opt_state, step_size=cosine))
        population, state = strategy.ask(ask_key, state, params)
        losses = jax.vmap(loss)(population) if use_vmap else jax.lax.map(loss, population)
        return strategy.tell(tell_key, population, losses, state, params)[0], key

    batches = endless_batches(data.train, batch)
    clock = Clock(seconds)
    while not clock.is_done:
        cosine = np.float32(clock.cosine)
        state, key = jax.block_until_ready(step(state, key, cosine, *next(batches)))
        clock.tick()
    predict = jax.jit(lambda x: forward(strategy.get_mean(state), x))
    return held_out_accuracies(predict, data) | clock.record()


def control(
    task: Rollout,
    policy: keras.Model,
    seed: int,
    *,
    population_size: int,
    sigma: float,
    rate: float,
    steps_per_epoch: int,
    test_episodes: int,
) -> Iterator[tuple[float, Callable[[], float]]]:
    """Trains a policy in a simulator, whose `keras.random` takes a key of JAX as its seed.

    Yields after each epoch the time steps so far, and a function that gives the mean return.
    """
    forward = _in_jax(policy)

    def play(weights: Weights, key: Any, episodes: int) -> tuple[Any, Any]:
        def advance(carried: Any, _: None) -> tuple[Any, None]:
            state, observation, is_live, returns, lengths = carried
            state, observation, reward, done = task.step(state, forward(weights, observation), None)
            returns += jax.numpy.where(is_live, reward, 0)
            return (state, observation, is_live & ~done, returns, lengths + is_live), None

        zeros = jax.numpy.zeros(episodes)
        first = (*task.reset(episodes, key), zeros == 0, zeros, zeros)
        (*_, returns, lengths), _ = jax.lax.scan(advance, first, length=task.max_steps)
        return returns.mean(), lengths.sum()

    key = jax.random.PRNGKey(seed)
    strategy, state = _start(policy, population_size, sigma, optax.adam(rate), key)
    params = strategy.default_params

    @jax.jit
    def step(state: Any, key: Any, time_steps: Any) -> tuple[Any, Any, Any]:
        key, ask_key, play_key, tell_key = jax.random.split(key, 4)
        population, state = strategy.ask(ask_key, state, params)
        returns, lengths = jax.vmap(lambda one: play(one, play_key, task.episodes))(population)
        state, _ = strategy.tell(tell_key, population, -returns, state, params)
        return state, key, time_steps + lengths.sum()

    mean_return = jax.jit(lambda state, key: play(strategy.get_mean(state), key, test_episodes)[0])

    def evaluate() -> float:
        return float(mean_return(state, key))

    time_steps = np.float32(0)
    while True:
        for _ in range(steps_per_epoch):
            state, key, time_steps = step(state, key, time_steps)
        yield float(time_steps), evaluate
