"""`infer` integrates over hyperparameters, as a dense grid and NUTS do."""

import copy
import functools
import pickle

import hypothesis
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, special, stats

import jaxkern as jk
from jaxkern import plot
from jaxkern.fitting.bounds import Opened
from jaxkern.optimise import quadrature
from jaxkern.prediction import mixed

GP, KEY = jk.GP(jk.RBF(), jk.ConstantMean()), jax.random.key(0)
QUERIES = np.array([0.5, 3.0, 6.5, 9.0, 11.0])


def wave(x):
    return np.sin(x) + 0.1 * x


def sine(seed, n=20, noise=0.5):
    rng = np.random.default_rng(seed)
    X = rng.uniform(0, 10, n)
    return X, wave(X) + noise * rng.normal(size=n)


X, y = sine(0)
COUNTS = np.random.default_rng(1).poisson(np.exp(1 + np.sin(X)))


@functools.cache
def plain():
    return jk.infer(GP, X, y)


@functools.cache
def counts():
    return jk.infer(jk.LatentGP(jk.RBF(), jk.Poisson(), jk.ConstantMean()), X, COUNTS)


def weak(X, y):
    """The documented prior, as a density of the logarithms of the three hyperparameters."""

    def density(lengthscale, variance, noise):
        deviations = (np.sqrt(v / y.var()) for v in (variance, noise))
        ratio = 1.5 * lengthscale / X.std()
        own = stats.betaprime.logpdf(ratio, 1.5, 1) + np.log(ratio)
        return own + sum(stats.t.logpdf(s, 3) + np.log(s) for s in deviations)

    return density


def on_a_grid(X, y, density, lengthscales=None):
    """The weight, and the mean and deviation of f at the queries, with a flat prior on the mean."""
    lengthscales = X.std() * np.geomspace(0.01, 50, 40) if lengthscales is None else lengthscales
    grid = np.meshgrid(np.geomspace(3e-4, 200, 30), np.geomspace(1e-3, 5, 36))
    variance, noise = (y.var() * axis.reshape(-1, 1) for axis in grid)
    found = []
    for lengthscale in lengthscales:
        K, cross = (np.exp(-(((a[:, None] - X) / lengthscale) ** 2) / 2) for a in (X, QUERIES))
        values, U = np.linalg.eigh(K)
        D, h, cross = 1 / (variance * values + noise), U.sum(axis=0), cross @ U
        G = (D @ h**2)[:, None]
        level = (D @ (h * (y @ U)))[:, None] / G
        r = y @ U - level * h
        log = (np.log(D) - D * r**2).sum(axis=1) / 2 - np.log(G[:, 0]) / 2
        left = variance - variance**2 * D @ cross.T**2 + (1 - variance * (D * h) @ cross.T) ** 2 / G
        log += density(lengthscale, variance[:, 0], noise[:, 0])
        found.append((log, level + variance * (D * r) @ cross.T, np.sqrt(left)))
    logs, means, stds = map(np.concatenate, zip(*found, strict=True))
    return special.softmax(logs), means, stds


def assert_quantiles_match(posterior, grid, tolerance=0.015):
    """Each end of the intervals has the grid's probability below it."""
    (weights, means, stds), prediction = grid, jk.predict(posterior, QUERIES)
    for level in (0.5, 0.95):
        ends = np.array(prediction.interval(level))
        below = np.array([weights @ special.ndtr((end - means) / stds) for end in ends])
        expected = np.array([[1 - level], [1 + level]]) / 2
        assert abs(below - expected).max() < tolerance * (1 if level > 0.9 else 2.5)


def members(posterior, X, y, **rows):
    models = (
        jax.tree.map(lambda stack, i=i: stack[i], jax.device_get(posterior.models))
        for i in range(len(posterior.weights))
    )
    return [jk.condition(model, X, y, **rows) for model in models]


# The integral.


@pytest.mark.parametrize(("seed", "n"), [(0, 20), (1, 20), (2, 30)])
def test_quantiles_are_those_of_a_dense_grid(seed, n):
    X, y = sine(seed, n)
    assert_quantiles_match(jk.infer(GP, X, y), on_a_grid(X, y, weak(X, y)))


