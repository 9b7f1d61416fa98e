"""The linear system that ridge regression and interpolation share."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.scipy.linalg import cho_solve, solve_triangular
from jaxtyping import Array, Bool, Float

from jaxkern.core.errors import unless
from jaxkern.core.inputs import as_targets
from jaxkern.core.parameters import cast, checked, replace
from jaxkern.core.precision import default_tolerance
from jaxkern.covariance.matrices import dense, jitter_scale, read_for
from jaxkern.function import KernelFunction
from jaxkern.kernels.base import Kernel, require_kernel
from jaxkern.linalg.cholesky import add_diagonal, jittered_cholesky
from jaxkern.means import Mean, mean_values
from jaxkern.observe.functionals import slots_of
from jaxkern.observe.kernels import check_rows
from jaxkern.optimise import gauss_newton
from jaxkern.optimise.implicit import constant, differentiable
from jaxkern.rkhs.coordinates import Part, Parts, free_vector, parts_of, with_free
from jaxkern.runtime.jaxprs import is_affine
from jaxkern.runtime.pinning import remembering, restored
from jaxkern.runtime.programs import program


def check_regression(
    kernel: Kernel, X: Any, y: Any, mean: Mean, frozen: Callable[[Any], Any] | None
) -> tuple[KernelFunction, Float[Array, "n *p"], Parts]:
    """The function to fit, with a centre at each row of X; the targets; and each leaf's part."""
    require_kernel(kernel)
    X, schema = read_for(kernel, X)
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

    def fitted(self, beta: Float[Array, " q"], alpha: Float[Array, "n p"]) -> KernelFunction:
        """The function with these parameters and coefficients."""
        f = with_free(self.function, self.parts, beta)
        return replace(f, coefficients=alpha.reshape(f.coefficients.shape))


def padded(G: Float[Array, "r r"], T: Float[Array, "q r"]) -> Float[Array, "r r"]:
    """A matrix in the coordinates of `FreeMean.basis`, made invertible where T has zero columns."""
    return G + jnp.diag(jnp.all(T == 0, axis=0).astype(G.dtype))


#     (K + ridge·I) α = y − m(X; β),    (∂m/∂β)ᵀ α = 0
#
# The second equation makes β the generalised least-squares estimate.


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
