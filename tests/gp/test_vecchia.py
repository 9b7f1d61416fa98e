import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.flatten_util import ravel_pytree
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist, pdist

import jaxkern as jk
from jaxkern.inference.vecchia import joint, method, neighbours, scales

rng = np.random.default_rng(0)
X = rng.uniform(0, 1, (150, 2))
X[7] = X[3]
Y = np.c_[np.sin(5 * X[:, 0]) + X[:, 1], np.cos(4 * X[:, 1])] + 0.1 * rng.normal(size=(150, 2))
KNOWN = rng.uniform(0, 0.02, 150)
QUERIES = np.vstack([rng.uniform(0, 1, (20, 2)), X[:2], X[:1], [[9.0, 9.0]]])
KERNEL, KEY = jk.Matern32([0.3, 0.4], 1.5), jax.random.key(0)


def both(kernel=KERNEL, mean=jk.ZeroMean(), noise=0.01, rank=0, **options):
    return [jk.GP(kernel, mean, noise, m) for m in (jk.Vecchia(rank=rank, **options), jk.Exact())]


def flat(tree):
    return np.asarray(ravel_pytree(tree)[0])


def assert_near(found, expected, mean=0.1, variance=0.03):
    """The means within a share of a standard deviation, and the variances of themselves."""
    assert_allclose((found.mean - expected.mean) / expected.std, 0, atol=mean)
    assert_allclose(found.variance, expected.variance, rtol=variance)


def earlier_by_sorting(sites, count):
    distances = np.where(np.tri(len(sites), k=-1), cdist(sites, sites), np.inf)
    found = np.argsort(distances, axis=1)[:, :count]
    return np.where(np.take_along_axis(distances, found, 1) < np.inf, found, -1)


def plain_precision(C, sites, count):
    """Vecchia's C⁻¹ for the rows in their order, by one solve for each."""
    root = jnp.zeros_like(C)
    for i, near in enumerate(earlier_by_sorting(sites, count)):
        family = np.append(near[near >= 0], i)
        column = jnp.linalg.inv(C[family][:, family])[-1]
        root = root.at[i, family].set(column / jnp.sqrt(column[-1]))
    return root.T @ root


SOME = X[10:22]


@pytest.mark.parametrize(
    ("count", "rank"), [(3, 0), (3, 2), pytest.param(4, 0, marks=pytest.mark.slow)]
)
def test_the_likelihood_and_every_gradient_are_those_of_the_definition(count, rank):
    gp = both(neighbors=count, rank=rank, ordering="given")[0]
    plan = gp.inference._prepare(KERNEL, SOME)._held
    sites, chosen = SOME * 2 ** (plan.scales / 2), cdist(plan.landmarks[:, :2], SOME).argmin(axis=1)

    def ours(gp, X, y, known):
        return jk.log_marginal_likelihood(gp, X, y, y_variance=known)

    def plain(gp, X, y, known):
        K = jk.gram(gp.kernel, X)
        inner = K[chosen][:, chosen] * (1 + 2.0**-26 * np.eye(rank))
        Q = K[:, chosen] @ jnp.linalg.solve(inner, K[chosen])
        P = plain_precision(K - Q + jnp.diag(gp.noise_variance + known), sites, count)
        P = jnp.linalg.inv(jnp.linalg.inv(P) + Q)
        return jnp.linalg.slogdet(P / (2 * np.pi))[1] - 0.5 * jnp.sum(y * (P @ y))

    arguments = gp, SOME, Y[10:22], KNOWN[10:22]
    found, expected = (jax.jit(jax.value_and_grad(f, range(4)))(*arguments) for f in (ours, plain))
    assert_allclose(flat(found), flat(expected), rtol=1e-8, atol=1e-10)


def markov(fn, noise=0.0):
    """Without noise, Matern12 on sorted times needs one earlier row, so Vecchia is exact."""
    t = np.sort(X[10:40, 0])
    gps = both(
        jk.Matern12(0.4, 2.0),
        jk.Trend(lambda x: jnp.r_[1, x]),
        noise,
        neighbors=2,
        ordering="given",
    )
    return (flat(fn(gp, t, np.sin(5 * t))) for gp in gps)


def test_a_markov_process_has_the_exact_restricted_likelihood_and_gradient():
    assert_allclose(*markov(jax.value_and_grad(jk.log_marginal_likelihood)), rtol=1e-8)


