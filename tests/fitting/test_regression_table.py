"""`summary` as a regression table."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import stats

import jaxkern as jk
from tests.conformance.checks import reloaded
from tests.problems import sine

NOTHING = jk.Constant(1e-12)


def table_of(gp, X, y, **options):
    found = jk.summary(jk.fit(gp, X, y, **options).model, X, y, **options)
    return found, pd.DataFrame(found.to_dict()).set_index("parameter")


def test_with_no_kernel_to_speak_of_it_is_weighted_least_squares():
    random = np.random.default_rng(0)
    X = pd.DataFrame({"dose": random.normal(size=30), "arm": ["a", "b"] * 15})
    y, times = X.dose + random.normal(size=30), random.integers(1, 3, 30)
    gp, options = jk.GP(NOTHING, jk.Trend(["dose", "arm"])), {"given": {"weight": times}}
    table = table_of(gp, X, y, frozen="kernel", **options)[1]
    H = np.c_[np.ones(30), X.dose, X.arm == "b"]
    ols = sm.OLS(np.repeat(y.to_numpy(), times), np.repeat(H, times, axis=0)).fit(use_t=False)
    assert list(table.index[:3]) == ["trend[0] (intercept)", "trend[1] (dose)", "trend[2] (arm: b)"]
    assert_allclose(table[:3], np.c_[ols.params, ols.bse, ols.conf_int()], rtol=1e-4)
    # The logarithm of a variance on ν degrees of freedom has the standard error √(2/ν).
    ends = ols.scale * np.exp(stats.norm.interval(0.95, scale=(2 / ols.df_resid) ** 0.5))
    assert_allclose(table.loc["noise_variance"].iloc[2:], ends, rtol=1e-3)


@pytest.mark.slow
def test_the_variances_of_a_product_share_the_row_that_one_of_them_would_have(tmp_path):
    gp, lengths = (
        jk.GP(jk.RBF(0.5) * jk.RBF(0.5)),
        [f"kernel.kernels[{i}].lengthscale" for i in (0, 1)],
    )
    found, table = table_of(gp, *sine(), frozen=lengths)
    alone = table_of(jk.GP(jk.RBF(0.5 / 2**0.5)), *sine(), frozen="kernel.lengthscale")[1]
    name = "kernel: kernels[0].variance × kernels[1].variance"
    assert list(table.index) == [*lengths, name, "noise_variance"]
    assert_allclose(table.loc[name], alone.loc["kernel.variance"], rtol=0.01)
    assert str(reloaded(found, tmp_path, None)) == str(found)


@pytest.mark.release
def test_the_errors_of_a_trend_allow_for_the_cuts(dataset):
    data = dataset("wine_ratings")
    gp = jk.LatentGP(jk.Constant(1e-8), jk.Ordinal(5), jk.Trend(["temp", "contact"]))
    table = table_of(gp, data, data.rating - 1, frozen="kernel")[1]
    assert_allclose(table["standard error"][1:3], [0.53, 0.48], atol=0.01)  # those of MASS::polr
