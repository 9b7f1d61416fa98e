"""`Panel` against `Exact`, which other tests hold to the dense formulas, and against lme4."""

import equinox as eqx
import hypothesis.strategies as st
import jax
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from numpy.testing import assert_allclose, assert_array_equal

import jaxkern as jk
from jaxkern.inference.panel import groups
from tests.conformance.checks import joined, moved, reloaded

random = np.random.default_rng(0)
SIZES, DAYS = [1, 9, 2, 2, 4, 1, 3], np.linspace(0, 3, 4)
LABELS = random.permutation(np.repeat([11, -2, 5, 308, 0, 7, 6], SIZES))
X = np.c_[random.choice(DAYS, len(LABELS)), LABELS]
Y = np.sin(X[:, 0]) + np.cos(LABELS) + 0.3 * random.normal(size=len(X))
NEW = np.array([[0.5, -2], [1.0, 999], [2.2, 308], [2.5, 999], [3.5, -2], [0.1, -9], [0.7, 11]])
INTERCEPT, SLOPE = jk.Grouped(jk.Constant(0.8), 1), jk.Grouped(jk.Linear(0.2), 1)
CURVES, SHARED = jk.Grouped(jk.Matern32(1.5, 0.5), 1), jk.Columns(jk.Matern52(2.0), [0])
KERNELS = {
    "effects": INTERCEPT + 2 * SLOPE,
    "blocks": INTERCEPT + CURVES,
    "effects and a shared term": INTERCEPT + SHARED + SLOPE,
    "a product and a shared term": SHARED + jk.Columns(jk.RBF(1.0), [0]) * INTERCEPT,
}


def each_kernel(*always):
    """These of the kernels in every run, and the others before a release."""
    marks = {name: [] if name in always else pytest.mark.release for name in KERNELS}
    return pytest.mark.parametrize("name", [pytest.param(n, marks=m) for n, m in marks.items()])


@pytest.fixture(autouse=True)
def several_classes(monkeypatch):
    monkeypatch.setattr(groups, "_CHEAP", 0)


def panel(name):
    """The inducing points are all the days, so that they lose nothing."""
    return jk.Panel(DAYS if "shared" in name else None)


def both(name, **options):
    return (
        jk.GP(KERNELS[name], noise_variance=0.1, inference=m, **options)
        for m in (panel(name), jk.Exact())
    )


def joint(posterior):
    prediction = jk.predict(posterior, NEW, full_covariance=True)
    return joined(prediction.mean, prediction.covariance)


def assert_same(compute, models, tol=1e-7):
    assert_allclose(*map(compute, models), rtol=tol, atol=tol)


def test_the_groups_of_these_tests_fall_into_several_classes():
    assert groups.sizes_of(LABELS) == ((1, 9), (6, 4))


@given(st.lists(st.integers(1, 40), min_size=1, max_size=30))
def test_each_group_is_one_block_of_a_class(sizes):
    labels = np.random.default_rng(0).permutation(np.repeat(np.arange(len(sizes)), sizes))
    *classes, places = groups.in_classes(labels, groups.sizes_of(labels))
    assert_array_equal(np.concatenate(classes, axis=None)[places], np.arange(len(labels)))
    blocks = sorted(block[block >= 0].tolist() for members in classes for block in members)
    assert blocks == sorted(np.flatnonzero(labels == g).tolist() for g in range(len(sizes)))


@each_kernel("effects", "a product and a shared term")
def test_the_likelihood_and_its_gradient_are_exact(name):
    def compute(gp):
        value, slopes = jax.value_and_grad(jk.log_marginal_likelihood)(gp, X, Y)
        return joined(value, slopes.noise_variance, *jax.tree.leaves(slopes.kernel))

    assert_same(compute, both(name))


@pytest.mark.release
@pytest.mark.parametrize("name", ["effects", "blocks"])
def test_the_restricted_likelihood_has_the_exact_second_derivative(name):
    def compute(gp):
        def value(step):
            return jk.log_marginal_likelihood(moved(gp, step), X, Y)

        return joined(*jax.jit(lambda s: jax.jvp(jax.grad(value), (s,), (1.0,)))(0.0))

    assert_same(compute, both(name, mean=jk.Trend([0])))


@each_kernel("blocks", "effects and a shared term")
def test_predictions_are_exact_with_a_trend_gaps_and_known_noise(name, tmp_path):
    def compute(gp):
        options = {"where": np.arange(len(X)) % 5 > 0, "y_variance": np.linspace(0, 0.2, len(X))}
        posterior = jk.condition(gp, X, np.c_[Y, Y**2], **options)
        return joined(joint(reloaded(posterior, tmp_path, None)), posterior.trend.covariance)

    assert_same(compute, both(name, mean=jk.Trend([0])))


