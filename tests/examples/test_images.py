"""examples/mnist.py, examples/cifar10.py, and the reader that they share."""

import csv
import dataclasses
import functools
import gzip
import http.server
import io
import socket
import tarfile
import threading
from unittest import mock

import cifar10
import images
import keras
import mnist
import numpy as np
import pytest
from PIL import ExifTags, Image

import keras_es
from tests.helpers import assert_identical, tensorflow_only

both = pytest.mark.parametrize("example", [mnist, cifar10], ids=["mnist", "cifar10"])


def arrays(example):
    """Two images of each class to train on and one to test, as Keras's loader lays them out."""
    rng, data = np.random.default_rng(0), {}
    for split, count in (("train", 2), ("test", 1)):
        shape = (10 * count, *example.SHAPE)
        data[f"x_{split}"] = rng.integers(0, 256, shape, "uint8").squeeze()
        data[f"y_{split}"] = np.repeat(np.arange(10, dtype="uint8"), count)
    return data


def npz(folder, data):
    np.savez(folder / "data.npz", **data)
    return str(folder / "data.npz")


def image_folder(root, data):
    for split in ("train", "test"):
        for number, (x, y) in enumerate(zip(data[f"x_{split}"], data[f"y_{split}"], strict=True)):
            (root / split / f"class{y}").mkdir(parents=True, exist_ok=True)
            Image.fromarray(x).save(root / split / f"class{y}" / f"{number:02}.png")
    return root


def load(example, source):
    return images.load(example.__name__, example.SHAPE, source)


def assert_loads_as(example, source, data):
    """What the network's second layer gets is the images at a mean of 0 and a deviation of 1."""
    (x, y), (x_test, y_test) = load(example, source)
    for got, want in ((x, data["x_train"]), (x_test, data["x_test"])):
        want = (want.reshape(-1, *example.SHAPE) - data["x_train"].mean()) / data["x_train"].std()
        np.testing.assert_allclose(images.standardizer(x)(got), want, atol=1e-3)
    assert_identical([y, y_test], [data["y_train"], data["y_test"]])


@both
@pytest.mark.parametrize(
    ("prefix", "change"),
    [
        ("y", lambda y: y),
        ("y", lambda y: y[:, None]),
        ("y", lambda y: y.astype("float64")),
        ("y", lambda y: y.astype("str")),
        ("y", lambda y: np.eye(10)[y]),
        ("x", lambda x: x[..., None] if x.ndim == 3 else x),
        ("x", lambda x: x.astype("int64")),
        ("x", lambda x: x / 255),
        ("x", lambda x: x / 127.5 - 1),
        ("x", lambda x: x / 255 / 255),
        ("x", lambda x: x.astype("float16")),
        ("x", lambda x: x.astype("uint16") * 257),
        ("y", lambda y: np.eye(10, dtype=bool)[y]),
        ("y", lambda y: 0.9 * np.eye(10)[y] + 0.01),
    ],
)
def test_arrays_as_users_bring_them(example, prefix, change, tmp_path):
    data = arrays(example)
    changed = {name: change(v) if name.startswith(prefix) else v for name, v in data.items()}
    assert_loads_as(example, npz(tmp_path, changed), data)


@both
def test_a_folder_with_upper_case_and_stray_files(example, tmp_path):
    data = arrays(example)
    root = image_folder(tmp_path, data)
    (root / "train/class3/06.png").rename(root / "train/class3/06.PNG")
    for stray in (
        "README.txt",
        "class1/Thumbs.db",
        "class1/._02.png",
        ".cache/1.png",
        "notes/a.md",
    ):
        (root / "train" / stray).parent.mkdir(exist_ok=True)
        (root / "train" / stray).write_text("stray")
    (root / "test/class4").rename(root / "test/Class4")
    (root / "test").rename(root / "Test")
    (root / "train/CLASS2").mkdir(exist_ok=True)  # beside class2, where the file system allows it
    (root / "train/class2/04.png").rename(root / "train/CLASS2/04.png")
    Image.new("L", (9, 9)).save(root / "train/preview.png")
    assert_loads_as(example, str(root), data)


