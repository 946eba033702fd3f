"""`Hybrid` beside straight-through and surrogate gradients, on networks with a hard part.

    python -m benchmarks.hybrid MNIST.npz [JOB ...]

All methods make the same steps of Adam. Each rival's rate and width, and our rate, are the best of
a grid on held-out training images with one seed. Three other seeds are scored on the test images.
"""

import argparse
import functools
import itertools
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import layers, ops

import keras_es
from benchmarks.breadth.job import Job, Split, Splits, accuracy, cross_entropy, straight_through

STEPS = 1500
BATCH_SIZE = 64
TUNING_SEED = 0
SEEDS = (1, 2, 3)
RATES = (0.003, 0.01, 0.03)
WIDTHS = (0.5, 1.0, 2.0)

Function = Callable[[Any], Any]
Surrogate = Callable[[Any, float], Any]  # from the input and a width to a value with a derivative


def clipped(x: Any, width: float) -> Any:
    """The straight-through estimator of Hubara et al. 2016."""
    return ops.clip(x / width, -1.0, 1.0)


def arctan(x: Any, width: float) -> Any:
    """The surrogate of Fang et al. 2021."""
    return ops.arctan(np.pi * x / width) / np.pi


def softmax(x: Any, width: float) -> Any:
    return ops.softmax(x / width)


def identity(x: Any, width: float) -> Any:
    return x


class Method(NamedTuple):
    """A rival's surrogate and its width. Without a surrogate, it is ours."""

    surrogate: Surrogate | None = None
    width: float = 1.0

    def wrap(self, function: Function) -> Function:
        surrogate = self.surrogate
        if surrogate is None:
            return function
        return lambda x: straight_through(function(x), surrogate(x, self.width))


def step(x: Any) -> Any:
    return ops.cast(x > 0, x.dtype)


def winner(x: Any) -> Any:
    return ops.one_hot(ops.argmax(x, -1), x.shape[-1])


def ternarize(kernel: Any) -> Any:
    """-1, 0 or 1, times the weights' mean size (Ma et al. 2024)."""
    size = ops.mean(ops.abs(kernel))
    return ops.clip(ops.round(kernel / size), -1, 1) * size


class Ternary(layers.Dense):
    def __init__(self, units: int, activation: str | None, quantize: Function) -> None:
        super().__init__(units, activation)
        self.quantize = quantize

    def call(self, x: Any) -> Any:
        return self.activation(x @ self.quantize(self.kernel) + self.bias)


class Neurons(layers.Layer):
    """A cell of leaky integrate-and-fire neurons."""

    def __init__(self, units: int, fire: Function) -> None:
        super().__init__()
        self.state_size = units
        self.current = layers.Dense(units)
        self.fire = layers.Activation(fire)

    def build(self, shape: tuple[int, ...]) -> None:
        self.current.build(shape)

    def call(self, x: Any, states: list[Any]) -> tuple[Any, list[Any]]:
        volts = 0.8 * states[0] + self.current(x)
        spikes = self.fire(volts - 1)
        return spikes, [volts - ops.stop_gradient(spikes)]


class Experts(layers.Layer):
    """Each example goes to one of eight narrow experts."""

    def __init__(self, choose: Function) -> None:
        super().__init__()
        self.choose = choose
        self.router = layers.Dense(8)
        self.experts = layers.EinsumDense("ab,bcd->acd", (8, 8), "relu", "cd")

    def build(self, shape: tuple[int, ...]) -> None:
        self.router.build(shape)
        self.experts.build(shape)

    def call(self, x: Any) -> Any:
        gates = self.choose(self.router(x))
        return ops.reshape(gates[..., None] * self.experts(x), (-1, 64))


def switch(logits: Any, width: float) -> Any:
    """The chosen expert's own probability, as in Fedus et al. 2022."""
    return winner(logits) * softmax(logits, width)


class Codebook(layers.Layer):
    """The nearest of 32 vectors. The rival's width weighs the commitment of van den Oord et al."""

    def __init__(self, method: Method) -> None:
        super().__init__()
        self.method = method
        self.codes = self.add_weight((32, 4), keras.initializers.RandomNormal(stddev=0.5))

    def call(self, z: Any) -> Any:
        distances = ops.sum(ops.square(self.codes), -1) - 2 * z @ ops.transpose(self.codes)
        nearest = ops.take(self.codes, ops.argmin(distances, -1), axis=0)
        if self.method.surrogate is None:
            return nearest
        commitment = 0.25 * self.method.width**4
        self.add_loss(ops.mean(ops.square(nearest - ops.stop_gradient(z))))
        self.add_loss(commitment * ops.mean(ops.square(z - ops.stop_gradient(nearest))))
        return straight_through(nearest, z)


def signs(method: Method) -> list[keras.Layer]:
    return [*[layers.Dense(128, method.wrap(ops.sign)) for _ in range(3)], layers.Dense(10)]


def spikes(method: Method) -> list[keras.Layer]:
    """The image is shown two rows at a time."""
    neurons = layers.RNN(Neurons(64, method.wrap(step)), return_sequences=True)
    return [layers.Reshape((7, 28)), neurons, layers.Flatten(), layers.Dense(10)]


def ternary(method: Method) -> list[keras.Layer]:
    quantize = method.wrap(ternarize) if method.surrogate else keras_es.smoothed(ternarize)
    return [Ternary(128, "relu", quantize), Ternary(10, None, quantize)]


