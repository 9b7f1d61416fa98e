"""Kernel ridge regression and interpolation.

    (K + ridge·I) α = y − m(X; β),    (∂m/∂β)ᵀ α = 0

The second equation makes the mean's parameters β their generalised least-squares estimate.
"""

import functools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import cho_solve, solve_triangular
from jaxtyping import Array, Bool, Float

from jaxkern.core.arrays import on_host
from jaxkern.core.errors import InfeasibleError, raise_if, unless
from jaxkern.core.frames import require_same_rows
from jaxkern.core.inputs import as_targets
from jaxkern.core.parameters import cast, checked, replace
from jaxkern.core.precision import default_tolerance
from jaxkern.covariance.matrices import dense, jitter_scale, lower_tiles
from jaxkern.covariance.solve import Solver
from jaxkern.function import KernelFunction
from jaxkern.inference.sparse import Sparse
from jaxkern.kernels.base import Kernel, require_kernel
from jaxkern.kernels.reading import read_for
from jaxkern.linalg.cholesky import add_diagonal, cholesky, jittered_cholesky
from jaxkern.linalg.refinement import refined_solve
from jaxkern.means import Mean, ZeroMean, mean_values
from jaxkern.observe.functionals import slots_of
from jaxkern.observe.kernels import check_rows, on_arrays
from jaxkern.optimise import gauss_newton
from jaxkern.optimise.implicit import constant, differentiable
from jaxkern.rkhs.span import Span, centres_of
from jaxkern.rkhs.statement import check_scalar
from jaxkern.rkhs.unknowns import Part, Parts, free_vector, parts_of, with_free
from jaxkern.runtime.callbacks import buffer_callback
from jaxkern.runtime.float64 import follows_data
from jaxkern.runtime.jaxprs import is_affine
from jaxkern.runtime.pinning import remembering, restored
from jaxkern.runtime.programs import program
from jaxkern.runtime.status import Report
from jaxkern.runtime.tiles import on_cpu

_TILE, _REFINED_FROM = 256, 3000  # rows
_TOO_LARGE = (
    "Use fewer rows, or kernel_ridge with solver=Sparse(points) or solver=Iterative(), which never "
    "store K."
)
_NO_INTERPOLANT = (
    "interpolate found no function that reproduces y to within tol: equal rows of X have different "
    "y, or the kernel is too smooth for these data at working precision, or a nonlinear mean needs "
    "a better start. Use kernel_ridge for noisy data, or take a rougher kernel, a shorter "
    "lengthscale or a larger tol."
)
_NO_SOLUTION = (
    "kernel_ridge could not solve (K + ridge·I)α = y − m(X): the ridge is too small for working "
    "precision, the kernel is not positive semi-definite, or a nonlinear mean needs a better "
    "start. Raise ridge, or work in float64."
)


def check_regression(
    kernel: Kernel, X: Any, y: Any, mean: Mean, frozen: Callable[[Any], Any] | None
) -> tuple[KernelFunction, Float[Array, "n *p"], Parts]:
    """The function to fit, with a centre at each row of X; the targets; and each leaf's part."""
    require_kernel(kernel)
    require_same_rows(X=X, y=y)
    (kernel, mean), X, schema = read_for((kernel, mean), X)
    X = check_rows(kernel, X)
    y = as_targets(y, X)
    f = checked(KernelFunction(kernel, X, y, mean))
    parts = parts_of(f, frozen)
    if Part.PENALISED not in parts:
        raise ValueError(
            "frozen selects the coefficients, but may hold only the mean's parameters, as in "
            "frozen=lambda f: f.mean."
        )
    return remembering(f, schema), y, parts


