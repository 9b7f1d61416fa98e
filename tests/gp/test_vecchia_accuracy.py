"""The default `Vecchia` is near the dense answer, knows how near, or refuses."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.linalg import solve_triangular
from scipy.special import expit

import jaxkern as jk
from jaxkern.inference.vecchia import neighbours, scales
from jaxkern.runtime import programs

N, M = 2000, 200


def uniform(*shape):
    return np.random.default_rng(shape).uniform(size=shape)


def stations(count, days):
    places = uniform(count, 2) * [9, 7] + [6, 47]
    return np.c_[np.repeat(places, days, axis=0), np.tile(np.arange(days), count)]


def plane(lengthscale):
    return jk.Matern32(np.broadcast_to(lengthscale, 2))


WEATHER = jk.Columns(jk.Geographic(jk.Matern32(400.0)), [0, 1]) * jk.Columns(jk.Matern12(2.0), [2])
SEASONS = jk.Periodic(1.0, period=365.0) + jk.Matern12(5.0, 0.05)
AROUND = uniform(2 * N, 2)[np.hypot(*(uniform(2 * N, 2) - 0.5).T) > 0.25][:N]
HOLE = np.stack(np.meshgrid(*(np.linspace(0.25, 0.75, k) for k in (20, 10))), -1).reshape(-1, 2)
# The kernel, the rows, the rows to predict, and the noise variance.
LAYOUTS = {
    "square": (plane(0.1), uniform(N, 2), uniform(M, 2), 0.01),
    "stretched": (plane([0.1, 100]), uniform(N, 2) * [1, 1e3], uniform(M, 2) * [1, 1e3], 0.01),
    "repeats": (plane(0.3), np.repeat(uniform(40, 2), 50, axis=0), uniform(M, 2), 0.1),
    "noisy": (plane(0.1), uniform(N, 2), uniform(M, 2), 5.0),
    "four columns": (jk.Matern32([0.03, 3, 3, 3]), uniform(N, 4), uniform(M, 4), 0.01),
    "seasons": (SEASONS, np.arange(N) + 0.0, np.arange(N, N + M) + 0.0, 0.01),
    "hole": (jk.Matern52(0.3), AROUND, HOLE, 0.01),
    "smooth hole": (jk.RBF(0.2), AROUND, HOLE, 0.01),
    "stations": (WEATHER, stations(20, 50), stations(4, 50), 0.01),
}


@functools.cache
def dense(name):
    """Targets from the model, their log density, and the means and variances at the new rows."""
    kernel, X, new, noise = LAYOUTS[name]
    L = np.linalg.cholesky(np.asarray(jk.gram(kernel, X)) + noise * np.eye(len(X)))
    z = np.random.default_rng(0).normal(size=len(X))
    w = solve_triangular(L, np.asarray(jk.gram(kernel, X, new)), lower=True)
    value = -z @ z / 2 - np.log(np.diag(L) * math.sqrt(2 * math.pi)).sum()
    return L @ z, value, w.T @ z, np.asarray(jk.gram_diagonal(kernel, new)) - np.sum(w**2, axis=0)


def model(name, **options):
    return jk.GP(LAYOUTS[name][0], noise_variance=LAYOUTS[name][3], inference=jk.Vecchia(**options))


def assert_near(found, mean, variance):
    assert np.sqrt(np.mean((found.mean - mean) ** 2 / variance)) < 0.25
    assert np.median(found.variance / variance) == pytest.approx(1, abs=0.15)


def cases(*names, mark):
    return [pytest.param(name, marks=mark) for name in names]


@pytest.mark.parametrize(
    ("name", "rank"),
    [pytest.param(name, None, marks=pytest.mark.slow) for name in list(LAYOUTS)[:4]]
    + [pytest.param(name, None, marks=pytest.mark.release) for name in list(LAYOUTS)[4:]]
    # On so few rows, the default may hand these two to `Exact`.
    + [pytest.param(name, 256, marks=pytest.mark.release) for name in ("four columns", "stations")],
)
def test_a_layout_has_the_dense_answer(name, rank):
    (_, X, new, _), (y, value, mean, variance) = LAYOUTS[name], dense(name)
    gp = model(name, rank=rank)
    found, prediction = (
        jk.log_marginal_likelihood(gp, X, y),
        jk.predict(jk.condition(gp, X, y), new),
    )
    assert found == pytest.approx(value, abs=10)
    assert_near(prediction, mean, variance)


@pytest.mark.release
@pytest.mark.parametrize("name", ["hole", "smooth hole", "seasons"])
def test_a_site_is_predicted_alike_alone_and_in_a_grid(name):
    (_, X, new, _), (y, _, mean, variance) = LAYOUTS[name], dense(name)
    posterior, rows = jk.condition(model(name), X, y), np.arange(0, M, 11)
    each = [jk.predict(posterior, new[i : i + 1]) for i in rows]
    alone, grid = jax.tree.map(lambda *a: np.concatenate(a), *each), jk.predict(posterior, new)
    assert_near(alone, mean[rows], variance[rows])
    assert_allclose((alone.mean - grid.mean[rows]) / np.sqrt(variance[rows]), 0, atol=0.25)


@pytest.mark.parametrize(
    ("kernel", "X", "lengths"),
    [
        (jk.Matern12(0.2), uniform(N, 3) * [1, 3, 0.1], [1, 1, 1]),
        (jk.RBF([0.01, 1e4, 3]), uniform(N, 3) * [1, 1e5, 1], [0.01, 1e4, 3]),
        (jk.Matern32([30, 30, 2]) + jk.Constant(100), stations(40, 50), [30, 30, 2]),
    ],
)
def test_the_scales_are_those_of_the_lengthscales(kernel, X, lengths):
    found = jax.jit(scales.scales_of, static_argnums=3)(kernel, X, np.ones(N, bool), 30)
    assert_allclose(found, 2 * np.log2(np.min(lengths) / np.array(lengths)), atol=1)  # one step
    assert_array_equal(found[:, None] == found, np.equal.outer(lengths, lengths))


@pytest.mark.slow
def test_the_default_spends_on_a_rank_only_where_neighbours_fall_short():
    found = {n: jk.diagnose(model(n), LAYOUTS[n][1], dense(n)[0]) for n in ("square", "repeats")}
    assert [int(each.rank) for each in found.values()] == [0, 256]
    for name, each in found.items():
        assert each.converged and each.value == pytest.approx(dense(name)[1], abs=10)


@pytest.mark.slow
def test_update_chooses_the_size_for_all_the_rows():
    (_, X, new, _), (y, _, mean, variance) = LAYOUTS["repeats"], dense("repeats")
    posterior = jk.update(jk.condition(model("repeats"), X[:200], y[:200]), X[200:], y[200:])
    whole = jk.condition(model("repeats"), X, y)
    assert posterior.model.inference == whole.model.inference
    assert_near(jk.predict(posterior, new), mean, variance)


@pytest.mark.slow
def test_the_estimated_error_is_the_divergence_from_the_dense_model():
    # Its expectation is the difference of the log determinants, which zero targets give.
    (kernel, X, _, noise), zeros = LAYOUTS["square"], np.zeros(N)
    found = jk.diagnose(model("square", neighbors=5, rank=0), X, zeros)
    C = np.asarray(jk.gram(kernel, X)) + noise * np.eye(N)
    lacking = -np.linalg.slogdet(2 * np.pi * C)[1] / 2 - found.value
    assert lacking > 100 and not found.converged
    assert found.likelihood_error == pytest.approx(float(lacking), rel=0.25)


@pytest.mark.release
def test_under_jit_the_program_makes_the_same_choice_or_gives_no_number():
    likelihood = jax.jit(jax.value_and_grad(jk.log_marginal_likelihood))
    for name in ("square", "repeats"):
        arguments = model(name), LAYOUTS[name][1], dense(name)[0]
        found, expected = (
            likelihood(*arguments),
            jax.value_and_grad(jk.log_marginal_likelihood)(*arguments),
        )
        assert_allclose(*(np.hstack(jax.tree.leaves(a)) for a in (found, expected)), rtol=1e-8)
    poor = model("square", neighbors=1), LAYOUTS["square"][1], dense("square")[0]
    assert jax.jit(jk.log_marginal_likelihood)(*poor) == -np.inf


@pytest.mark.release
def test_what_no_size_serves_is_refused_and_can_be_diagnosed():
    X, y = uniform(5000, 12), np.zeros(5000)
    gp = jk.GP(jk.Matern32(1.0), noise_variance=1e-3, inference=jk.Vecchia())
    with pytest.raises(ValueError, match="too far from exact.*rank of 768.*Iterative"):
        jk.log_marginal_likelihood(gp, X, y)
    assert not jk.diagnose(gp, X, y).converged


@pytest.mark.slow
@pytest.mark.parametrize("rank", [None, 20])
def test_a_site_that_is_entered_twice_without_noise_takes_a_trend(rank):
    X = uniform(150, 2)[np.r_[:149, 3]]
    y, methods = np.sin(5 * X[:, 0]) + X[:, 1], (jk.Vecchia(rank=rank), jk.Exact())
    with pytest.warns(jk.JitterWarning):
        found, exact = (jk.condition(jk.GP(plane(0.3), jk.Trend(), 0, m), X, y) for m in methods)
    for ours, expected in (found.trend, exact.trend), (jk.predict(p, HOLE) for p in (found, exact)):
        assert_near(ours, expected.mean, expected.variance)


@pytest.mark.parametrize(
    "traced", cases(False, mark=pytest.mark.slow) + cases(True, mark=pytest.mark.release)
)
def test_a_fit_ends_with_neighbours_that_suit_its_result(traced):
    (_, X, *_), y = LAYOUTS["stretched"], dense("stretched")[0]
    gps = (jk.GP(plane(1.0), inference=m) for m in (jk.Vecchia(20, rank=0), jk.Exact()))
    found, expected = (
        fit(gp, X[:400], y[:400])
        for fit, gp in zip((jax.jit(jk.fit) if traced else jk.fit, jk.fit), gps, strict=True)
    )
    assert found.converged and found.model.inference == jk.Vecchia(20, rank=0)
    assert found.losses[-1] == pytest.approx(float(expected.losses[-1]), abs=2)
    assert_allclose(found.model.kernel.lengthscale, expected.model.kernel.lengthscale, rtol=0.05)


@pytest.mark.release
def test_a_fit_adds_a_rank_if_its_result_needs_one():
    (_, X, *_), y = LAYOUTS["repeats"], dense("repeats")[0]
    found = jk.fit(jk.GP(plane(1.0), inference=jk.Vecchia()), X, y)
    exact = jk.GP(found.model.kernel, noise_variance=found.model.noise_variance)
    value, slopes = jax.value_and_grad(jk.log_marginal_likelihood)(exact, X, y)
    assert -found.losses[-1] == pytest.approx(float(value), abs=0.01)
    # The search ends where a step promises less than 1e-5 nats a row.
    assert_allclose((slopes.kernel.lengthscale * exact.kernel.lengthscale) ** 2, 0, atol=1e-5 * N)


@pytest.mark.release
def test_draws_with_a_rank_and_a_trend_have_the_predicted_covariance():
    (_, X, *_), y, new = LAYOUTS["square"], dense("square")[0], uniform(12, 2) * 1.5
    prior = jk.GP(plane(0.5), inference=jk.Vecchia(8, rank=4))
    posterior = jk.condition(jk.GP(plane(0.5), jk.Trend(), 1.0, prior.inference), X[:40], y[:40])
    for source in (prior, posterior):
        expected = jk.predict(source, new, full_covariance=True)
        errors = (jk.sample(jax.random.key(0), source, new, 40_000) - expected.mean) / expected.std
        correlation = expected.covariance / np.outer(expected.std, expected.std)
        assert_allclose(errors.T @ errors / len(errors), correlation, atol=0.03)


@pytest.mark.release
@pytest.mark.parametrize(
    "feature", ["outputs", "derivatives", "component", "leave one out", "gaps"]
)
def test_other_features_take_a_rank(feature):
    X, new, kernel = uniform(300, 2), uniform(20, 2), plane([0.2, 0.6]) + jk.RBF(0.5)
    Y = np.asarray(jk.sample(jax.random.key(0), jk.GP(kernel), X, 2)).T

    def answers(method):
        gp, data, where = jk.GP(kernel, jk.Trend(), 0.05, method), (X, Y[:, 0]), None
        if feature == "outputs":
            gp, data = jk.MultiOutputGP(kernel, 2, noise_variance=0.05, inference=method), (X, Y)
        if feature == "derivatives":
            data = jk.observe.stack(X[:280], jk.observe.derivatives(X[:20])), Y[:, 0]
        if feature == "gaps":
            where = X[:, 0] < 0.7
        if feature == "leave one out":
            return 0, jk.leave_one_out(gp, *data)
        posterior = jk.condition(gp, *data, where=where)
        posterior = jk.component(posterior, 1) if feature == "component" else posterior
        return jk.log_marginal_likelihood(gp, *data, where=where), jk.predict(posterior, new)

    (value, found), (exact, expected) = map(answers, (jk.Vecchia(rank=60), jk.Exact()))
    rows = Y.size if feature == "outputs" else len(Y)
    assert value == pytest.approx(float(exact), abs=10 * rows / N)
    assert_near(found, expected.mean, expected.variance)


@pytest.mark.parametrize(
    ("likelihood", "approximation"),
    [
        pytest.param(jk.Bernoulli(), jk.Variational, marks=pytest.mark.slow),
        pytest.param(jk.Poisson(), jk.Variational, marks=pytest.mark.release),
        pytest.param(jk.Poisson(), jk.Laplace, marks=pytest.mark.release),
    ],
)
def test_labels_and_counts_have_the_dense_answer(likelihood, approximation):
    X, new, random = uniform(N, 2)[:700], uniform(M, 2), np.random.default_rng(0)
    f = np.linalg.cholesky(np.asarray(jk.gram(plane(0.1), X))) @ random.normal(size=len(X))
    y = (
        random.binomial(1, expit(f))
        if likelihood == jk.Bernoulli()
        else random.poisson(np.exp(f + 2))
    )

    def answers(method):
        gp = jk.LatentGP(plane(0.1), likelihood, inference=approximation(method=method))
        value, slopes = jax.value_and_grad(jk.log_marginal_likelihood)(gp, X, y)
        return value, slopes.kernel.lengthscale * 0.1, jk.predict(jk.condition(gp, X, y), new)

    found, expected = answers(jk.Vecchia(rank=50)), answers(jk.Exact())
    assert found[0] == pytest.approx(float(expected[0]), abs=2)
    assert_allclose(found[1], expected[1], atol=2)
    assert_near(found[2], expected[2].mean, expected[2].variance)


def steps(jaxpr):
    """The steps that scans take in turn, and how many times a loop of unknown length is entered."""
    counts = np.zeros(2, int)
    for equation in jaxpr.eqns:
        parts = jax.tree.leaves(list(equation.params.values()))
        inner = [steps(part) for part in parts if hasattr(part, "eqns")]
        name, inside = equation.primitive.name, sum(inner, np.zeros(2, int))
        if name == "scan":
            length, unroll = equation.params["length"], equation.params["unroll"]
            inside = length * inside + [length > unroll and length // unroll, 0]
        counts += inside + [0, name == "while"]
    return counts


@pytest.mark.parametrize("rank", [0, 64])
def test_an_accelerator_takes_few_large_steps(monkeypatch, rank):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(programs, "_jitted", functools.cache(programs._jitted.__wrapped__))
    monkeypatch.setattr(programs, "require_fit", lambda *_: False)  # nothing is run
    gp = jk.GP(jk.Matern12(0.1), inference=jk.Vecchia(rank=rank))
    X, y, new = (jax.ShapeDtypeStruct(s, jnp.float64) for s in ((10**6, 2), (10**6,), (10**5, 2)))
    gradient = jax.make_jaxpr(jax.grad(jk.log_marginal_likelihood))(gp, X, y)
    prediction = jax.make_jaxpr(jk.predict)(jax.eval_shape(jk.condition, gp, X, y), new)
    assert (steps(gradient.jaxpr) <= [300, 0]).all() and (steps(prediction.jaxpr) <= [300, 4]).all()


def test_predicted_rows_fall_into_few_levels_that_depend_on_lower_ones():
    new, search = uniform(10_000, 2), neighbours.Search(((1.0, 1.0),), 30, "maxmin")
    _, earlier, _, levels = neighbours._graph(new, new, search, 10_000)
    assert (np.diff(levels) >= 0).all() and levels[-1] < 500
    assert (np.where(earlier < 0, 0, levels[earlier]) < levels[:, None]).all()
