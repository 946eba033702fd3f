"""PyGAD's `kerasga` against a clock, with a fresh minibatch for each generation."""

from collections.abc import Callable
from typing import Any

import keras
import networks
import numpy as np
import pygad
import tensorflow as tf
from clock import Clock
from networks import Split
from pygad import kerasga
from train_keras import batches


def fit(
    network: keras.Model,
    data: tuple[Split, Split],
    make_clock: Callable[[], Clock],
    seed: int,
    *,
    population_size: int,
    batch: int,
    sigma: float,
    batching: str = "compiled",
) -> Clock:
    """`batching="predict"` is PyGAD's documented way; `"compiled"` sets no weights."""
    rng, stream = np.random.default_rng(seed), batches(data[0], batch, seed)
    loss, (x, y) = networks.cross_entropy(), next(stream)

    @tf.function
    def compiled(weights: list[Any], x: Any, y: Any) -> Any:
        return loss(y, network.stateless_call(weights, [], x)[0])

    def fitness(_: pygad.GA, solution: np.ndarray, index: int) -> float:
        if batching == "predict":
            return -float(loss(y, kerasga.predict(network, solution, x)))
        weights = kerasga.model_weights_as_matrix(network, solution.astype("float32"))
        return -float(compiled(weights, x, y))

    def mutate(offspring: np.ndarray, _: pygad.GA) -> np.ndarray:
        """PyGAD's own mutations loop over the genes in Python."""
        noise = rng.standard_normal(offspring.shape, "float32")
        return offspring + sigma * (0.1 + 0.9 * clock.cosine) * noise

    def on_generation(ga: pygad.GA) -> str | None:
        def accuracy() -> float:
            best = ga.population[np.argmax(ga.last_generation_fitness)]
            network.set_weights(kerasga.model_weights_as_matrix(network, best))
            return networks.accuracy(network, data[1])

        nonlocal x, y
        x, y = next(stream)
        clock.step(accuracy)
        return "stop" if clock.done else None

    first = kerasga.model_weights_as_vector(network)
    ga = pygad.GA(
        num_generations=10**9,
        num_parents_mating=population_size // 4,
        initial_population=first + rng.normal(0, sigma, (population_size, len(first))),
        fitness_func=fitness,
        mutation_type=mutate,
        keep_elitism=0,  # a kept solution would keep its score from another minibatch
        keep_parents=0,
        on_generation=on_generation,
        suppress_warnings=True,
        random_seed=seed,
    )
    clock = make_clock()
    ga.run()
    return clock