class FreeMean(eqx.Module):
    """The mean at the centres, shaped `(n, p)`, as a function of its free parameters β."""

    function: KernelFunction
    parts: Parts = eqx.field(static=True)

    def __init__(self, function: KernelFunction, parts: Parts):
        self.function, self.parts = cast(function, function.coefficients.dtype), parts

    @property
    def kernel(self) -> Kernel:
        """The function's kernel, pinned."""
        return restored(self.function).kernel

    def start(self) -> Float[Array, " q"]:
        """The parameters that the mean was given."""
        return free_vector(self.function, self.parts, self.function.coefficients.dtype)

    def __call__(self, beta: Float[Array, " q"]) -> Float[Array, "n p"]:
        f = restored(with_free(self.function, self.parts, beta))
        return mean_values(f.mean, f.centers, f.coefficients.shape).reshape(len(f.centers), -1)

    def basis(self, beta: Float[Array, " q"]) -> tuple[Float[Array, "n p r"], Float[Array, "q r"]]:
        """Q = (∂m/∂β) T with orthonormal columns, and the constant T.

        Raw units and near-collinear columns then cost no digits. A direction that does not move
        the mean gets a column of zeros, so its parameters stay as they were given.
        """
        M = jax.jacfwd(self)(beta)
        flat = jax.lax.stop_gradient(M).reshape(M.shape[0] * M.shape[1], len(beta))
        norms = jnp.linalg.norm(flat, axis=0)
        norms = jnp.where(norms > 0, norms, 1)
        _, values, Vt = jnp.linalg.svd(flat / norms, full_matrices=False)
        T = Vt.T * jnp.where(values > 50 * jnp.finfo(M.dtype).eps, 1 / values, 0) / norms[:, None]
        return M @ T, T

    def centred(self, y: Float[Array, "n p"]) -> tuple[Array, Float[Array, "n p r+1"], Array]:
        """β by ordinary least squares, so that an offset in y costs no digits; [y − m, Q]; T."""
        beta = self.start()
        if len(beta) == 0:
            return beta, (y - self(beta))[..., None], jnp.zeros((0, 0), y.dtype)
        Q, T = self.basis(beta)
        beta = constant(beta + T @ jnp.tensordot(y - self(beta), Q, 2))
        return beta, jnp.concatenate([(y - self(beta))[..., None], Q], axis=2), T

    @property
    def is_affine(self) -> bool:
        """Whether it is linear in β, but for a constant."""
        return len(self.start()) == 0 or is_affine(self, self.start())

    def fitted(self, beta: Float[Array, " q"], alpha: Float[Array, "n p"]) -> KernelFunction:
        """The function with these parameters and coefficients."""
        f = with_free(self.function, self.parts, beta)
        return replace(f, coefficients=alpha.reshape(f.coefficients.shape))


def padded(G: Float[Array, "r r"], T: Float[Array, "q r"]) -> Float[Array, "r r"]:
    """A matrix in the coordinates of `FreeMean.basis`, made invertible where T has zero columns."""
    return G + jnp.diag(jnp.all(T == 0, axis=0).astype(G.dtype))


def mean_products(right: Array, solved: Array) -> Float[Array, "r r+1"]:
    """QᵀA⁻¹[y − m, Q], from `right` = [y − m, Q] and A⁻¹ times it."""
    return jnp.einsum("npr,nps->rs", right[..., 1:], solved)


def without_mean(products: Array, solved: Array, T: Array) -> tuple[Array, Array, Array]:
    """From `mean_products` and A⁻¹[y − m, Q]: α, the mean's change along Q, and QᵀA⁻¹Q."""
    G = padded(products[:, 1:], T)
    change = jnp.linalg.solve(G, products[:, 0]) if len(G) else products[:, 0]
    return solved[..., 0] - solved[..., 1:] @ change, change, G


def _with_affine_mean(
    solve: Callable[[Array], tuple[Array, Any]], mean: FreeMean, y: Float[Array, "n p"]
) -> tuple[Float[Array, " q"], Float[Array, "n p"], Any]:
    """β, α and the report of `solve`, which is called once, on all columns together."""
    beta, right, T = mean.centred(y)
    solved, report = solve(right.reshape(len(y), -1))
    solved = solved.reshape(right.shape)
    alpha, change, _ = without_mean(mean_products(right, solved), solved, T)
    return beta + T @ change, alpha, report


def _nonlinear_mean(A: Array, mean: FreeMean, y: Array) -> Float[Array, " q"]:
    """The β that minimises ‖L⁻¹(y − m)‖, where LLᵀ = A; NaN if the search fails."""
    L, _ = jittered_cholesky(A, jnp.mean(jnp.diagonal(A)))
    residuals = jax.tree_util.Partial(_whitened, L, mean, y)
    zero, tol = jnp.zeros((), y.dtype), default_tolerance(y.dtype)
    beta, report = gauss_newton.minimise(constant(residuals), mean.start(), 0, zero, tol, 200)
    unpenalised = jax.tree_util.Partial(jnp.zeros_like)
    optimum = gauss_newton.LeastSquaresOptimum(unpenalised, residuals, zero, 0)
    return differentiable(optimum, jnp.where(report.converged, beta, jnp.nan), report.converged)