def test_a_variance_whose_best_value_is_zero_leaves_the_band_of_the_mean():
    X, y = np.arange(25) % 5 * 2.5, np.random.default_rng(1).normal(size=25)
    known = jk.predict(jk.condition(jk.fit(GP, X, y).model, X, y), QUERIES)
    posterior, error = jk.infer(GP, X, y), y.std(ddof=1) / 5
    assert np.all(known.std < error / 20) and np.all(jk.predict(posterior, QUERIES).std > error)
    assert_quantiles_match(posterior, on_a_grid(X, y, weak(X, y)))


def test_two_modes_get_their_shares():
    rng = np.random.default_rng(5)
    X = np.sort(rng.uniform(0, 10, 32))
    y = np.sin(X / 2) + 0.4 * np.sin(6 * X) + 0.2 * rng.normal(size=32)
    grid, posterior = on_a_grid(X, y, weak(X, y)), jk.infer(GP, X, y)
    lengthscales = X.std() * np.geomspace(0.01, 50, 40)
    share = grid[0].reshape(40, -1)[lengthscales < 0.7].sum()
    assert 0.15 < share < 0.85
    assert abs(posterior.weights @ (posterior.models.kernel.lengthscale < 0.7) - share) < 0.08
    assert_quantiles_match(posterior, grid)


def test_bounds_cut_the_prior_off_and_equal_ones_hold():
    posterior = jk.infer(GP, X, y, bounds={"kernel.lengthscale": (2.5, 6)})
    edges = np.geomspace(2.5, 6, 13)
    assert_quantiles_match(posterior, on_a_grid(X, y, weak(X, y), np.sqrt(edges[1:] * edges[:-1])))
    held = jk.infer(GP, X, y, bounds={"kernel.lengthscale": (2, 2)})
    assert_allclose(held.models.kernel.lengthscale, 2)
    assert_quantiles_match(held, on_a_grid(X, y, weak(X, y), [2]))


def log_normals(*values):
    """The density of the logarithms of a lengthscale, a variance and a noise variance."""
    return -sum((jnp.log(v) - c) ** 2 for v, c in zip(values, (0.5, 0, -1.5), strict=True)) / 2


def log_prior(gp):
    values = gp.kernel.lengthscale, gp.kernel.variance, gp.noise_variance
    return log_normals(*values) - sum(map(jnp.log, values))


def test_a_log_prior_is_a_density_in_natural_units():
    assert_quantiles_match(jk.infer(GP, X, y, log_prior=log_prior), on_a_grid(X, y, log_normals))


def test_a_prior_on_the_mean_is_not_taken_for_flat():
    def pinned_mean(gp):
        return log_prior(gp) - ((gp.mean.value - 2) / 0.1) ** 2 / 2

    far = jk.infer(GP, X, y, log_prior=pinned_mean)
    assert abs(far.weights @ far.models.mean.value - 2) < 0.05


def test_with_only_a_mean_to_learn_it_is_universal_kriging():
    gp = jk.GP(jk.RBF(1.5, 1.0), jk.LinearMean(0.0), 0.25)
    posterior = jk.infer(gp, X, y, frozen=["kernel", "noise_variance"])
    expected = jk.condition(jk.GP(gp.kernel, jk.Trend([0]), 0.25), X, y)
    assert_allclose(*(jk.predict(p, QUERIES).interval() for p in (posterior, expected)), 1e-9)
    line = posterior.model.mean
    assert_allclose([line.intercept, line.weights], expected.trend.mean, atol=1e-4)
    assert_allclose(posterior.trend.std, expected.trend.std)


def test_the_result_repeats_and_does_not_depend_on_units_or_gaps():
    expected = np.array(jk.predict(plain(), QUERIES).interval())
    assert_array_equal(jk.predict(jk.infer(GP, X, y), QUERIES).interval(), expected)
    raw = jk.infer(GP, 37 * X - 5e3, 3e4 * y + 1e6)
    found = np.array(jk.predict(raw, 37 * QUERIES - 5e3).interval())
    assert_allclose((found - 1e6) / 3e4, expected, atol=0.01)
    gaps = jk.infer(GP, np.r_[X, X[:5]], np.r_[y, [np.nan] * 5], where=np.arange(25) < 20)
    assert_quantiles_match(gaps, on_a_grid(X, y, weak(X, y)))


def test_an_optimizer_only_finds_the_start_on_few_rows():
    posterior = jk.infer(GP, X, y, optimizer=optax.adam(0.1), steps=80)
    assert_quantiles_match(posterior, on_a_grid(X, y, weak(X, y)))


