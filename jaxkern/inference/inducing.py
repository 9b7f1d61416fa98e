"""The choice of inducing points, by a randomly pivoted Cholesky factorisation."""

from typing import Any

import jax
import jax.numpy as jnp
import narwhals.stable.v2 as nw
import numpy as np
from jaxtyping import Array, Float

from jaxkern.core.arrays import is_traced
from jaxkern.core.inputs import as_count, concrete, float_dtype
from jaxkern.core.parameters import cast
from jaxkern.core.precision import matmul
from jaxkern.covariance.matrices import check_kernel
from jaxkern.covariance.nystrom import nugget, spread_rows
from jaxkern.kernels.base import Kernel
from jaxkern.kernels.convolutional import as_images, as_shape, pixels_of_patches
from jaxkern.linalg.cholesky import unless_zero
from jaxkern.runtime.float64 import follows_data
from jaxkern.runtime.programs import program
from jaxkern.runtime.tiles import take

_TRIALS = 8  # rows that are drawn for each point


@program(mend="Lower count or candidates.")
def _select(kernel: Kernel, X: Array, *, count: int, candidates: int) -> tuple[Array, Array]:
    """The points, and the numbers of their rows."""
    rows = jnp.asarray(spread_rows(len(X), candidates, 0))
    kernel, X = cast(kernel, float_dtype(X)), X[rows]
    kernel, F = jax.lax.stop_gradient((kernel, kernel._features(X)))
    prior = kernel._diagonal(F)
    # A little noise keeps the variances apart from rounding once the kernel's rank is used up.
    noise = unless_zero(nugget(prior.dtype) * jnp.max(prior))

    def pick(state: tuple[Array, Array, Array], turn: tuple[Array, Array]) -> tuple[Any, Array]:
        (L, variance, repeats), (j, uniforms) = state, turn
        left = jnp.maximum(variance, 0) + noise
        weights = jnp.cumsum(jnp.where(repeats == jnp.min(repeats), left, 0))
        drawn = jnp.searchsorted(weights, uniforms * weights[-1], method="compare_all")
        columns = kernel._block(take(F, drawn), F) - matmul(L[:, drawn].T, L)
        columns /= jnp.sqrt(left[drawn, None])
        gains = jnp.sum(columns**2, axis=1)
        best = jnp.argmax(jnp.where(repeats[drawn] == jnp.min(repeats), gains, -jnp.inf))
        i, column = drawn[best], columns[best]
        repeats += jnp.all(X[i] == X, axis=1)
        return (L.at[j].set(column), variance - column**2, repeats), i

    # One draw from each of some equal stretches of the rows' total weight.
    uniforms = (np.random.default_rng(0).random((count, _TRIALS)) + np.arange(_TRIALS)) / _TRIALS
    first = jnp.zeros((count, len(X)), prior.dtype), prior, jnp.zeros(len(X), jnp.int32)
    picked = jax.lax.scan(pick, first, (jnp.arange(count), uniforms.astype(prior.dtype)))[1]  # type: ignore[arg-type]
    return X[picked], rows[picked]


@follows_data(rounds=False)
def select_inducing_points(kernel: Kernel, X: Any, count: int, *, candidates: int = 20_000) -> Any:
    """Rows of `X` for `Sparse`: in turn, one that explains much of the variance that is left.

    A few rows are drawn in proportion to their variance given the points so far, and the one that
    lowers the total variance most is kept. So an outlier, which explains only itself, comes late.
    It takes O(candidates·count²) time, and gives the same points at each call. The choice depends
    on the lengthscales, so give a kernel that roughly suits the data. No point is repeated while
    `X` has another.

    Args:
        kernel: The model's kernel.
        X: Inputs of shape `(n, d)`, or `(n,)` for one column. Of a frame, the result is a frame.
        count: How many points to pick.
        candidates: The most rows to choose from. They are spread evenly through `X`.

    Example:
        ```python
        points = jk.select_inducing_points(jk.RBF(), jnp.linspace(0, 10, 5000), 20)
        ```
    """
    frame = X if nw.dependencies.is_into_dataframe(X) else None
    kernel, X, _ = check_kernel(kernel, X)
    count, candidates = as_count(count, "count"), min(len(X), as_count(candidates, "candidates"))
    if count > candidates:
        raise ValueError(
            f"count is {count}, but there are only {candidates} candidates among the rows of X, "
            f"which has shape {X.shape}. Ask for fewer points, or give more candidates."
        )
    points, rows = _select(kernel, X, count=count, candidates=candidates)
    if frame is None or is_traced(rows):
        return points
    return nw.from_native(frame, eager_only=True)[rows.tolist()].to_native()


@follows_data(rounds=False)
def select_patches(
    kernel: Kernel,
    X: Any,
    image_shape: Any,
    patch_shape: Any,
    count: int,
    *,
    candidates: int = 20_000,
) -> Float[Array, "count *patch_shape"]:
    """References for `Convolutional`: `select_inducing_points` among the images' patches.

    Args:
        kernel: The kernel on flattened patches, with a lengthscale that roughly suits them.
        X: Flattened images, one in each row. They must not be traced.
        image_shape: `(height, width)`, or `(height, width, channels)`.
        patch_shape: Like it, and with the same channels.
        count: How many patches to pick.
        candidates: The most different patches to choose from. They are spread through `X`.
    """
    image_shape, shape = as_shape(image_shape, "image_shape"), as_shape(patch_shape, "patch_shape")
    places, count = pixels_of_patches(image_shape, shape), as_count(count, "count")
    if (X := concrete(as_images(X, image_shape, "X"))) is None:
        raise ValueError("X is traced, but select_patches needs its values. Call it outside jit.")
    images = X[spread_rows(len(X), 1 + 20 * as_count(candidates, "candidates") // len(places), 0)]
    patches = np.unique(images[:, places].reshape(-1, places.shape[1]), axis=0)
    if count > len(patches):
        raise ValueError(
            f"count is {count}, but the images have only {len(patches)} different patches of shape "
            f"{shape}. Ask for fewer."
        )
    return select_inducing_points(kernel, patches, count, candidates=candidates).reshape(
        count, *shape
    )
