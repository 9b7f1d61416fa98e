"""Every function that takes data, on data that is bad or merely awkward."""

import jax
import numpy as np
import optax
import pytest
import scipy.integrate
import scipy.optimize
import scipy.stats

import jaxkern as jk
from jaxkern import plot

KERNEL, NOISE, KEY = jk.Matern32(1.3, 2.0), 0.3, jax.random.key(0)
QUERIES = np.array([0.25, 3.0])


def k(x, z):
    a = 3**0.5 * np.abs(np.subtract.outer(x, z)) / 1.3
    return 2 * (1 + a) * np.exp(-a)


def covariance(x):
    return k(x, x) + NOISE * np.eye(len(x))


def likelihood(x, y):
    return scipy.stats.multivariate_normal(cov=covariance(x)).logpdf(y)


def moments(x, y, queries=QUERIES):
    weights = np.linalg.solve(covariance(x), k(x, queries))
    return y @ weights, 2 - np.sum(weights * k(x, queries), axis=0)


def mean(x, y):
    return moments(x, y)[0]


def left_out(x, y):
    return np.hstack(
        [moments(np.delete(x, i), np.delete(y, i), x[i : i + 1])[0] for i in range(len(x))]
    )


def poisson_mode(x, y):
    a = scipy.optimize.root(lambda a: y - np.exp(k(x, x) @ a) - a, 0 * y, tol=1e-13).x
    return k(QUERIES, x) @ a


def first_component(x, _):
    H = np.eye(len(x)) - 1 / len(x)
    values, vectors = np.linalg.eigh(H @ k(x, x) @ H)
    return values[-1] * vectors[:, -1] ** 2


def gp(inference=jk.Exact(), kernel=KERNEL):
    return jk.GP(kernel, noise_variance=NOISE, inference=inference)


def at_queries(f):
    return jk.evaluate(f, QUERIES)


def predicted(posterior):
    prediction = jk.predict(posterior, QUERIES)
    return prediction.mean, prediction.variance


def updated(X, y):
    far = jk.condition(gp(), np.array([1e3], X.dtype), [0])
    return predicted(jk.update(far, X, y))


def misses(f, y):
    return jk.evaluate(f, f.centers) - y


METHODS = {
    "Exact": jk.Exact(),
    "Iterative": jk.Iterative(variance_tol=1e-6),
    "Sparse": jk.Sparse([0, 1, 2]),
    "StateSpace": jk.StateSpace(),
}

# Each is a call on (X, y), and its value in plain NumPy.
ON_ROWS = {
    "gram": (lambda X, _: jk.gram(KERNEL, X), lambda x, _: k(x, x)),
    "gram_diagonal": (lambda X, _: jk.gram_diagonal(KERNEL, X), lambda x, _: np.diag(k(x, x))),
    "kernel_pca": (
        lambda X, _: jk.evaluate(jk.kernel_pca(KERNEL, X, 1), X)[:, 0] ** 2,
        first_component,
    ),
    "polynomial_features": (
        lambda X, _: jk.polynomial_features(X, 2),
        lambda x, _: np.stack([x**0, 2**0.5 * x, x**2], axis=1),
    ),
    "select_inducing_points": (
        lambda X, _: jk.select_inducing_points(jk.Linear(), X, 1),
        lambda x, _: [[x.max()]],
    ),
    "predict a prior": (lambda X, _: jk.predict(gp(), X).variance, lambda x, _: 2 + 0 * x),
}
ON_PAIRS = {
    **{
        f"log_marginal_likelihood, {name}": (
            lambda X, y, method=method: jk.log_marginal_likelihood(gp(method), X, y),
            likelihood,
        )
        for name, method in METHODS.items()
    },
    **{
        f"condition, {name}": (
            lambda X, y, method=method: predicted(jk.condition(gp(method), X, y)),
            moments,
        )
        for name, method in METHODS.items()
    },
    "diagnose": (lambda X, y: jk.diagnose(gp(METHODS["Iterative"]), X, y).value, likelihood),
    "leave_one_out": (lambda X, y: jk.leave_one_out(gp(), X, y).mean, left_out),
    "component": (
        lambda X, y: (
            2
            * at_queries(
                jk.component(
                    jk.condition(gp(kernel=0.5 * KERNEL + 0.5 * KERNEL), X, y), 0
                ).mean_function
            )
        ),
        mean,
    ),
    "LatentGP": (
        lambda X, y: predicted(
            jk.condition(jk.LatentGP(KERNEL, jk.Poisson(), inference=jk.Laplace()), X, y)
        )[0],
        poisson_mode,
    ),
    "fit": (
        lambda X, y: (
            jk.fit(
                jk.GP(KERNEL, jk.ConstantMean(), NOISE),
                X,
                y,
                frozen=lambda m: (m.kernel, m.noise_variance),
            ).model.mean.value
        ),
        lambda x, y: np.average(y, weights=np.linalg.inv(covariance(x)).sum(axis=0)),
    ),
    "linear_ridge": (
        lambda X, y: jk.linear_ridge(X, y, NOISE),
        lambda x, y: [x @ y / (x @ x + NOISE)],
    ),
    "kernel_ridge": (lambda X, y: at_queries(jk.kernel_ridge(KERNEL, X, y, NOISE)), mean),
    "kernel_ridge_loo": (
        lambda X, y: jk.kernel_ridge_loo(KERNEL, X, y, NOISE),
        lambda x, y: np.mean((left_out(x, y) - y) ** 2),
    ),
    "erm": (lambda X, y: at_queries(jk.erm(KERNEL, X, y, optax.l2_loss, NOISE).value), mean),
}
# These name their arguments otherwise.
OTHERS = {
    "gram_matvec": (lambda X, y: jk.gram_matvec(KERNEL, X, X, y), lambda x, y: k(x, x) @ y),
    "update": (updated, moments),
    "evaluate": (
        lambda X, y: at_queries(jk.KernelFunction(KERNEL, X, y)),
        lambda x, y: k(QUERIES, x) @ y,
    ),
    "rkhs_norm": (
        lambda X, y: jk.rkhs_norm(jk.KernelFunction(KERNEL, X, y)),
        lambda x, y: (y @ k(x, x) @ y) ** 0.5,
    ),
    "integral": (
        lambda X, y: jk.KernelFunction(KERNEL, X, y).integral(0, 2),
        lambda x, y: scipy.integrate.quad(lambda t: k(t, x) @ y, 0, 2, points=[1])[0],
    ),
}
CALLS = (
    ON_ROWS
    | ON_PAIRS
    | OTHERS
    | {
        "least_squares": (
            lambda X, y: at_queries(
                jk.least_squares(jk.KernelFunction(KERNEL, X), misses, 2 * NOISE, args=y).value
            ),
            mean,
        ),
        "interpolate": (lambda X, _: jk.evaluate(jk.interpolate(KERNEL, X, X), X), lambda x, _: x),
        "min_norm": (
            lambda X, _: misses(jk.min_norm(jk.KernelFunction(KERNEL, X), misses, args=X).value, 0),
            lambda x, _: x,
        ),
    }
)
AWKWARD = {
    "one row": ([1.0], [2.0], np.float64),
    "ties": ([2, 0, 2, 1, 0], [1, 0, 3, 2, 0], np.float64),
    "all rows tied": ([1] * 5, [1, 0, 3, 2, 0], np.float64),
    "ties in float32": ([2, 0, 2, 1, 0], [1, 0, 3, 2, 0], np.float32),
}


