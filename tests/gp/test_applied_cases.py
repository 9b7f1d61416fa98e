"""Default fits of trials, bounds, ratings and further zeros, against R and closed forms."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, special, stats

import jaxkern as jk

pytestmark = [pytest.mark.release, pytest.mark.heavy]

NONE = jk.Columns(jk.Constant(1e-8), [0])  # no kernel to speak of


def fitted(gp, X, y, given=None, **options):
    result = jk.fit(gp, X, y, given=given, **options)
    assert result.converged
    return jk.condition(result.model, X, y, given=given)


def assert_within(found, expected, margins):
    assert_allclose((np.asarray(found) - expected) / margins, 0, atol=1)


def test_the_prevalence_of_loa_loa_has_the_slopes_of_a_sampler(dataset):
    table = dataset("loaloa").assign(elevation=lambda t: t.elevation / 1000)
    kernel = jk.Columns(jk.Geographic(jk.Matern12()), ["lon", "lat"])
    gp = jk.LatentGP(kernel, jk.Binomial(), jk.Trend(["elevation", "ndvi"]))
    trend = fitted(gp, table, table.infected, {"trials": table.examined}).trend
    errors = np.array([0.34, 2.0])
    assert_within(trend.mean[1:], [-0.70, 7.9], errors / 3)
    assert_within(trend.std[1:], errors, errors / 3)


def test_censored_survival_times_have_the_estimates_of_survreg(dataset):
    table = dataset("leukemia")
    mean = jk.Trend(["age", "sex", "wbc", "deprivation"])
    gp = jk.LatentGP(NONE, jk.Censored(jk.Normal()), mean)
    posterior = fitted(gp, table, np.log(table.days), {"censored": 1 - table.died}, frozen="kernel")
    assert_allclose(posterior.trend.mean[1::2], [-0.055643, -0.006678], rtol=0.01)
    assert_allclose(posterior.trend.std[1::2], [0.003485, 0.000842], rtol=0.01)
    assert_allclose(posterior.model.likelihood.likelihood.variance**0.5, 1.9648, rtol=0.01)


def test_ratings_of_wine_have_the_estimates_of_polr(dataset):
    table, errors = dataset("wine_ratings"), np.array([0.53, 0.48])
    rating = table.rating.astype(pd.CategoricalDtype(range(1, 6), ordered=True))
    gp = jk.LatentGP(NONE, jk.Ordinal(5), jk.Trend(["temp", "contact"]))
    posterior = fitted(gp, table, rating, frozen="kernel")
    assert_within(posterior.trend.mean[1:], [2.50, 1.53], errors / 3)
    assert_within(posterior.trend.std[1:], errors, errors / 3)
    assert posterior.model.likelihood.centre == 0


def test_zero_inflated_counts_with_a_trend_have_the_likeliest_coefficients():
    rng = np.random.default_rng(0)
    x, exposure = rng.uniform(-1, 1, 150), rng.uniform(0.5, 3, 150)
    y = rng.poisson(exposure * np.exp(1 + 0.8 * x)) * (rng.uniform(size=150) > 0.3)

    def loss(p):
        zero, rate = special.expit(p[2]), exposure * np.exp(p[0] + p[1] * x)
        return -np.log(zero * (y == 0) + (1 - zero) * stats.poisson.pmf(y, rate)).sum()

    best = optimize.minimize(loss, [1, 0.8, -1], method="Nelder-Mead").x
    gp = jk.LatentGP(NONE, jk.ZeroInflated(jk.Poisson()), jk.Trend([0]))
    posterior = fitted(gp, x, y, {"exposure": exposure}, frozen="kernel")
    assert_allclose(posterior.trend.mean, best[:2], atol=0.005)
    assert_allclose(posterior.model.likelihood.probability, special.expit(best[2]), atol=0.002)
