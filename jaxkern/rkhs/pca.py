"""Kernel principal component analysis."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array

from jaxkern.core.arrays import is_traced
from jaxkern.core.inputs import as_count, float_dtype
from jaxkern.core.parameters import cast
from jaxkern.core.precision import matmul
from jaxkern.covariance.matrices import check_kernel, dense, diagonal, product
from jaxkern.function import KernelFunction
from jaxkern.inference.sparse import Sparse
from jaxkern.kernels.base import Kernel
from jaxkern.linalg.eigen import leading_eigenpairs
from jaxkern.means import ConstantMean
from jaxkern.rkhs.span import Span, centres_of
from jaxkern.runtime.float64 import follows_data
from jaxkern.runtime.pinning import remembering
from jaxkern.runtime.programs import program


def _signs(V: Array) -> Array:
    """The sign of each column's largest entry; of the first, when several tie but for rounding."""
    sizes = jnp.abs(V)
    near = sizes >= (1 - jnp.finfo(V.dtype).eps ** 0.5) * jnp.max(sizes, axis=0)
    return jnp.sign(V[jnp.argmax(near, axis=0), jnp.arange(V.shape[1])])


def _leading(centred: Array, k: int, kernel: Kernel, X: Array) -> tuple[Array, Array, Array]:
    """The eigenpairs of a centred matrix of products, and which are lost in rounding."""
    # In units of the mean of k(x, x), so that no square overflows or underflows.
    unit = jnp.mean(diagonal(kernel, X))
    unit = jnp.where(unit > 0, unit, 1)
    values, V = leading_eigenpairs(centred / unit, k)
    return values * unit, V, values <= 4 * len(X) * jnp.finfo(V.dtype).eps


@program(mend="Use solver=Sparse(points), which never stores the Gram matrix.")
def _kernel_pca(kernel: Kernel, X: Array, *, k: int) -> KernelFunction:
    kernel = cast(kernel, float_dtype(X))
    K = dense(kernel, X)
    means = matmul(K, jnp.full(len(X), 1 / len(X), K.dtype))
    values, V, lost = _leading(K - means[:, None] - (means - jnp.mean(means)), k, kernel, X)
    V -= jnp.mean(V, axis=0)
    coefficients = V * _signs(V) * ~lost / jnp.sqrt(jnp.where(lost, 1, values))
    # The coefficients sum to zero, so centring k(x, ·) leaves only this constant.
    return KernelFunction(kernel, X, coefficients, ConstantMean(-matmul(means, coefficients)))


@program(mend="Use fewer inducing points.")
def _in_span(kernel: Kernel, X: Array, Z: Array, *, k: int, mesh: Any) -> KernelFunction:
    kernel = cast(kernel, float_dtype(X))
    span = Span(kernel, X, Z, mesh)
    inner, sums = span.products(jnp.ones(len(X), span.U.dtype))
    _, V, lost = _leading(inner - jnp.outer(sums, sums / len(X)), k, kernel, X)
    coefficients, offsets = span.coefficients(V * ~lost), sums @ V * ~lost / len(X)
    signs = _signs(product(kernel, X, Z, coefficients) - offsets)
    return KernelFunction(kernel, Z, signs * coefficients, ConstantMean(-signs * offsets))


@follows_data
def kernel_pca(
    kernel: Kernel, X: Any, n_components: int, *, solver: Sparse | None = None
) -> KernelFunction:
    """The leading principal components of the rows of `X`, in the kernel's feature space.

    With (λⱼ, vⱼ) the eigenpairs of the centred Gram matrix, component j is the function of unit
    norm with coefficients vⱼ/√λⱼ, shifted to have mean zero on `X`. Its values there are √λⱼ·vⱼ,
    as in scikit-learn, and the largest of them in size is positive. A component whose λⱼ is lost
    in rounding is the zero function.

    Args:
        kernel: k.
        X: Inputs of shape `(n, d)`, or `(n,)` for one column.
        n_components: How many components, at most n.
        solver: `Sparse(points)` finds the components within the span of those m centres, in
            O(n·m²) time. There are then at most m.

    Returns:
        A `KernelFunction` with an output for each component: `evaluate(f, X_new)` projects rows.

    Example:
        ```python
        X = jax.random.normal(jax.random.key(0), (50, 3))
        scores = jk.evaluate(jk.kernel_pca(jk.RBF(2.0), X, 2), X)  # shape (50, 2)
        explained_variance = scores.var(axis=0)
        ```
    """
    kernel, X, schema = check_kernel(kernel, X)
    k = as_count(n_components, "n_components")
    Z = X if solver is None else centres_of(solver, kernel, X, schema)
    for name, rows in ("X", X), ("inducing_points", Z):
        if k > len(rows):
            raise ValueError(
                f"n_components is {k} and {name} has shape {rows.shape}, but there is at most one "
                "component for each row."
            )
    f = _in_span(kernel, X, Z, k=k, mesh=solver.mesh) if solver else _kernel_pca(kernel, X, k=k)
    f = remembering(f, schema)
    if not is_traced(f) and not jnp.isfinite(f.coefficients).all():
        raise ValueError(
            f"kernel is not finite on the rows of X in {float_dtype(X)}. Standardise X, or check "
            "the kernel with gram(kernel, X)."
        )
    return f