@pytest.mark.slow
def test_a_markov_process_has_the_exact_curvature_trend_and_leave_one_out():
    def answers(gp, t, y):
        curvature = jax.hessian(jk.log_marginal_likelihood)(gp, t, y)
        return curvature, jk.condition(gp, t, y).trend, jk.leave_one_out(gp, t, y)

    assert_allclose(*markov(jax.jit(answers)), rtol=1e-7, atol=1e-10)


@pytest.mark.parametrize("count", [11, 50_000])
def test_with_every_row_as_a_neighbour_it_has_the_closed_form(count):
    def k(A, B):
        r = 3**0.5 * cdist(A / [0.3, 0.4], B / [0.3, 0.4])
        return 1.5 * (1 + r) * np.exp(-r)

    gp, x, y = both(neighbors=count)[0], X[:12], Y[:12, 0]
    C, cross = k(x, x) + 0.01 * np.eye(12), k(x, QUERIES)
    value = -(y @ np.linalg.solve(C, y) + np.linalg.slogdet(2 * np.pi * C)[1]) / 2
    posterior, weights = jk.condition(gp, x, y), np.linalg.solve(C, cross)
    found = jk.predict(posterior, QUERIES, full_covariance=True)
    assert_allclose(jk.log_marginal_likelihood(gp, x, y), value)
    assert_allclose(found.covariance, k(QUERIES, QUERIES) - cross.T @ weights, atol=1e-12)
    assert_allclose(found.mean, y @ weights, atol=1e-12)


def test_thirty_neighbours_are_close_to_exact_with_a_tie():
    found, expected = (jk.log_marginal_likelihood(gp, X, Y) for gp in both())
    assert found == pytest.approx(float(expected), abs=0.5)
    found, expected = (jk.predict(jk.condition(gp, X, Y), QUERIES) for gp in both())
    assert_near(found, expected, mean=0.2)


@given(st.integers(0, 100), st.integers(-6, 6), st.sampled_from([0.0, 1e3]))
def test_the_order_the_units_and_the_origin_of_the_rows_change_nothing(seed, power, offset):
    sites = np.stack(np.meshgrid(np.arange(15.0), np.arange(10.0)), axis=-1).reshape(-1, 2) / 15
    rows, unit = np.random.default_rng(seed).permutation(150), 10.0**power
    gp = both(jk.Matern32([0.3 * unit, 0.4 * unit], 1.5))[0]
    found = jk.log_marginal_likelihood(gp, unit * (offset + sites[rows]), Y[rows])
    assert_allclose(found, jk.log_marginal_likelihood(both()[0], sites, Y), rtol=1e-4)


def layout(kind, seed, n=300):
    random = np.random.default_rng(seed)
    return {
        "even": random.uniform(size=(n, 3)),
        "sorted": np.sort(random.uniform(size=(n, 1)), axis=0),
        "tied": random.integers(0, 4, (n, 2)).astype(float),
        "all tied": np.ones((n, 1)),
        "clustered": random.normal(size=(n, 2)) * 10.0 ** random.integers(-4, 3, (n, 1)),
    }[kind]


@given(st.sampled_from(["even", "sorted", "tied", "all tied", "clustered"]), st.integers(1, 40))
def test_the_search_finds_the_nearest_earlier_sites_and_orders_every_site(kind, count):
    sites = layout(kind, count)
    found, expected = neighbours.nearest_earlier(sites, count), earlier_by_sorting(sites, count)
    distances = [np.linalg.norm(sites[near] - sites[:, None], axis=2) for near in (found, expected)]
    assert_array_equal(found < 0, expected < 0)
    assert (found < np.arange(300)[:, None]).all()
    assert_allclose(*distances, atol=1e-9 * np.ptp(sites))
    assert_array_equal(np.sort(neighbours.coarse_to_fine(sites)), np.arange(300))


def test_each_prefix_of_the_order_is_spread_over_the_sites():
    sites = np.random.default_rng(0).uniform(size=(4000, 2))
    ordered = sites[neighbours.coarse_to_fine(sites)]
    for k in (16, 64, 256):  # a random prefix has pairs about 0.7 / k apart, and a grid 1 / √k
        assert np.median(np.sort(cdist(ordered[:k], ordered[:k]))[:, 1]) > 0.55 / k**0.5
        assert cdist(sites, ordered[:k]).min(axis=1).max() < 1.5 / k**0.5


