"""Train a Keras network on CIFAR-10 from forward passes alone.

    python examples/cifar10.py --epochs 2
    python examples/cifar10.py --network deep

Needs `pip install ".[examples]"`. Writes network.keras, log.csv and curves.png to --out.
The saved network takes pixels in [-1, 1], shaped (N, 32, 32, 3), and returns logits.
"""

import argparse
import functools
import math
import os
import sys
import zipfile
import zlib
from pathlib import Path
from typing import Any, NamedTuple

# TensorFlow leaves oneDNN off on many processors, where it makes convolutions over twice as fast.
os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")

import keras
import numpy as np
from keras import layers
from matplotlib.figure import Figure
from PIL import Image, ImageOps

import keras_es
from keras_es.strategies import Layerwise, LocalHeads, OpenES, PerExampleES

SHAPE, CLASSES = (32, 32, 3), 10
IMAGE_SUFFIXES = {".png", ".jpg", ".jpeg", ".bmp", ".gif", ".tif", ".tiff", ".webp"}
IMAGE_SUFFIXES |= {".jfif", ".jpe", ".jp2", ".pbm", ".pgm", ".ppm", ".pnm", ".avif", ".heic"}
WHITES = (1, 255, 65535)  # the scales that pixels may be on
ROUNDING = 0.01  # the share of its scale by which a pixel may pass black or white
TIMEOUT_SECONDS = 10
Split = tuple[np.ndarray, np.ndarray]


class Recipe(NamedTuple):
    strategy: Any
    epochs: int
    batch_size: int
    learning_rate: float  # Adam's at the start; it falls to zero along a cosine
    weight_decay: float


RECIPES = {
    ("lenet", "per_example_es"): Recipe(
        PerExampleES(population_size=32, sigma=0.05, noise_rank=4), 4, 64, 4e-3, 0.15
    ),
    ("lenet", "layerwise"): Recipe(Layerwise(), 10, 128, 5e-3, 0.15),
    ("lenet", "open_es"): Recipe(
        OpenES(population_size=128, sigma=0.005, noise_rank=1), 1, 32, 2e-3, 0.05
    ),
    ("lenet", "local_heads"): Recipe(LocalHeads(), 10, 128, 5e-3, 0.15),
    ("deep", "local_heads"): Recipe(LocalHeads(), 10, 100, 1e-2, 0.1),
}


def lenet_layers() -> list[keras.Layer]:
    return [
        layers.Conv2D(6, 5, activation="tanh"),
        layers.MaxPooling2D(),
        layers.Conv2D(16, 5, activation="tanh"),
        layers.MaxPooling2D(),
        layers.Flatten(),
        layers.Dense(120, "tanh"),
        layers.Dense(84, "tanh"),
    ]


def deep_layers() -> list[keras.Layer]:
    body = []
    for filters, pools in ((64, True), (128, True), (192, False), (192, True), (256, False)):
        body += [layers.Conv2D(filters, 3, padding="same", use_bias=False)]
        # Pooling first leaves a quarter of the work to the two layers after it.
        body += [layers.MaxPooling2D()] if pools else []
        body += [layers.BatchNormalization(momentum=0.9), layers.ReLU()]
    return [*body, layers.AveragePooling2D(2), layers.Flatten()]


def make_network(name: str) -> keras.Model:
    body = deep_layers() if name == "deep" else lenet_layers()
    return keras.Sequential([keras.Input(SHAPE), *body, layers.Dense(CLASSES)], name=name)


def augmented(network: keras.Model) -> keras.Model:
    """In training, it mirrors and shifts the images for the network, whose weights it shares."""
    shift = layers.RandomTranslation(0.08, 0.08, "reflect", "nearest")
    return keras.Sequential([keras.Input(SHAPE), layers.RandomFlip("horizontal"), shift, network])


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
        raise ValueError(
            f"{path} is neither an .npz file nor a folder, or is cut short. Check --data."
        )
    try:
        with np.load(path) as file:
            held = list(file)
            arrays = {name.lower(): file[name] for name in held if name.lower() in names}
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise ValueError(
            f"Cannot read {path}: {error}. Save it again with np.savez, from arrays of numbers."
        ) from error
    if sorted(name.lower() for name in held if name.lower() in names) != sorted(names):
        raise ValueError(f"{path} must hold the arrays {names}, once each, but holds {held}.")
    return [(arrays[f"x_{split}"], arrays[f"y_{split}"]) for split in ("train", "test")]


def find_images(folder: Path) -> list[Path]:
    """The images below `folder`, without the hidden files that some systems leave beside them."""
    paths = [
        path
        for path in folder.rglob("*")
        if is_image(path)
        and not any(part.startswith((".", "__")) for part in path.relative_to(folder.parent).parts)
    ]
    return sorted(paths, key=lambda path: str(path).lower())


def is_image(path: Path) -> bool:
    return path.suffix.lower() in IMAGE_SUFFIXES and path.name[0] != "." and not path.is_dir()