def test_data_without_noise_are_interpolated():
    found = jk.predict(jk.infer(GP, X, np.sin(X)), QUERIES[:4])
    assert np.all(abs(found.mean - np.sin(QUERIES[:4])) < 4 * found.std) and found.std.max() < 1e-2


def test_a_dozen_lengthscales_on_twenty_rows_keep_their_coverage():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(220, 12))
    y = np.sin(1.5 * X[:, 0]) + 0.5 * X[:, 1] + 0.3 * rng.normal(size=220)
    prediction = jk.predict(jk.infer(GP, X[:20], y[:20]), X[20:], noisy=True)
    lower, upper = prediction.interval()
    assert np.mean((lower < y[20:]) & (y[20:] < upper)) > 0.9
    white = stats.norm.logpdf(y[20:], y[:20].mean(), y[:20].std(ddof=1))
    assert prediction.log_density(y[20:]).mean() > white.mean()


@pytest.mark.parametrize("held", [False, True])
def test_lengthscales_have_the_documented_prior_in_their_mean_and_about_it(held):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(20, 12)) * np.geomspace(0.1, 100, 12)
    y = np.sin(15 * X[:, 0]) + 0.3 * rng.normal(size=20)
    free = slice(0, 11 if held else 12)
    options = {"bounds": {"kernel.lengthscale[11]": (1e9, 1e9)} if held else None}
    gp = jk.GP(jk.RBF(np.ones(12)), noise_variance=0.1)

    def density(logs):
        u = logs - np.log(X.std(axis=0) * 12**0.5)[free]
        ratios = 1.5 * np.exp([u.mean(), *(u - u.mean())])
        return np.sum(stats.betaprime.logpdf(ratios, 1.5, 1) + np.log(ratios))

    mode = jk.infer(gp, X, y, frozen="noise_variance", **options).model
    logs = np.log(mode.kernel.lengthscale)[free]
    slope = jax.grad(jk.log_marginal_likelihood)(mode, X, y).kernel.lengthscale[free] * np.exp(logs)
    assert_allclose(slope, -optimize.approx_fprime(logs, density), atol=2e-3)


@pytest.mark.slow
def test_idle_columns_cost_little():
    rng = np.random.default_rng(1)
    X = rng.normal(size=(580, 60))
    f = np.sin(X[:, 0]) + X[:, 1]
    y = f[:80] + 0.3 * rng.normal(size=80)
    found = jk.predict(jk.infer(GP, X[:80], y), X[80:]).mean
    # Least squares on the two columns that matter, which it has been told of, is no better.
    A = np.c_[np.ones(580), X[:, :2]]
    told = A[80:] @ np.linalg.lstsq(A[:80], y)[0]
    assert np.std(found - f[80:]) < np.std(told - f[80:])


@pytest.mark.slow
@pytest.mark.parametrize("seed", [5, 8])
def test_chains_that_visit_the_tails_of_the_weak_priors_are_not_refused(seed):
    rng = np.random.default_rng(seed)
    X, y = rng.normal(size=(550, 8)), 0.3 * rng.normal(size=550)
    lower, upper = jk.predict(jk.infer(GP, X[:50], y[:50]), X[50:], noisy=True).interval()
    half = stats.t.ppf(0.975, 49) * y[:50].std(ddof=1) * np.sqrt(1 + 1 / 50)
    assert_allclose(np.mean(upper - lower) / 2, half, rtol=0.1)


def test_many_rows_over_a_long_span_leave_one_posterior_that_allows_for_its_mean():
    X = np.linspace(0, 600, 3000)
    y = np.sin(X) + 0.5 * np.random.default_rng(0).normal(size=len(X))
    gp = jk.GP(jk.Matern32(), jk.ConstantMean(), inference=jk.StateSpace())
    posterior = jk.infer(gp, X, y)
    model = posterior.model
    expected = jk.condition(
        jk.GP(model.kernel, jk.Trend(), model.noise_variance, gp.inference), X, y
    )
    assert len(posterior.weights) == 1
    assert_allclose(*(jk.predict(p, QUERIES).interval() for p in (posterior, expected)), 1e-9)


