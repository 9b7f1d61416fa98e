"""The choice of inducing points, by a pivoted Cholesky factorisation."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Shaped

from jaxkern.covariance.matrices import check_kernel
from jaxkern.covariance.nystrom import nugget, spread_rows
from jaxkern.inputs import as_count, float_dtype
from jaxkern.kernels.base import Kernel
from jaxkern.numerics.execution.programs import program
from jaxkern.numerics.execution.tiles import take
from jaxkern.numerics.precision import matmul
from jaxkern.parameters import cast


@program(mend="Lower count or candidates.")
def _select(kernel: Kernel, X: Array, *, count: int, candidates: int) -> Array:
    kernel, X = cast(kernel, float_dtype(X)), X[spread_rows(len(X), candidates, 0)]
    kernel, F = jax.lax.stop_gradient((kernel, kernel._features(X)))
    prior = kernel._diagonal(F)
    # A little noise keeps the variances apart from rounding once the kernel's rank is used up.
    noise = nugget(prior.dtype) * jnp.max(prior)

    def pick(state: tuple[Array, Array, Array], j: Array) -> tuple[Any, Array]:
        L, variance, repeats = state
        i = jnp.argmax(jnp.where(repeats == jnp.min(repeats), variance, -jnp.inf))
        column = kernel._block(take(F, i[None]), F)[0] - matmul(L[:, i], L)
        column /= jnp.sqrt(jnp.maximum(variance[i], 0) + noise)
        repeats += jnp.all(X[i] == X, axis=1)
        return (L.at[j].set(column), variance - column**2, repeats), i

    first = jnp.zeros((count, len(X)), prior.dtype), prior, jnp.zeros(len(X), jnp.int32)
    return X[jax.lax.scan(pick, first, jnp.arange(count))[1]]


def select_inducing_points(
    kernel: Kernel, X: Any, count: int, *, candidates: int = 20_000
) -> Shaped[Array, "count d"]:
    """Rows of `X` for `Sparse`: in turn, the one with the most variance given those before it.

    This is the pivoted Cholesky factorisation of the Gram matrix, in O(candidates·count²) time.
    The choice depends on the lengthscales, so give a kernel that roughly suits the data. No point
    is repeated while `X` has another.

    Args:
        kernel: The model's kernel.
        X: Inputs of shape `(n, d)`, or `(n,)` for one column.
        count: How many points to pick.
        candidates: The most rows to choose from. They are spread evenly through `X`.

    Example:
        ```python
        points = jk.select_inducing_points(jk.RBF(), jnp.linspace(0, 10, 5000), 20)
        ```
    """
    kernel, X = check_kernel(kernel, X)
    count, candidates = as_count(count, "count"), min(len(X), as_count(candidates, "candidates"))
    if count > candidates:
        raise ValueError(
            f"count is {count}, but there are only {candidates} candidates among the rows of X, "
            f"which has shape {X.shape}. Ask for fewer points, or give more candidates."
        )
    return _select(kernel, X, count=count, candidates=candidates)