def turned(pixels):
    """On its side, with the tag by which a camera says so."""
    image = Image.fromarray(np.rot90(pixels))
    image.getexif()[ExifTags.Base.Orientation] = 6
    return image


def deep(pixels):
    return Image.fromarray(pixels.astype("uint16") * 257)


@both
@pytest.mark.parametrize(
    ("suffix", "make", "files"),
    [
        (".png", deep, "*"),
        (".png", deep, "?3"),  # among images of 8 bits
        (".tif", deep, "*"),
        (".pgm", deep, "*"),
        (".tif", lambda x: Image.fromarray(x).convert("CMYK"), "?3"),
        (".png", lambda x: Image.fromarray(x).convert("RGBA"), "?3"),
        (".gif", Image.fromarray, "?3"),
        (".png", turned, "?3"),
    ],
)
def test_images_as_users_bring_them(example, suffix, make, files, tmp_path):
    data = arrays(example)
    for name in ("x_train", "x_test") if example is cifar10 else ():
        data[name][:] = data[name][..., :1]  # grey, which every format can hold
    for path in list(image_folder(tmp_path, data).rglob(f"{files}.png")):
        with Image.open(path) as image:
            pixels = np.asarray(image.convert("L"))
        path.unlink()
        image = make(pixels)
        image.save(path.with_suffix(suffix), exif=image.getexif())
    assert_loads_as(example, str(tmp_path), data)


@both
def test_a_dark_or_blank_image_keeps_the_scale_of_the_others(example, tmp_path):
    data = arrays(example)
    data["x_train"][3] //= 255
    data["x_train"][4] = 0
    assert_loads_as(example, npz(tmp_path, data), data)


def with_row_5(array, value):
    array = array.astype("float64")
    array[5] = value
    return array


@both
@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("x_train", lambda x: x[:, 1:], "images have the shape.*each must have"),
        ("y_train", lambda y: y % 5, r"Expected 10 classes.*only \[0 1 2 3 4\]"),
        ("y_test", lambda y: y + 1, "one class from 0 to 9, but row 9's"),
        ("y_train", lambda y: y[1:], "20 images, but their labels"),
        ("x_test", lambda x: x * np.nan, "test pixels nan"),
        ("x_test", None, "must hold the arrays"),
        ("x_test", lambda x: x / 255, "test pixels 0.*one scale"),
        ("x_test", lambda x: x.astype("uint16") * 16, "one scale"),
        ("x_train", lambda x: x * 0, "training pixels are 0 ± 0.*blank"),
        ("x_test", lambda x: x.astype("object"), "Object arrays"),
        ("y_test", lambda y: np.array(list("abcdefghij")), "could not convert string"),
        ("y_train", lambda y: with_row_5(np.eye(10)[y], 0), "one class.*row 5"),
        ("y_test", lambda y: with_row_5(np.eye(10)[y], np.nan), "one class.*row 5"),
        ("y_test", lambda y: np.eye(10)[y] + np.eye(10)[y // 2], "one class.*row 1"),
    ],
)
def test_wrong_arrays_are_refused_by_name(example, name, change, message, tmp_path):
    data = arrays(example)
    value = data.pop(name)
    if change:
        data[name] = change(value)
    with pytest.raises(SystemExit, match=message):
        example.main(["--data", npz(tmp_path, data)])


@both
def test_wrong_folders_are_refused_by_name(example, tmp_path):
    def refused(path, message):
        with pytest.raises(SystemExit, match=message):
            example.main(["--data", str(path)])

    root = image_folder(tmp_path, arrays(example))
    refused(root / "missing", "No such file")
    refused(root / "train", "train/ and test/")
    refused(root / "train/class0/00.png", "not a zip file")
    Image.new("RGB", (40, 40)).save(root / "test/class0/big.jpg")
    refused(root, "big.jpg is not a readable image of")
    (root / "test/class0/big.jpg").write_text("not an image")
    refused(root, "big.jpg is not a readable image")
    (root / "test/class0/big.jpg").unlink()
    odd = root / "test/class0/odd.png"
    odd.write_bytes((root / "train/class0/00.png").read_bytes()[:200])
    refused(root, "odd.png is not a readable image")
    odd.unlink()
    image_folder(root, {**arrays(example), "y_train": np.full(20, 10)})
    refused(root, "each of 10 classes.*class10")


