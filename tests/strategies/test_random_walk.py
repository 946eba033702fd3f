"""`RandomWalk`, and its chains of seeds."""

import io
import json
import zipfile

import keras
import numpy as np
import pytest
from keras import layers

from keras_es import ESModel, Sparsity, Swarm, load_chain, save_chain
from keras_es.strategies import RandomWalk
from tests import resumable
from tests.helpers import (
    assert_close,
    assert_identical,
    class_data,
    compiled,
    extras_of,
    regression_data,
    small_network,
)
from tests.saving.test_saving import arrays

FIXTURE = resumable.FIXTURES / "v1.chain"


def network():
    body = [layers.Dense(5, trainable=False), layers.BatchNormalization()]
    head = layers.Dense(3, kernel_constraint="non_neg", kernel_initializer="zeros")
    return keras.Sequential([keras.Input((4,)), *body, head])


def test_cloning_does_all_the_learning():
    x, y = class_data(256)
    scores = []
    for every in ("auto", None):
        keras.utils.set_random_seed(0)
        model = compiled(
            keras.Sequential([keras.Input((4,)), layers.Dense(3, kernel_initializer="zeros")]),
            RandomWalk(sigma=0.05),
            fitness="accuracy",
            swarm=Swarm(walkers=8, clone_every=every),
            optimizer=None,
            loss=None,
        )
        history = model.fit(np.tile(x, (150, 1)), np.tile(y, 150), 256, shuffle=False, verbose=0)
        kernel, bias = model.network.get_weights()
        scores.append(np.mean((x @ kernel + bias).argmax(1) == y))
        assert history.history["evaluations"] == [150 * 256 * 9]
        assert not any(key.startswith("population") or "learning" in key for key in history.history)
    assert scores[1] + 0.1 < scores[0] > 0.85


def test_a_chain_rebuilds_the_best_walker_as_it_grows_folds_and_is_restarted(tmp_path):
    swarm, path = Swarm(walkers=8, balance=10, sigma_range=(0.01, 0.05)), tmp_path / "best"
    model = compiled(network(), RandomWalk(capacity=3), swarm=swarm)
    lengths = []
    for step in range(14):
        if step == 11:
            assert extras_of(model).array("swarm.moves")[-1] > 3  # so its chain has folded
            model.network.set_weights(network().get_weights())
        model.train_on_batch(*regression_data())
        save_chain(model, path)
        if step in (2, 10, 13):
            assert_close(
                load_chain(network(), path).get_weights(), model.network.get_weights(), 1e-6
            )
        with np.load(path) as file:
            lengths.append(len(file["seeds"]))
    assert max(lengths) <= 3
    assert model.network.layers[1].moving_mean.numpy().any()
    assert model.network.layers[2].kernel.numpy().min() >= 0


def test_a_chain_from_a_seed_holds_no_weights(tmp_path, monkeypatch):
    wide = keras.Sequential([keras.Input((4,)), layers.Dense(3000), layers.Dense(3)])
    model = compiled(wide, RandomWalk(initial_seed=5), swarm=Swarm(walkers=2), run_eagerly=True)
    model.train_on_batch(*regression_data())
    save_chain(model, tmp_path / "best.chain")
    assert (tmp_path / "best.chain").stat().st_size < 1500
    assert np.std(wide.get_weights()[0]) == pytest.approx(0.1, rel=0.03)
    again = load_chain(keras.models.clone_model(wide), tmp_path / "best.chain")
    assert_close(again.get_weights(), wide.get_weights(), 1e-6)

    with np.load(tmp_path / "best.chain") as file:
        other_seed = file["base_seed"] + 1
    edited(tmp_path / "edited", tmp_path / "best.chain", base_seed=other_seed)
    with pytest.raises(ValueError, match="checksum is wrong"):
        load_chain(again, tmp_path / "edited")
    before = (tmp_path / "best.chain").read_bytes()
    monkeypatch.setattr(np.lib.format, "write_array", lambda *_, **__: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        save_chain(model, tmp_path / "best.chain")
    assert (tmp_path / "best.chain").read_bytes() == before


def test_the_file_of_every_format_version_loads():
    """TensorFlow wrote it, so on JAX this also shows that a chain can change backends."""
    rebuilt = load_chain(resumable.make().network, FIXTURE).get_weights()
    assert_close(rebuilt, arrays(resumable.FIXTURES / "v1_random_walk_resumed.npz"), 1e-5)


def edited(path, source=FIXTURE, drop="", **changes):
    """Each change is to the array of that name, or else to the header."""
    with np.load(source) as file:
        content = {name: changes.pop(name, file[name]) for name in file if name != drop}
    content["header"] = json.dumps(json.loads(str(content["header"])) | changes)
    with open(path, "wb") as file:
        np.savez(file, **content)


def claiming_too_much(path):
    edited(path, drop="seeds")
    claim, header = io.BytesIO(), {"descr": "<u4", "fortran_order": False, "shape": (10**12, 2)}
    np.lib.format.write_array_header_1_0(claim, header)
    with zipfile.ZipFile(path, "a") as file:
        file.writestr("seeds.npy", claim.getvalue())


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.write_bytes(FIXTURE.read_bytes()[:-40]), "damaged"),
        (lambda path: path.write_bytes(b""), "damaged"),
        (
            lambda path: path.write_bytes(FIXTURE.read_bytes().replace(b"sigmas", b"sigmaz", 1)),
            "damaged",
        ),
        (lambda path: edited(path, drop="base_seed"), "damaged"),
        (claiming_too_much, "seeds.npy does not hold"),
        (lambda path: edited(path, weight_4=np.full(4, np.nan)), "NaN.*moving_mean"),
        (lambda path: edited(path, weight_4=np.full(4, "a")), "real numbers"),
        (lambda path: edited(path, base_seed=np.ones(2)), "not uint32"),
        (lambda path: edited(path, moved=[0, 0, 1, 2, 3, 6, 7]), "distinct weights"),
        (lambda path: edited(path, constrained=[0]), "other constraints"),
        (lambda path: edited(path, format_version=0), "`format_version` must be"),
        (lambda path: edited(path, capacity=1), "past its stated capacity of 1"),
        (lambda path: edited(path, format_version=99), "version 99.*upgrade"),
    ],
)
def test_a_bad_file_is_refused_and_changes_nothing(damage, message, tmp_path):
    damage(tmp_path / "bad.chain")
    target = resumable.make().network
    before = target.get_weights()
    with pytest.raises(ValueError, match=message):
        load_chain(target, tmp_path / "bad.chain")
    assert_identical(before, target.get_weights())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: load_chain(small_network(), FIXTURE), "another architecture"),
        (lambda: load_chain(compiled(), FIXTURE), r"pass its `\.network`"),
        (lambda: save_chain(compiled(), "unused"), "Only a `RandomWalk`"),
        (lambda: save_chain(compiled(None, RandomWalk(), swarm=Swarm()), "unused"), "Call `fit`"),
        (lambda: ESModel(small_network(), RandomWalk()), "only by cloning.*Swarm"),
        (
            lambda: ESModel(small_network(), RandomWalk(), swarm=Swarm(), sparsity=Sparsity(0.5)),
            "`Sparsity` cannot go with `RandomWalk`",
        ),
        (
            lambda: compiled(None, RandomWalk(), swarm=Swarm()).estimate_gradient(
                *regression_data()
            ),
            "makes no estimate",
        ),
    ],
)
def test_misuse_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
