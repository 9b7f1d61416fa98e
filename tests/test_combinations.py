"""Each cell of docs/combinations.md gives the dense answer, or is refused with a way that does."""

import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, special, stats

import jaxkern as jk

# Two rows are out of the others' reach, so four neighbours lose nothing, and yet are not all rows.
X, NEW = np.array([0.0, 40.0, 0.7, 1.5, 80.0, 2.3]), np.array([0.4])
y, NOISE, KEY = np.array([1.0, 3.0, 0.0, 2.0, 0.0, 1.0]), 0.5, jax.random.key(0)
KERNEL, EYE = jk.Matern52(1.5, 1.0), np.eye(6)
METHODS = {
    "Exact": jk.Exact(),
    "Iterative": jk.Iterative(),
    "Sparse": jk.Sparse(X),
    "StateSpace": jk.StateSpace(),
    "Vecchia": jk.Vecchia(4, rank=1),
    "Laplace": jk.Laplace(),
    "Variational": jk.Variational(),
}


def k(s, t=None):
    a = np.sqrt(5) / 1.5 * np.abs(s[:, None] - (s if t is None else t))
    return (1 + a + a**2 / 3) * np.exp(-a)


K = k(X)
C = K + NOISE * EYE


def density(C, y=y):
    return stats.multivariate_normal.logpdf(y, cov=C)


def at_new(C=C):
    weights = np.linalg.solve(C, k(X, NEW))[:, 0]
    return [weights @ y, 1 - weights @ k(X, NEW)[:, 0]]


class Normal(jk.Likelihood):
    """Under it, either approximation is the regression."""

    _is_log_concave = True

    def log_density(self, y, f):
        return jax.scipy.stats.norm.logpdf(y, f, NOISE**0.5)


def model(method, kernel=KERNEL, **options):
    if isinstance(method, jk.Laplace | jk.Variational):
        return jk.LatentGP(kernel, Normal(), inference=method, **options)
    return jk.GP(kernel, noise_variance=NOISE, inference=method, **options)


def evidence(gp, X=X, y=y, **options):
    return jk.log_marginal_likelihood(gp, X, y, **options)


def moments(posterior):
    prediction = jk.predict(posterior, NEW)
    return [prediction.mean[0], prediction.variance[0]]


def any_kernel(method):
    return evidence(model(method, jk.RBF())), density(
        np.exp(-((X[:, None] - X) ** 2) / 2) + NOISE * EYE
    )


def where(method):
    kept = X != 0.7
    return evidence(model(method), where=kept), density(C[kept][:, kept], y[kept])


def observe(method):
    # Differences of the kernel stand for its derivative in the last row.
    h, points = 1e-4, np.r_[X[:-1], X[-1] - 1e-4, X[-1] + 1e-4]
    A = np.eye(6, 7)
    A[-1, -2:] = np.array([-1, 1]) / (2 * h)
    method = (
        jk.Sparse(np.r_[X[:-1], X[-1] - 0.002, X[-1] + 0.002])
        if method is METHODS["Sparse"]
        else method
    )
    rows = jk.observe.stack(X[:-1], jk.observe.derivatives(X[-1:]))
    return evidence(model(method), rows), density(A @ k(points) @ A.T + NOISE * EYE)


def y_variance(method):
    return evidence(model(method), y_variance=y / 10), density(C + np.diag(y / 10))


def given(method):
    weight = 1 + y / 10
    found = evidence(model(method), y=y + X, given={"offset": X, "weight": weight})
    constant = np.sum((1 - weight) * np.log(2 * np.pi * NOISE) - np.log(weight)) / 2
    return found, density(K + np.diag(NOISE / weight)) + constant


def trend(method):
    return evidence(model(method, mean=jk.Trend())), density(C + 1e7) + np.log(2e7 * np.pi) / 2


def noise_function(method):
    gp = jk.GP(KERNEL, noise_variance=lambda x: 2 + jnp.sin(x[0]), inference=method)
    return evidence(gp), density(K + np.diag(2 + np.sin(X)))


def outputs(method):
    method = jk.Vecchia(8, rank=1) if method is METHODS["Vecchia"] else method
    gp, Y = jk.MultiOutputGP(KERNEL, 2, inference=method), np.c_[y, y[::-1]]
    return evidence(gp, y=Y), density(np.kron(K, gp.output_covariance[0]) + np.eye(12), Y.ravel())


