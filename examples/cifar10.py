"""Train a Keras network on CIFAR-10 from forward passes alone.

    python examples/cifar10.py --epochs 2

Needs `pip install "keras-es[examples]"`. Writes network.keras, log.csv and curves.png to --out.
The saved network takes pixels in [-1, 1], shaped (N, 32, 32, 3), and returns logits.
"""

import argparse
import functools
import math
import os
import sys
import zipfile
from pathlib import Path
from typing import Any, NamedTuple

# TensorFlow leaves oneDNN off on many processors, where it makes convolutions over twice as fast.
os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")

import keras
import numpy as np
from keras import layers
from matplotlib.figure import Figure
from PIL import Image

import keras_es
from keras_es.strategies import Layerwise, OpenES, PerExampleES

SHAPE, CLASSES = (32, 32, 3), 10
IMAGE_SUFFIXES = {".png", ".jpg", ".jpeg", ".bmp", ".gif", ".tif", ".tiff", ".webp"}
TIMEOUT_SECONDS = 10
Split = tuple[np.ndarray, np.ndarray]


class Recipe(NamedTuple):
    strategy: Any
    epochs: int
    batch_size: int
    learning_rate: float  # Adam's at the start; it falls to zero along a cosine
    weight_decay: float


WIDE_OPEN_ES = OpenES(population_size=256, sigma=0.01, noise_rank=1)
RECIPES = {
    ("lenet", "per_example_es"): Recipe(
        PerExampleES(population_size=32, sigma=0.05, noise_rank=4), 4, 64, 4e-3, 0.15
    ),
    ("lenet", "layerwise"): Recipe(Layerwise(), 10, 128, 5e-3, 0.15),
    ("lenet", "open_es"): Recipe(
        OpenES(population_size=128, sigma=0.005, noise_rank=1), 1, 32, 2e-3, 0.05
    ),
}


def make_network(name: str) -> keras.Model:
    body = [
        layers.Conv2D(6, 5, activation="tanh"),
        layers.MaxPooling2D(),
        layers.Conv2D(16, 5, activation="tanh"),
        layers.MaxPooling2D(),
        layers.Flatten(),
        layers.Dense(120, "tanh"),
        layers.Dense(84, "tanh"),
    ]
    return keras.Sequential([keras.Input(SHAPE), *body, layers.Dense(CLASSES)], name=name)


def download() -> list[Split]:
    import tensorflow_datasets as tfds
    from tensorflow_datasets.core.download import downloader

    # Left alone, it retries a refused download for minutes, and waits on a silent one for ever.
    downloader.MAX_RETRIES = 1
    downloader._open_url = functools.partial(downloader._open_url, timeout=TIMEOUT_SECONDS)
    try:
        splits = tfds.load("cifar10", split=["train", "test"], batch_size=-1, as_supervised=True)
    except Exception as error:
        raise ValueError(
            f"tensorflow-datasets could not fetch CIFAR-10: {error}\n"
            "Pass --data with an .npz file or a folder of images."
        ) from error
    return list(tfds.as_numpy(splits))


def read_npz(path: Path) -> list[Split]:
    names = ["x_train", "y_train", "x_test", "y_test"]
    if not zipfile.is_zipfile(path):
        raise ValueError(f"{path} is neither an .npz file nor a folder. Check --data.")
    with np.load(path) as file:
        arrays = {name.lower(): file[name] for name in file if name.lower() in names}
        if len(arrays) < len(names):
            raise ValueError(f"{path} must hold the arrays {names}, but holds {list(file)}.")
    return [(arrays[f"x_{split}"], arrays[f"y_{split}"]) for split in ("train", "test")]


def find_images(folder: Path) -> list[Path]:
    """The images below `folder`, without the hidden files that some systems leave beside them."""
    paths = [
        path
        for path in folder.rglob("*")
        if path.suffix.lower() in IMAGE_SUFFIXES
        and not any(part.startswith((".", "__")) for part in path.relative_to(folder.parent).parts)
    ]
    return sorted(paths, key=lambda path: str(path).lower())


def read_image(path: Path) -> np.ndarray:
    try:
        with Image.open(path) as image:
            pixels = np.asarray(image.convert("RGB"))
    except OSError as error:
        raise ValueError(f"Cannot read the image {path}: {error}") from error
    if pixels.shape[:2] != SHAPE[:2]:
        raise ValueError(f"{path} has size {pixels.shape[:2]}, but images must be {SHAPE[:2]}.")
    return pixels


def read_folder(root: Path) -> list[Split]:
    """Reads root/train/CLASS/* and root/test/CLASS/*. Classes are numbered in order of name."""
    folders = {path.name.lower(): path for path in root.iterdir() if path.is_dir()}
    if not {"train", "test"} <= folders.keys():
        raise ValueError(f"{root} must hold the folders train/ and test/, with one for each class.")
    train, test = (
        {
            path.name.lower(): files
            for path in folders[split].iterdir()
            if (files := find_images(path))
        }
        for split in ("train", "test")
    )
    names = sorted(train)
    if len(names) != CLASSES or not test or not test.keys() <= train.keys():
        raise ValueError(
            f"Expected the same {CLASSES} classes in both folders, but train/ has {len(names)}, "
            f"{names}, and test/ has {len(test)}, {sorted(test)}."
        )
    splits = []
    for classes in (train, test):
        pairs = [(path, names.index(name)) for name in sorted(classes) for path in classes[name]]
        splits.append(
            (np.stack([read_image(p) for p, _ in pairs]), np.array([y for _, y in pairs]))
        )
    return splits


