"""The Nyström approximation Q = k(X, Z) k(Z, Z)⁻¹ k(Z, X)."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxkern.core.precision import matmul
from jaxkern.covariance.matrices import check_like, tile_size
from jaxkern.kernels.base import Kernel
from jaxkern.linalg.cholesky import (
    add_diagonal,
    inverse_root,
    jittered_cholesky,
    lower_half,
    unless_zero,
)


def block_size() -> int:
    """How many rows to hold against all the landmarks at once."""
    return 4 * tile_size()


def nugget(dtype: Any) -> float:
    """The share by which a landmark's variance is raised: 4e-11, or 2e-5 in float32."""
    return float(jnp.finfo(dtype).eps) ** (2 / 3)


def rounding_error(variance: Float[Array, " n"]) -> Float[Array, ""]:
    """How far rounding can move an eigenvalue of a Gram matrix with this diagonal."""
    return unless_zero(2 * jnp.finfo(variance.dtype).eps * jnp.sum(variance))


def landmark_gram(kernel: Kernel, G: Any) -> Float[Array, "m m"]:
    """k(Z, Z) from the features of Z, as if each landmark were observed with a little noise.

    K − Q stays positive semi-definite, and Q is smooth in the kernel even where landmarks meet.
    """
    K = kernel._block(G, G)
    variance = jnp.diagonal(K)
    return add_diagonal(K, jnp.where(variance == 0, 1, nugget(K.dtype) * variance))


def whitener(kernel: Kernel, G: Any) -> Float[Array, "m m"]:
    """The upper triangular U with Q = LLᵀ for L = k(X, Z) U."""
    return _root_of_inverse(landmark_gram(kernel, G))


@jax.custom_jvp
def _root_of_inverse(K: Float[Array, "m m"]) -> Float[Array, "m m"]:
    return inverse_root(jittered_cholesky(K, jnp.mean(jnp.diagonal(K)))[0])


@_root_of_inverse.defjvp
def _root_of_inverse_jvp(primals: Any, tangents: Any) -> Any:
    # UᵀKU = I and U stays triangular. Three products are quicker than going through the solves.
    U = _root_of_inverse(*primals)
    inner = matmul(matmul(U.T, tangents[0]), U)
    return U, -matmul(U, lower_half(inner.T).T)


def spread_rows(n: int, count: int, seed: int) -> np.ndarray:
    """One random row from each of `count` equal stretches, so that a sorted series has no gap.

    They come shuffled. The columns of L then fall in size, as they would with pivoting, and sums
    of their products keep many more digits.
    """
    count, random = min(n, count), np.random.default_rng(seed)
    edges = np.arange(count + 1) * n // count
    return random.permutation(random.integers(edges[:-1], edges[1:]))


def cross_and_diagonal(kernel: Kernel, F: Any, G: Any) -> tuple[Array, Array]:
    """All that Q + diag(K − Q) needs of some rows: k(X, Z) and each k(x, x)."""
    return kernel._block(F, G), kernel._diagonal(F)


def as_landmarks(kernel: Kernel, points: Array, X: Array) -> Array:
    """Points as rows like X, shuffled as `spread_rows` explains. Integers have no gradient."""
    Z = kernel._lifted(points[spread_rows(len(points), len(points), 0)])
    return check_like(kernel, Z, X, "inducing_points", "X has shape").astype(X.dtype)
