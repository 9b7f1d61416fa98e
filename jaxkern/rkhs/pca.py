"""Kernel principal component analysis."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array

from jaxkern.core.arrays import is_traced
from jaxkern.core.inputs import as_count, float_dtype
from jaxkern.core.parameters import cast
from jaxkern.core.precision import matmul
from jaxkern.covariance.matrices import check_kernel, dense, diagonal
from jaxkern.function import KernelFunction
from jaxkern.kernels.base import Kernel
from jaxkern.linalg.eigen import leading_eigenpairs
from jaxkern.means import ConstantMean
from jaxkern.runtime.float64 import follows_data
from jaxkern.runtime.pinning import remembering
from jaxkern.runtime.programs import program


def _signs(V: Array) -> Array:
    """The sign of each column's largest entry; of the first, when several tie but for rounding."""
    sizes = jnp.abs(V)
    near = sizes >= (1 - jnp.finfo(V.dtype).eps ** 0.5) * jnp.max(sizes, axis=0)
    return jnp.sign(V[jnp.argmax(near, axis=0), jnp.arange(V.shape[1])])


@program(mend="Find the components on a subset of the rows; evaluate then projects all of them.")
def _kernel_pca(kernel: Kernel, X: Array, *, k: int) -> KernelFunction:
    kernel = cast(kernel, float_dtype(X))
    K = dense(kernel, X)
    means = matmul(K, jnp.full(len(X), 1 / len(X), K.dtype))
    # In units of the mean of k(x, x), so that no square overflows or underflows.
    unit = jnp.mean(diagonal(kernel, X))
    unit = jnp.where(unit > 0, unit, 1)
    values, V = leading_eigenpairs((K - means[:, None] - (means - jnp.mean(means))) / unit, k)
    lost = values <= 4 * len(X) * jnp.finfo(K.dtype).eps
    V -= jnp.mean(V, axis=0)
    coefficients = V * _signs(V) * ~lost / jnp.sqrt(jnp.where(lost, 1, values) * unit)
    # The coefficients sum to zero, so centring k(x, ·) leaves only this constant.
    return KernelFunction(kernel, X, coefficients, ConstantMean(-matmul(means, coefficients)))


@follows_data
def kernel_pca(kernel: Kernel, X: Any, n_components: int) -> KernelFunction:
    """The leading principal components of the rows of `X`, in the kernel's feature space.

    With (λⱼ, vⱼ) the eigenpairs of the centred Gram matrix, component j is the function of unit
    norm with coefficients vⱼ/√λⱼ, shifted to have mean zero on `X`. Its values there are √λⱼ·vⱼ,
    as in scikit-learn, and the largest of them in size is positive. A component whose λⱼ is lost
    in rounding is the zero function.

    Args:
        kernel: k.
        X: Inputs of shape `(n, d)`, or `(n,)` for one column.
        n_components: How many components, at most n.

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
    if k > len(X):
        raise ValueError(
            f"n_components is {k} and X has shape {X.shape}, but there is at most one component "
            "for each row."
        )
    f = remembering(_kernel_pca(kernel, X, k=k), schema)
    if not is_traced(f) and not jnp.isfinite(f.coefficients).all():
        raise ValueError(
            f"kernel is not finite on the rows of X in {float_dtype(X)}. Standardise X, or check "
            "the kernel with gram(kernel, X)."
        )
    return f