@pytest.mark.slow
@each_kernel("effects and a shared term")
def test_components_update_and_leave_one_out_are_exact(name):
    def compute(gp):
        posterior = jk.update(jk.condition(gp, X[:15], Y[:15]), X[15:], Y[15:])
        left_out = jk.leave_one_out(gp, X, Y)
        parts = jk.component(posterior, 0), jk.component(posterior, -1)
        centred = jk.component(posterior, 1, centered=True, include_mean=True)
        return joined(*map(joint, (*parts, centred)), left_out.mean, left_out.variance)

    assert_same(compute, both(name, mean=jk.ConstantMean(0.3)))


def test_the_mean_function_is_exact():
    assert_same(lambda gp: jk.evaluate(jk.condition(gp, X, Y).mean_function, NEW), both("effects"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "approximation"),
    [
        ("effects", jk.Laplace),
        pytest.param("a product and a shared term", jk.Variational, marks=pytest.mark.release),
    ],
)
def test_a_likelihood_goes_through_sites(name, approximation):
    def compute(method):
        inference = approximation(method=method)
        gp = jk.LatentGP(KERNELS[name], jk.Poisson(), jk.Trend([0]), inference=inference)
        counts = np.round(np.exp(Y))
        return joined(jk.log_marginal_likelihood(gp, X, counts), joint(jk.condition(gp, X, counts)))

    assert_same(compute, (panel(name), jk.Exact()), 1e-5)


def test_too_few_inducing_points_give_the_variational_bound():
    Z = np.array([[0.5, 0], [2.0, 0]])
    gp = jk.GP(SHARED + CURVES, noise_variance=0.1, inference=jk.Panel(Z))
    cross = jk.gram(SHARED, X, Z)
    Q = cross @ np.linalg.solve(jk.gram(SHARED, Z), cross.T)
    C = Q + jk.gram(CURVES, X) + 0.1 * np.eye(len(X))
    density = jax.scipy.stats.multivariate_normal.logpdf(Y, 0 * Y, C)
    assert_allclose(jk.log_marginal_likelihood(gp, X, Y), density - np.sum(1 - np.diag(Q)) / 0.2)


def test_crossed_effects_are_exact_with_a_point_for_each_label():
    def compute(method):
        kernel = INTERCEPT + jk.Grouped(jk.Constant(0.3), 0)
        return jk.log_marginal_likelihood(jk.GP(kernel, inference=method), X, Y)

    assert_same(compute, (jk.Panel(DAYS), jk.Exact()))


def test_inducing_points_need_only_the_columns_of_the_shared_terms():
    table = pd.DataFrame({"who": [f"p{g}" for g in LABELS], "day": X[:, 0], "z": X[:, 0] ** 2})
    kernel = jk.Columns(jk.Matern52(2.0), ["day"]) + jk.Grouped(jk.Constant(0.8), "who")

    def compute(method):
        return jk.log_marginal_likelihood(jk.GP(kernel, jk.Trend(["z"]), 0.1, method), table, Y)

    for points in DAYS, pd.DataFrame({"day": DAYS}), table.drop_duplicates("day"):
        assert_same(compute, (jk.Panel(points), jk.Exact()))


@pytest.mark.parametrize("name", ["effects", "blocks"])
def test_traced_rows_give_the_same(name):
    def compute(gp, X):
        return joined(jk.log_marginal_likelihood(gp, X, Y), joint(jk.condition(gp, X, Y)))

    assert_same(lambda gp: jax.jit(compute)(gp, X), both(name))