def test_many_rows_at_few_places_leave_a_far_one_with_students_interval():
    rng, g = np.random.default_rng(0), 6
    places = np.repeat(np.arange(g), 500)
    y = (levels := rng.normal(size=g))[places] + 0.01 * rng.normal(size=len(places))
    gp = jk.GP(jk.Matern12(0.01), jk.Trend(), inference=jk.StateSpace())

    def jeffreys(gp):
        return -jnp.log(gp.kernel.variance * gp.noise_variance)

    posterior = jk.infer(gp, places, y, frozen="kernel.lengthscale", log_prior=jeffreys)
    half = stats.t.ppf(0.975, g - 1) * levels.std(ddof=1) * np.sqrt(1 + 1 / g)
    found = np.ravel(jk.predict(posterior, [g]).interval())
    assert_allclose(found - levels.mean(), [-half, half], rtol=0.07)  # one posterior gives 0.76


IN_BATCHES = {"optimizer": optax.adam(0.1), "steps": 20, "batch_size": 100, "key": KEY}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "options"), [(jk.Iterative(rank=12), {}), (jk.Sparse(np.arange(6.0)), IN_BATCHES)]
)
def test_an_estimate_or_an_optimizer_keeps_the_doubt_of_the_kernels_variance(method, options):
    rng, g = np.random.default_rng(0), 6
    places = np.repeat(np.arange(g), 200)
    y = (levels := rng.normal(size=g))[places] + 0.01 * rng.normal(size=len(places))

    def jeffreys(gp):
        return -jnp.log(gp.kernel.variance * gp.noise_variance)

    gp, frozen = jk.GP(jk.Matern12(0.01), inference=method), ["kernel.lengthscale", "inference"]
    posterior = jk.infer(gp, places, y, frozen=frozen, log_prior=jeffreys, **options)
    half = stats.t.ppf(0.975, g) * np.sqrt(np.mean(levels**2))
    found = np.ravel(jk.predict(posterior, [g]).interval())
    assert_allclose(found, [-half, half], rtol=0.07)  # one posterior gives 0.8


@pytest.mark.slow
def test_many_rows_in_few_groups_leave_a_new_group_with_students_interval():
    rng, g = np.random.default_rng(0), 6
    labels = np.repeat(np.arange(g), 500)
    y = (levels := rng.normal(size=g))[labels] + 0.01 * rng.normal(size=len(labels))
    gp = jk.GP(jk.Grouped(jk.Constant(), 0), jk.Trend(), inference=jk.Panel())

    def jeffreys(gp):
        return -jnp.log(gp.kernel.kernel.variance * gp.noise_variance)

    found = jk.predict(jk.infer(gp, labels, y, log_prior=jeffreys), [g]).interval()
    half = stats.t.ppf(0.975, g - 1) * levels.std(ddof=1) * np.sqrt(1 + 1 / g)
    assert_allclose(np.ravel(found) - levels.mean(), [-half, half], rtol=0.05)


def test_what_cannot_be_integrated_is_refused_and_numpyro_is_named():
    with pytest.raises(jk.ConvergenceError, match="NumPyro"):
        jk.infer(GP, X, np.random.default_rng(0).normal(size=20), log_prior=lambda gp: 0.0)
    with pytest.raises(ValueError, match="303 numbers.*NumPyro"):
        jk.infer(GP, np.random.default_rng(0).normal(size=(20, 300)), y)
    with pytest.raises(ValueError, match="fit and condition"):
        jax.jit(lambda y: jk.infer(GP, X, y))(y)


@pytest.mark.parametrize(("k", "size"), [(2, 200), (14, 28)])
def test_draws_have_the_moments_of_a_skewed_density(k, size):
    # The logarithms of gamma variables, turned. Two take importance sampling, and 14 the chains.
    turn = stats.ortho_group.rvs(k, random_state=0)

    def energy(x):
        return np.sum(np.exp(turn @ x) - turn @ x), (np.exp(turn @ x) - 1) @ turn

    found = quadrature.draws(energy, np.zeros(k), [], np.zeros(k), np.ones(k), size)
    mean = found.weights @ found.points @ turn.T
    variance = found.weights @ (found.points @ turn.T - mean) ** 2
    error = (np.pi**2 / 6 / (found.size * k)) ** 0.5  # of the mean of as many independent draws
    assert abs(mean.mean() + np.euler_gamma) < 3 * error
    assert (
        abs(variance.mean() - np.pi**2 / 6) < 3 * error * (4.4 * np.pi**2 / 6) ** 0.5
    )  # by its kurtosis


