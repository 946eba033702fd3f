"""A user's own strategy: the manual's example, and the mistakes that are refused."""

import re
from typing import NamedTuple

import keras
import numpy as np
import pytest
from keras import ops

from keras_es.fitness import BlackBox
from keras_es.strategies import Sampling, Strategy
from tests.helpers import (
    ROOT,
    assert_close,
    assert_identical,
    compiled,
    extras_of,
    flat,
    numbers,
    regression_data,
    summary_of,
)
from tests.strategies.fakes import estimate


def test_the_manuals_example_is_short_and_trains_resumes_and_runs_in_a_swarm(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = (ROOT / "docs/own_strategy.md").read_text(encoding="utf-8")
    definition, training, loading, swarming = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    assert len(definition.splitlines()) < 40
    names = {"__name__": __name__}
    exec(definition + training + loading, names)
    model, resumed, x, y = (names[name] for name in ("model", "resumed", "x", "y"))
    np.testing.assert_allclose(model.network.get_weights()[0].ravel(), [1, -2, 0.5], atol=0.05)

    logs = [one.train_on_batch(x[:32], y[:32], return_dict=True) for one in (model, resumed)]
    assert_identical(model.get_weights(), resumed.get_weights())
    assert logs[0]["sigma"] == logs[1]["sigma"] < 0.1  # the variances have been learnt

    exec(swarming, names)
    assert names["history"].history["loss"][0] < 0.01
    variances = extras_of(resumed).array("swarm.walkers.extras.strategy.0")
    assert variances.shape == (3, 3, 1)


class Told(Strategy):
    """A plain subclass, which returns what `tell` makes of the usual result."""

    def __init__(self, first=lambda w: {"count": 0}, sampling=None, change=None, **options):
        super().__init__(population_size=4, **options)
        self.first, self.sampling, self.change = first, sampling, change

    def init(self, weights):
        return self.first(weights)

    def ask(self, state):
        return self.sampling() if self.sampling else Sampling()

    def tell(self, state, population):
        gradients = population.combine_noise(population.shaped())
        return (
            self.change(self, gradients, state, population) if self.change else (gradients, state)
        )


MISTAKES = {
    r"Told\.init.*cannot be saved.*state\['rng'\]": {
        "first": lambda w: {"rng": np.random.default_rng()}
    },
    r"Told\.init.*cannot be saved.*state\[1\]='a'": {"first": lambda w: [0.0, "a"]},
    r"Told\.init.*cannot be saved.*'a\.b'": {"first": lambda w: {"a.b": 0.0}},
    r"Told\.ask.*must return a `strategies\.Sampling`": {"sampling": lambda: [1.0]},
    r"Told\.ask.*`scales`.*Received: \[\(2,\)": {
        "sampling": lambda: Sampling(scales=[np.ones(2)] * 4)
    },
    r"Told\.ask.*`transform`.*\(43, 43\)\. Received: \(2, 2\)": {
        "sampling": lambda: Sampling(transform=np.eye(2))
    },
    r"(?s)`transform` is not `mirrored`.*Told\.ask": {
        "sampling": lambda: Sampling(transform=np.eye(43), mirrored=True)
    },
    r"Told\.tell.*must return a pair": {"change": lambda _, g, s, p: g},
    r"Told\.tell.*the gradients.*Received: \[\(20,\)": {
        "change": lambda _, g, s, p: (list(map(ops.ravel, g)), s)
    },
    r"Told\.tell.*the gradients": {"change": lambda _, g, s, p: (g[1:], s)},
    r"Told\.tell.*\(4,\) for `state\.count`, in place of \(\)": {
        "change": lambda _, g, s, p: (g, {"count": p.scores})
    },
    r"Told\.tell.*nothing for `state\.count`": {"change": lambda _, g, s, p: (g, {})},
    r"Told\.tell.*own attributes": {
        "change": lambda me, g, s, p: vars(me).update(best=object()) or (g, s)
    },
    r"(?s)each of the 4 candidates.*Told\.tell": {
        "change": lambda _, g, s, p: p.combine_noise(p.scores[:2])
    },
    r"`Told` could not be saved with its argument `change`": {"change": re.compile("")},
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_refused_by_name_before_any_episode(message):
    played = []
    box = BlackBox(lambda policy, seed: played.append(seed) or 0.0)
    model = compiled(strategy=Told(**MISTAKES[message]), loss=None, fitness=box)
    with pytest.raises((TypeError, ValueError), match=message):
        model.fit(verbose=0)
    assert not played


def test_on_data_a_mistake_is_refused_before_the_weights_move():
    model = compiled(strategy=Told(change=lambda _, g, s, p: (g[::-1], s)))
    before = model.network.get_weights()
    with pytest.raises(ValueError, match=r"Told\.tell.*the gradients"):
        model.fit(*regression_data(), verbose=0)
    assert_identical(before, model.network.get_weights())


def test_an_argument_that_is_not_kept_is_refused():
    class Forgetful(Told):
        def __init__(self, rate):
            super().__init__()

    with pytest.raises(ValueError, match=r"`Forgetful`.*Store it as `self\.rate`"):
        compiled(strategy=Forgetful(0.1)).train_on_batch(*regression_data())


class Count(NamedTuple):
    steps: int
    best: float


class Counting(Strategy):
    def __init__(self, start=0, **options):
        super().__init__(**options)
        self.start = start

    def init(self, weights):
        return Count(self.start, -np.inf)

    def ask(self, state):
        return Sampling(mirrored=True, scales=[2.0, 0.0])

    def tell(self, state, population):
        gradients = population.combine_noise(-population.shaped())
        return gradients, Count(
            state.steps + 1, ops.maximum(state.best, ops.max(population.scores))
        )


def test_a_plain_subclass_with_numbers_for_its_state_resumes(tmp_path):
    network = keras.Sequential([keras.Input((4,)), keras.layers.Dense(3)])
    model = compiled(network, Counting(5, population_size=4), run_eagerly=True)
    model.train_on_batch(*regression_data())
    model.save(tmp_path / "run.keras")
    loaded = keras.saving.load_model(tmp_path / "run.keras", {"Counting": Counting})
    for one in (model, loaded):
        one.train_on_batch(*regression_data())
    assert_identical(model.get_weights(), loaded.get_weights())
    assert extras_of(loaded).array("strategy.steps") == 7
    assert "Sigma is adapted" in summary_of(loaded)
    assert not network.get_weights()[1].any()  # its scale is zero


def test_only_a_strategy_with_a_rule_can_leave_the_population_size_open():
    class Sized(Counting):
        def choose_population_size(self, weight_count):
            return weight_count + 1

    assert estimate(Sized(population_size=None), lambda rows: rows[:, 0], 0, 4).scores.shape == (
        10,
    )
    with pytest.raises(ValueError, match="Received: population_size=None"):
        Counting(population_size=None)


def test_a_transform_gives_the_noise_its_covariance(monkeypatch):
    monkeypatch.setattr(Told, "get_config", lambda _: {})  # its arguments cannot be saved
    seen, transform = [], np.tril(np.ones((9, 9)))
    strategy = Told(sampling=lambda: Sampling(transform=transform), sigma=1.0)
    strategy = strategy._with_choices(population_size=20_000)
    estimate(strategy, lambda rows: seen.append(rows) or rows[:, 0])
    assert_close([np.cov(seen[0].T)], [transform @ transform.T], 0.04)


@pytest.mark.parametrize(
    "sampling",
    [
        Sampling(mirrored=True, scales=[np.full((2, 3), 2.0), 0.5]),
        Sampling(transform=np.tril(np.ones((9, 9)))),
    ],
)
def test_the_population_is_the_candidates_that_were_scored(monkeypatch, sampling):
    monkeypatch.setattr(Told, "get_config", lambda _: {})  # its arguments cannot be saved
    seen, told = [], []

    def score(rows):
        seen.append(rows)
        return [1.0, np.nan, 3.0, 1.0]

    def note(_, gradients, state, population):
        told.append(population)
        return gradients, state

    estimate(Told(sampling=lambda: sampling, change=note, sigma=0.1), score, chunk_size=2)
    (population,), noise, coefficients = told, seen[0] / 0.1, np.array([1.0, -2.0, 0.5, 4.0])
    assert_close(numbers([population.noise()]), [noise])
    for power in (1, 2):
        combined = flat(numbers(population.combine_noise(coefficients, squared=power == 2)))
        assert_close([combined], [coefficients @ noise**power])
    assert numbers([population.by_rank([8, 4, 2, 1])])[0].tolist() == [3, 1, 8, 3]