@pytest.mark.slow
@pytest.mark.parametrize("data", AWKWARD)
@pytest.mark.parametrize("name", CALLS)
def test_awkward_data_gives_the_plain_formulas_value(name, data):
    (call, formula), (x, y, dtype) = CALLS[name], AWKWARD[data]
    found = np.asarray(call(np.array(x, dtype), np.array(y, dtype)))
    tolerance = 1e-5 if dtype == np.float64 else 3e-3
    assert found.dtype == dtype
    np.testing.assert_allclose(
        found, formula(np.array(x, float), np.array(y, float)), tolerance, tolerance
    )


@pytest.mark.slow
@pytest.mark.parametrize("data", AWKWARD)
def test_draws_on_awkward_data_have_the_posteriors_moments(data):
    x, y, dtype = AWKWARD[data]
    posterior, tied = jk.condition(gp(), np.array(x, dtype), y), np.tile(QUERIES, 2)
    expected = moments(np.array(x), np.array(y), tied)
    for draws in (
        jk.sample(KEY, posterior, tied, 4000),
        jk.sample_functions(KEY, posterior, 4000, num_features=64).evaluate(tied),
    ):
        assert draws.dtype == dtype
        np.testing.assert_allclose([draws.mean(axis=0), draws.var(axis=0)], expected, 0.1, 0.07)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_an_svm_lets_contradicting_ties_cancel(dtype):
    X = np.array([-1, 0, 0, 1], dtype)
    f = jk.svm(jk.Linear(), X, [0, 0, 1, 1], C=10).value
    np.testing.assert_allclose(f(1.0) - f(-1.0), 2, 3e-3)
    with pytest.raises(ValueError, match="y has 1 distinct label"):
        jk.svm(KERNEL, X[:1], [1])