@pytest.mark.slow
def test_many_traced_rows_need_the_sizes_of_an_earlier_call():
    rows = np.c_[np.tile(DAYS, 1100), np.repeat(np.arange(1100), 4)]
    gp, y = jk.GP(CURVES, inference=jk.Panel()), np.tile(np.sin(DAYS), 1100)
    expected = 1100 * jk.log_marginal_likelihood(jk.GP(CURVES), rows[:4], y[:4])
    assert_allclose(jax.jit(lambda gp: jk.log_marginal_likelihood(gp, rows, y))(gp), expected)
    traced = jax.jit(jk.log_marginal_likelihood)
    with pytest.raises(ValueError, match="Close over X"):
        traced(gp, rows, y)
    gp = jk.condition(gp, rows, y).model
    assert_allclose(traced(gp, rows[::-1], y[::-1]), expected)
    assert traced(gp, np.c_[rows[:, 0], rows[:, 1] // 2], y) == -np.inf


def test_one_huge_group_needs_no_matrix():
    # The closed form for a random intercept, group by group.
    sizes = np.array([200_000, 1, 3])
    labels, y = np.repeat(np.arange(3), sizes), random.normal(size=sizes.sum())
    sums, spread = np.bincount(labels, y), 1 + 0.8 * sizes
    terms = y @ y + len(y) * np.log(2 * np.pi) + np.sum(np.log(spread) - 0.8 * sums**2 / spread)
    gp = jk.GP(jk.Grouped(jk.Constant(0.8), 0), inference=jk.Panel())
    assert_allclose(jk.log_marginal_likelihood(gp, labels, y), -terms / 2, rtol=1e-11)


@pytest.mark.parametrize(
    ("gp", "rows", "message"),
    [
        (jk.GP(SHARED), X, "Grouped term"),
        (jk.GP(2 * (SHARED + CURVES)), X, r"c \* k1"),
        (jk.GP(jk.Exponentiated(CURVES)), X, "Grouped term"),
        (jk.GP(SHARED + CURVES), X, r"Panel\(points\)"),
        (jk.GP(INTERCEPT + jk.Grouped(jk.Constant(), 0)), X, "another column"),
        (jk.GP(CURVES, noise_variance=0), X, "divides"),
        (jk.GP(CURVES), jk.observe.derivatives(X, 0), "derivatives"),
        (jk.MultiOutputGP(CURVES, 1), X, "correlated outputs"),
    ],
)
def test_a_model_that_it_cannot_serve_is_refused_with_one_that_can(gp, rows, message):
    gp = eqx.tree_at(lambda gp: gp.inference, gp, jk.Panel())
    with pytest.raises(ValueError, match=f"{message}.*Exact"):
        jk.condition(gp, rows, Y[:, None])


# Fits on reference data. The expected values are lme4's.


def mixed_model(fixed, slope, by, method):
    kernel = jk.Grouped(jk.Constant(), by) + jk.Grouped(jk.Columns(jk.Linear(), [slope]), by)
    return jk.GP(kernel, jk.Trend(fixed), inference=method)


def variances(gp):
    intercept, slope = gp.kernel.kernels
    return [intercept.kernel.variance, slope.kernel.kernel.variance, gp.noise_variance]


@pytest.mark.slow
@pytest.mark.parametrize("method", [jk.Panel(), jk.Exact()], ids=["Panel", "Exact"])
def test_sleepstudy_is_lme4s(dataset, method):
    data = dataset("sleepstudy")
    gp = jk.fit(mixed_model(["Days"], "Days", "Subject", method), data, data.Reaction).model
    table = jk.summary(gp, data, data.Reaction)
    assert_allclose(table.trend.mean, [251.4051, 10.4673], rtol=1e-5)
    assert_allclose(table.trend.std, [6.8854, 1.5596], rtol=1e-3)
    assert_allclose(variances(gp), [627.569, 35.858, 653.583], rtol=2e-3)
    assert_allclose(table.log_marginal_likelihood, -871.83465, atol=1e-4)


@pytest.mark.slow
def test_wages_are_lme4s(dataset):
    data = dataset("wages")
    gp = mixed_model(["grade", "age", "ttl_exp", "tenure", "south"], "t", "idcode", jk.Panel())
    result = jk.fit(gp, data, data.ln_wage)
    trend = jk.condition(result.model, data, data.ln_wage).trend
    assert_allclose([trend.mean[1], trend.std[1]], [0.068783, 0.001779], atol=1e-6)
    assert_allclose(variances(result.model), [0.062529, 0.00061638, 0.069428], rtol=1e-3)
    assert_allclose(-result.losses[-1], -8253.646, atol=1e-3)


@pytest.mark.release
@pytest.mark.parametrize(
    "method", [jk.Panel(np.linspace(0, 21, 12)), jk.Exact()], ids=["Panel", "Exact"]
)
def test_chicks_share_a_curve_of_growth(dataset, method):
    data, curve = dataset("chick_weight"), jk.Columns(jk.Matern52(), ["Time"])
    gp = jk.GP(curve + jk.Grouped(curve, "Chick"), jk.ConstantMean(), inference=method)
    y = np.log(data.weight)
    shared = jk.component(jk.condition(jk.fit(gp, data, y).model, data, y), 0, include_mean=True)
    days = pd.DataFrame({"Time": [0, 10, 21], "Chick": 1})
    assert_allclose(jk.predict(shared, days).mean, [3.72, 4.64, 5.27], atol=0.1)


@pytest.mark.release
def test_cbpp_is_glmers(dataset):
    data = dataset("cbpp").astype({"period": "category"})
    kernel, given = jk.Grouped(jk.Constant(), "herd"), {"trials": data["size"]}
    gp = jk.LatentGP(kernel, jk.Binomial(), jk.Trend(["period"]), inference=jk.Panel())
    gp = jk.fit(gp, data, data.incidence, given=given).model
    table = pd.DataFrame(jk.summary(gp, data, data.incidence, given=given).to_dict())[:4]
    errors = np.array([0.231, 0.303, 0.323, 0.422])
    assert table.parameter[1] == "trend[1] (period: 2)"
    assert np.all(abs(table.estimate - [-1.398, -0.992, -1.128, -1.580]) < errors / 5)
    assert_allclose(table["standard error"], errors, atol=0.231 / 5)
