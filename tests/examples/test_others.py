"""The examples of simulators and of the swarm, for a few steps."""

import dataclasses
import re
from unittest import mock

import cifar10
import feature_selection
import gym_policy
import gymnasium
import keras
import numpy as np
import pytest
import random_walk
import trap
from PIL import Image, ImageSequence

import keras_es
from tests.examples.test_images import arrays, npz

pytestmark = pytest.mark.usefixtures("without_xla")


def returns_of(policy, env_id, episodes):
    """Plays the policy in Gymnasium alone."""
    games = gymnasium.make_vec(env_id, episodes, "sync")
    observations, returns, alive = games.reset(seed=0)[0], np.zeros(episodes), True
    while np.any(alive):
        observations, rewards, fell, timed_out, _ = games.step(
            policy.predict_on_batch(observations)
        )
        returns += alive * rewards
        alive = alive & ~fell & ~timed_out
    return returns


def test_gym_policy_learns_and_prints_the_return_of_the_saved_policy(tmp_path, capsys, monkeypatch):
    short = dataclasses.replace(gymnasium.spec("CartPole-v1"), max_episode_steps=60)
    monkeypatch.setitem(gymnasium.registry, "CartPole-v1", short)
    monkeypatch.setattr(gym_policy, "STEPS_PER_EPOCH", 3)
    gym_policy.main(["--epochs", "2", "--out", str(tmp_path)])
    printed = float(capsys.readouterr().out.split()[-1])
    returns = returns_of(keras.saving.load_model(tmp_path / "policy.keras"), "CartPole-v1", 30)
    assert returns.mean() > 50  # random actions get 22
    assert printed == pytest.approx(returns.mean(), abs=3)
    with pytest.raises(SystemExit, match="CartPol"):
        gym_policy.main(["--env", "CartPol-v1"])


def test_gym_policy_stops_at_its_goal_on_mujoco(tmp_path, capsys, monkeypatch):
    recipe = gym_policy.RECIPES["Hopper-v5"]._replace(goal=10, pairs=4)
    monkeypatch.setitem(gym_policy.RECIPES, "Hopper-v5", recipe)
    monkeypatch.setattr(gym_policy, "STEPS_PER_EPOCH", 1)
    monkeypatch.setattr(gym_policy, "EPISODES", 10)
    gym_policy.main(["--env", "Hopper-v5", "--out", str(tmp_path)])
    printed = capsys.readouterr().out
    assert "Reached a mean return of 10" in printed
    policy = keras.saving.load_model(tmp_path / "policy.keras")
    assert [tuple(weight.shape) for weight in policy.trainable_weights] == [(11, 3), (3,)]
    wanted = returns_of(policy, "Hopper-v5", 10).mean()  # with the bonus for staying upright
    assert float(printed.split()[-1]) == pytest.approx(wanted, rel=0.4)