@both
def test_damaged_or_ambiguous_archives_are_refused(example, tmp_path):
    data = arrays(example)
    with pytest.raises(SystemExit, match=r"once each.*X_train"):
        load(example, npz(tmp_path, {**data, "X_train": data["x_train"]}))
    path = tmp_path / "data.npz"
    np.savez_compressed(path, **data)
    content = path.read_bytes()
    for damaged, message in (
        (content[:1000], "not a zip file"),
        (content[:80] + bytes(200) + content[280:], "cannot use .*data.npz"),
    ):
        path.write_bytes(damaged)
        with pytest.raises(SystemExit, match=message):
            load(example, str(path))


def test_a_folder_named_sample_is_not_passed_over(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    image_folder(tmp_path / "sample", arrays(mnist))
    with pytest.raises(SystemExit, match=r"Pass --data \./sample"):
        load(mnist, "sample")
    assert_loads_as(mnist, "./sample", arrays(mnist))


@tensorflow_only
def test_mnist_learns_real_digits_and_writes_its_files(tmp_path, capsys, without_xla):
    (x, y), (x_test, y_test) = load(mnist, "sample")
    assert [np.bincount(y).tolist(), np.bincount(y_test).tolist()] == [[400] * 10, [100] * 10]
    # Less those held out, these fill whole batches, so the step is traced for one shape.
    rows = np.random.default_rng(0).permutation(len(x))[:2090]
    data = {"x_train": x[rows], "y_train": y[rows], "x_test": x_test, "y_test": y_test}
    mnist.main(["--data", npz(tmp_path, data), "--epochs", "3", "--out", str(tmp_path)])
    label, printed = capsys.readouterr().out.splitlines()[-1].split(": ")
    network = keras.saving.load_model(tmp_path / "network.keras")
    assert type(network) is keras.Sequential
    assert label == "test accuracy"
    assert 0.8 < float(printed) == pytest.approx(np.mean(np.argmax(network(x_test), 1) == y_test))
    with open(tmp_path / "log.csv") as file:
        assert [row["epoch"] for row in csv.DictReader(file)] == ["0", "1", "2"]
    assert Image.open(tmp_path / "curves.png").getbbox()


@tensorflow_only
def test_cifar10_gives_one_network_for_one_seed(tmp_path, monkeypatch):
    # One step of few candidates takes less time to run than to trace.
    strategy, *rest = cifar10.RECIPES["lenet", "open_es"]
    recipe = dataclasses.replace(strategy, population_size=2), *rest
    monkeypatch.setitem(cifar10.RECIPES, ("lenet", "open_es"), recipe)
    eager = functools.partialmethod(keras_es.ESModel.compile, run_eagerly=True)
    monkeypatch.setattr(keras_es.ESModel, "compile", eager)

    def weights(seed):
        options = ["--strategy", "open_es", "--epochs", "1", "--seed", seed, "--out", str(tmp_path)]
        cifar10.main(["--data", npz(tmp_path, arrays(cifar10)), *options])
        return keras.saving.load_model(tmp_path / "network.keras").get_weights()

    first = weights("1")
    assert first[-1].any()  # the last bias starts at zero
    assert Image.open(tmp_path / "curves.png").getbbox()
    monkeypatch.setattr(cifar10, "PlotHistory", lambda path: keras.callbacks.Callback())
    assert_identical(first, weights("1"))
    assert (first[0] != weights("2")[0]).all()


@tensorflow_only
def test_the_deep_network_trains_by_local_heads_and_is_saved_without_augmentation(tmp_path, capsys):
    options = ["--data", npz(tmp_path, arrays(cifar10)), "--network", "deep"]
    cifar10.main([*options, "--epochs", "2", "--out", str(tmp_path)])
    assert "with LocalHeads" in capsys.readouterr().out
    network, x = keras.saving.load_model(tmp_path / "network.keras"), np.eye(32)[None, :, :, None]
    x = np.repeat(x, 3, -1)
    norms = [one for one in network.layers if isinstance(one, keras.layers.BatchNormalization)]
    assert len(norms) == 5 and all(norm.beta.numpy().any() for norm in norms)
    np.testing.assert_array_equal(network(x), network(x))
    augmented = cifar10.augmented(network)
    assert len({np.asarray(augmented(x, training=True)).tobytes() for _ in range(4)}) > 1
    with pytest.raises(SystemExit):
        cifar10.main([*options, "--strategy", "open_es"])
    assert "--strategy local_heads" in capsys.readouterr().err


@pytest.fixture
def point_downloads_at(tmp_path, monkeypatch):
    """Gives tensorflow-datasets an empty data_dir, and an address on loopback for both sets."""
    from tensorflow_datasets.core import constants
    from tensorflow_datasets.core.download import downloader
    from tensorflow_datasets.image_classification import cifar
    from tensorflow_datasets.image_classification import mnist as builder

    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path / "empty"))
    monkeypatch.setattr(constants, "DATA_DIR", str(tmp_path / "empty"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(builder, "_TRAIN_EXAMPLES", 20)
    monkeypatch.setattr(builder, "_TEST_EXAMPLES", 10)
    monkeypatch.setattr(downloader, "MAX_RETRIES", 1)  # else a refusal is retried for minutes

    def point(port):
        url, info = f"http://127.0.0.1:{port}/", cifar.Cifar10._cifar_info.fget(mock.Mock())
        monkeypatch.setattr(builder.MNIST, "URL", url)
        info = info._replace(name="cifar10", url=f"{url}cifar.tar.gz")
        monkeypatch.setattr(cifar.Cifar10, "_cifar_info", info)

    return point


def write_idx_files(folder, data):
    for split, prefix in (("train", "train"), ("test", "t10k")):
        for key, kind, header in (("x", "images-idx3", 16), ("y", "labels-idx1", 8)):
            content = bytes(header) + data[f"{key}_{split}"].tobytes()
            (folder / f"{prefix}-{kind}-ubyte.gz").write_bytes(gzip.compress(content))


def write_cifar_archive(folder, data):
    def records(split):
        planes = data[f"x_{split}"].transpose(0, 3, 1, 2).reshape(-1, 3072)
        return np.c_[data[f"y_{split}"], planes]

    parts = enumerate(np.split(records("train"), 5), 1)
    files = {f"data_batch_{number}.bin": part.tobytes() for number, part in parts}
    files["test_batch.bin"] = records("test").tobytes()
    files["batches.meta.txt"] = "\n".join("abcdefghij").encode()
    with tarfile.open(folder / "cifar.tar.gz", "w:gz") as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(f"cifar-10-batches-bin/{name}")
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))


@tensorflow_only
@both
def test_tensorflow_datasets_from_an_empty_data_dir(example, point_downloads_at, tmp_path):
    data = arrays(example)
    (write_idx_files if example is mnist else write_cifar_archive)(tmp_path, data)
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        point_downloads_at(server.server_port)
        try:
            (x, y), _ = load(example, None)
        finally:
            server.shutdown()
    (want_x, want_y), _ = load(example, npz(tmp_path, data))
    assert sorted(zip(y, map(bytes, x), strict=True)) == sorted(
        zip(want_y, map(bytes, want_x), strict=True)
    )


@tensorflow_only
@both
def test_a_failed_download_names_the_way_out(example, point_downloads_at):
    with socket.socket() as server:
        server.bind(("127.0.0.1", 0))
        point_downloads_at(server.getsockname()[1])
        with pytest.raises(SystemExit, match=r"(?s)could not be fetched.*--data"):
            example.main([])
