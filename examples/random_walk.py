"""A bias-free LeNet learns CIFAR-10 by cloning alone: seeded noise moves it, accuracy rewards it.

    python examples/random_walk.py --data cifar10.npz

Needs `pip install ".[examples]"`, and images.py beside it. Writes the best walker's chain of seeds,
and a picture of the lineage, to --out.
"""

import sys

import images
import keras
import numpy as np
from keras import layers

import keras_es

SHAPE = (32, 32, 3)


def make_network(x: np.ndarray) -> keras.Model:
    body = [keras.Input(SHAPE), images.standardizer(x)]
    for filters in (6, 16):
        body += [layers.Conv2D(filters, 5, activation="tanh", use_bias=False), layers.MaxPool2D()]
    body += [layers.Flatten(), *(layers.Dense(n, "tanh", use_bias=False) for n in (120, 84))]
    return keras.Sequential([*body, layers.Dense(10, use_bias=False)])


def main(argv: list[str] | None = None) -> None:
    parser = images.parser("random_walk", __doc__)
    parser.add_argument("--walkers", type=int, default=16)
    parser.add_argument("--no-cloning", action="store_true", help="leave the walkers independent")
    args = parser.parse_args(argv)
    print("Device:", keras.ops.zeros(()).device)
    (x, y), (x_test, y_test) = images.load("cifar10", SHAPE, args.data)
    try:
        swarm = keras_es.Swarm(
            walkers=args.walkers, clone_every=None if args.no_cloning else 1, balance=10.0
        )
        lineage = keras_es.callbacks.SwarmLineage(args.out / "lineage.png")
    except (ValueError, OSError) as error:
        sys.exit(f"error: {error}")

    keras.utils.set_random_seed(args.seed)
    strategy = keras_es.strategies.RandomWalk(sigma=0.005, initial_seed=args.seed)
    model = keras_es.ESModel(make_network(x), strategy, fitness="accuracy", swarm=swarm)
    model.compile()
    verbose = 1 if sys.stdout.isatty() else 2
    model.fit(x, y, batch_size=1000, epochs=args.epochs or 12, callbacks=[lineage], verbose=verbose)

    chain = args.out / "best.chain"
    keras_es.save_chain(model, chain)
    rebuilt = keras_es.load_chain(make_network(x), chain)
    print(f"{chain} holds {rebuilt.count_params()} weights in {chain.stat().st_size} bytes")
    accuracy = (rebuilt.predict(x_test, 500, verbose=0).argmax(1) == y_test).mean()
    print(f"test accuracy: {accuracy:.4f}")


if __name__ == "__main__":
    main()