def counts(method):
    spread = not isinstance(method, jk.Laplace)

    def marginals(rates):
        return K @ (y - rates), spread * np.diag(K - K @ np.linalg.solve(K + np.diag(1 / rates), K))

    rates = np.exp(optimize.root(lambda x: np.array([1, 0.5]) @ marginals(np.exp(x)) - x, 0 * y).x)
    f, v = marginals(rates)
    value = np.sum(y * f - rates - special.gammaln(y + 1) - (y - rates) * f / 2 + rates * v / 2)
    found = evidence(jk.LatentGP(KERNEL, jk.Poisson(), inference=method))
    return found, value - np.linalg.slogdet(EYE + K * rates)[1] / 2


def student_t(method):
    return evidence(jk.LatentGP(KERNEL, jk.StudentT(1e7, NOISE**0.5), inference=method)), density(C)


def several_latents(method):
    kernels, means = (
        (KERNEL, jk.Matern52(1.0, 1e-8)),
        (jk.ZeroMean(), jk.ConstantMean(np.log(NOISE))),
    )
    return evidence(jk.LatentGP(kernels, jk.Heteroscedastic(), means, inference=method)), density(C)


def batches(method):
    method = jk.Variational(X) if isinstance(method, jk.Variational) else method
    options = {"optimizer": optax.sgd(0.0), "steps": 40, "key": KEY, "batch_size": 6}
    return -jk.fit(model(method), X, y, **options).losses[-1], density(C)


def leave_one_out(method):
    precision = np.linalg.inv(C)
    expected = stats.norm.logpdf(
        precision @ y / precision.diagonal(), 0, precision.diagonal() ** -0.5
    )
    return jk.leave_one_out(model(method), X, y).log_density(y), expected


def update(method):
    return moments(jk.update(jk.condition(model(method), X[:5], y[:5]), X[5:], y[5:])), at_new()


def mean_function(method):
    return jk.condition(model(method), X, y).mean_function(NEW), at_new()[0]


def component(method):
    posterior = jk.condition(model(method, KERNEL + KERNEL), X, y)
    return moments(jk.component(posterior, 0)), at_new(C + K)


def functions(method):
    posterior = jk.condition(model(method), X, y)
    draws = jk.sample_functions(KEY, posterior, 20_000, num_features=8).evaluate(NEW)
    return [draws.mean(), draws.var()], at_new()


FEATURES = {
    "any kernel": any_kernel,
    "`where=`": where,
    "`observe`": observe,
    "`y_variance=`": y_variance,
    "`offset` and `weight`": given,
    "`Trend`": trend,
    "a noise function": noise_function,
    "`MultiOutputGP`": outputs,
    "labels and counts": counts,
    "the same, by `Laplace(method)`": lambda method: counts(jk.Laplace(method)),
    "`StudentT`": student_t,
    "`Softmax`, `Heteroscedastic`": several_latents,
    "`batch_size=`": batches,
    "`leave_one_out`": leave_one_out,
    "`update`": update,
    "`mean_function`": mean_function,
    "`component`": component,
    "`sample_functions`": functions,
}


def cells():
    page = (Path(__file__).parents[1] / "docs/combinations.md").read_text()
    head, _, *rows = (line[2:-2].split(" | ") for line in page.splitlines() if line[:1] == "|")
    for feature, *marks in rows:
        for method, mark in zip(head[1:], marks, strict=True):
            yield feature, method.strip("`"), mark


def test_the_table_has_every_pair():
    assert {cell[:2] for cell in cells()} == {(f, m) for f in FEATURES for m in METHODS}


@pytest.mark.slow
@pytest.mark.parametrize(("feature", "method"), [cell[:2] for cell in cells() if cell[2] == "yes"])
def test_a_pair_gives_the_dense_answer(feature, method):
    found, expected = FEATURES[feature](METHODS[method])
    # Draws have sampling error, and Iterative's variances may be a hundredth too large.
    is_estimate = feature == "`sample_functions`" or (feature, method) == (
        "`component`",
        "Iterative",
    )
    assert_allclose(found, expected, atol=0.015 if is_estimate else 1e-4)


@pytest.mark.parametrize(("feature", "method"), [cell[:2] for cell in cells() if cell[2] == "no"])
def test_a_pair_is_refused_with_one_that_works(feature, method):
    with pytest.raises(ValueError) as refusal:
        FEATURES[feature](METHODS[method])
    others = set(METHODS) - {method} | {"GP", "likelihood", "predict", "condition", "sample"}
    assert re.search(rf"\b({'|'.join(others)})\b", str(refusal.value))
