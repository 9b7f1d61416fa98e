"""The linear system that ridge regression and interpolation share.

    (K + ridge·I) α = y − m(X; β),    (∂m/∂β)ᵀ α = 0

The second equation makes β the generalised least-squares estimate.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.scipy.linalg import cho_solve, solve_triangular
from jaxtyping import Array, Bool, Float

from jaxkern.covariance.matrices import dense, jitter_scale
from jaxkern.function import KernelFunction
from jaxkern.kernels.encoded.functionals import slots_of
from jaxkern.numerics.execution.programs import program
from jaxkern.numerics.linalg.cholesky import add_diagonal, jittered_cholesky
from jaxkern.numerics.optimise import gauss_newton
from jaxkern.numerics.optimise.affine import is_affine
from jaxkern.numerics.optimise.implicit import constant, differentiable
from jaxkern.numerics.poison import unless
from jaxkern.numerics.precision import default_tolerance
from jaxkern.rkhs.coordinates import Parts
from jaxkern.rkhs.estimators.trend import FreeMean, padded


def with_affine_mean(
    solve: Callable[[Array], tuple[Array, Any]], trend: FreeMean, y: Float[Array, "n p"]
) -> tuple[Float[Array, " q"], Float[Array, "n p"], Any]:
    """β, α and the report of `solve`, which is called once, on all columns together."""
    beta = trend.start()
    if len(beta) == 0:
        return beta, *solve(y - trend(beta))
    Q, T = trend.basis(beta)
    # Ordinary least squares first, so that an offset in y costs the solve no digits.
    beta = constant(beta + T @ jnp.tensordot(y - trend(beta), Q, 2))
    right = jnp.concatenate([(y - trend(beta))[..., None], Q], axis=2)
    solved, report = solve(right.reshape(len(y), -1))
    solved = solved.reshape(right.shape)
    products = jnp.einsum("npr,nps->rs", Q, solved)
    change = jnp.linalg.solve(padded(products[:, 1:], T), products[:, 0])
    return beta + T @ change, solved[..., 0] - solved[..., 1:] @ change, report


def _nonlinear_mean(A: Array, trend: FreeMean, y: Array) -> Float[Array, " q"]:
    """The β that minimises ‖L⁻¹(y − m)‖, where LLᵀ = A; NaN if the search fails."""
    L, _ = jittered_cholesky(A, jnp.mean(jnp.diagonal(A)))
    residuals = jax.tree_util.Partial(_whitened, L, trend, y)
    zero, tol = jnp.zeros((), y.dtype), default_tolerance(y.dtype)
    beta, report = gauss_newton.minimise(constant(residuals), trend.start(), 0, zero, tol, 200)
    unpenalised = jax.tree_util.Partial(jnp.zeros_like)
    optimum = gauss_newton.LeastSquaresOptimum(unpenalised, residuals, zero, 0)
    return differentiable(optimum, jnp.where(report.converged, beta, jnp.nan), report.converged)


def _whitened(L: Array, trend: FreeMean, y: Array, beta: Array) -> Array:
    return solve_triangular(L, y - trend(beta), lower=True).ravel()


@program(mend="Use fewer rows, or kernel_ridge with solver=Iterative(), which never stores K.")
def fit_dense(
    f: KernelFunction,
    y: Float[Array, "n *p"],
    ridge: Array | float,
    relative: Array | float,
    absolute: Array | float,
    parts: Parts,
) -> tuple[KernelFunction, Bool[Array, ""], Float[Array, ""]]:
    """The function, whether it failed, and by how much it misses its equations.

    It fails, and has NaN for coefficients, if an output misses by more than `absolute` plus
    `relative` times the size of its y − m.
    """
    trend, y = FreeMean(f, parts), y.reshape(len(y), -1)
    A = add_diagonal(dense(trend.kernel, f.centers), ridge)
    # Jitter, if a singular A needs any, is of the size of rounding, and the miss accounts for it.
    L, _ = jittered_cholesky(
        constant(A), constant(jitter_scale(jnp.diagonal(A), slots_of(f.centers)))
    )

    def solve(B: Array) -> tuple[Array, None]:
        inverse = lambda _, B: cho_solve((L, True), B)  # noqa: E731
        return jax.lax.custom_linear_solve(lambda V: A @ V, B, inverse, symmetric=True), None

    if len(trend.start()) == 0 or is_affine(trend, trend.start()):
        beta, alpha, _ = with_affine_mean(solve, trend, y)
    else:
        beta = _nonlinear_mean(A, trend, y)
        alpha, _ = solve(y - trend(beta))
    target, eps = y - trend(beta), jnp.finfo(y.dtype).eps
    # Another order of summation may round Kα differently, so its last bit counts as a miss too.
    last_bit = eps / 4 * jnp.abs(alpha) * jnp.diagonal(A)[:, None]
    miss = jnp.max(jnp.maximum(jnp.abs(A @ alpha - target), last_bit), axis=0)
    size = jnp.max(jnp.abs(target) + 100 * eps / default_tolerance(y.dtype) * jnp.abs(y), axis=0)
    failed = ~jnp.all(miss <= absolute + relative * size)
    return trend.fitted(*unless(failed, (beta, alpha))), failed, constant(jnp.max(miss))