def test_neighbours_are_found_in_the_coordinates_that_the_kernel_reads():
    rows = np.array([[179.0, 0, 5, 7], [-179, 0, 6, -9]])
    globe = jk.Columns(jk.Geographic(jk.Matern12()), [0, 1])
    kernel = 2 * globe + globe * jk.Columns(jk.RBF(), [2]) + jk.Constant()
    chord = 2 * 6371 * np.sin(np.radians(1))
    assert_allclose(pdist(scales.sites_of(kernel, rows)), np.hypot(chord, 1))


@pytest.mark.slow
def test_gaps_give_the_result_of_dropping_their_rows():
    gp, kept = both(mean=jk.Trend(), neighbors=8)[0], np.hypot(*(X - 0.5).T) > 0.3

    @jax.jit
    def answers(X, y, where=None):
        value = jax.value_and_grad(jk.log_marginal_likelihood)(gp, X, y, where=where)
        return value, jk.predict(jk.condition(gp, X, y, where=where), QUERIES)

    found = answers(X, np.where(kept, Y[:, 0], np.nan), kept)
    assert_allclose(flat(found), flat(answers(X[kept], Y[kept, 0])), rtol=1e-8)


@pytest.mark.slow
def test_inside_a_large_gap_predicted_rows_carry_the_distant_data():
    grid = np.stack(np.meshgrid(*[np.linspace(0, 1, 36)] * 2), axis=-1).reshape(-1, 2)
    hidden = np.hypot(*(grid - 0.5).T) < 0.33
    gp, exact = both(jk.Matern12(1.0), noise=1e-3, neighbors=15)
    y = np.asarray(jk.sample(KEY, exact, grid, 40))[:, ~hidden].T
    sites, holes = grid[~hidden], grid[hidden]
    found, expected = (jk.predict(jk.condition(m, sites, y), holes) for m in (gp, exact))
    near = np.argsort(cdist(holes, sites), axis=1)[:, :15]
    C = np.exp(-cdist(sites, sites)) + 1e-3 * np.eye(len(sites))
    alone = [
        np.exp(-cdist([x], sites[i]))[0] @ np.linalg.solve(C[i][:, i], y[i])
        for x, i in zip(holes, near, strict=True)
    ]
    assert np.std(found.mean - expected.mean) < 0.75 * np.std(np.array(alone) - expected.mean)
    assert np.std((found.mean - expected.mean) / expected.std) < 1 / 3
    assert np.all(found.variance > 0.95 * expected.variance)


@pytest.mark.slow
def test_variances_from_shared_columns_are_those_of_the_whole_covariance(monkeypatch):
    posterior = jk.condition(both(jk.Matern12(0.5), neighbors=10)[0], X[:20], Y[:20, 0])
    queries = np.random.default_rng(1).uniform(0, 1, (2100, 2))
    found = jk.predict(posterior, queries).variance
    monkeypatch.setattr(joint, "_EXACT_UP_TO", 3000)
    expected = jax.jit(posterior._state.moments)(posterior.model.kernel, queries)[1]
    assert 0 < np.max(np.abs(found / expected - 1)) < 0.02


@pytest.mark.slow
@pytest.mark.parametrize("conditioned", [False, True])
def test_draws_have_the_exact_mean_and_covariance(conditioned):
    ours, exact = both(neighbors=20)
    if conditioned:
        ours, exact = (jk.condition(gp, X, Y[:, 0]) for gp in (ours, exact))
        found, expected = (jk.predict(p, QUERIES, full_covariance=True) for p in (ours, exact))
        assert_allclose(
            (found.covariance - expected.covariance) / np.outer(*[found.std] * 2), 0, atol=0.1
        )
    expected = jk.predict(ours, QUERIES, full_covariance=True)
    errors = (np.asarray(jk.sample(KEY, ours, QUERIES, 20_000)) - expected.mean) / expected.std
    assert_allclose(errors.mean(axis=0), 0, atol=0.03)
    assert_allclose(
        np.cov(errors.T), expected.covariance / np.outer(*[expected.std] * 2), atol=0.04
    )


@pytest.mark.slow
def test_a_smooth_kernel_predicts_a_dense_line_stably():
    t, grid = X[:, 0], np.linspace(-0.5, 1.5, 1000)
    found, expected = (
        jk.predict(jk.condition(gp, t, Y[:, 0]), grid) for gp in both(jk.RBF(0.1), noise=0.1)
    )
    assert_near(found, expected, mean=2, variance=1)


