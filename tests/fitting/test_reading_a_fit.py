"""Paths, bounds, summaries and printed results."""

import datetime as dt

import hypothesis
import jax
import numpy as np
import pandas as pd
import pytest
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import optimize, stats

import jaxkern as jk
from tests.conformance.checks import reloaded
from tests.problems import assert_trees_close, cloud, sine

X, Y = sine()
GP = jk.GP(jk.RBF(), jk.ConstantMean(), 0.1)
PATHS = ["kernel.lengthscale", "kernel.variance", "mean.value", "noise_variance"]


def numbers(tree):
    return np.hstack(jax.tree.leaves(tree))


def loss(p, x=X, mean=None):
    C = p[1] * np.exp(-0.5 * (np.subtract.outer(x, x) / p[0]) ** 2) + p[-1] * np.eye(len(x))
    return -stats.multivariate_normal(p[2] + 0 * x if mean is None else mean, C).logpdf(Y)


def test_a_path_holds_what_a_function_selects():
    expected = jk.fit(GP, X, Y, frozen=lambda gp: (gp.kernel.variance, gp.mean)).model
    assert_trees_close(jk.fit(GP, X, Y, frozen=["kernel.variance", "mean"]).model, expected, 0)


@hypothesis.given(
    st.tuples(
        st.sampled_from([(0.01, 0.2), (0.35, None), (0.1, 1), (0.3, 0.3)]),
        st.sampled_from([(None, 0.2), (5, 5.001), (0, np.inf)]),
        st.sampled_from([(0.7, None), (-3, -2), (None, 1e30)]),
        st.sampled_from([(0.01, 1), (1e-4, 1e-3), (1e-6, None)]),
    )
)
def test_a_bounded_fit_converges_where_scipy_finds_nothing_better(bounds):
    result = jk.fit(GP, X, Y, bounds=dict(zip(PATHS, bounds, strict=True)))
    found = numbers(result.model)
    lower, upper = np.array(bounds, float).T
    assert result.converged and not np.any((found < lower) | (found > upper))
    assert_allclose(result.losses[-1], loss(found), rtol=1e-4, atol=1e-3)
    assert optimize.minimize(loss, found, method="SLSQP", bounds=bounds).fun > loss(found) - 1e-3


def test_a_fit_ends_exactly_on_a_bound_and_is_unmoved_by_a_slack_one():
    bounds = {"kernel.lengthscale": (None, dt.timedelta(hours=3)), "noise_variance": (0.01, None)}
    found = jk.fit(GP, X, Y, bounds=bounds).model
    assert (found.kernel.lengthscale, found.noise_variance) == (0.125, 0.01)
    slack = jk.fit(GP, X, Y, bounds={"kernel.lengthscale": (0.01, 9)}).model
    assert_trees_close(slack, jk.fit(GP, X, Y).model, 1e-3)


def test_one_entry_of_an_array_has_bounds_of_its_own():
    gp = jk.fit(jk.GP(jk.RBF(np.ones(3))), *cloud(), bounds={"kernel.lengthscale[1]": (7, 7)}).model
    assert gp.kernel.lengthscale[1] == 7 and np.all(gp.kernel.lengthscale[::2] != 1)


@pytest.mark.slow
def test_bounds_hold_under_jit_and_grad():
    def lengthscale(most):
        return jk.fit(
            GP, X, Y, bounds={"kernel.lengthscale": (0.01, most)}
        ).model.kernel.lengthscale

    assert_allclose(jax.jit(jax.value_and_grad(lengthscale))(0.2), [0.2, 1])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"frozen": "kernel.lenghtscale"}, r"nearest are \['kernel.lengthscale'"),
        ({"bounds": {"variance": (1, 2)}}, r"nearest are \['kernel.variance'"),
        ({"frozen": "kernel.lengthscale[0]"}, "bounds="),
        ({"bounds": {"kernel.lengthscale[0]": (1, 2)}}, r"shape \(\)"),
        ({"bounds": {"kernel": (1, 2)}}, "no parameter"),
        ({"bounds": {"mean.value": (2, 1)}}, "in that order"),
        ({"bounds": {"mean.value": 2}}, "lower, upper"),
        ({"bounds": {"noise_variance": (-2, -1)}}, "positive"),
        ({"bounds": [(1, 2)]}, "must be a dict"),
    ],
)
def test_a_wrong_path_or_bound_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        jk.fit(GP, X, Y, **options)


