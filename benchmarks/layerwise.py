"""`Layerwise` through `fit()`. Run nothing else meanwhile.

    python benchmarks/layerwise.py DATA.npz NETWORK [--seconds 30] [--validate]

It trains for the given time, compiling left out, and reports the accuracy, the wait for the first
step, and a step's cost in forward passes of the same batch.
"""

import argparse
import time

import keras
import networks
from timed import fit_for

import keras_es

# The batch size, and Adam's rate at the start of its cosine.
SETTINGS = {
    "mlp": (256, 5e-3),
    "sign": (256, 3e-3),
    "cnn": (64, 3e-3),
    "lenet": (64, 1.5e-3),
    "resnet20": (32, 3e-3),
}


def forward_seconds(network: keras.Model, batch: object) -> float:
    network.predict_on_batch(batch)
    start, calls = time.perf_counter(), 0
    while (spent := time.perf_counter() - start) < 1:
        network.predict_on_batch(batch)
        calls += 1
    return spent / calls


def main() -> None:
    parser = argparse.ArgumentParser(description="Layerwise through fit(), for a given time.")
    parser.add_argument("data", help="MNIST or CIFAR-10, as Keras's loaders return them")
    parser.add_argument("network", choices=SETTINGS)
    parser.add_argument("--seconds", type=float, default=30)
    parser.add_argument("--validate", action="store_true", help="report on held-out training data")
    args = parser.parse_args()
    train, report = networks.load(args.data, args.validate)
    batch_size, rate = SETTINGS[args.network]
    keras.utils.set_random_seed(0)
    network = getattr(networks, args.network)()
    model = keras_es.ESModel(network, "layerwise")
    model.compile(keras.optimizers.Adam(rate, weight_decay=0.05), networks.cross_entropy())
    before = forward_seconds(network, train[0][:batch_size])
    steps, wait = fit_for(model, train, batch_size, args.seconds)
    forward = (before + forward_seconds(network, train[0][:batch_size])) / 2
    print(
        f"{args.network}: accuracy {networks.accuracy(network, report):.4f} after {steps} steps; "
        f"first step {wait:.0f} s; a step is {args.seconds / steps / forward:.1f} forward passes"
    )


if __name__ == "__main__":
    main()
