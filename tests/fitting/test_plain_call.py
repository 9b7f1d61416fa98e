"""The default fit finds the answer in any units, and what is left out comes from the data."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import jaxkern as jk


def noise(n, seed=0):
    return np.random.default_rng(seed).normal(size=n)


def fit(kernel, X, y, **options):
    return jk.fit(jk.GP(kernel, jk.ConstantMean()), X, y, **options)


def predicted(result, X, y, new):
    return jk.predict(jk.condition(result.model, X, y), new).mean


def best_line(x, y):
    """The best likelihood of a random slope and a fixed intercept, over their variances' ratio."""
    n, spread, slope = len(x), np.var(x) * len(x), np.polyfit(x - x.mean(), y, 1)[0]
    rest = np.sum((y - y.mean() - slope * (x - x.mean())) ** 2)

    def loss(log_ratio):
        squares = rest + slope**2 * spread / (1 + np.exp(log_ratio) * spread)
        return (
            n * np.log(2 * np.pi * np.e * squares / n) + np.log1p(np.exp(log_ratio) * x @ x)
        ) / 2

    return -min(map(loss, np.linspace(-40, 20, 6000)))


@pytest.mark.parametrize(
    "origin",
    [
        "2024-01-01",
        1990,
        # So far out, the likelihood has three digits left, and the fit says that it cannot be sure.
        pytest.param(1.7e5, marks=pytest.mark.filterwarnings("ignore::jaxkern.ConvergenceWarning")),
    ],
)
def test_a_line_far_from_the_origin_is_found(origin):
    t, is_date = np.arange(61.0), isinstance(origin, str)
    t[-1] = 120
    X = pd.Timestamp(origin) + pd.to_timedelta(t, "D") if is_date else origin + t
    y = 2 * t[:-1] + noise(60)
    result = fit(jk.Linear(), X[:-1], y)
    assert -result.losses[-1] > best_line(t[:-1] + (19723 if is_date else origin), y) - 0.01
    assert_allclose(predicted(result, X[:-1], y, X[-1:]), 240, atol=2)


def unlike_columns():
    X = np.random.default_rng(0).uniform([2e4, 0], [2e5, 1], (200, 2))
    return X, np.sin(6 * X[:, 1]) + X[:, 0] / 2e5


def test_a_lengthscale_that_is_left_out_is_learnt_for_each_column():
    X, f = unlike_columns()
    y = f[:100] + 0.05 * noise(100)
    assert np.std(predicted(fit(jk.RBF(), X[:100], y), X[:100], y, X[100:]) - f[100:]) < 0.025


def test_only_a_trained_lengthscale_on_plain_columns_is_widened(tmp_path):
    X, y = np.random.default_rng(0).uniform(size=(9, 3)), noise(9)
    kernel = (
        2 * jk.Columns(jk.RBF(), [0, 2]) + jk.RBF(1.0) + jk.Warped(jk.RBF(), jnp.sin) + jk.RBF()
    )
    jk.save(tmp_path / "kernel.jk", kernel)

    def shapes(kernel):
        options = {"frozen": "kernel.kernels[3]", "optimizer": optax.sgd(0.0), "steps": 1}
        found = jax.eval_shape(lambda kernel: fit(kernel, X, y, **options).model.kernel, kernel)
        return [leaf.shape for leaf in jax.tree.leaves(found) if leaf.ndim]

    assert shapes(kernel) == shapes(jk.load(tmp_path / "kernel.jk", like=kernel)) == [(2,)]
    assert jax.tree.structure(jk.RBF()) == jax.tree.structure(jk.RBF(2.0, 3.0))


@pytest.mark.slow
def test_batches_start_from_the_datas_scales():
    x = np.random.default_rng(0).uniform(0, 1e6, 4000)
    y, grid = 2 + np.sin(x / 1e5) + 0.2 * noise(4000, 1), np.linspace(0, 1e6, 50)
    options = {"optimizer": optax.adam(0.03), "batch_size": 256, "key": jax.random.key(0)}

    def gp(kernel):
        return jk.GP(kernel, jk.ConstantMean(), inference=jk.Sparse(np.linspace(0, 1e6, 20)))

    result = jk.fit(gp(jk.RBF()), x, y, **options)
    assert np.std(predicted(result, x, y, grid) - 2 - np.sin(grid / 1e5)) < 0.02
    with pytest.warns(jk.ConvergenceWarning, match="far from the data's scale"):
        stuck = jk.fit(gp(jk.RBF(1.0)), x, y, **options)
    assert stuck.model.kernel.lengthscale < 10


def test_an_optimizer_starts_from_what_is_given_and_from_the_data_for_the_rest():
    x = np.linspace(0, 1e6, 40)
    y, still = 50 + 9 * np.sin(x / 1e5) + noise(40), {"optimizer": optax.sgd(0.0), "steps": 1}
    with pytest.warns(jk.ConvergenceWarning):
        model = fit(jk.RBF(variance=1.0), x, y, **still).model
    found = model.kernel.lengthscale, model.kernel.variance, model.mean.value, model.noise_variance
    assert_allclose(found, [x.std() / 4, 1, y.mean(), y.var() / 10])