@hypothesis.given(st.floats(-5, 5), st.floats(0.01, 30), st.floats(0.01, 0.99))
def test_an_opened_box_is_one_to_one_and_knows_its_slope(lower, room, share):
    box = Opened(None, np.float64(lower), np.float64(lower + room), np.float64(min(0.1, room / 4)))
    u = box.unfolded(lower + room * np.array([share, 0.5]))
    assert_allclose(box.folded(u), lower + room * np.array([share, 0.5]), atol=1e-9)
    slopes = (box.folded(u + 1e-6) - box.folded(u - 1e-6)) / 2e-6
    assert_allclose(np.diff(np.log(slopes)), np.diff(box.log_slope(u)), atol=1e-5)


# The mixture.


@hypothesis.given(st.integers(0, 1000), st.sampled_from([1e-6, 0.5, 0.95, 1 - 1e-9]))
def test_a_mixtures_interval_has_its_level_however_far_apart_its_parts_are(seed, level):
    rng = np.random.default_rng(seed)
    means, stds = rng.standard_cauchy((6, 4)), np.exp(3 * rng.normal(size=(6, 4)))
    weights = rng.dirichlet(np.ones(6))
    lower, upper = mixed(weights, jk.Prediction(means, stds**2)).interval(level)
    assert_allclose(weights @ stats.norm.cdf(lower, means, stds), (1 - level) / 2, 1e-6)
    assert_allclose(weights @ stats.norm.sf(upper, means, stds), (1 - level) / 2, 1e-6)


def test_predictions_are_the_weighted_mixture_of_the_members():
    rows = {"y_variance": np.linspace(0, 0.2, 20), "given": {"offset": 0.3 * X}}
    posterior = jk.infer(GP, X, y, **rows)
    new = {"y_variance": np.full(5, 0.1), "given": {"offset": QUERIES}, "noisy": True}
    found, w = jk.predict(posterior, QUERIES, full_covariance=True, **new), posterior.weights
    each = [
        jk.predict(p, QUERIES, full_covariance=True, **new)
        for p in members(posterior, X, y, **rows)
    ]
    means, stds = (np.array([getattr(p, name) for p in each]) for name in ("mean", "std"))
    within = np.tensordot(w, [p.covariance for p in each], 1)
    assert_allclose(found.covariance, within + np.cov(means.T, aweights=w, bias=True), 1e-8)
    assert_allclose(found.mean, w @ means)
    assert_allclose(np.exp(found.log_density(QUERIES)), w @ stats.norm.pdf(QUERIES, means, stds))
    assert_allclose(w @ stats.norm.cdf(found.interval(0.9)[1], means, stds), 0.95)
    assert_allclose(found._above(4.0), w @ stats.norm.sf(4, means, stds))


def test_draws_have_the_mixtures_covariance_and_tails():
    draws, found = (
        jk.sample(KEY, plain(), QUERIES, 40_000),
        jk.predict(plain(), QUERIES, full_covariance=True),
    )
    scales = np.outer(found.std, found.std)
    assert_allclose(np.cov(draws.T) / scales, found.covariance / scales, atol=0.05)
    assert_allclose(np.mean(draws > found.interval(0.99)[1], axis=0), 0.005, atol=0.0015)


def test_predictions_work_under_jit_and_grad():
    def upper(posterior, x):
        return jk.predict(posterior, jnp.reshape(x, 1)).interval()[1][0]

    near = jk.predict(plain(), [2.9999, 3.0001])
    slope = jax.jit(jax.grad(upper, 1))(plain(), 3.0)
    assert_allclose(slope, np.diff(near.interval()[1]) / 2e-4, 1e-6)
    assert_allclose(jax.grad(plain().mean_function)(3.0), np.diff(near.mean) / 2e-4, 1e-6)
    assert_allclose(jk.evaluate(plain().mean_function, [2.9999, 3.0001]), near.mean)