def by_differences(fn, p, steps):
    def second(a, b):
        return fn(p + a + b) - fn(p + a - b) - fn(p - a + b) + fn(p - a - b)

    H = np.array([[second(a, b) / 4 for a in np.diag(steps)] for b in np.diag(steps)])
    return steps * np.sqrt(np.diag(np.linalg.inv(H)))


def test_standard_errors_are_those_of_a_finite_difference_hessian(tmp_path):
    gp = jk.fit(GP, X, Y).model
    found, p = reloaded(jk.summary(gp, X, Y), tmp_path, None), numbers(gp)
    assert_allclose(
        numbers(found.standard_errors),
        by_differences(loss, p, 1e-3 * abs(p) + [0, 0, 1e-3, 0]),
        1e-3,
    )
    assert_allclose(found.log_marginal_likelihood, -loss(p))
    assert_trees_close(found.estimates, gp, 0)
    assert f"{found.standard_errors.kernel.lengthscale:.3g}" in str(found)
    assert "no free optimum" not in str(found) and "no free optimum" in str(jk.summary(GP, X, Y))


@pytest.mark.slow
def test_an_intercept_far_from_the_data_has_its_own_error():
    x = X + 50
    gp = jk.fit(jk.GP(jk.RBF(), jk.LinearMean(0.0)), x, Y).model
    p = numbers(gp)
    expected = by_differences(lambda p: loss(p, x, p[2] * x + p[3]), p, 1e-3 * abs(p))
    assert_allclose(numbers(jk.summary(gp, x, Y).standard_errors), expected, 0.01)


@pytest.mark.slow
def test_what_is_not_identified_or_is_held_is_nan_and_the_rest_is_unchanged():
    plain = jk.summary(jk.fit(GP, X, Y).model, X, Y, frozen="mean").standard_errors
    twice = jk.fit(jk.GP(2 * jk.RBF(), jk.ConstantMean()), X, Y).model
    found = jk.summary(twice, X, Y, frozen="mean")
    expected = [plain.kernel.lengthscale, np.nan, np.nan, np.nan, plain.noise_variance]
    assert_allclose(numbers(found.standard_errors), expected, 0.01)
    assert "not identified" not in str(found) and str(found).count("held") == 1
    table = pd.DataFrame(found.to_dict()).set_index("parameter")
    row = table.loc["kernel: kernel.variance × variance"]
    assert_allclose(row["standard error"], plain.kernel.variance, 0.01)


@pytest.mark.slow
def test_a_summary_holds_under_jit_and_in_float32():
    gp = jk.fit(GP, X, Y).model
    expected = numbers(jk.summary(gp, X, Y).standard_errors)
    assert_allclose(numbers(jax.jit(jk.summary)(gp, X, Y).standard_errors), expected, 1e-6)
    assert_allclose(numbers(jk.summary(gp, X.astype("f"), Y).standard_errors), expected, 0.1)


@pytest.mark.slow
def test_users_names_stay_text_in_html_and_a_trend_is_listed():
    rows, y = cloud()
    frame = pd.DataFrame(rows, columns=["<script>", "a&b", "c"])
    page = jk.summary(jk.GP(jk.RBF(np.ones(3)), jk.Trend()), frame, y)._repr_html_()
    assert "(&lt;script&gt;)" in page and "<script>" not in page and "trend[0]" in page


def test_printed_results_say_what_they_are():
    result = jk.fit(GP, X, Y)
    assert f"log marginal likelihood of {-loss(numbers(result.model)):.6g}"[:-1] in str(result)
    sparse = jk.GP(jk.RBF(), inference=jk.Sparse([0, 1]))
    assert "40 rows, by Sparse" in str(jk.condition(sparse, X, Y))
    assert "20 rows, by Exact" in str(jk.condition(GP, X, Y, where=X < 0.5))


def test_a_precision_failure_names_64_bit_mode_only_where_that_may_help():
    def message(X=X, Y=Y):
        with pytest.warns(jk.JitterWarning) as seen:
            jk.condition(jk.GP(jk.RBF(), noise_variance=0), X, Y)
        with pytest.raises(jk.ConvergenceError) as error:
            jk.interpolate(jk.RBF(), X, Y)
        return ["jax_enable_x64" in str(each) for each in (seen[0].message, error.value)]

    assert not any(message())
    with jax.enable_x64(False):
        assert not any(message())
        assert all(message(np.float32(X), np.float32(Y)))
