import keras
import numpy as np
import pytest
from scipy import stats

from keras_es.schedules import FlooredExponentialDecay
from keras_es.strategies import OpenES
from tests import reference
from tests.helpers import assert_close, compiled, fit_steps, regression_data

SHAPE = {
    "centered_rank": lambda s: (stats.rankdata(s) - 1) / (len(s) - 1) - 0.5,
    "z_score": stats.zscore,
    "centered_rank_z_score": lambda s: stats.zscore(stats.rankdata(s)),
    None: lambda s: s - s.mean(),
}


def numpy_step(strategy, sigma, step, weights, x, y):
    """The estimate and the candidates' losses."""
    signs = (1, -1) if strategy.mirrored else (1,)
    noises, losses, scores = [], [], []
    for number in range(strategy.population_size // len(signs)):
        drawn = reference.direction(
            1, step, number, weights, strategy.distribution, strategy.noise_rank
        )
        for sign in signs:
            noises.append([sign * e for e in drawn])
            candidate = [w + sigma * e for w, e in zip(weights, noises[-1], strict=True)]
            losses.append(reference.squared_errors(candidate, x, y).mean())
            mean_square = np.mean(np.concatenate([w.ravel() for w in candidate]) ** 2)
            scores.append(-losses[-1] - strategy.weight_penalty * mean_square)
    utilities = SHAPE[strategy.shaping](np.array(scores))
    sums = [np.tensordot(utilities, np.stack(parts), 1) for parts in zip(*noises, strict=True)]
    return [-total / (len(scores) * sigma) for total in sums], np.array(losses)


@pytest.mark.parametrize(
    "options",
    [
        pytest.param({}, id="defaults"),
        pytest.param(
            {"mirrored": False, "shaping": "z_score", "distribution": "gaussian", "chunk_size": 4},
            id="method A",
        ),
        pytest.param({"shaping": "centered_rank_z_score", "weight_penalty": 5.0}, id="method B"),
        pytest.param({"shaping": None, "noise_rank": 2, "weight_penalty": 5.0}, id="low rank"),
    ],
)
def test_steps_equal_a_numpy_loop(options):
    x, y = regression_data()
    sigma = FlooredExponentialDecay(0.1, 0.5, 0.01)
    strategy = OpenES(population_size=10, sigma=sigma, **options)
    xla = {} if strategy.weight_penalty else {"jit_compile": "auto"}
    model = compiled(strategy=strategy, optimizer=keras.optimizers.SGD(0.1), **xla)
    for step, sigma in enumerate([0.1, 0.05]):
        before = model.network.get_weights()
        estimate, losses = numpy_step(strategy, sigma, step, before, x, y)
        logs = model.train_on_batch(x, y, return_dict=True)
        after = model.network.get_weights()
        assert_close([(b - a) / 0.1 for b, a in zip(before, after, strict=True)], estimate)
        wanted = {
            "loss": reference.squared_errors(before, x, y).mean(),
            "sigma": sigma,
            "evaluations": (step + 1) * 10 * len(x),
            "population_mean": losses.mean(),
            "population_best": losses.min(),
            "population_std": losses.std(),
        }
        assert logs == pytest.approx(wanted, rel=1e-4)


def test_a_weight_penalty_shrinks_the_weights():
    model = compiled(
        strategy=OpenES(weight_penalty=1.0),
        optimizer=keras.optimizers.Adam(0.02),
        loss=lambda y, prediction: 0 * prediction[:, 0],
    )
    before = np.linalg.norm(model.network.get_weights()[0])
    fit_steps(model, 40, *regression_data())
    assert np.linalg.norm(model.network.get_weights()[0]) < before / 3


def test_an_odd_population_is_whole_when_not_mirrored():
    model = compiled(strategy=OpenES(population_size=7, mirrored=False), run_eagerly=True)
    assert model.train_on_batch(*regression_data(), return_dict=True)["evaluations"] == 7 * 16


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"population_size": 63}, "even `population_size`. Use 64, or pass `mirrored=False`"),
        ({"shaping": "ranks"}, "Unknown `shaping`.*'centered_rank'.*'ranks'"),
        ({"weight_penalty": -1}, "weight_penalty"),
        ({"mirrored": "no"}, "mirrored"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        OpenES(**options)
