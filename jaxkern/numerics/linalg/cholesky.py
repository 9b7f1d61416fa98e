"""Cholesky factors that know when they have failed, and the jitter that mends them."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, Float

from jaxkern.numerics.precision import matmul


def jitter_cap(dtype: Any) -> float:
    """The largest jitter, as a share of the prior's mean variance."""
    return 1e-6 if dtype == jnp.float64 else 1e-2


def next_share(share: Float[Array, ""]) -> Float[Array, ""]:
    """The jitter to try after `share`: none after a negative one, then tenfold steps to the cap."""
    least = 10 * jnp.finfo(share.dtype).eps
    return jnp.where(share < 0, 0, jnp.clip(10 * share, least, jitter_cap(share.dtype)))


def pivots_hold(pivots: Any, diagonal: Any) -> Any:
    """Whether a factor's diagonal stands clear of the rounding error of the matrix's.

    LAPACK accepts any positive pivot, also one that is nothing but rounding, as after a repeated
    row. The determinant and the solves would then be arbitrary.
    """
    return (pivots**2 > 4 * jnp.finfo(pivots.dtype).eps * diagonal).all()


def cholesky(K: Float[Array, "n n"]) -> Float[Array, "n n"]:
    """The lower factor of a symmetric K, with NaN unless K is numerically positive definite."""
    # K.T is K, in the column order that LAPACK wants.
    L = jax.lax.linalg.cholesky(K.T, symmetrize_input=False)
    return L * jnp.where(pivots_hold(jnp.diagonal(L), jnp.diagonal(K)), 1, jnp.nan).astype(K.dtype)


def add_diagonal(K: Float[Array, "n n"], diagonal: Any) -> Float[Array, "n n"]:
    """K + diag(diagonal), for a scalar, a vector, or the diagonal of a matrix."""
    return jnp.where(jnp.eye(K.shape[0], dtype=bool), K + diagonal, K)


@jax.custom_jvp
def jittered_cholesky(
    K: Float[Array, "n n"], scale: Float[Array, "*rows"]
) -> tuple[Float[Array, "n n"], Float[Array, "*rows"]]:
    """The factor of K + jitter·I, and the jitter: none if K factorises.

    Otherwise the jitter rises by factors of ten from 10·ε·scale to `jitter_cap`·scale. If that
    fails too, both results are NaN. Derivatives hold the jitter constant. The scale is one
    number, or one for each row.
    """
    info, cap = jnp.finfo(K.dtype), jitter_cap(K.dtype)
    scale = jnp.maximum(scale, info.tiny / info.eps)

    def unfinished(state: tuple[Array, Array]) -> Array:
        L, share = state
        return jnp.isnan(L[0, 0]) & (share < cap)

    def attempt(state: tuple[Array, Array]) -> tuple[Array, Array]:
        share = next_share(state[1])
        return cholesky(add_diagonal(K, share * scale)).T, share

    first = jnp.full_like(K, jnp.nan), jnp.asarray(-1, K.dtype)
    upper, share = jax.lax.while_loop(unfinished, attempt, first)
    return upper.T, jnp.where(jnp.isnan(upper[0, 0]), jnp.nan, share * scale)


@jittered_cholesky.defjvp
def _jittered_cholesky_jvp(primals: Any, tangents: Any) -> Any:
    L, jitter = jittered_cholesky(*primals)
    # dL = L Φ(L⁻¹ dK L⁻ᵀ), where Φ keeps the lower triangle and halves the diagonal.
    inner = solve_triangular(L, solve_triangular(L, tangents[0], lower=True).T, lower=True)
    halved = jnp.tril(inner) * (1 - 0.5 * jnp.eye(L.shape[0], dtype=L.dtype))
    return (L, jitter), (matmul(L, halved), jnp.zeros_like(jitter))