def find_classes(root: Path, split: str) -> dict[str, list[Path]]:
    """The images of each class. Folders whose names differ only in letter case count as one."""
    folders = [path for path in root.iterdir() if path.is_dir() and path.name.lower() == split]
    if not folders:
        raise ValueError(f"{root} must hold the folders train/ and test/, with one for each class.")
    classes: dict[str, list[Path]] = {}
    for path in sorted(path for folder in folders for path in folder.iterdir()):
        if is_image(path):
            print(f"warning: {path} is in no class's folder, and is left out.", file=sys.stderr)
        elif images := find_images(path):
            classes.setdefault(path.name.lower(), []).extend(images)
    return classes


def read_image(path: Path) -> np.ndarray:
    """The pixels, upright and as deep as the file holds them."""
    try:
        with Image.open(path) as file:
            frames, image = getattr(file, "n_frames", 1), ImageOps.exif_transpose(file)
        opaque = not image.has_transparency_data or np.array(image.convert("RGBA"))[..., 3] == 255
        # Pillow's modes I and F are greys of 16 or 32 bits, which `convert` would clip at 255.
        pixels = np.asarray(image if image.mode[0] in "IF" else image.convert("RGB"))
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise ValueError(f"Cannot read the image {path}: {error}") from error
    if pixels.shape[:2] != SHAPE[:2]:
        raise ValueError(f"{path} has size {pixels.shape[:2]}, but images must be {SHAPE[:2]}.")
    if frames > 1:
        raise ValueError(f"{path} holds {frames} images. Save each in a file of its own.")
    if not np.all(opaque):
        raise ValueError(f"{path} has transparent pixels. Save it on the background that you mean.")
    return np.broadcast_to(np.atleast_3d(pixels), SHAPE)


def read_folder(root: Path) -> list[Split]:
    """Reads root/train/CLASS/* and root/test/CLASS/*. Classes are numbered in order of name."""
    train, test = (find_classes(root, split) for split in ("train", "test"))
    names = sorted(train)
    if len(names) != CLASSES or not test or not test.keys() <= train.keys():
        raise ValueError(
            f"Expected the same {CLASSES} classes in both folders, but train/ has {len(names)}, "
            f"{names}, and test/ has {len(test)}, {sorted(test)}."
        )
    splits = []
    for classes in (train, test):
        pairs = [(path, names.index(name)) for name in sorted(classes) for path in classes[name]]
        images = [read_image(path) for path, _ in pairs]
        if any(image.max() > 255 and image.dtype.kind != "f" for image in images):
            # Beside 16-bit images, those of 8 bits are brought to their scale: 255 * 257 = 65535.
            images = [x * np.uint16(257) if x.dtype == np.uint8 else x for x in images]
        splits.append((np.stack(images), np.array([y for _, y in pairs])))
    return splits


def clean_labels(name: str, y: np.ndarray, count: int) -> np.ndarray:
    """A vector of `count` class numbers."""
    if y.shape not in ((count,), (count, 1), (count, CLASSES)):
        raise ValueError(f"There are {count} {name} images, but their labels have shape {y.shape}.")
    try:
        y = y.astype("float64")
    except (ValueError, TypeError) as error:
        raise ValueError(
            f"The {name} labels must be numbers from 0 to {CLASSES - 1}: {error}"
        ) from error
    if y.shape == (count, CLASSES):
        unclear = np.flatnonzero((y == y.max(1, keepdims=True)).sum(1) != 1)
        if len(unclear):
            raise ValueError(
                f"{len(unclear)} of the one-hot {name} labels mark no class, or several. The first "
                f"is row {unclear[0]}, {y[unclear[0]].tolist()}. Label those images or remove them."
            )
        y = y.argmax(1)
    found = np.unique(y)
    if not np.isin(found, range(CLASSES)).all() or (name == "train" and len(found) < CLASSES):
        raise ValueError(
            f"Expected {CLASSES} classes, labelled 0 to {CLASSES - 1}, but the {name} labels have "
            f"{len(found)} classes, from {found[0]:g} to {found[-1]:g}."
        )
    return y.astype("int32").ravel()


def white_of(brightest: float) -> int | None:
    """The value of white on the scale that pixels up to `brightest` are on, if any fits."""
    return next((white for white in WHITES if 1 / 4 <= brightest / white <= 1 + ROUNDING), None)


def clean_pixels(name: str, x: np.ndarray) -> np.ndarray:
    """Pixels in [0, 1]."""
    if x.dtype.kind not in "buif":
        raise ValueError(f"The {name} pixels must be real numbers, but have the type {x.dtype}.")
    low, high = float(x.min()), float(x.max())
    white = white_of(high)
    if white is None or low < -ROUNDING * white:
        raise ValueError(
            f"The {name} pixels run from {low:g} to {high:g}, but must be in [0, 1], [0, 255] or "
            "[0, 65535], and reach a quarter of that range. Scale or clip them to one of these."
        )
    if x.dtype != np.uint8:  # bytes have one scale, however dark an image is
        for row, brightest in enumerate(x.max((1, 2, 3)).tolist()):
            if white_of(brightest) not in (white, None):
                raise ValueError(
                    f"The {name} images seem to be on two scales: some reach {high:g}, but image "
                    f"{row} only {brightest:g}. Bring them to one, or remove it if it is black."
                )
    return np.clip(x.astype("float32") / white, 0, 1)