def test_counts_have_the_mixtures_probabilities_and_whole_quantiles():
    new = {"noisy": True, "given": {"offset": np.log([1, 2, 0.1, 5, 1])}}
    found = jk.predict(counts(), QUERIES, **new)
    latent, w = found.latent._parts, np.asarray(counts().weights)
    z, shares = special.roots_hermitenorm(200)
    rates = np.exp(
        np.asarray(latent.mean + new["given"]["offset"])[..., None] + latent.std[..., None] * z
    )

    def mean_of(values):
        return w @ (values @ shares) / shares.sum()

    for end, level in zip(np.array(found.interval(0.9)), (0.05, 0.95), strict=True):
        before, at = (mean_of(stats.poisson.cdf(k[:, None], rates)) for k in (end - 1, end))
        assert np.all((before < level) & (level <= at))
    assert_allclose(found.mean, mean_of(rates), 1e-6)
    assert_allclose(np.exp(found.log_density([2] * 5)), mean_of(stats.poisson.pmf(2, rates)), 1e-4)


class Logistic(jk.Likelihood):
    scale: jax.Array = jk.positive(default=0.3)

    def log_density(self, y, f):
        return jax.scipy.stats.logistic.logpdf(y, f, self.scale)

    def _cdf(self, y, f):
        return jax.scipy.stats.logistic.cdf(y, f, self.scale)


def test_a_users_likelihood_without_moments_has_true_quantiles(tmp_path):
    gp = jk.LatentGP(jk.RBF(), Logistic(), inference=jk.Laplace())
    posterior = jk.infer(gp, X, y)
    jk.save(tmp_path / "found.jk", jk.predict(posterior, QUERIES, noisy=True))
    found = jk.load(tmp_path / "found.jk", like=(gp.likelihood,))
    latent, (z, shares) = found.latent._parts, special.roots_hermitenorm(200)
    f = latent.mean[..., None] + latent.std[..., None] * z
    scales = posterior.models.likelihood.scale[:, None, None]
    for end, level in zip(found.interval(0.9), (0.05, 0.95), strict=True):
        chances = stats.logistic.cdf(end[:, None], f, scales) @ shares / shares.sum()
        assert_allclose(posterior.weights @ chances, level, 1e-4)
    with pytest.raises(ValueError, match="no moments"):
        found.mean  # noqa: B018


def test_independent_outputs_are_correlated_through_their_hyperparameters():
    Y = np.c_[y, np.cos(X) + sine(1)[1] - wave(sine(1)[0])]
    posterior = jk.infer(jk.GP(jk.RBF(), jk.ConstantMean([0.0, 0.0])), X, Y)
    found, draws = (
        jk.predict(posterior, QUERIES, full_covariance=True),
        jk.sample(KEY, posterior, QUERIES, 40_000),
    )
    scales = np.multiply.outer(found.std, found.std)
    expected = np.cov(draws.reshape(-1, 10).T).reshape(5, 2, 5, 2)
    assert_allclose(found.covariance / scales, expected / scales, atol=0.05)
    assert_allclose(np.mean(draws < found.interval(0.9)[0], axis=0), 0.05, atol=0.005)


def test_components_add_up_and_a_file_keeps_them_and_the_columns(tmp_path):
    table = pd.DataFrame({"t": X, "unread": "a", "u": np.cos(7 * X)})
    kernel = jk.Columns(jk.RBF(), ["t"]) + jk.Columns(jk.Linear(), ["u"])
    posterior = jk.infer(jk.GP(kernel, jk.ConstantMean()), table, y + table.u)
    parts = [jk.component(posterior, i, include_mean=i == 0, centered=True) for i in (0, 1)]
    jk.save(tmp_path / "parts.jk", (posterior, *parts))
    whole, first, second = (
        jk.predict(p, table[["u", "t"]]).mean for p in jk.load(tmp_path / "parts.jk")
    )
    assert_allclose(first + second, whole, atol=1e-9)
    assert_allclose(second.mean(), 0, atol=1e-9)
    assert_allclose(whole, jk.predict(pickle.loads(pickle.dumps(posterior)), table).mean)


def test_verbs_that_hold_the_hyperparameters_refuse_a_mixture():
    with pytest.raises(ValueError, match=r"condition\(posterior.model"):
        jk.update(plain(), [1.0], [0.0])
    with pytest.raises(ValueError, match=r"condition\(posterior.model"):
        jk.sample_functions(KEY, plain(), 2)


def test_with_64_bit_mode_off_the_answer_is_the_same_and_float32_data_stay_so():
    expected = np.array(jk.predict(plain(), QUERIES).interval())
    with jax.enable_x64(False):
        assert_allclose(jk.predict(jk.infer(GP, X, y), QUERIES).interval(), expected, atol=1e-5)
        narrow = jk.infer(GP, X.astype("f4"), y.astype("f4"))
        found = jk.predict(narrow, QUERIES.astype("f4")).interval()
    assert narrow.weights.dtype == np.float32
    assert_allclose(found, expected, rtol=0.1, atol=0.05)


