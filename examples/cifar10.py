"""Train a Keras network on CIFAR-10 from forward passes alone.

    python examples/cifar10.py --epochs 2
    python examples/cifar10.py --network deep

Needs `pip install ".[examples]"`, and images.py beside it. The saved network takes pixels on the
scale of the training images, shaped (N, 32, 32, 3), and returns logits.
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
from keras_es.strategies import Layerwise, LocalHeads, OpenES, PerExampleES

SHAPE = (32, 32, 3)
# The strategy, the epochs, the batch size, Adam's first learning rate, and its weight decay.
RECIPES = {
    ("lenet", "per_example_es"): (PerExampleES(), 8, 64, 4e-3, 0.15),
    ("lenet", "layerwise"): (Layerwise(), 10, 128, 5e-3, 0.15),
    ("lenet", "open_es"): (
        OpenES(population_size=128, sigma=0.005, noise_rank=1),
        1,
        32,
        2e-3,
        0.05,
    ),
    ("lenet", "local_heads"): (LocalHeads(), 10, 128, 5e-3, 0.15),
    ("deep", "per_example_es"): (PerExampleES(), 3, 50, 6e-3, 0.1),
    ("deep", "local_heads"): (LocalHeads(), 10, 100, 1e-2, 0.1),
}


def make_network(name: str, x: np.ndarray) -> keras.Model:
    body = [keras.Input(SHAPE), images.standardizer(x)]
    if name == "lenet":
        for filters in (6, 16):
            body += [layers.Conv2D(filters, 5, activation="tanh"), layers.MaxPool2D()]
        body += [layers.Flatten(), layers.Dense(120, "tanh"), layers.Dense(84, "tanh")]
    else:
        for filters, pools in ((64, True), (128, True), (192, False), (192, True), (256, False)):
            body += [layers.Conv2D(filters, 3, padding="same", use_bias=False)]
            body += [layers.MaxPool2D()] if pools else []  # first, so the next two have less work
            body += [layers.BatchNormalization(momentum=0.9), layers.ReLU()]
        body += [layers.AveragePooling2D(2), layers.Flatten()]
    return keras.Sequential([*body, layers.Dense(10)], name=name)


def augmented(network: keras.Model) -> keras.Model:
    """In training, it mirrors and shifts the images for the network, whose weights it shares."""
    shift = layers.RandomTranslation(0.08, 0.08, "reflect", "nearest")
    # Keras turns XLA off for this layer, though JAX can compile it, and is very slow otherwise.
    shift.supports_jit = keras.backend.backend() == "jax"
    return keras.Sequential([keras.Input(SHAPE), layers.RandomFlip("horizontal"), shift, network])


def main(argv: list[str] | None = None) -> None:
    parser = images.parser("cifar10", __doc__)
    parser.add_argument("--network", default="lenet", type=str.lower, choices=["lenet", "deep"])
    strategies = ["auto", "per_example_es", "open_es", "layerwise", "local_heads"]
    parser.add_argument("--strategy", type=str.lower, choices=strategies, help="default: auto")
    parser.add_argument("--swarm", type=int, metavar="N", help="train N walkers, which is slower")
    args = parser.parse_args(argv)
    print("Device:", keras.ops.zeros(()).device)
    name = args.strategy or ("local_heads" if args.network == "deep" else "auto")
    if not (recipe := RECIPES.get((args.network, name.replace("auto", "per_example_es")))):
        parser.error(
            "--network deep would take many hours, unless with --strategy local_heads or auto"
        )

    train, (x_test, y_test) = images.load("cifar10", SHAPE, args.data)
    (x, y), validation = images.held_out(*train)
    strategy, epochs, batch_size, rate, decay = recipe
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
    overfits = args.network == "deep" and epochs > 3
    model = keras_es.ESModel(augmented(network) if overfits else network, strategy, swarm=swarm)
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
