"""Fits that find the best optimum only from a start that the data suggest."""

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import jaxkern as jk
from jaxkern.kernels.periodogram import lowest_alias, periodogram

DAYS = np.arange(120.0)
UNEVEN = np.sort(np.random.default_rng(3).uniform(0, 120, 120))


def noise(seed, n=120):
    return np.random.default_rng(seed).normal(size=n)


@pytest.mark.parametrize("t", [DAYS, UNEVEN], ids=["even", "uneven"])
@pytest.mark.parametrize("given", [6.5, 1.0, 40.0])
@pytest.mark.parametrize("mean", [jk.ConstantMean(), jk.ZeroMean()], ids=["constant", "zero"])
@pytest.mark.filterwarnings("ignore::jaxkern.ConvergenceWarning")
@pytest.mark.slow
def test_a_period_is_found_from_near_or_far(t, given, mean):
    y = np.sin(2 * np.pi * t / 7) + 0.2 * noise(1)
    assert_allclose(
        jk.fit(jk.GP(jk.Periodic(period=given), mean), t, y).model.kernel.period, 7, 2e-3
    )


@pytest.mark.slow
def test_a_period_is_found_under_jit_inside_a_composite():
    X, y = np.c_[noise(0), DAYS], np.sin(2 * np.pi * DAYS / 7) + 0.2 * noise(1)
    gp = jk.GP(2 * jk.Columns(jk.Periodic(period=0.87), [1]))
    assert_allclose(jax.jit(jk.fit)(gp, X, y).model.kernel.kernel.kernel.period, 7, 2e-3)


def test_a_spectral_mixture_ends_below_the_nyquist_frequency():
    y = np.sin(2 * np.pi * DAYS / 12) + 0.1 * noise(1)
    model = jk.fit(jk.GP(jk.SpectralMixture(np.ones(1)), jk.ConstantMean()), DAYS, y).model
    assert_allclose(model.kernel.frequency, 1 / 12, 2e-3)


@given(st.floats(0.01, 0.49), st.integers(1, 9), st.sampled_from([-1, 1]), st.floats(1e-3, 1e3))
def test_an_alias_folds_on_a_grid_with_gaps_and_nowhere_else(low, turns, sign, step):
    high, grid = np.array((turns + sign * low) / step), step * (2000 + np.delete(DAYS, [3, 4, 50]))
    assert_allclose(lowest_alias(high, grid), low / step, 1e-6)
    assert lowest_alias(high, step * UNEVEN) == high


@given(st.floats(0.03, 0.4), st.integers(0, 99))
def test_the_periodogram_peaks_at_a_cycle_beside_a_trend(frequency, seed):
    y = np.cos(2 * np.pi * frequency * UNEVEN) + UNEVEN**2 / 9 + 0.3 * noise(seed)
    assert_allclose(periodogram(UNEVEN, y[:, None]).peak(0, np.inf, 0), frequency, atol=0.25 / 120)


@pytest.mark.parametrize(
    "kernel", [jk.Polynomial(2), 2 * jk.Polynomial(2)], ids=["plain", "scaled"]
)
@pytest.mark.filterwarnings("ignore::jaxkern.ConvergenceWarning")
def test_a_polynomial_in_years_reaches_the_best_optimum(kernel):
    x = np.arange(1965.0, 2025)
    y = 0.01 * (x - 1995) ** 2 + 0.1 * noise(0, 60)
    model = jk.fit(jk.GP(kernel, jk.ConstantMean()), x, y).model
    expected = np.polyval(np.polyfit(x - 1995, y, 2), 35)
    assert_allclose(jk.predict(jk.condition(model, x, y), [2030]).mean, expected, atol=0.02)


def test_a_line_in_years_reaches_the_best_optimum():
    x = np.arange(1965.0, 2025)
    y = 0.1 * (x - 1995) + 0.1 * noise(0, 60)
    model = jk.fit(jk.GP(jk.Linear(), jk.ConstantMean()), x, y).model
    expected = np.polyval(np.polyfit(x, y, 1), 2030)
    assert_allclose(jk.predict(jk.condition(model, x, y), [2030]).mean, expected, atol=0.02)


def test_no_alias_is_taken_inside_a_kernel_that_may_move_the_times():
    class Slowed(jk.Kernel):
        inner: jk.Kernel

        def __call__(self, x, z):
            return self.inner(x / 10, z / 10)

    y = np.sin(2 * np.pi * DAYS / 7) + 0.2 * noise(1)
    result = jk.fit(jk.GP(Slowed(jk.Periodic(period=0.7))), DAYS, y)
    assert_allclose(jk.log_marginal_likelihood(result.model, DAYS, y), -result.losses[-1])