def test_the_prior_of_a_fitted_model_is_not_given_quietly():
    for model in (plain().model,):
        with pytest.warns(UserWarning, match="prior of a fitted model"):
            found = jk.predict(model, QUERIES)
        assert_allclose(found.variance, model.kernel.variance)
        assert_allclose(jk.predict(copy.copy(model), QUERIES).mean, model.mean.value)


def test_a_band_shows_the_mixtures_quantiles():
    corners = plot.band(plain(), QUERIES).collections[0].get_paths()[0].vertices
    for end in jk.predict(plain(), QUERIES).interval():
        assert np.isin(end, corners[:, 1]).all()


def test_diagnostics_learn_the_hyperparameters_without_the_rows_that_they_judge():
    model = jk.fit(GP, X, y).model
    found = plot.diagnostics(model, X, y, folds=20)[0].lines[0].get_xdata()
    for i in (0, 7):
        rest = np.delete(X, i), np.delete(y, i)
        expected = jk.predict(jk.condition(jk.fit(model, *rest).model, *rest), X[i : i + 1])
        assert_allclose(found[i], expected.mean, atol=1e-3)
    mixed_means = plot.diagnostics(plain(), X, y, folds=4)[0].lines[0].get_xdata()
    assert np.corrcoef(found, mixed_means)[0, 1] > 0.8
    held_out, seen = (
        np.mean((mean - y) ** 2) for mean in (mixed_means, jk.predict(plain(), X).mean)
    )
    assert held_out > 1.3 * seen


def test_diagnostics_hold_out_folds_under_a_method_that_cannot_leave_one_out():
    X, y = sine(0, 400)
    kernel, methods = jk.RBF(1.5), (jk.Sparse(np.linspace(0, 10, 20)), jk.Exact())
    found, expected = (
        plot.diagnostics(jk.GP(kernel, noise_variance=0.25, inference=m), X, y)[0].lines[0]
        for m in methods
    )
    assert np.std(found.get_ydata() - expected.get_ydata()) < 0.1
    assert np.var(found.get_ydata()) == pytest.approx(np.var(expected.get_ydata()), rel=0.02)


# Long runs.


def held_out(posterior, X, y, *, noisy=True):
    """The coverage of the 95% intervals, and the mean log density."""
    prediction = jk.predict(posterior, X, noisy=noisy)
    lower, upper = prediction.interval()
    return np.mean((lower <= y) & (y <= upper)), np.mean(prediction.log_density(y))


def subsets(X, y, count, n):
    for seed in range(count):
        order = np.random.default_rng(seed).permutation(len(y))
        yield (X[order[:n]], y[order[:n]]), (X[order[n:]], y[order[n:]])


def scores(splits):
    """`held_out` for `infer`, and for `fit` and `condition`, on average."""
    found = [
        [
            held_out(p, *new)
            for p in (jk.infer(GP, *old), jk.condition(jk.fit(GP, *old).model, *old))
        ]
        for old, new in splits
    ]
    return np.mean(found, axis=0)


ALLOW_FITS = pytest.mark.filterwarnings(
    "ignore::jaxkern.ConvergenceWarning", "ignore::jaxkern.JitterWarning"
)


@pytest.mark.release
@ALLOW_FITS
def test_intervals_on_twenty_rows_of_a_wave_cover_as_a_dense_grid_does():
    new = [sine(1000 + seed, 200) for seed in range(100)]
    ours, known = scores((sine(seed), new[seed]) for seed in range(100))
    of_f = [
        held_out(jk.infer(GP, *sine(seed)), X, wave(X), noisy=False)[0]
        for seed, (X, _) in enumerate(new)
    ]
    assert abs(np.mean(of_f) - 0.935) < 0.02 and abs(ours[0] - 0.941) < 0.02 and ours[1] > known[1]


@pytest.mark.release
@ALLOW_FITS
def test_intervals_on_subsets_of_mcycle_cover_as_a_dense_grid_does(dataset):
    table = dataset("mcycle")
    ours, known = scores(subsets(table.times.to_numpy(), table.accel.to_numpy(), 60, 25))
    assert abs(ours[0] - 0.949) < 0.02 and ours[1] > known[1]


