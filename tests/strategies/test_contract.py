"""What must hold for every strategy.

The peers of `OpenES` run their candidates as it does, and test_estimates.py checks the rest.
"""

import dataclasses

import keras
import numpy as np
import pytest
from keras import ops

from keras_es import Swarm
from keras_es.schedules import StepDecay
from keras_es.strategies import (
    ARS,
    CMAES,
    PGPE,
    Layerwise,
    LocalHeads,
    NoisyBackprop,
    OpenES,
    PerExampleES,
    RandomWalk,
    SepCMA,
)
from tests import reference
from tests.helpers import (
    ESTIMATING,
    Descent,
    Noting,
    assert_agrees_with_autodiff,
    assert_close,
    assert_identical,
    class_data,
    compiled,
    every_evaluator,
    every_strategy,
    extras_of,
    fit_steps,
    numbers,
    regression_data,
    sized,
    small_network,
    unshaped,
    whole_model,
)

# One for each way of running a step, and one that remembers something for each weight.
every_kind = pytest.mark.parametrize(
    "make_strategy", [OpenES, PerExampleES, Layerwise, LocalHeads, PGPE]
)


def eager(make_strategy, network=None, **options):
    """A few candidates, run without the cost of a trace."""
    return compiled(network, sized(make_strategy, population_size=4), run_eagerly=True, **options)


@pytest.mark.parametrize(
    ("make_strategy", "head", "options"),
    [
        (OpenES, "softmax", {}),
        (OpenES, None, {"noise_rank": 1}),
        (PerExampleES, None, {}),
        (PerExampleES, "softmax", {"noise_rank": 1}),
        (Layerwise, "softmax", {}),
    ],
)
@pytest.mark.slow
def test_the_mean_estimate_is_the_gradient(make_strategy, head, options):
    model = compiled(
        small_network(head=head),
        unshaped(make_strategy, population_size=1024, sigma=0.01, **options),
        loss=keras.losses.SparseCategoricalCrossentropy(from_logits=head is None),
    )
    assert_agrees_with_autodiff(model, *class_data())


@pytest.mark.parametrize("make_strategy", [PerExampleES, Layerwise])
def test_a_decorrelated_step_equals_a_solve_in_numpy(make_strategy):
    model, (x, y) = eager(make_strategy, optimizer=Descent(1.0)), regression_data()
    before = model.network.get_weights()
    estimate = numbers(model.estimate_gradient(x, y, step=0))
    model.train_on_batch(x, y)
    wanted = reference.decorrelated(x, *estimate[:2])
    wanted += reference.decorrelated(np.tanh(x @ before[0] + before[1]), *estimate[2:])
    moves = [b - a for b, a in zip(before, model.network.get_weights(), strict=True)]
    assert_close(moves, wanted, 0.01)


@whole_model
@pytest.mark.slow
def test_the_chunk_size_changes_the_estimate_by_rounding_only(make_strategy):
    network, data = small_network(), regression_data()
    one_by_one = compiled(network, make_strategy(population_size=14), run_eagerly=True)
    padded = compiled(network, make_strategy(population_size=14, chunk_size=6))
    assert_close(*(numbers(m.estimate_gradient(*data, step=3)) for m in (padded, one_by_one)))


@every_kind
@pytest.mark.slow
def test_one_seed_gives_the_same_weights_and_another_gives_others(make_strategy):
    def train(seed):
        keras.utils.set_random_seed(0)
        model = eager(make_strategy, seed=seed, optimizer="sgd")
        for _ in range(2):  # new heads teach the first layer nothing
            model.train_on_batch(*regression_data())
        return model.network.get_weights()

    first = train(5)
    assert_identical(first, train(5))
    # With so few logits, the probes of a head find the same slopes whatever their signs.
    assert make_strategy is LocalHeads or (first[0] != train(6)[0]).any()


def accuracy_after_fit(strategy, swarm=None):
    """In the last epoch of a traced `fit`, on three classes."""
    x, y = class_data(256)
    optimizer = keras.optimizers.Adam(0.01)
    batch_size = 32
    copies = 10
    if isinstance(strategy, SepCMA | CMAES):  # they size their steps, and need a steady score
        optimizer = keras.optimizers.SGD(1.0)
        batch_size = len(x)
        copies = 30
    model = compiled(
        small_network(head="softmax"),
        strategy,
        swarm=swarm,
        optimizer=optimizer,
        loss="sparse_categorical_crossentropy",
        metrics=["accuracy"],
    )
    data = np.tile(x, (copies, 1)), np.tile(y, copies)
    history = model.fit(*data, batch_size, epochs=8, verbose=0, shuffle=batch_size < len(x)).history
    return history["accuracy"][-1]


@pytest.mark.parametrize("make_strategy", [*ESTIMATING, RandomWalk, NoisyBackprop])
def test_every_strategy_converges(make_strategy):
    """This is not marked `slow`, so that `make test` trains with each of them."""
    if make_strategy is RandomWalk:
        accuracy = accuracy_after_fit(RandomWalk(sigma=0.05), Swarm(walkers=8))
    elif make_strategy is NoisyBackprop:
        accuracy = accuracy_after_fit(NoisyBackprop())
    else:
        accuracy = accuracy_after_fit(sized(make_strategy, population_size=16))
    assert accuracy > 0.93