def ternary_unmarked(method: Method) -> list[keras.Layer]:
    """The same layers without `smoothed`, so that the noise goes through their products."""
    quantize = method.wrap(ternarize)
    return [Ternary(128, "relu", quantize), Ternary(10, None, quantize)]


def routing(method: Method) -> list[keras.Layer]:
    if method.surrogate is switch:
        return [Experts(functools.partial(switch, width=method.width)), layers.Dense(10)]
    return [Experts(method.wrap(winner)), layers.Dense(10)]


def choices(method: Method) -> list[keras.Layer]:
    """Eight choices of one in eight."""
    encoder = [layers.Dense(128, "relu"), layers.Dense(64), layers.Reshape((8, 8))]
    decoder = [layers.Flatten(), layers.Dense(64, "relu"), layers.Dense(10)]
    return [*encoder, layers.Activation(method.wrap(winner)), *decoder]


def codes(method: Method) -> list[keras.Layer]:
    """An autoencoder with four quantised vectors."""
    encoder = [layers.Dense(128, "relu"), layers.Dense(16), layers.Reshape((4, 4))]
    decoder = [layers.Flatten(), layers.Dense(128, "relu"), layers.Dense(196)]
    return [*encoder, Codebook(method), *decoder]


JOBS: dict[Callable[[Method], list[keras.Layer]], tuple[Surrogate, ...]] = {
    signs: (clipped,),
    spikes: (arctan,),
    ternary: (identity,),
    ternary_unmarked: (identity,),
    routing: (softmax, switch),
    choices: (clipped, softmax),
    codes: (identity,),
}


def load_digits(path: Path) -> Splits:
    """MNIST at half its size. The last 5,000 training images are held out."""
    file = np.load(path)

    def shrink(images: np.ndarray) -> np.ndarray:
        means = images.reshape(-1, 14, 2, 14, 2).mean((2, 4), dtype="float32")
        return means.reshape(-1, 196) / 255

    x = shrink(file["x_train"])
    y = file["y_train"].astype("int32")
    test = Split(shrink(file["x_test"]), file["y_test"].astype("int32"))
    return Splits(Split(x[:55000], y[:55000]), Split(x[55000:], y[55000:]), test)


def make_job(body: Callable[[Method], list[keras.Layer]], method: Method, data: Splits) -> Job:
    """Higher scores are better. The autoencoder's is the explained variance, in %."""

    def network() -> keras.Model:
        return keras.Sequential([keras.Input((196,)), *body(method)])

    def explained(x: np.ndarray, rebuilt: np.ndarray) -> float:
        return float(100 * (1 - np.mean(np.square(x - rebuilt)) / x.var(0).mean()))

    shared: dict[str, Any] = {"network": network, "steps": STEPS, "batch_size": BATCH_SIZE}
    if body is codes:
        images = Splits(*(Split(split.x, split.x) for split in data))
        return Job(data=images, loss="mse", score=explained, rate=0, **shared)
    return Job(data=data, loss=cross_entropy(), score=accuracy, rate=0, **shared)


class Result(NamedTuple):
    score: float
    seconds: float


def run(job: Job, method: Method, rate: float, seed: int, split: Split) -> Result:
    keras.backend.clear_session()
    keras.utils.set_random_seed(seed)
    start = time.process_time()
    network = job.train(None if method.surrogate else "hybrid", rate)
    seconds = time.process_time() - start
    return Result(job.evaluate(network, split), seconds)


def describe(results: list[Result]) -> str:
    """The mean score, its range, and the processor time of a run."""
    scores = [result.score for result in results]
    seconds = np.median([result.seconds for result in results])
    return f"{np.mean(scores):.2f} ({min(scores):.2f} to {max(scores):.2f}), {seconds:.1f} s"


def tune_and_test(body: Any, methods: list[Method], data: Splits) -> str:
    """A table's cell, for the best of these methods at its best rate."""

    def validate(setting: tuple[Method, float]) -> float:
        job = make_job(body, setting[0], data)
        return run(job, *setting, TUNING_SEED, job.data.validation).score

    method, rate = max(itertools.product(methods, RATES), key=validate)
    job = make_job(body, method, data)
    results = [run(job, method, rate, seed, job.data.test) for seed in SEEDS]
    setting = f"rate {rate}"
    if method.surrogate:
        setting += f", {method.surrogate.__name__} of width {method.width}"
    return f"{describe(results)}; {setting}"


def main() -> None:
    bodies = {body.__name__: body for body in JOBS}
    parser = argparse.ArgumentParser("python -m benchmarks.hybrid", description=__doc__)
    parser.add_argument("mnist", type=Path)
    parser.add_argument("jobs", nargs="*", choices=[*bodies, []], help="by default, all")
    args = parser.parse_args()
    data = load_digits(args.mnist)
    print("| job | `Hybrid` | the best rival |\n| --- | --- | --- |")
    for name in args.jobs or bodies:
        body = bodies[name]
        widths = (1.0,) if body in (ternary, ternary_unmarked) else WIDTHS
        rivals = [Method(*setting) for setting in itertools.product(JOBS[body], widths)]
        ours = tune_and_test(body, [Method()], data)
        print(f"| `{name}` | {ours} | {tune_and_test(body, rivals, data)} |", flush=True)


if __name__ == "__main__":
    main()