@pytest.mark.release
@ALLOW_FITS
def test_intervals_on_subsets_of_mtcars_cover_and_diagnostics_tell_when_they_do_not(dataset):
    table = dataset("mtcars")
    splits = list(
        subsets(
            table[["wt", "hp", "disp", "qsec", "drat"]].to_numpy(), table.mpg.to_numpy(), 30, 22
        )
    )
    ours, known = scores(splits)
    assert 0.893 - 0.02 < ours[0] < 0.97 and ours[1] > known[1]
    shown = []
    for old, _ in splits[:10]:
        coverage = plot.diagnostics(jk.fit(GP, *old).model, *old)[1]
        shown.append(coverage.lines[0].get_ydata()[-1])
        plot.axes.plt.close(coverage.figure)
    assert abs(np.mean(shown) - known[0]) < 0.08


@pytest.mark.release
def test_coverage_is_nominal_on_data_from_the_prior():
    rng, inside = np.random.default_rng(0), []
    for _ in range(150):
        lengthscale, variance, noise = np.exp([0.5, 0, -1.5] + rng.normal(size=3))
        x = rng.uniform(0, 10, 44)
        K = variance * np.exp(-(((x[:, None] - x) / lengthscale) ** 2) / 2)
        f = rng.multivariate_normal(np.zeros(44), K, method="eigh")
        y = f + noise**0.5 * rng.normal(size=44)
        posterior = jk.infer(GP, x[:12], y[:12], log_prior=log_prior)
        ends = [
            jk.predict(posterior, x[12:], noisy=noisy).interval(level)
            for noisy in (False, True)
            for level in (0.5, 0.95)
        ]
        pairs = zip(ends, (f, f, y, y), strict=True)
        inside.append([np.mean((lower < v[12:]) & (v[12:] < upper)) for (lower, upper), v in pairs])
    assert np.all(abs(np.mean(inside, axis=0) - [0.5, 0.95] * 2) < 3 * stats.sem(inside))


@pytest.mark.release
@pytest.mark.heavy
@pytest.mark.parametrize("is_counts", [False, True])
def test_quantiles_are_those_of_nuts(is_counts):
    import numpyro
    from numpyro import distributions, infer

    x = np.r_[X, QUERIES]

    def model():
        logs = numpyro.sample("logs", distributions.Normal(jnp.array([0.5, 0, -1.5]), 1))
        K = jnp.exp(logs[1] - ((x[:, None] - x) / jnp.exp(logs[0])) ** 2 / 2) + 1e-8 * np.eye(25)
        level = numpyro.sample("level", distributions.Normal(0, 2))
        z = numpyro.sample("z", distributions.Normal(jnp.zeros(25 if is_counts else 5), 1))
        if is_counts:
            f = numpyro.deterministic("f", level + jnp.linalg.cholesky(K) @ z)
            numpyro.sample("y", distributions.Poisson(jnp.exp(f[:20])), obs=COUNTS)
            return
        # At the training rows, f is integrated out.
        L = jnp.linalg.cholesky(K + jnp.exp(logs[2]) * np.diag(np.arange(25) < 20))
        numpyro.sample("y", distributions.MultivariateNormal(level, scale_tril=L[:20, :20]), obs=y)
        known = jax.scipy.linalg.solve_triangular(L[:20, :20], y - level, lower=True)
        numpyro.deterministic("f", level + L @ jnp.r_[known, z])

    def prior(gp):
        values = gp.kernel.lengthscale, gp.kernel.variance, getattr(gp, "noise_variance", 1.0)
        return log_normals(*values) - sum(map(jnp.log, values)) - gp.mean.value**2 / 8

    nuts = infer.NUTS(model, max_tree_depth=6)
    mcmc = infer.MCMC(nuts, num_warmup=500, num_samples=6000, progress_bar=False)
    mcmc.run(KEY)
    f = mcmc.get_samples()["f"][:, 20:]
    gp = jk.LatentGP(jk.RBF(), jk.Poisson(), jk.ConstantMean()) if is_counts else GP
    found = jk.predict(jk.infer(gp, X, COUNTS if is_counts else y, log_prior=prior), QUERIES)
    for level, tolerance in [(0.5, 0.04), (0.95, 0.015)]:
        lower, upper = found.interval(level)
        assert_allclose(np.mean([f < lower, f > upper], axis=1), (1 - level) / 2, atol=tolerance)
