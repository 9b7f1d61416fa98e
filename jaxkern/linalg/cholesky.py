"""Cholesky factors that know when they have failed, their jitter, and work with them."""

import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, Float
from scipy.linalg import blas, lapack

from jaxkern.core.arrays import namespace
from jaxkern.core.precision import matmul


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


# The jitter of `jittered_cholesky`, for factorisations that are not one dense matrix.


def least_jitter(holds: Callable[[Array], Array], scale: Float[Array, ""]) -> Float[Array, ""]:
    """The first jitter that `holds`: none, or tenfold steps. It is NaN if the cap fails too.

    Neither argument may carry a derivative.
    """
    info, cap = jnp.finfo(scale.dtype), jitter_cap(scale.dtype)
    scale = jnp.maximum(scale, info.tiny / info.eps)

    def attempt(state: tuple[Array, Array]) -> tuple[Array, Array]:
        share = next_share(state[1])
        return holds(share * scale), share

    first = jnp.asarray(False), jnp.asarray(-1, scale.dtype)
    held, share = jax.lax.while_loop(lambda s: ~s[0] & (s[1] < cap), attempt, first)
    return jnp.where(held, share * scale, jnp.nan)


# Cholesky factors and triangular solves, by LAPACK on the host or by XLA under a trace.


_POTRF = {"f": lapack.spotrf, "d": lapack.dpotrf}
_SYRK = {"f": blas.ssyrk, "d": blas.dsyrk}
_TRTRS = {"f": lapack.strtrs, "d": lapack.dtrtrs}


def column_products(A: Float[Array, "m n"]) -> Float[Array, "n n"]:
    """AᵀA for `lower_factor`, which reads the upper triangle. The host leaves the rest at zero."""
    if namespace(A) is jnp or A.size == 0:
        return A.T @ A
    if np.asarray(A).flags.f_contiguous:
        return _SYRK[A.dtype.char](1, A, trans=1, lower=True).T
    return _SYRK[A.dtype.char](1, A.T, lower=True).T


def lower_factor(M: Float[Array, "n n"]) -> Float[Array, "n n"]:
    """L with LLᵀ = M, or NaN unless M is positive definite. On the host, M is overwritten."""
    # M.T is M, in the column order that LAPACK wants.
    if namespace(M) is jnp:
        return jax.lax.linalg.cholesky(M.T, symmetrize_input=False)
    L, failed = _POTRF[M.dtype.char](M.T, lower=True, overwrite_a=True)
    return L * np.nan if failed else L


def solve_lower(L: Float[Array, "n n"], B: Array, *, transpose: bool = False) -> Array:
    """L⁻¹B, or L⁻ᵀB."""
    if namespace(L, B) is jnp:
        return solve_triangular(L, B, lower=True, trans=int(transpose))
    if B.size == 0:
        return B
    solution, failed = _TRTRS[L.dtype.char](L, B, lower=True, trans=int(transpose))
    return solution * np.nan if failed else solution


def solve_factored(L: Float[Array, "n n"], B: Array) -> Array:
    """(LLᵀ)⁻¹B."""
    return solve_lower(L, solve_lower(L, B), transpose=True)


def plus_diagonal(M: Float[Array, "n n"], diagonal: Any) -> Float[Array, "n n"]:
    """M + diag(diagonal), for a scalar or a vector."""
    if namespace(M, diagonal) is jnp:
        return add_diagonal(M, diagonal)
    M = M.copy()
    M.reshape(-1)[:: len(M) + 1] += diagonal
    return M


# Products with triangular and symmetric matrices that skip most of the redundant half.


def _panels(m: int) -> list[tuple[int, int]]:
    """Up to four ranges of columns, each wide enough for a fast matrix product."""
    count = min(4, max(1, m // 128))
    return list(itertools.pairwise(m * i // count for i in range(count + 1)))


def inverse_root(L: Float[Array, "m m"]) -> Float[Array, "m m"]:
    """The upper triangular U = L⁻ᵀ, for which (LLᵀ)⁻¹ = UUᵀ."""
    m = len(L)

    def rows(a: int, b: int) -> Array:
        solved = solve_triangular(L[a:, a:], jnp.eye(m - a, b - a, dtype=L.dtype), lower=True)
        return jnp.pad(solved.T, ((0, 0), (a, 0)))

    return jnp.vstack([rows(a, b) for a, b in _panels(m)])


def times_upper(A: Float[Array, "n m"], U: Float[Array, "m m"]) -> Float[Array, "n m"]:
    """A @ U for an upper triangular U."""
    return jnp.hstack([matmul(A[:, :b], U[:b, a:b]) for a, b in _panels(len(U))])


def times_lower(A: Float[Array, "n m"], L: Float[Array, "m m"]) -> Float[Array, "n m"]:
    """A @ L for a lower triangular L."""
    return jnp.hstack([matmul(A[:, a:], L[a:, a:b]) for a, b in _panels(len(L))])


def cross_product(A: Float[Array, "n m"], B: Float[Array, "n m"]) -> Float[Array, "m m"]:
    """AᵀB on and above the diagonal. Add up such terms, then `mirror` their symmetric sum."""
    m = A.shape[1]
    panels = [jnp.pad(matmul(A[:, :b].T, B[:, a:b]), ((0, m - b), (0, 0))) for a, b in _panels(m)]
    return jnp.hstack(panels)


def mirror(S: Float[Array, "m m"]) -> Float[Array, "m m"]:
    """The symmetric matrix with this upper triangle."""
    return jnp.triu(S) + jnp.triu(S, 1).T


def squared_lengths(L: Float[Array, "m m"], A: Float[Array, "m n"]) -> Float[Array, " n"]:
    """Those of the columns of L @ A, for a lower triangular L."""
    parts = [jnp.sum(matmul(L[a:b, :b], A[:b]) ** 2, axis=0) for a, b in _panels(len(L))]
    return sum(parts[1:], parts[0])


def symmetric_product(A: Float[Array, "m n"], B: Float[Array, "m n"]) -> Float[Array, "m m"]:
    """ABᵀ, where that is symmetric."""
    m = len(A)
    panels = [jnp.pad(matmul(A[a:b], B[a:].T), ((0, 0), (a, 0))) for a, b in _panels(m)]
    return panels[0] if len(panels) == 1 else mirror(jnp.vstack(panels))