def clean(name: str, x: np.ndarray, y: np.ndarray) -> Split:
    """Pixels in [-1, 1] and a vector of labels, or an error that says what is wrong."""
    if x.shape[1:] != SHAPE or not len(x):
        raise ValueError(
            f"The {name} images have shape {x.shape}, but each must have size {SHAPE}."
        )
    labels = clean_labels(name, y, len(x))
    return 2 * clean_pixels(name, x) - 1, labels


def load(data: str | None) -> tuple[Split, Split]:
    if data is None:
        train, test = download()
    elif not (path := Path(data).expanduser()).exists():
        raise ValueError(f"{path} does not exist. Check --data.")
    else:
        train, test = read_folder(path) if path.is_dir() else read_npz(path)
    return clean("train", *train), clean("test", *test)


class Curves(keras.callbacks.Callback):
    """Draws the loss and the accuracy anew after each epoch."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        self.path, self.logs = path, list[dict[str, float]]()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self.logs.append(dict(logs))
        figure = Figure(figsize=(9, 3.5), layout="constrained")
        epochs = range(1, len(self.logs) + 1)
        for axes, name in zip(figure.subplots(1, 2), ("loss", "accuracy"), strict=True):
            for key, label in ((name, "training"), (f"val_{name}", "validation")):
                axes.plot(epochs, [logs[key] for logs in self.logs], "o-", label=label)
            axes.set(xlabel="epoch", ylabel=name)
            axes.locator_params(axis="x", integer=True, min_n_ticks=1)
            axes.legend()
        figure.savefig(self.path)


class Progress(keras.callbacks.Callback):
    """Prints a line every 100 steps, where there is no terminal for Keras's progress bar."""

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        if (batch + 1) % 100 == 0:
            done = f"step {batch + 1} of {self.params['steps']}"
            print(f"{done}: loss {logs['loss']:.3f}, accuracy {logs['accuracy']:.3f}", flush=True)


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Train a network on CIFAR-10 without backprop.")
    option = parser.add_argument
    option("--network", default="lenet", type=str.lower, choices=["lenet", "deep"])
    strategies = ["auto", "per_example_es", "open_es", "layerwise", "local_heads"]
    option(
        "--strategy",
        type=str.lower,
        choices=strategies,
        help="default: local_heads for deep, else auto",
    )
    option("--swarm", type=int, metavar="N", help="train N walkers, which takes N times as long")
    option("--epochs", type=int, help="default: minutes' worth for lenet, 15 to 30 for deep")
    option("--seed", type=int, default=0)
    option("--out", type=Path, default="runs/cifar10", help="the folder to write to")
    option("--data", help="an .npz, or a folder with train/ and test/; default: download")
    args = parser.parse_args(argv)
    if (args.epochs is not None and args.epochs < 1) or not 0 <= args.seed < 2**32:
        parser.error("--epochs must be at least 1, and --seed from 0 to 2**32 - 1")
    if args.swarm is not None and args.swarm < 2:
        parser.error("--swarm needs at least 2 walkers")
    args.strategy = args.strategy or ("local_heads" if args.network == "deep" else "auto")
    if args.network == "deep" and args.strategy != "local_heads":
        parser.error("--network deep would take many hours, unless with --strategy local_heads")
    return args


def main(argv: list[str] | None = None) -> None:
    args = parse(argv)
    try:
        (x, y), (x_test, y_test) = load(args.data)
        args.out.mkdir(parents=True, exist_ok=True)
    except (ValueError, OSError) as error:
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
    callbacks = [keras.callbacks.CSVLogger(args.out / "log.csv"), Curves(args.out / "curves.png")]
    if not sys.stdout.isatty():
        callbacks.append(Progress())
    swarm = None
    if args.swarm:
        rates = (recipe.learning_rate / 3, recipe.learning_rate * 3)
        swarm = keras_es.Swarm(walkers=args.swarm, learning_rate_range=rates)
        callbacks.append(keras_es.callbacks.SwarmLineage(args.out / "lineage.png"))
    trained = augmented(network) if args.network == "deep" else network
    model = keras_es.ESModel(trained, recipe.strategy, swarm=swarm)
    model.compile(
        optimizer=keras.optimizers.Adam(rate, weight_decay=recipe.weight_decay),
        loss=keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        metrics=["accuracy"],
    )
    print(f"Training {args.network} on {len(kept)} images with {model.strategy}")
    model.fit(
        x[kept],
        y[kept],
        batch_size=recipe.batch_size,
        epochs=epochs,
        validation_data=(x[held_out], y[held_out]),
        callbacks=callbacks,
        verbose=1 if sys.stdout.isatty() else 2,
    )

    network.save(args.out / "network.keras")
    _, accuracy = model.evaluate(x_test, y_test, batch_size=250, verbose=0)
    print(f"Wrote network.keras, log.csv and curves.png to {args.out}")
    print(f"test accuracy: {accuracy:.4f}")


if __name__ == "__main__":
    main()