def clean(name: str, x: np.ndarray, y: np.ndarray) -> Split:
    """Pixels in [-1, 1] and a vector of labels, or an error that says what is wrong."""
    if x.shape[1:] != SHAPE or not len(x):
        raise ValueError(
            f"The {name} images have shape {x.shape}, but each must have size {SHAPE}."
        )
    if y.shape == (len(x), CLASSES):  # one-hot
        y = y.argmax(1)
    if y.shape not in ((len(x),), (len(x), 1)):
        raise ValueError(
            f"There are {len(x)} {name} images, but their labels have shape {y.shape}."
        )
    found = np.unique(y.astype("float64"))
    if not np.isin(found, range(CLASSES)).all() or (name == "train" and len(found) < CLASSES):
        raise ValueError(
            f"Expected {CLASSES} classes, labelled 0 to {CLASSES - 1}, but the {name} labels have "
            f"{len(found)} classes, from {found[0]:g} to {found[-1]:g}."
        )
    if not 0 <= x.min() <= x.max() <= 255:
        raise ValueError(
            f"The {name} pixels run from {x.min()} to {x.max()}, but must be in [0, 255] or [0, 1]."
        )
    x = x.astype("float32") / (255 if x.max() > 1 else 1)
    return 2 * x - 1, y.astype("float64").astype("int32").ravel()


def load(data: str | None) -> tuple[Split, Split]:
    if data is None:
        train, test = download()
    elif not (path := Path(data).expanduser()).exists():
        raise ValueError(f"{path} does not exist. Check --data.")
    else:
        train, test = read_folder(path) if path.is_dir() else read_npz(path)
    return clean("train", *train), clean("test", *test)


def plot(history: dict[str, list[float]], path: Path) -> None:
    figure = Figure(figsize=(9, 3.5), layout="constrained")
    epochs = range(1, len(history["loss"]) + 1)
    for axes, name in zip(figure.subplots(1, 2), ("loss", "accuracy"), strict=True):
        axes.plot(epochs, history[name], "o-", label="training")
        axes.plot(epochs, history[f"val_{name}"], "o-", label="validation")
        axes.set(xlabel="epoch", ylabel=name)
        axes.locator_params(axis="x", integer=True, min_n_ticks=1)
        axes.legend()
    figure.savefig(path)


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Train a network on CIFAR-10 without backprop.")
    option = parser.add_argument
    option("--network", default="lenet", type=str.lower, choices=["lenet"])
    strategies = ["auto", "per_example_es", "open_es", "layerwise"]
    option("--strategy", default="auto", type=str.lower, choices=strategies)
    option("--swarm", type=int, metavar="N", help="train N walkers, which takes N times as long")
    option("--epochs", type=int, help="default: a few minutes' worth on all of CIFAR-10")
    option("--seed", type=int, default=0)
    option("--out", type=Path, default="runs/cifar10", help="the folder to write to")
    option("--data", help="an .npz, or a folder with train/ and test/; default: download")
    args = parser.parse_args(argv)
    if (args.epochs is not None and args.epochs < 1) or not 0 <= args.seed < 2**32:
        parser.error("--epochs must be at least 1, and --seed from 0 to 2**32 - 1")
    if args.swarm is not None and args.swarm < 2:
        parser.error("--swarm needs at least 2 walkers")
    return args


def main(argv: list[str] | None = None) -> None:
    args = parse(argv)
    try:
        (x, y), (x_test, y_test) = load(args.data)
        args.out.mkdir(parents=True, exist_ok=True)
    except (ValueError, OSError, zipfile.BadZipFile) as error:
        sys.exit(f"error: {error}")
    keras.utils.set_random_seed(args.seed)
    # The curves are drawn on held-out training images; the test set is used once, at the end.
    held_out, kept = np.split(
        np.random.default_rng(0).permutation(len(x)), [math.ceil(len(x) / 50)]
    )

    recipe = RECIPES[args.network, args.strategy.replace("auto", "per_example_es")]
    epochs = args.epochs or recipe.epochs
    steps = epochs * math.ceil(len(kept) / recipe.batch_size)
    rate = keras.optimizers.schedules.CosineDecay(recipe.learning_rate, steps)

    network = make_network(args.network)
    callbacks = [keras.callbacks.CSVLogger(args.out / "log.csv")]
    swarm = None
    if args.swarm:
        rates = (recipe.learning_rate / 3, recipe.learning_rate * 3)
        swarm = keras_es.Swarm(walkers=args.swarm, learning_rate_range=rates)
        callbacks.append(keras_es.callbacks.SwarmLineage(args.out / "lineage.png"))
    model = keras_es.ESModel(network, recipe.strategy, swarm=swarm)
    model.compile(
        optimizer=keras.optimizers.Adam(rate, weight_decay=recipe.weight_decay),
        loss=keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        metrics=["accuracy"],
    )
    print(f"Training {args.network} on {len(kept)} images with {model.strategy}")
    history = model.fit(
        x[kept],
        y[kept],
        batch_size=recipe.batch_size,
        epochs=epochs,
        validation_data=(x[held_out], y[held_out]),
        callbacks=callbacks,
        verbose=1 if sys.stdout.isatty() else 2,
    )

    network.save(args.out / "network.keras")
    plot(history.history, args.out / "curves.png")
    _, accuracy = model.evaluate(x_test, y_test, batch_size=250, verbose=0)
    print(f"Wrote network.keras, log.csv and curves.png to {args.out}")
    print(f"test accuracy: {accuracy:.4f}")


if __name__ == "__main__":
    main()