@pytest.mark.slow
@pytest.mark.parametrize("make_strategy", [kind for kind in ESTIMATING if kind is not LocalHeads])
def test_a_large_population_converges(make_strategy):
    """`LocalHeads` has no population."""
    assert accuracy_after_fit(sized(make_strategy, population_size=512)) > 0.93


@every_kind
def test_a_constant_score_gives_a_zero_estimate(make_strategy):
    model = eager(make_strategy, loss=lambda y, p: 0 * p[:, 0] + 0.3, optimizer=Noting())
    model.train_on_batch(*regression_data())
    assert not any(part.any() for part in numbers(model.optimizer.latest))


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
@every_evaluator
def test_a_candidate_that_is_not_finite_counts_as_the_worst(make_strategy, bad):
    # The loss falls toward a cliff at 0, so only the cliff can push the weight down.
    network = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, use_bias=False)])
    network.set_weights([np.zeros((1, 1))])
    strategy = sized(make_strategy, population_size=4, sigma=0.1)
    options = {"loss": lambda y, p: ops.where(p > 0, bad, -p)[:, 0], "optimizer": "sgd"}
    model = compiled(network, strategy, **options, run_eagerly=True)
    model.train_on_batch(np.ones((4, 1)), np.ones((4, 1)))
    assert -np.inf < network.get_weights()[0].item() < 0


@every_kind
@pytest.mark.slow
def test_a_batch_with_nothing_finite_changes_nothing_and_is_reported(make_strategy):
    network = keras.Sequential([small_network(), keras.layers.BatchNormalization()])
    optimizer = keras.optimizers.AdamW(use_ema=True)
    model = compiled(network, make_strategy(), optimizer=optimizer)
    x, y = regression_data()
    model.train_on_batch(x, y)
    kept = [*network.variables, *optimizer.variables, *extras_of(model).variables.values()]
    before = numbers(kept)
    with pytest.warns(RuntimeWarning, match="Skipped 1 step.*inputs.*hold NaN"):
        model.train_on_batch(x * np.nan, y)
    assert_identical(before, numbers(kept))
    model.train_on_batch(x, y)
    assert optimizer.iterations.numpy() == 2


@every_kind
def test_an_update_that_overflows_is_skipped(make_strategy):
    model = eager(make_strategy, optimizer=keras.optimizers.SGD(np.inf))
    x, y = regression_data()
    before = model.network.get_weights()
    with pytest.warns(RuntimeWarning, match="Skipped 2 step.*learning rate"):
        model.fit(x, y, batch_size=8, verbose=0)
    assert_identical(before, model.network.get_weights())


@every_kind
@pytest.mark.slow
def test_frozen_layers_stay_bit_identical_across_compiles(make_strategy):
    body, data = [keras.layers.Dense(units, "tanh") for units in (5, 4)], regression_data()
    network = keras.Sequential([keras.Input((4,)), *body, keras.layers.Dense(3)])
    model = eager(make_strategy, network)
    for frozen, thawed in (body, body[::-1]):
        frozen.trainable, thawed.trainable = False, True
        model.compile(keras.optimizers.AdamW(weight_decay=0.1), "mse", run_eagerly=True)
        still, moving = frozen.get_weights(), thawed.get_weights()
        fit_steps(model, 2, *data)
        assert_identical(still, frozen.get_weights())
        assert (moving[0] != thawed.get_weights()[0]).any()


@every_strategy
def test_the_config_restores_the_strategy(make_strategy):
    strategy = sized(make_strategy, population_size=np.int64(6), sigma=StepDecay(0.2, 0.5))
    again = keras.saving.deserialize_keras_object(keras.saving.serialize_keras_object(strategy))
    assert again._sigma.get_config() == strategy._sigma.get_config()
    assert dataclasses.replace(again, **{again._sigma_name: strategy._sigma}) == strategy


@every_strategy
def test_arguments_cannot_change_under_a_compiled_step(make_strategy):
    with pytest.raises(AttributeError):
        make_strategy().sigma = 0.5


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("population_size", 0),
        ("population_size", 8.5),
        ("sigma", 0),
        ("sigma", -0.1),
        ("sigma", float("nan")),
        ("sigma", "0.1"),
        ("sigma", keras.optimizers.schedules.ExponentialDecay(0.0, 10, 0.5)),
        ("noise_rank", 0),
        ("chunk_size", 0),
        ("distribution", "uniform"),
        ("probes", 0),
        ("top_pairs", 65),
        ("shaping", "ranks"),
        ("sigma_learning_rate", -1),
    ],
)
@every_strategy
def test_a_bad_argument_is_named(make_strategy, name, value):
    name = make_strategy()._sigma_name if name == "sigma" else name
    known = name in (field.name for field in dataclasses.fields(make_strategy))
    error = (ValueError, f"`{name}`.*Received: {name}=") if known else (TypeError, name)
    with pytest.raises(error[0], match=error[1]):
        make_strategy(**{name: value})


@pytest.mark.parametrize("make_strategy", [OpenES, PerExampleES, PGPE, ARS])
def test_an_odd_population_is_refused_where_it_is_mirrored(make_strategy):
    with pytest.raises(ValueError, match=r"even `population_size`\. Use 8"):
        make_strategy(population_size=7)
