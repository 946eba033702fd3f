"""A bias-free LeNet learns CIFAR-10 by cloning alone: seeded noise moves it, accuracy rewards it.

    python examples/random_walk.py --data cifar10.npz

Keep cifar10.py beside it, which loads the data. Needs `pip install ".[examples]"`. Writes
the best walker's chain of seeds, and a picture of the lineage, to --out.
"""

import argparse
import os
import sys
from pathlib import Path

# TensorFlow leaves oneDNN off on many processors, where it makes convolutions over twice as fast.
os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")

import cifar10
import keras
from keras import layers

import keras_es


def make_network() -> keras.Model:
    body: list[keras.Layer] = []
    for filters in (6, 16):
        body += [layers.Conv2D(filters, 5, activation="tanh", use_bias=False), layers.MaxPool2D()]
    body += [layers.Flatten(), *(layers.Dense(n, "tanh", use_bias=False) for n in (120, 84))]
    return keras.Sequential([keras.Input(cifar10.SHAPE), *body, layers.Dense(10, use_bias=False)])


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Train on CIFAR-10 by cloning alone.")
    option = parser.add_argument
    option("--walkers", type=int, default=16)
    option("--epochs", type=int, default=12)
    option("--no-cloning", action="store_true", help="leave the walkers independent")
    option("--seed", type=int, default=0)
    option("--out", type=Path, default="runs/random_walk", help="the folder to write to")
    option("--data", help="as for cifar10.py")
    args = parser.parse_args(argv)
    try:
        (x, y), (x_test, y_test) = cifar10.load(args.data)
        swarm = keras_es.Swarm(
            walkers=args.walkers, clone_every=None if args.no_cloning else 1, balance=10.0
        )
        lineage = keras_es.callbacks.SwarmLineage(args.out / "lineage.png")
    except (ValueError, OSError) as error:
        sys.exit(f"error: {error}")

    keras.utils.set_random_seed(args.seed)
    strategy = keras_es.strategies.RandomWalk(sigma=0.005, initial_seed=args.seed)
    model = keras_es.ESModel(make_network(), strategy, fitness="accuracy", swarm=swarm)
    model.compile()
    verbose = 1 if sys.stdout.isatty() else 2
    model.fit(x, y, batch_size=1000, epochs=args.epochs, callbacks=[lineage], verbose=verbose)

    chain = args.out / "best.chain"
    keras_es.save_chain(model, chain)
    rebuilt = keras_es.load_chain(make_network(), chain)
    print(f"{chain} holds {rebuilt.count_params()} weights in {chain.stat().st_size} bytes")
    accuracy = (rebuilt.predict(x_test, 500, verbose=0).argmax(1) == y_test).mean()
    print(f"test accuracy: {accuracy:.4f}")


if __name__ == "__main__":
    main()
