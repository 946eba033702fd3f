"""Train a Keras network on MNIST from forward passes alone.

    python examples/mnist.py --data sample    # 5,000 digits that need no download

Needs `pip install ".[examples]"`, and images.py beside it. The saved network takes pixels on the
scale of the training images, shaped (N, 28, 28, 1), and returns logits.
"""

import math
import sys

import images
import keras
import numpy as np
from keras import layers
from keras.callbacks import CSVLogger

import keras_es
from keras_es.callbacks import PlotHistory, SwarmLineage
from keras_es.strategies import Layerwise, OpenES, PerExampleES

SHAPE = (28, 28, 1)
WIDE_OPEN_ES = OpenES(population_size=512, sigma=0.01, noise_rank=1)
# The strategy, the epochs, the batch size, Adam's first learning rate, and its weight decay.
RECIPES = {
    ("mlp", "per_example_es"): (
        PerExampleES(population_size=64, sigma=0.4, noise_rank=4),
        32,
        256,
        3e-3,
        0.03,
    ),
    ("sign", "per_example_es"): (PerExampleES(population_size=32), 8, 128, 2e-3, 0.05),
    ("cnn", "per_example_es"): (PerExampleES(), 5, 64, 5e-3, 0.1),
    ("mlp", "layerwise"): (Layerwise(), 25, 256, 8e-3, 0.05),
    ("sign", "layerwise"): (Layerwise(sigma=0.5), 40, 256, 4e-3, 0.05),
    ("cnn", "layerwise"): (Layerwise(), 6, 128, 5e-3, 0.05),
    ("mlp", "open_es"): (WIDE_OPEN_ES, 3, 64, 4e-3, 0.05),
    ("sign", "open_es"): (WIDE_OPEN_ES, 3, 64, 4e-3, 0.05),
    ("cnn", "open_es"): (OpenES(population_size=192, sigma=0.01), 1, 32, 5e-3, 0.05),
}


def make_network(name: str, x: np.ndarray) -> keras.Model:
    body = [keras.Input(SHAPE), images.standardizer(x)]
    if name == "cnn":
        for filters in (8, 16):
            body += [
                layers.Conv2D(filters, 5, padding="same", activation="relu"),
                layers.MaxPool2D(),
            ]
        body += [layers.Flatten()]
    else:  # backprop cannot train the layer before a sign
        body += [layers.Flatten(), layers.Dense(256, "relu" if name == "mlp" else keras.ops.sign)]
    return keras.Sequential([*body, layers.Dense(10)], name=name)


def main(argv: list[str] | None = None) -> None:
    parser = images.parser("mnist", __doc__)
    parser.add_argument("--network", default="mlp", type=str.lower, choices=["mlp", "sign", "cnn"])
    strategies = ["auto", "per_example_es", "open_es", "layerwise"]
    parser.add_argument("--strategy", default="auto", type=str.lower, choices=strategies)
    parser.add_argument("--swarm", type=int, metavar="N", help="train N walkers, which is slower")
    args = parser.parse_args(argv)
    print("Device:", keras.ops.zeros(()).device)

    train, (x_test, y_test) = images.load("mnist", SHAPE, args.data)
    (x, y), validation = images.held_out(*train)
    strategy, epochs, batch_size, rate, decay = RECIPES[
        args.network, args.strategy.replace("auto", "per_example_es")
    ]
    epochs = args.epochs or epochs
    schedule = keras.optimizers.schedules.CosineDecay(rate, epochs * math.ceil(len(x) / batch_size))
    try:
        callbacks = [PlotHistory(args.out / "curves.png"), CSVLogger(args.out / "log.csv")]
        swarm = None
        if args.swarm is not None:
            swarm = keras_es.Swarm(walkers=args.swarm, learning_rate_range=(rate / 3, rate * 3))
            callbacks.append(SwarmLineage(args.out / "lineage.png"))
    except (ValueError, OSError) as error:
        sys.exit(f"error: {error}")

    keras.utils.set_random_seed(args.seed)
    network = make_network(args.network, x)
    model = keras_es.ESModel(network, strategy, swarm=swarm)
    model.compile(
        optimizer=keras.optimizers.Adam(schedule, weight_decay=decay),
        loss=keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        metrics=["accuracy"],
    )
    print(f"Training {args.network} on {len(x)} images with {type(strategy).__name__}")
    verbose = 1 if sys.stdout.isatty() else 2
    model.fit(x, y, batch_size, epochs, verbose, callbacks, validation_data=validation)

    network.save(args.out / "network.keras")
    _, accuracy = model.evaluate(x_test, y_test, batch_size=250, verbose=0)
    print(f"Wrote network.keras, log.csv and curves.png to {args.out}")
    print(f"test accuracy: {accuracy:.4f}")


if __name__ == "__main__":
    main()