@pytest.mark.slow
@pytest.mark.parametrize(
    "case", ["derivatives", "outputs", "noise function", "component", "update"]
)
def test_other_features_are_close_to_exact(case):
    def answers(gp):
        data, queries = (X[:40], Y[:40, 0]), QUERIES[:9]
        if case == "derivatives":
            slopes = jk.observe.derivatives(X[40:50])
            data = jk.observe.stack(X[:40], slopes), np.r_[Y[:40, 0], 5 * np.cos(5 * X[40:50, 0])]
        if case == "outputs":
            gp = jk.MultiOutputGP(gp.kernel, 2, noise_variance=0.01, inference=gp.inference)
            data = X[:25], Y[:25]
        if case == "noise function":
            gp = jk.GP(gp.kernel, gp.mean, lambda x: 0.01 + 0.1 * x[0], gp.inference)
        if case == "update":
            return 0, jk.predict(
                jk.update(jk.condition(gp, X[:9], Y[:9, 0]), X[9:40], Y[9:40, 0]), queries
            )
        posterior = jk.condition(gp, *data)
        posterior = jk.component(posterior, 1) if case == "component" else posterior
        return jk.log_marginal_likelihood(gp, *data), jk.predict(posterior, queries)

    kernel = jk.Matern32(0.3) + jk.Matern12(0.1, 0.1) if case == "component" else KERNEL
    (value, found), (exact, expected) = map(answers, both(kernel, neighbors=36))
    assert value == pytest.approx(float(exact), abs=0.05)
    assert_near(found, expected)


@pytest.mark.slow
def test_a_large_fit_searches_a_sketch_from_each_start_and_the_whole_from_one(monkeypatch):
    gp = both(jk.Matern12(1.0), jk.ConstantMean(), 1.0, neighbors=5)[0]  # so the neighbours stay
    sites, y = 1e3 * X, 50 + 10 * Y[:, 0] + 3 * np.random.default_rng(0).normal(size=150)
    expected = jk.fit(gp, sites, y)
    monkeypatch.setattr(method, "_SKETCHED", 45)
    found = jk.fit(gp, sites, y)
    assert found.converged and found.model.inference == gp.inference
    assert found.losses[0] != expected.losses[0]
    assert found.losses[-1] == pytest.approx(float(expected.losses[-1]), abs=1e-3)


def test_rows_are_searched_once(monkeypatch):
    calls, plain = [], neighbours.nearest_earlier
    monkeypatch.setattr(neighbours, "nearest_earlier", lambda *a: calls.append(0) or plain(*a))
    for variance in (1.0, 2.0):
        gp = eqx.tree_at(lambda gp: gp.kernel.variance, both()[0], jnp.asarray(variance, float))
        jk.log_marginal_likelihood(gp, X + 0.123, Y).block_until_ready()
    assert len(calls) == 1


@pytest.mark.slow
def test_noise_free_ties_have_no_likelihood_and_condition_with_jitter():
    gp, y = both(noise=0)[0], np.sin(5 * X)
    assert jk.log_marginal_likelihood(gp, X, y) == -np.inf
    with pytest.warns(jk.JitterWarning):
        prediction = jk.predict(jk.condition(gp, X, y), X[:24])
    assert_allclose(prediction.mean, y[:24], atol=1e-6)
    assert_allclose(prediction.variance, 0, atol=1e-9)


def test_a_traced_nan_gives_no_plausible_number():
    sites = np.where(np.arange(150)[:, None] == 9, np.nan, X)
    assert jax.jit(jk.log_marginal_likelihood)(both()[0], sites, Y) == -np.inf


def test_what_it_cannot_do_is_refused():
    for rows in (12, 150):
        posterior = jk.condition(both()[0], X[:rows], Y[:rows])
        with pytest.raises(ValueError, match="no mean_function. Use predict"):
            _ = posterior.mean_function
    with pytest.raises(ValueError, match="^rank is -1"):
        jk.Vecchia(rank=-1)
    with pytest.raises(ValueError, match="^neighbors is 0"):
        jk.Vecchia(0)
    with pytest.raises(ValueError, match="^ordering is 'random'.*'maxmin' or 'given'"):
        jk.Vecchia(ordering="random")
