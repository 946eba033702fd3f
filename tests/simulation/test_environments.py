"""What environments ask of a policy and of their process."""

import keras
import numpy as np
import pytest
from gymnasium import spaces
from keras import layers, ops

from keras_es.fitness import Gym
from keras_es.strategies import OpenES
from tests.helpers import assert_close
from tests.simulation.toys import Drift, linear, recording, simulated

BOX = spaces.Box(-9, 9, (2,))
ACTIONS = spaces.Dict(
    {"turn": spaces.Discrete(3, start=1), "arm": spaces.Tuple([BOX, spaces.MultiBinary(2)])},
    sort_keys=False,
)


def pairs_played(observations, actions, network, steps=0):
    log = []
    model = simulated(Gym(recording(observations, actions, log)), network)
    for _ in range(steps):
        model.train_on_batch()
    log.clear()
    model.evaluate(steps=4, verbose=0)
    seen, played = zip(*(pair for pairs in log for pair in pairs), strict=True)
    return model, np.array(seen), played


def with_an_output_for_each_part():
    x = keras.Input((2,))
    arm = [layers.Dense(2)(x), layers.Dense(2, "sigmoid")(x)]
    return keras.Model(x, {"arm": arm, "turn": layers.Dense(3)(x)})


@pytest.mark.parametrize("make", [lambda: linear(2, 7), with_an_output_for_each_part])
def test_each_part_of_an_action_takes_its_own_outputs(make, tmp_path):
    model, x, played = pairs_played(BOX, ACTIONS, make(), steps=1)
    outputs = model.network.predict_on_batch(x)
    if isinstance(outputs, dict):
        outputs = np.hstack([outputs["turn"], outputs["arm"][0], outputs["arm"][1] - 0.5])
    wanted = [outputs[:, :3].argmax(1) + 1, outputs[:, 3:5].clip(-9, 9), outputs[:, 5:] > 0]
    model.export_policy().save(tmp_path / "policy.keras")
    exported = keras.saving.load_model(tmp_path / "policy.keras").predict_on_batch(x)
    for got in (keras.tree.map_structure(lambda *rows: np.array(rows), *played), exported):
        assert_close([got["turn"], *got["arm"]], wanted, 1e-4)


def test_an_output_of_minus_infinity_masks_its_action():
    legal = keras.Input((3,))
    scores = ops.where(legal > 0, layers.Dense(3)(legal), -np.inf)
    network = keras.Model(legal, scores)
    _, x, played = pairs_played(spaces.MultiBinary(3), spaces.Discrete(3), network, steps=2)
    assert len(x) == 12 and all(
        row[action] or not row.any() for row, action in zip(x, played, strict=True)
    )


@pytest.mark.parametrize(
    ("end", "threshold"),
    [
        (lambda: [layers.Activation("sigmoid"), layers.Reshape((1, 2))], 0.5),
        (lambda: [layers.Activation("hard_sigmoid")], 0.5),
        (lambda: [layers.Activation("tanh")], 0),
        (lambda: [layers.Activation("sigmoid"), layers.Rescaling(2, -1)], 0),
    ],
)
def test_a_bit_is_set_above_a_half_only_if_the_outputs_are_probabilities(end, threshold):
    network = keras.Sequential([keras.Input((2,)), layers.Dense(2), *end()])
    model, x, played = pairs_played(BOX, spaces.MultiBinary(2), network)
    wanted = network.predict_on_batch(x).reshape(-1, 2) > threshold
    np.testing.assert_array_equal(played, wanted)
    np.testing.assert_array_equal(model.export_policy()(x), wanted)
    assert 0 < wanted.mean() < 1


def test_a_policy_casts_its_input_as_keras_does():
    network = keras.Sequential([keras.Input((2,), dtype="int32"), layers.Dense(2)])
    _, x, played = pairs_played(BOX, spaces.Box(-1e6, 1e6, (2,)), network, steps=1)
    kernel, bias = network.get_weights()
    assert_close([played], [np.trunc(x) @ kernel + bias], 1e-5)


def test_an_exported_policy_remembers_under_predict_too():
    body = [keras.Input((1, 2), 1), layers.GRU(3, stateful=True), layers.Dense(2)]
    model, x, played = pairs_played(BOX, BOX, keras.Sequential(body))
    policy = model.export_policy()
    actions = [policy.predict(row[None], verbose=0)[0] for row in x[:3]]
    np.testing.assert_allclose(actions, played[:3], atol=1e-4)


@pytest.mark.parametrize(("chunk_size", "complains"), [(1, False), (None, True)])
def test_an_environment_that_can_be_open_only_once_trains_as_any_other(chunk_size, complains):
    now_open, counts = set(), []

    class Single(Drift):
        def __init__(self):
            super().__init__()
            if complains and now_open:
                raise ConnectionError("already connected")
            now_open.add(self)
            counts.append(len(now_open))

        def close(self):
            now_open.discard(self)

    results = []
    for make in (Single, Drift):
        keras.utils.set_random_seed(0)
        strategy = OpenES(population_size=4, sigma=0.5, chunk_size=chunk_size)
        model = simulated(Gym(make, episodes=2), strategy=strategy)
        model.fit(steps_per_epoch=2, validation_steps=3, verbose=0)
        model.export_policy()
        results.append([*model.network.get_weights(), model.evaluate(steps=3, verbose=0)])
    assert max(counts) == 1 and not now_open
    assert_close(*results, 1e-5)