def _whitened(L: Array, mean: FreeMean, y: Array, beta: Array) -> Array:
    return solve_triangular(L, y - mean(beta), lower=True).ravel()


@program(mend=_TOO_LARGE)
def _by_refinement(f: KernelFunction, y: Array, ridge: Any, parts: Parts) -> KernelFunction:
    """`_by_cholesky` for an affine mean, sooner and without derivatives, or else NaN."""
    mean, ridge = FreeMean(f, parts), jnp.broadcast_to(ridge, len(y))
    kernel, X = on_arrays(mean.kernel, f.centers)
    tiles = lower_tiles(kernel, X, _TILE)
    solve = lambda B: (refined_solve(tiles, ridge, B), None)  # noqa: E731
    return mean.fitted(*_with_affine_mean(solve, mean, y.reshape(len(y), -1))[:2])


@program(mend=_TOO_LARGE)
def _by_cholesky(
    f: KernelFunction, y: Array, ridge: Any, allowed: tuple[Any, Any], parts: Parts
) -> tuple[KernelFunction, Bool[Array, ""], Float[Array, ""]]:
    """The function, whether it failed, and by how much it misses its equations.

    It fails, and has NaN for coefficients, if an output misses by more than is `allowed`: a share
    of the size of its y − m, plus a constant.
    """
    mean, y = FreeMean(f, parts), y.reshape(len(y), -1)
    A = add_diagonal(dense(mean.kernel, f.centers), ridge)
    # Jitter, if a singular A needs any, is of the size of rounding, and the miss accounts for it.
    L, _ = jittered_cholesky(*constant((A, jitter_scale(jnp.diagonal(A), slots_of(f.centers)))))

    def solve(B: Array) -> tuple[Array, None]:
        inverse = lambda _, B: cho_solve((L, True), B)  # noqa: E731
        return jax.lax.custom_linear_solve(lambda V: A @ V, B, inverse, symmetric=True), None

    if mean.is_affine:
        beta, alpha, _ = _with_affine_mean(solve, mean, y)
    else:
        beta = _nonlinear_mean(A, mean, y)
        alpha, _ = solve(y - mean(beta))
    target, eps = y - mean(beta), jnp.finfo(y.dtype).eps
    # Another order of summation may round Kα differently, so its last bit counts as a miss too.
    last_bit = eps / 4 * jnp.abs(alpha) * jnp.diagonal(A)[:, None]
    miss = jnp.max(jnp.maximum(jnp.abs(A @ alpha - target), last_bit), axis=0)
    size = jnp.max(jnp.abs(target) + 100 * eps / default_tolerance(y.dtype) * jnp.abs(y), axis=0)
    relative, absolute = allowed
    failed = ~jnp.all(miss <= absolute + relative * size)
    return mean.fitted(*unless(failed, (beta, alpha))), failed, constant(jnp.max(miss))


