import numpy as np
import pytest
from keras import ops
from scipy import stats

from keras_es.core import Key
from keras_es.sampling import noise
from tests import reference
from tests.helpers import ROOT, compiled, numbers, run_python

every_distribution = pytest.mark.parametrize("distribution", noise.DISTRIBUTIONS)


def key(high=1, low=2):
    return Key(*(ops.convert_to_tensor(np.uint32(word)) for word in (high, low)))


def streams(parent, count, shapes, distribution):
    return numbers(noise.draw(noise.fold_in(parent, ops.arange(count)), shapes, distribution))


@every_distribution
@pytest.mark.parametrize("jit_compile", [False, True])
def test_compiled_noise_equals_python_integers(distribution, jit_compile):
    shapes = [(3, 20), (), (70,)]
    draw = compiled(jit_compile=jit_compile)._compile_function(
        lambda k: noise.draw(noise.fold_in(k, ops.arange(2)), shapes, distribution)
    )
    drawn = numbers(draw(key(0xDEADBEEF, 0xFFFFFFFF)))
    for row in range(2):
        wanted = reference.draw(
            reference.fold_in((0xDEADBEEF, 0xFFFFFFFF), row), shapes, distribution
        )
        for got, want in zip(drawn, wanted, strict=True):
            np.testing.assert_allclose(got[row], want, atol=2e-5 * (distribution == "gaussian"))


def test_signs_are_fair_in_every_bit_of_a_word():
    (signs,) = streams(key(), 8, [(4096, 32)], "rademacher")
    assert set(np.unique(signs)) == {-1, 1}
    z = signs.mean((0, 1)) * np.sqrt(8 * 4096)
    assert stats.chi2.sf(np.sum(z**2), 32) > 1e-3


def test_gaussian_noise_is_normal():
    values = streams(key(), 4, [(100_000,)], "gaussian")[0].ravel()
    assert stats.kstest(values, "norm").pvalue > 1e-3
    assert stats.kurtosis(values) == pytest.approx(0, abs=0.03)
    assert 4 < np.abs(values).max() < 5.5


@every_distribution
def test_streams_are_independent_across_seeds_steps_candidates_and_variables(distribution):
    size = 8192
    parents = [
        noise.fold_in(key(*seed), step) for seed in ((0, 0), (0, 1), (1, 0)) for step in range(4)
    ]
    rows = np.concatenate(
        [part for parent in parents for part in streams(parent, 4, [(size,)] * 2, distribution)]
    )
    z = np.corrcoef(rows)[np.triu_indices(len(rows), 1)] * np.sqrt(size)
    assert np.abs(z).max() < 4.8
    assert z.std() == pytest.approx(1, abs=0.05)


@every_distribution
def test_no_stream_is_a_shift_of_itself_or_of_another(distribution):
    size = 2**15
    spectra = np.fft.rfft(streams(key(), 6, [(size,)], distribution)[0])
    z = np.fft.irfft(spectra[:, None] * spectra.conj()) / np.sqrt(size)
    z[np.arange(6), np.arange(6), 0] = 0
    assert np.abs(z).max() < 6


def test_keys_do_not_collide_in_a_long_run():
    steps = noise.fold_in(key(), ops.arange(20_000)[:, None])
    high, low = numbers(noise.fold_in(steps, ops.arange(64)[None]))
    assert len(np.unique(high.astype("uint64") << np.uint64(32) | low)) == 20_000 * 64


@pytest.mark.slow
def test_gaussian_noise_does_not_stall_xlas_optimiser():
    """The other tests run without it. This step compiles in seconds, or else not in minutes."""
    program = (
        "import faulthandler; from tests.scaling.runs import model_for, outcome;"
        "faulthandler.dump_traceback_later(120, exit=True);"
        "print(outcome(model_for('pgpe', jit_compile=True))[-1][0])"
    )
    assert float(run_python("-c", program, cwd=ROOT, XLA_FLAGS="")) > 0