class Counter(gymnasium.Env):
    """It shows the number of its steps, as a shade of grey."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 25}  # noqa: RUF012
    observation_space = action_space = gymnasium.spaces.Discrete(4)

    def __init__(self, render_mode=None, is_broken=False):
        self.render_mode, self.is_broken = render_mode, is_broken

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.count = 0
        return 0, {}

    def step(self, action):
        self.count += 1
        return self.count, float(action), self.count == 3, False, {}

    def render(self):
        if self.is_broken:
            raise RuntimeError("no display")
        return np.full((4, 4, 3), 100 * self.count, "uint8")


def test_gym_policy_records_a_gif_or_says_at_once_that_it_cannot(tmp_path, monkeypatch):
    for name, options in (("Counter-v0", {}), ("Broken-v0", {"is_broken": True})):
        spec = gymnasium.envs.registration.EnvSpec(name, Counter, kwargs=options)
        monkeypatch.setitem(gymnasium.registry, name, spec)
    monkeypatch.setattr(gym_policy, "STEPS_PER_EPOCH", 1)
    arguments = ["--gif", "--epochs", "1", "--out", str(tmp_path), "--env"]
    with pytest.raises(SystemExit, match=r"needs a renderer.*no display"):
        gym_policy.main([*arguments, "Broken-v0"])
    assert not list(tmp_path.iterdir())
    gym_policy.main([*arguments, "Counter-v0"])
    with Image.open(tmp_path / "policy.gif") as gif:
        shades = [frame.convert("L").getpixel((0, 0)) for frame in ImageSequence.Iterator(gif)]
    assert shades == [0, 100, 200]


def test_the_trap_stops_a_straight_run_and_not_one_that_goes_round():
    class Steering:
        def __init__(self, swerve):
            self.swerve = swerve

        def predict_on_batch(self, states):
            x, y, vx, vy = states[0, :4]
            push = (25 - x - 0.5 * vx, self.swerve * (x < 14) - y - 0.2 * vy)
            return np.clip([push], -1, 1)

    straight, round_ = (trap.path_of(Steering(swerve)) for swerve in (0, 4))
    assert 13 < straight[:, 0].max() < trap.BACK
    assert (trap.escapes(straight), trap.escapes(round_)) == (False, True)


def test_the_toeplitz_layer_and_the_picture(tmp_path, capsys):
    layer = trap.Toeplitz(3)
    layer.build((None, 2))
    layer.kernel.assign([0.1, 0.2, 0.3, 0.4])
    wanted = np.tanh([[0.2, 0.3, 0.4], [0.1, 0.2, 0.3]])
    np.testing.assert_allclose(layer(np.eye(2)), wanted, rtol=1e-5)
    trap.main(["--scores", "density", "--seeds", "1", "--steps", "1", "--out", f"{tmp_path}/t.png"])
    assert "Novelty, density: 0 of 1 escape" in capsys.readouterr().out
    assert Image.open(tmp_path / "t.png").size == (450, 360)


def test_feature_selection_prints_the_shares_of_its_two_networks(capsys):
    with mock.patch.object(keras_es, "ESModel", wraps=keras_es.ESModel) as make_model:
        feature_selection.main(["--steps", "1"])
    kernels = [np.abs(call.args[0].get_weights()[0]) for call in make_model.call_args_list]
    assert [np.count_nonzero(kernel) for kernel in kernels] == [88, 6]  # 7% of 44 x 2
    shares = [f"{kernel[:4].sum() / kernel.sum():.0%}" for kernel in kernels]
    printed = re.findall(r"(\w+): return [\d.]+, (\d+%)", capsys.readouterr().out)
    assert printed == [("dense", shares[0]), ("sparse", shares[1])]


def test_random_walk_learns_and_its_tiny_chain_has_the_printed_accuracy(tmp_path, capsys):
    data = arrays(cifar10)
    data["x_test"] = np.broadcast_to(
        data["x_test"][:, :1, :1], data["x_test"].shape
    )  # a colour each
    x, y = data["x_train"], data["y_train"] = data["x_test"], data["y_test"]
    options = ["--walkers", "12", "--epochs", "12", "--out", str(tmp_path)]
    random_walk.main([*options, "--data", npz(tmp_path, data)])
    printed, chain = capsys.readouterr().out, tmp_path / "best.chain"
    network = keras_es.load_chain(random_walk.make_network(x), chain)
    accuracy = np.mean(np.argmax(network(x), 1) == y)
    first, *_, last = map(float, re.findall(r" fitness: ([\d.]+)", printed.replace("e+00", "")))
    assert first + 0.05 < last == pytest.approx(accuracy)
    assert printed.splitlines()[-2:] == [
        f"{chain} holds 61770 weights in {chain.stat().st_size} bytes",
        f"test accuracy: {accuracy:.4f}",
    ]
    assert chain.stat().st_size < 2000
    assert (tmp_path / "lineage.png").exists()