@follows_data
def kernel_ridge(
    kernel: Kernel,
    X: Any,
    y: Any,
    ridge: Any,
    *,
    mean: Mean = ZeroMean(),
    frozen: Callable[[Any], Any] | None = None,
    solver: Solver | Sparse | None = None,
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
        solver: `Iterative()` solves without storing K. `Sparse(points)` solves over the span of
            those m centres, in O(n·m²) time. The default is Cholesky's factorisation.
        throw: Whether to raise if the system cannot be solved. Otherwise the coefficients are NaN.

    Example:
        ```python
        x = jnp.linspace(0.0, 1.0, 20)
        f = jk.kernel_ridge(jk.RBF(0.3), x, 10 + jnp.sin(6 * x), 1e-3, mean=jk.ConstantMean())
        ```
    """
    f, y, parts = check_regression(kernel, X, y, mean, frozen)
    ridge = check_scalar(ridge, "ridge", y.dtype)
    if solver is None:
        return dense_ridge(f, y, ridge, parts, throw)
    if isinstance(solver, Sparse):
        Z = centres_of(solver, restored(f).kernel, f.centers, f._schema)
        f, failed = _in_span(f, y, ridge, Z, parts=parts, mesh=solver.mesh)
        return raise_if(f, failed, _NO_SOLUTION, error=InfeasibleError) if throw else f
    if not isinstance(solver, Solver):
        raise ValueError(f"solver is {solver!r}, but must be Sparse(points), Iterative() or None.")
    f, report = _matrix_free(f, y, ridge, solver, parts=parts)
    return solver._checked(f, report) if throw else f


def dense_ridge(
    f: KernelFunction, y: Array, ridge: Any, parts: Parts, throw: bool
) -> KernelFunction:
    """`kernel_ridge` by Cholesky, for checked arguments and one ridge or one for each row."""
    is_large = len(y) >= _REFINED_FROM and y.size <= 8 * len(y) and y.dtype == jnp.float64
    may_call = is_large and on_cpu() and buffer_callback and on_host(f, y, ridge)
    if may_call and FreeMean(f, parts).is_affine:
        found = _by_refinement(f, y, ridge, parts=parts)
        if np.isfinite(found.coefficients).all():
            return found
    allowed = float(jnp.finfo(y.dtype).eps) ** 0.25, 0.0
    return _checked(_by_cholesky(f, y, ridge, allowed, parts=parts), _NO_SOLUTION, throw)


def _checked(outcome: tuple, message: str, throw: bool) -> KernelFunction:
    f, failed, miss = outcome

    def detail() -> str:
        return f"The best solution misses by {miss:.3g}."

    return raise_if(f, failed, message, detail=detail, error=InfeasibleError) if throw else f


def affine_mean(f: KernelFunction, parts: Parts, user: str) -> FreeMean:
    """The function's mean, which this `user` refuses unless it is affine."""
    mean = FreeMean(f, parts)
    if not mean.is_affine:
        raise ValueError(
            f"mean is not linear in its parameters, as {user} needs it to be. Hold the nonlinear "
            "ones, as in frozen=lambda f: f.mean."
        )
    return mean


@program(mend="Lower rank, or give a mesh.")
def _matrix_free(
    f: KernelFunction, y: Array, ridge: Array, solver: Solver, parts: Parts
) -> tuple[KernelFunction, Report]:
    mean = affine_mean(f, parts, "an iterative solver")
    solve = functools.partial(solver._solve, mean.kernel, f.centers, ridge)
    beta, alpha, report = _with_affine_mean(solve, mean, y.reshape(len(y), -1))
    return mean.fitted(*unless(~report.converged, (beta, alpha))), report


@program(mend="Use fewer inducing points.")
def _in_span(
    f: KernelFunction, y: Array, ridge: Array, Z: Array, *, parts: Parts, mesh: Any
) -> tuple[KernelFunction, Bool[Array, ""]]:
    """By Woodbury's identity, ridge·(AAᵀ + ridge·I)⁻¹ = I − A(AᵀA + ridge·I)⁻¹Aᵀ for features A."""
    mean = affine_mean(f, parts, "solver=Sparse(points)")
    span, (beta, right, T) = (
        Span(mean.kernel, f.centers, Z, mesh),
        mean.centred(y.reshape(len(y), -1)),
    )
    inner, outer = span.products(right)
    L = cholesky(add_diagonal(inner, ridge))
    solved = cho_solve((L, True), outer.reshape(len(Z), -1)).reshape(outer.shape)
    products = mean_products(right, right) - mean_products(outer, solved)
    w, change, _ = without_mean(products, solved, T)
    failed = ~jnp.isfinite(w).all()
    beta, alpha = unless(failed, (beta + T @ change, span.coefficients(w)))
    fitted = with_free(mean.function, parts, beta)
    return replace(fitted, centers=Z, coefficients=alpha.reshape(-1, *y.shape[1:])), failed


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
    allowed = (default_tolerance(y.dtype), 0.0) if tol is None else (0.0, check_scalar(tol, "tol"))
    return _checked(_by_cholesky(f, y, 0.0, allowed, parts=parts), _NO_INTERPOLANT, throw)
