"""The two-class support vector machine."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxkern.constrained.smo import WORKING, Bounds, Dual, solve_dual, solve_on_face
from jaxkern.core.errors import smooth_unless, unless
from jaxkern.core.frames import require_same_rows
from jaxkern.core.inputs import as_nonnegative, as_numbers, concrete, float_dtype
from jaxkern.core.parameters import cast, replace
from jaxkern.core.precision import matmul
from jaxkern.covariance.matrices import check_kernel, dense, diagonal, product
from jaxkern.function import KernelFunction
from jaxkern.kernels.base import Kernel
from jaxkern.means import ConstantMean
from jaxkern.optimise.implicit import constant
from jaxkern.rkhs.statement import Solution, check_limits, checked_solution, reported
from jaxkern.runtime import status
from jaxkern.runtime.float64 import follows_data
from jaxkern.runtime.pinning import remembering
from jaxkern.runtime.programs import program
from jaxkern.runtime.status import Report
from jaxkern.runtime.tiles import take

_MESSAGES = {
    status.NON_FINITE: (
        "svm met a value that is not finite. Check that the kernel is finite on these inputs, "
        "that y has two labels, and that C is positive."
    ),
    status.STALLED: (
        "svm did not reach its tolerance. Standardise X, lower C, work in float64, or raise "
        "max_steps or tol."
    ),
}


def _as_signs(y: Any, X: Array) -> Float[Array, " n"]:
    """1 for the larger label and −1 for the smaller. Traced labels that are not two give NaN."""
    y = as_numbers(y, "y")
    if y.shape not in ((len(X),), (len(X), 1)):
        raise ValueError(
            f"y has shape {y.shape} and X has shape {X.shape}, but y needs one label for each row "
            f"of X: shape ({len(X)},)."
        )
    values = concrete(y)
    if values is not None and len(labels := np.unique(values)) != 2:
        raise ValueError(
            f"y has {len(labels)} distinct labels ({', '.join(map(str, labels[:4]))}"
            f"{', …' * (len(labels) > 4)}), but must have two. For more classes, fit one against "
            "the rest, or use jaxkern.sklearn.SVC."
        )
    y = (y if values is None else values).reshape(-1)
    larger, smaller = y == y.max(), y == y.min()
    xp = jnp if values is None else np
    return jnp.asarray(xp.where(larger == smaller, np.nan, 2.0 * larger - 1).astype(float_dtype(X)))


def _as_costs(C: Any, signs: Array) -> Array:
    C = as_nonnegative(C, "C", signs.dtype)
    if C.shape not in ((), signs.shape):
        raise ValueError(
            f"C has shape {C.shape}, but must be a scalar or have one value for each row: shape "
            f"{signs.shape}."
        )
    costs, labels = concrete(C), concrete(signs)
    if costs is not None and labels is not None:
        counted = labels[np.broadcast_to(costs > 0, labels.shape)]
        if len(np.unique(counted)) < 2:
            raise ValueError("C is zero for a whole class, but must be positive in some of each.")
    return C


@program
def _solve_large(
    kernel: Kernel, X: Array, y: Array, bounds: Bounds, tol: Array, steps: Array
) -> Dual:
    F = kernel._features(X)

    def block(rows: Any, columns: Any) -> Array:
        return kernel._block(take(F, rows), take(F, columns))

    return solve_dual(block, y, bounds, tol, steps)


@program
def _padded(kernel: Kernel, X: Array, y: Array, bounds: Bounds) -> tuple[Array, Array, Bounds]:
    """The problem with further variables that are held at zero, up to one of three sizes."""
    size = min(size for size in (WORKING // 16, WORKING // 4, WORKING) if size >= len(y))
    return jax.tree.map(lambda a: jnp.pad(a, (0, size - len(y))), (dense(kernel, X), y, bounds))


_solve_small = program(solve_dual)


@jax.custom_jvp
def _dual(kernel: Kernel, X: Array, y: Array, bounds: Bounds, tol: Array, max_steps: Array) -> Dual:
    if len(y) > WORKING:
        return _solve_large(kernel, X, y, bounds, tol, max_steps)
    # The solver is slow to compile, so small problems share it, whatever their kernel and shape.
    beta, score, steps = _solve_small(*_padded(kernel, X, y, bounds), tol, max_steps)
    return Dual(beta[: len(y)], score[: len(y)], steps)


@program(mend="Derivatives of svm need the whole Gram matrix; take them on fewer rows.")
def _changes(problem: Any, moved: Any, free: Array, beta: Array, bounds: Bounds) -> Any:
    """Bound variables follow their bounds. Free ones keep Σβ = 0 and their scores equal."""
    K = dense(*problem)
    pull = jax.jvp(lambda k, X: product(k, X, X, beta), problem, moved)[1]
    dbeta = jnp.where(~free & (beta != 0), bounds.lower + bounds.upper, 0)
    dbeta -= free * jnp.sum(dbeta) / jnp.maximum(jnp.sum(free), 1).astype(beta.dtype)
    dbeta += solve_on_face(K, free, -pull - matmul(K, dbeta))
    return dbeta, -pull - matmul(K, dbeta)


@_dual.defjvp
def _dual_jvp(primals: Any, tangents: Any) -> Any:
    (kernel, X, _, bounds, _, _), (dkernel, dX, _, dbounds, _, _) = primals, tangents
    dual = _dual(*primals)
    dbeta, dscore = _changes((kernel, X), (dkernel, dX), bounds.free(dual.beta), dual.beta, dbounds)
    dsteps: Any = np.zeros((), jax.dtypes.float0)
    return dual, Dual(dbeta, dscore, dsteps)


@program
def _state(
    kernel: Kernel, X: Array, y: Array, C: Array, max_steps: int
) -> tuple[Any, Bounds, Array]:
    """The cast kernel, the bounds, and the steps allowed: none, if the input is not finite."""
    kernel = cast(kernel, y.dtype)
    sound = jnp.all(jnp.isfinite(diagonal(kernel, X) + y + C))
    return kernel, Bounds(jnp.where(y < 0, -C, 0), jnp.where(y > 0, C, 0)), sound * max_steps


@program
def _solution(
    kernel: Kernel, X: Array, bounds: Bounds, dual: Dual, tol: Array, limit: Array
) -> tuple[Solution, Report]:
    beta, score, steps = dual
    gap = bounds.gap(beta, score)
    sound = (limit > 0) & jnp.isfinite(gap) & jnp.all(jnp.isfinite(score))
    # Each free row lies on the margin, where the intercept equals its score. With no such row,
    # a whole interval of intercepts is optimal, and its middle is taken.
    free, (rising, falling) = bounds.free(beta), bounds.movable(beta, score)
    on_margin = jnp.sum(free * score) / jnp.maximum(jnp.sum(free), 1).astype(beta.dtype)
    intercept = jnp.where(jnp.any(free), on_margin, (jnp.max(rising) + jnp.min(falling)) / 2)
    beta, intercept, residual = unless(~sound, (beta, intercept, constant(jnp.maximum(gap, 0))))
    beta, intercept = smooth_unless(~(residual <= tol), (beta, intercept))
    f = KernelFunction(kernel, X, beta, ConstantMean(intercept))
    cases = (~sound, status.NON_FINITE), (residual <= tol, status.CONVERGED)
    return reported(f, Report(residual, steps, status.first(*cases, otherwise=status.STALLED)))


@follows_data
def svm(
    kernel: Kernel,
    X: Any,
    y: Any,
    *,
    C: Any = 1.0,
    tol: Any = None,
    max_steps: int | None = None,
    throw: bool = True,
) -> Solution:
    """The soft-margin support vector machine for two classes, with an intercept.

    It minimises ½ αᵀKα + Σᵢ Cᵢ max(0, 1 − yᵢ f(xᵢ)) over f(x) = b + Σᵢ αᵢ k(x, xᵢ), where yᵢ is 1
    for the larger label and −1 for the smaller. Memory is linear in the rows. The result is
    differentiable in the kernel, `X` and `C`; a derivative factorises an n × n matrix.

    Args:
        kernel: k.
        X: Inputs of shape `(n, d)`, or `(n,)` for one column.
        y: Labels of shape `(n,)`, with two distinct values.
        C: The cost of a margin violation: a scalar, or one value for each row.
        tol: The largest violation of the optimality conditions, in units of the margin. The
            default is 1e-5, and 1e-3 in float32.
        max_steps: The most working sets to solve. The default is 1,000 + n.
        throw: Raise `ConvergenceError` on failure, rather than return `converged=False`.

    Returns:
        A `Solution` whose `.value` is f, a `KernelFunction` that is positive for the larger
        label. Its centres are all the rows, and the support vectors are those whose coefficient
        is not zero. `.value.mean.value` is b.

    Example:
        ```python
        X, y = [0.0, 1.0, 3.0, 4.0], [0, 0, 1, 1]
        f = jk.svm(jk.RBF(), X, y, C=10.0).value
        jk.evaluate(f, [0.5, 3.5]) > 0
        ```
    """
    require_same_rows(X=X, y=y, C=C)
    kernel, X, schema = check_kernel(kernel, X)
    signs = _as_signs(y, X)
    C = _as_costs(C, signs)
    default = 1e-5 if signs.dtype == jnp.float64 else 1e-3
    steps = 1000 + len(X) if max_steps is None else max_steps
    tol, steps = check_limits(default if tol is None else tol, steps, signs.dtype)

    kernel, bounds, limit = _state(kernel, X, signs, C, steps)
    found = _solution(kernel, X, bounds, _dual(kernel, X, signs, bounds, tol, limit), tol, limit)
    detail = f"The residual is {{residual:.2g}} after {{steps}} of {steps} steps in {signs.dtype}."
    solution = checked_solution(found, _MESSAGES, throw, detail)
    return replace(solution, value=remembering(solution.value, schema))