BAD = {
    "NaN": ([0, np.nan, 1], "nan at row 1"),
    "infinity": ([0, 1, np.inf], "inf at row 2"),
    "empty": ([], r"shape \(0,\)"),
    "three axes": (np.ones((3, 2, 2)), r"shape \(3, 2, 2\)"),
    "text": (["a", "b", "c"], "holds text"),
}
GOOD = np.array([0.0, 1.0, 1.0])
TAKE_PAIRS = {name: call for name, (call, _) in (ON_PAIRS | OTHERS).items()} | {
    "update": lambda X, y: jk.update(jk.condition(gp(), GOOD, GOOD), X, y),
    "interpolate": lambda X, y: jk.interpolate(KERNEL, X, y),
    "svm": lambda X, y: jk.svm(KERNEL, X, y),
    "plot data": lambda X, y: plot.band(gp(), GOOD, data=(X, y)),
}
TAKE_ROWS = (
    {name: call for name, (call, _) in ON_ROWS.items()}
    | TAKE_PAIRS
    | {
        "predict": lambda X, _: jk.predict(jk.condition(gp(), GOOD, GOOD), X),
        "sample": lambda X, _: jk.sample(KEY, gp(), X, 1),
        "draws": lambda X, _: jk.sample_functions(KEY, gp(), 1).evaluate(X),
        "evaluate at": lambda X, _: jk.evaluate(jk.KernelFunction(KERNEL, GOOD), X),
        "gram's Z": lambda X, _: jk.gram(KERNEL, GOOD, X),
        "Sparse": lambda X, _: jk.Sparse(X),
        "plot.band": lambda X, _: plot.band(gp(), X),
        "plot.draws": lambda X, _: plot.draws(KEY, gp(), X),
        "plot.gram": lambda X, _: plot.gram(KERNEL, X),
    }
)


@pytest.mark.parametrize("name", TAKE_ROWS)
def test_bad_inputs_are_refused_with_the_cause(name):
    for X, cause in BAD.values():
        with pytest.raises(ValueError, match=rf"(X|X_new|Z|centers|points) (has )?{cause}"):
            TAKE_ROWS[name](X, GOOD)


@pytest.mark.parametrize("name", TAKE_PAIRS)
def test_bad_targets_are_refused_with_the_cause(name):
    for y, cause in [*BAD.values(), ([0, 1], r"(shape )?\(2,\)")]:
        if name == "plot data" and "nan" in cause:
            continue  # a picture leaves gaps out
        with pytest.raises(ValueError, match=rf"(y|y_new|V|coefficients) (has )?{cause}"):
            TAKE_PAIRS[name](GOOD, y)


F = jk.KernelFunction(KERNEL, [0.0, 1.0])
TAKE_NUMBERS = [
    ("ridge", lambda v: jk.linear_ridge(GOOD, GOOD, v)),
    ("ridge", lambda v: jk.kernel_ridge(KERNEL, GOOD, GOOD, v)),
    ("ridges", lambda v: jk.kernel_ridge_loo(KERNEL, GOOD, GOOD, v)),
    ("penalty", lambda v: jk.erm(KERNEL, GOOD, GOOD, optax.l2_loss, v)),
    ("penalty", lambda v: jk.least_squares(F, misses, v, args=1.0)),
    ("tol", lambda v: jk.min_norm(F, misses, args=1.0, tol=v)),
    ("max_steps", lambda v: jk.min_norm(F, misses, args=1.0, max_steps=v)),
    ("tol", lambda v: jk.interpolate(KERNEL, GOOD, GOOD, tol=v)),
    ("tol", lambda v: jk.svm(KERNEL, GOOD, GOOD, tol=v)),
    ("tol", lambda v: jk.Iterative(tol=v)),
    ("tol", lambda v: jk.LatentGP(KERNEL, jk.Poisson(), tol=v)),
    ("C", lambda v: jk.svm(KERNEL, GOOD, GOOD, C=v)),
    ("y_variance", lambda v: jk.condition(gp(), GOOD, GOOD, y_variance=v)),
    ("noise_variance", lambda v: jk.GP(KERNEL, noise_variance=v)),
    ("lengthscale", jk.RBF),
    ("variance", lambda v: KERNEL * v),
    ("offset", lambda v: jk.polynomial_features(GOOD, 2, v)),
    ("degree", lambda v: jk.polynomial_features(GOOD, v)),
    ("level", lambda v: jk.predict(gp(), GOOD).interval(v)),
    ("steps", lambda v: jk.fit(gp(), GOOD, GOOD, steps=v)),
    ("num_samples", lambda v: jk.sample(KEY, gp(), GOOD, v)),
    ("n", lambda v: jk.sample_functions(KEY, gp(), v)),
    ("n_components", lambda v: jk.kernel_pca(KERNEL, GOOD, v)),
    ("count", lambda v: jk.select_inducing_points(KERNEL, GOOD, v)),
    ("length", lambda v: jk.encode_strings(["a"], length=v)),
    ("bounds", lambda v: jk.bayesopt.suggest(KEY, [], [], v)),
    ("n_evaluations", lambda v: jk.bayesopt.minimize(KEY, sum, [[0, 1]], v)),
    ("bounds", lambda v: plot.surface(gp(), v)),
    ("adjacency", jk.GraphMatern),
    ("n_categories", jk.Categorical),
    ("frequency", jk.SpectralMixture),
]


@pytest.mark.parametrize(("name", "call"), TAKE_NUMBERS, ids=[name for name, _ in TAKE_NUMBERS])
def test_a_bad_setting_is_refused_by_name(name, call):
    for value in (np.nan, -1, "1", [], np.full((2, 2, 2), 0.5)):
        with pytest.raises(ValueError, match=rf"\b{name} (is|has|holds) "):
            call(value)
