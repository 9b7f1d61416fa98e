"""Every solver, as a function of a scale on its data, which fails if it is `starved` of steps."""

import jax
import jax.numpy as jnp
import numpy as np

import jaxkern as jk

KEY = jax.random.key(0)


def _rows(scale, n=25):
    x = np.linspace(0, 1, n).astype(scale.dtype)
    return x, np.sin(6 * x)


def _posterior_results(gp, x, y):
    posterior = jk.condition(gp, x, y)
    prediction = jk.predict(posterior, x[:2] + 0.01, full_covariance=True)
    return (
        jk.log_marginal_likelihood(gp, x, y),
        prediction.mean[0],
        prediction.covariance[0, 1],
        jk.predict(posterior, x[:1]).mean[0]
        if isinstance(gp.inference, jk.Vecchia)
        else posterior.mean_function(0.3),
        jk.sample(KEY, posterior, x[:2], 1)[0, 0],
    )


def iterative(scale, starved, throw, mesh=None):
    method = jk.Iterative(rank=2, max_steps=2 if starved else 1000, throw=throw, mesh=mesh)
    return _posterior_results(
        jk.GP(jk.Matern32(scale), noise_variance=1e-3, inference=method), *_rows(scale)
    )


def laplace(scale, starved, throw, inference=jk.Laplace()):
    x, y = _rows(scale)
    gp = jk.LatentGP(
        jk.Matern32(scale),
        jk.Poisson(),
        max_steps=2 if starved else 100,
        throw=throw,
        inference=inference,
    )
    return _posterior_results(gp, x, np.round(9 + 9 * y))


def variational(scale, starved, throw):
    return laplace(scale, starved, throw, jk.Variational([0.0, 0.5, 1.0]))


def _negative(method):
    def solve(scale, starved, throw):
        """A direct method fails when its matrix is not positive."""
        gp = jk.GP(
            jk.Matern32(scale, -scale if starved else scale), noise_variance=0.1, inference=method
        )
        return _posterior_results(gp, *_rows(scale))

    return solve


def ridge_by_iteration(scale, starved, throw):
    solver = jk.Iterative(rank=2, max_steps=2 if starved else 1000)
    f = jk.kernel_ridge(
        jk.Matern32(scale), *_rows(scale), 1e-3, mean=jk.ConstantMean(), solver=solver, throw=throw
    )
    return f(0.3), f.mean.value


def interpolate(scale, starved, throw):
    x = np.array([0, 0 if starved else 0.5, 1], scale.dtype)
    f = jk.interpolate(jk.Matern32(scale), x, [0, 1, 0], mean=jk.ConstantMean(), throw=throw)
    return f(0.3), f.mean.value


def _limits(starved, throw):
    return {"max_steps": 1 if starved else 200, "throw": throw}


def _steep(f, _):
    return jnp.exp(f(0.0)) - 9, f(1.0)


def min_norm(scale, starved, throw):
    f = jk.KernelFunction(jk.Matern32(scale), _rows(scale, 3)[0])
    return (jk.min_norm(f, _steep, **_limits(starved, throw)).value(0.3),)


def min_loss(scale, starved, throw):
    """With a pair, which the stages of a penalty solve."""
    f = jk.KernelFunction(jk.Matern32(scale), _rows(scale, 3)[0])
    found = jk.min_loss(
        f,
        lambda f, _: jnp.cosh(f(0.0) - 3) + (f(1.0) - 1) ** 2,
        0.1,
        complementarity=lambda f, _: (f(0.0), f(1.0)),
        **_limits(starved, throw),
    )
    return (found.value(0.3),)


def matrix_free(scale, starved, throw):
    f, solver = jk.KernelFunction(jk.Matern32(scale), _rows(scale, 3)[0]), jk.Iterative()
    return (jk.min_norm(f, _steep, solver=solver, **_limits(starved, throw)).value(0.3),)


def least_squares(scale, starved, throw):
    f = jk.KernelFunction(jk.Matern32(scale), _rows(scale, 3)[0])
    return (jk.least_squares(f, _steep, 0.1, **_limits(starved, throw)).value(0.3),)


def erm(scale, starved, throw):
    def loss(value, target):
        return jnp.cosh(value - 3 * target)

    return (
        jk.erm(jk.Matern32(scale), *_rows(scale), loss, 0.1, **_limits(starved, throw)).value(0.3),
    )


def svm(scale, starved, throw):
    x, y = _rows(scale)
    # With few rows on the margin, the gap can be exactly zero, which meets any tolerance.
    tol, kernel = 1e-30 if starved else None, jk.Matern32(scale / 20)
    return (jk.svm(kernel, x, y > 0, C=9.0, tol=tol, throw=throw).value(0.3),)


DIRECT = {
    "Exact": _negative(jk.Exact()),
    "Sparse": _negative(jk.Sparse([0.0, 0.5, 1.0])),
    "Vecchia": _negative(jk.Vecchia(3, rank=2)),
    "StateSpace": _negative(jk.StateSpace()),
}
# These hand back their best point beside a flag, so their values stay numbers with throw=False.
FLAGGED = {
    solve.__name__: solve for solve in (min_norm, min_loss, matrix_free, least_squares, erm, svm)
}
SOLVERS = (
    DIRECT
    | FLAGGED
    | {f.__name__: f for f in (iterative, laplace, variational, ridge_by_iteration, interpolate)}
)
