"""Kernel ridge regression, and its leave-one-out error along a path of ridges."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxkern.core.errors import InfeasibleError, raise_if, unless
from jaxkern.core.inputs import as_nonnegative
from jaxkern.core.precision import default_tolerance
from jaxkern.covariance.matrices import dense
from jaxkern.covariance.solve import Solver
from jaxkern.function import KernelFunction
from jaxkern.kernels.base import Kernel
from jaxkern.linalg.cholesky import add_diagonal
from jaxkern.means import Mean, ZeroMean
from jaxkern.rkhs.coordinates import Part, Parts, count
from jaxkern.rkhs.regression import FreeMean, check_regression, fit_dense, padded, with_affine_mean
from jaxkern.rkhs.statement import check_scalar
from jaxkern.runtime.float64 import follows_data
from jaxkern.runtime.jaxprs import is_affine
from jaxkern.runtime.pinning import remembering
from jaxkern.runtime.programs import program
from jaxkern.runtime.status import Report

_MESSAGE = (
    "kernel_ridge could not solve (K + ridge·I)α = y − m(X): the ridge is too small for working "
    "precision, the kernel is not positive semi-definite, or a nonlinear mean needs a better "
    "start. Raise ridge, or work in float64."
)


@follows_data
def kernel_ridge(
    kernel: Kernel,
    X: Any,
    y: Any,
    ridge: Any,
    *,
    mean: Mean = ZeroMean(),
    frozen: Callable[[Any], Any] | None = None,
    solver: Solver | None = None,
    throw: bool = True,
) -> KernelFunction:
    """Minimise ‖f(X) − y‖² + ridge·αᵀKα, so that (K + ridge·I)α = y − m(X).

    With a fixed mean it is the posterior mean of a GP whose noise variance is `ridge`.

    Args:
        kernel: k.
        X: The points, of shape `(n, d)` or `(n,)`.
        y: The targets, of shape `(n,)`, or `(n, p)` for p outputs.
        ridge: Zero or positive. It is scikit-learn's `alpha`.
        mean: Its parameters are solved for too, unpenalised: `ConstantMean()` is an intercept,
            and `ConstantMean(jnp.zeros(p))` is one for each output.
        frozen: Selects parameters of the mean to hold, as `lambda f: f.mean`.
        solver: `Iterative()` solves without storing K. The default is Cholesky's factorisation.
        throw: Whether to raise if the system cannot be solved. Otherwise the coefficients are NaN.

    Example:
        ```python
        x = jnp.linspace(0.0, 1.0, 20)
        f = jk.kernel_ridge(jk.RBF(0.3), x, 10 + jnp.sin(6 * x), 1e-3, mean=jk.ConstantMean())
        ```
    """
    f, y, parts = check_regression(kernel, X, y, mean, frozen)
    ridge = check_scalar(ridge, "ridge", y.dtype)
    if solver is not None:
        if not isinstance(solver, Solver):
            raise ValueError(f"solver is {solver!r}, but must be Iterative(...) or None.")
        found, report = _matrix_free(f, y, ridge, solver, parts=parts)
        f = remembering(found, f._schema)
        return solver._checked(f, report) if throw else f
    return dense_ridge(f, y, ridge, parts, throw)


def dense_ridge(
    f: KernelFunction, y: Array, ridge: Any, parts: Parts, throw: bool
) -> KernelFunction:
    """`kernel_ridge` by Cholesky, for checked arguments and one ridge or one for each row."""
    allowed = float(jnp.finfo(y.dtype).eps) ** 0.25
    found, failed, miss = fit_dense(f, y, ridge, allowed, 0.0, parts=parts)
    f = remembering(found, f._schema)
    if not throw:
        return f
    detail = lambda: f"The equations miss by {miss:.3g}."  # noqa: E731
    return raise_if(f, failed, _MESSAGE, detail=detail, error=InfeasibleError)


def _affine_trend(f: KernelFunction, parts: Parts, user: str) -> FreeMean:
    trend = FreeMean(f, parts)
    if len(trend.start()) > 0 and not is_affine(trend, trend.start()):
        raise ValueError(
            f"mean is not linear in its parameters, as {user} needs it to be. Hold the nonlinear "
            "ones, as in frozen=lambda f: f.mean."
        )
    return trend


@program(mend="Lower rank, or give a mesh.")
def _matrix_free(
    f: KernelFunction, y: Array, ridge: Array, solver: Solver, parts: Parts
) -> tuple[KernelFunction, Report]:
    trend = _affine_trend(f, parts, "an iterative solver")
    solve = functools.partial(solver._solve, trend.kernel, f.centers, ridge)
    beta, alpha, report = with_affine_mean(solve, trend, y.reshape(len(y), -1))
    return trend.fitted(*unless(~report.converged, (beta, alpha))), report


@follows_data
def kernel_ridge_loo(
    kernel: Kernel,
    X: Any,
    y: Any,
    ridges: Any,
    *,
    mean: Mean = ZeroMean(),
    frozen: Callable[[Any], Any] | None = None,
) -> Float[Array, "*r"]:
    """The mean squared leave-one-out error of `kernel_ridge` for each of `ridges`.

    One eigendecomposition serves the whole path, and each ridge then costs O(n²). The mean, which
    must be linear in its free parameters, is refitted without each row. A ridge too small for
    working precision gets `inf`. The other arguments are those of `kernel_ridge`.

    Example:
        ```python
        x, ridges = jnp.linspace(0.0, 1.0, 20), jnp.logspace(-6, 1, 30)
        y = jnp.sin(6 * x) + 0.1 * jax.random.normal(jax.random.key(0), (20,))
        best = ridges[jnp.argmin(jk.kernel_ridge_loo(jk.RBF(0.3), x, y, ridges))]
        ```
    """
    f, y, parts = check_regression(kernel, X, y, mean, frozen)
    ridges = as_nonnegative(ridges, "ridges", y.dtype)
    if ridges.ndim > 1 or ridges.size == 0:
        raise ValueError(f"ridges has shape {ridges.shape}, but must be a number or a vector.")
    if y.size - y.size // len(y) < count(f, parts, Part.FREE):
        raise ValueError(
            f"y has shape {y.shape}, too few rows to refit the mean without one of them. Hold it "
            "with frozen=lambda f: f.mean."
        )
    return _path(f, y, ridges.ravel(), parts=parts).reshape(ridges.shape)


@program(mend="Choose the ridge on a subset of rows.")
def _path(f: KernelFunction, y: Array, ridges: Array, parts: Parts) -> Float[Array, " r"]:
    trend, y = _affine_trend(f, parts, "kernel_ridge_loo"), y.reshape(len(y), -1)
    beta = trend.start()
    Q, T = trend.basis(beta) if len(beta) else (y[..., None][..., :0], jnp.zeros((0, 0), y.dtype))
    beta = jax.lax.stop_gradient(beta + T @ jnp.tensordot(y - trend(beta), Q, 2))
    right = jnp.concatenate([(y - trend(beta))[..., None], Q], axis=2)
    return _errors(dense(trend.kernel, f.centers), ridges, right, T)


def _error(right: Array, solved: Array, diagonal: Array, T: Array) -> Float[Array, ""]:
    """The error from `right` = [y − m, Q], A⁻¹ times it, and the diagonal of A⁻¹.

    With P = A⁻¹ − A⁻¹Q(QᵀA⁻¹Q)⁻¹QᵀA⁻¹, the error at row i is Pᵢᵢ⁻¹αᵢ, in blocks of outputs.
    """
    products, B = jnp.einsum("npr,nps->rs", right[..., 1:], solved), solved[..., 1:]
    projected = B @ jnp.linalg.inv(padded(products[:, 1:], T))
    alpha = solved[..., 0] - projected @ products[:, 0]
    blocks = diagonal[:, None, None] * jnp.eye(B.shape[1], dtype=B.dtype) - projected @ B.mT
    return jnp.mean(jnp.linalg.solve(blocks, alpha[..., None]) ** 2)


@jax.custom_jvp
def _errors(K: Array, ridges: Array, right: Array, T: Array) -> Float[Array, " r"]:
    values, U = jnp.linalg.eigh(K)
    rotated, squares = jnp.tensordot(U.T, right, 1), U**2

    def one(ridge: Array) -> Array:
        inverse = 1 / (values + ridge)
        solved = jnp.tensordot(U, inverse[:, None, None] * rotated, 1)
        unsound = values[0] + ridge < 10 * jnp.finfo(K.dtype).eps * values[-1]
        return jnp.where(unsound, jnp.inf, _error(right, solved, squares @ inverse, T))

    return jax.vmap(one)(ridges)


@_errors.defjvp
def _errors_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    # Eigenvectors have no derivative where eigenvalues repeat, so go through the inverses.
    def plain(K: Array, ridges: Array, right: Array, T: Array) -> Array:
        def one(ridge: Array) -> Array:
            inverse = jnp.linalg.inv(add_diagonal(K, ridge))
            return _error(right, jnp.tensordot(inverse, right, 1), jnp.diagonal(inverse), T)

        return jax.lax.map(jax.checkpoint(one), ridges)

    with jax.default_matmul_precision("highest"):
        return _errors(*primals), jax.jvp(plain, primals, tangents)[1]


# The function of smallest norm through given points.


_NO_INTERPOLANT = (
    "interpolate found no function that reproduces y to within tol: equal rows of X have different "
    "y, or the kernel is too smooth for these data at working precision, or a nonlinear mean needs "
    "a better start. Use kernel_ridge for noisy data, or take a rougher kernel, a shorter "
    "lengthscale or a larger tol."
)


@follows_data
def interpolate(
    kernel: Kernel,
    X: Any,
    y: Any,
    *,
    mean: Mean = ZeroMean(),
    tol: float | None = None,
    frozen: Callable[[Any], Any] | None = None,
    throw: bool = True,
) -> KernelFunction:
    """Minimise αᵀKα subject to f(X) = y. The Gram matrix may be singular, and rows may repeat.

    Args:
        kernel: k.
        X: The points, of shape `(n, d)` or `(n,)`.
        y: The values, of shape `(n,)`, or `(n, p)` for p outputs.
        mean: Its parameters are solved for too, unpenalised.
        tol: The largest miss to accept, in the units of y. By default it is 1e-6 of the largest
            |y − m(X)|, and 1e-3 of it in float32.
        frozen: Selects parameters of the mean to hold, as `lambda f: f.mean`.
        throw: Whether to raise on a larger miss. Otherwise the coefficients are NaN.

    Raises:
        ConvergenceError: If the function would miss y by more than `tol`. It is a `ValueError` too.

    Example:
        ```python
        f = jk.interpolate(jk.Matern52(0.5), [0.0, 0.4, 1.0], [1.0, 3.0, 2.0])
        f(0.4)  # 3
        ```
    """
    f, y, parts = check_regression(kernel, X, y, mean, frozen)
    limits = (default_tolerance(y.dtype), 0.0) if tol is None else (0.0, check_scalar(tol, "tol"))
    found, failed, miss = fit_dense(f, y, 0.0, *limits, parts=parts)
    f = remembering(found, f._schema)
    if not throw:
        return f
    detail = lambda: f"The best one misses by {miss:.3g}."  # noqa: E731
    return raise_if(f, failed, _NO_INTERPOLANT, detail=detail, error=InfeasibleError)