def test_an_optimizer_on_a_plateau_has_not_converged():
    x = np.linspace(0, 1e6, 40)
    with pytest.warns(jk.ConvergenceWarning):
        result = fit(
            jk.RBF(1.0), x, np.sin(x / 1e5) + 0.1 * noise(40), optimizer=optax.adam(0.1), steps=300
        )
    assert not result.converged


@pytest.mark.parametrize(
    "x",
    [np.r_[np.linspace(0, 10, 99), 1e6], np.add.outer([0, 1e5], np.linspace(0, 10, 50)).ravel()],
    ids=["outlier", "clusters"],
)
def test_detail_far_below_the_inputs_spread_is_found(x):
    y = np.sin(x) + 0.1 * noise(100)
    result = fit(jk.RBF(), x, y)
    assert result.converged and np.std(predicted(result, x, y, x) - np.sin(x)) < 0.06
    assert 1 < result.model.kernel.lengthscale < 4


KERNELS = {
    "RBF": jk.RBF(),
    "sum": jk.Matern12() + jk.RationalQuadratic(),
    "product": jk.Columns(jk.Matern52(), [0]) * jk.Columns(jk.RBF(), [1]) + jk.Constant(),
    "seasonal": jk.Columns(jk.Periodic(), [0]) + jk.Columns(jk.Matern32(), [1]),
}
MEANS = {"constant": jk.ConstantMean(), "linear": jk.LinearMean(np.zeros(2)), "trend": jk.Trend()}
POINTS = np.random.default_rng(1).uniform(0, 1, (40, 2))
VALUES = np.sin(14 * POINTS[:, 0]) + 2 * POINTS[:, 1] ** 2 + 0.1 * noise(40)
units = st.floats(-6, 6).map(lambda power: 10**power)
origins = st.sampled_from([0, -7, 1e4])


@pytest.mark.parametrize(
    ("kernel", "mean"),
    [("RBF", "constant")]
    + [
        pytest.param(*pair, marks=pytest.mark.slow)
        for pair in [("sum", "linear"), ("product", "trend"), ("seasonal", "constant")]
    ],
)
@settings(max_examples=6)
@given(units, units, units, origins, origins)
def test_the_best_likelihood_follows_the_units_and_no_origin(kernel, mean, a, b, c, x0, y0):
    gp = jk.GP(KERNELS[kernel], MEANS[mean])
    plain, moved = jk.fit(gp, POINTS, VALUES), jk.fit(gp, (POINTS + x0) * [a, b], (VALUES + y0) * c)
    rows = 39 if mean == "trend" else 40
    assert_allclose(moved.losses[-1], plain.losses[-1] + rows * np.log(c), atol=0.02)


@pytest.mark.parametrize(
    "kernel",
    [
        jk.Linear(),
        pytest.param(jk.Polynomial(2), marks=pytest.mark.slow),
        pytest.param(jk.Brownian(), marks=pytest.mark.slow),
    ],
    ids=lambda kernel: type(kernel).__name__,
)
@settings(max_examples=6)
@given(units, units, st.sampled_from([0, 3, 300]), origins)
def test_a_kernel_with_an_origin_follows_the_units_and_that_of_y(kernel, a, c, x0, y0):
    x, y = POINTS[:, 1] + x0, 2 * POINTS[:, 1] + 0.1 * noise(40)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", jk.ConvergenceWarning)  # of a square near 90,000
        plain, moved = fit(kernel, x, y), fit(kernel, a * x, (y + y0) * c)
    assert_allclose(moved.losses[-1], plain.losses[-1] + 40 * np.log(c), atol=0.05)
    assert plain.model.noise_variance < 0.02


@pytest.mark.slow
def test_columns_that_have_run_off_are_looked_at_again():
    from statsmodels.datasets import macrodata

    table = macrodata.load_pandas().data.iloc[np.random.default_rng(0).permutation(203)[:110]]
    X, y = table.iloc[:, [0, 2, 4, 7, 8, 9, 11, 12]].to_numpy(), table.unemp.to_numpy()
    searched = min(fit(jk.RBF(), X, y, key=jax.random.key(i)).losses[-1] for i in range(2))
    assert fit(jk.RBF(), X, y).losses[-1] < searched + 0.1


def test_leave_one_out_keeps_the_known_noise_of_a_row_that_is_left_out():
    x, known, where = np.arange(5.0), np.array([0.01, 0.01, 0.01, 100, 0.01]), np.arange(5) != 3
    K = np.exp(-((x[:, None] - x) ** 2) / 2) + np.diag(known + 0.01)
    found = jk.leave_one_out(
        jk.GP(jk.RBF(), noise_variance=0.01), x, x, y_variance=known, where=where
    )
    assert_allclose(found.variance[3], 1 / np.linalg.inv(K)[3, 3])


def test_a_row_that_alone_fixes_a_term_of_the_trend_is_alone_unknown():
    x, y = np.arange(5.0), noise(5)
    dummy = jk.Trend(lambda x: jnp.array([1.0, x[0] == 4]))
    found = jk.leave_one_out(jk.GP(jk.RBF(), dummy), x, y)
    K = np.exp(-((x[:4, None] - x[:4]) ** 2) / 2) + np.eye(4) + 1e8
    assert_allclose(found.variance, np.r_[1 / np.linalg.inv(K).diagonal(), np.inf], rtol=1e-6)
    assert np.isnan(found.mean).tolist() == [False] * 4 + [True]
