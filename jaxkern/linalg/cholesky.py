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
from jaxkern.runtime import callbacks
from jaxkern.runtime.loops import FALSE, repeat_while
from jaxkern.runtime.programs import is_private
from jaxkern.runtime.threads import SAFE_TO_FACTORISE, threads_for, threads_to_factorise
from jaxkern.runtime.tiles import on_cpu

_LARGE = 1024  # rows, past which a matrix's copies cost more than a call to the host


def jitter_cap(dtype: Any) -> float:
    """The largest jitter, as a share of the prior's mean variance."""
    return 1e-6 if dtype == jnp.float64 else 1e-2


def unless_zero(scale: Array) -> Array:
    """A scale, or in place of zero one so small that only just ε times it is still a number.

    The range is float32's in any precision, as it is in a TPU's float64.
    """
    least = np.finfo(np.float32).tiny / jnp.finfo(scale.dtype).eps
    return namespace(scale).where(scale <= 0, float(least), scale)


def pivots_hold(pivots: Any, diagonal: Any) -> Any:
    """Whether a factor's diagonal stands clear of the rounding error of the matrix's.

    LAPACK accepts any positive pivot, also one that is nothing but rounding, as after a repeated
    row. The determinant and the solves would then be arbitrary.
    """
    return (pivots**2 > 4 * jnp.finfo(pivots.dtype).eps * diagonal).all()


def cholesky(K: Float[Array, "n n"]) -> Float[Array, "n n"]:
    """The lower factor of a symmetric K, with NaN unless K is numerically positive definite."""
    L = lower_factor(jnp.asarray(K))
    return L * jnp.where(pivots_hold(jnp.diagonal(L), jnp.diagonal(K)), 1, jnp.nan).astype(K.dtype)


def add_diagonal(K: Float[Array, "n n"], diagonal: Any) -> Float[Array, "n n"]:
    """K + diag(diagonal), for a scalar, a vector, or the diagonal of a matrix."""
    if namespace(K, diagonal) is jnp or np.ndim(diagonal) == 2:
        return jnp.where(jnp.eye(K.shape[0], dtype=bool), K + diagonal, K)
    K = K.copy()
    K.reshape(-1)[:: len(K) + 1] += diagonal
    return K


def _until_it_holds(
    attempt: Callable[[Array], Array], holds: Callable[[Array], Array], failure: Array, scale: Array
) -> tuple[Array, Array]:
    """The first `attempt(jitter)` that holds, and that jitter; or NaN for it, past the cap."""
    least, cap = 10 * jnp.finfo(scale.dtype).eps, jitter_cap(scale.dtype)
    xp, scale = namespace(failure), unless_zero(scale)

    def raised(last: tuple[Array, Array]) -> tuple[Array, Array]:
        _, share = last
        share = xp.where(share < 0, 0, xp.clip(10 * share, least, cap))
        return attempt(share * scale), share

    loop: Any = jax.lax.while_loop if xp is jnp else repeat_while
    first = failure, xp.asarray(-1, scale.dtype)
    found, share = loop(lambda s: ~holds(s[0]) & (s[1] < cap), raised, first)
    return found, xp.where(holds(found), share * scale, np.nan)


def least_jitter(holds: Callable[[Array], Array], scale: Float[Array, ""]) -> Float[Array, ""]:
    """The jitter of `jittered_cholesky`, for a factorisation that is not one dense matrix.

    Neither argument may carry a derivative.
    """
    return _until_it_holds(holds, lambda held: held, jnp.asarray(False), scale)[1]


def _in_place(_context: Any, results: Any, *buffers: Any) -> None:
    """`jittered_cholesky` by LAPACK, in the result's own memory. XLA makes three copies a try."""
    (upper, jitter), (K, scale) = map(np.asarray, results), map(np.asarray, buffers)

    def attempt(jitter: Array) -> Any:
        upper[...] = K
        diagonal = upper.reshape(-1)[:: len(K) + 1]
        diagonal += jitter
        before, failed = diagonal.copy(), _POTRF[K.dtype.char](upper.T, True, overwrite_a=True)[1]
        return np.bool_(not failed and pivots_hold(diagonal, before))

    with np.errstate(all="ignore"), threads_for(len(K)), threads_to_factorise(len(K)):
        holds, jitter[...] = _until_it_holds(attempt, lambda holds: holds, FALSE, scale)  # type: ignore[arg-type]
    if not holds:
        upper[...] = np.nan


@jax.custom_jvp
def jittered_cholesky(
    K: Float[Array, "n n"], scale: Float[Array, "*rows"]
) -> tuple[Float[Array, "n n"], Float[Array, "*rows"]]:
    """The factor of K + jitter·I, and the jitter: none if K factorises.

    Otherwise the jitter rises by factors of ten from 10·ε·scale to `jitter_cap`·scale. If that
    fails too, both results are NaN. Derivatives hold the jitter constant. The scale is one
    number, or one for each row.
    """
    scale = jnp.asarray(scale, K.dtype)

    def plainly() -> tuple[Array, Array]:
        return _until_it_holds(
            lambda jitter: cholesky(add_diagonal(K, jitter)).T,
            lambda upper: ~jnp.isnan(upper[0, 0]),
            jnp.full_like(K, jnp.nan),
            scale,
        )

    def by_lapack() -> tuple[Array, Array]:
        return callbacks.buffer_callback(_in_place, (K, scale), vmap_method="sequential")(K, scale)

    may_call = len(K) > _LARGE and is_private() and callbacks.buffer_callback is not None
    upper, jitter = (
        jax.lax.platform_dependent(cpu=by_lapack, default=plainly) if may_call else plainly()
    )
    return upper.T, jitter


def lower_half(S: Float[Array, "n n"]) -> Float[Array, "n n"]:
    """Φ(S), the lower triangle with its diagonal halved. A symmetric S is Φ + Φᵀ."""
    return jnp.tril(S) * (1 - 0.5 * jnp.eye(len(S), dtype=S.dtype))


@jittered_cholesky.defjvp
def _jittered_cholesky_jvp(primals: Any, tangents: Any) -> Any:
    L, jitter = jittered_cholesky(*primals)
    # dL = L Φ(L⁻¹ dK L⁻ᵀ)
    inner = solve_triangular(L, solve_triangular(L, tangents[0], lower=True).T, lower=True)
    return (L, jitter), (matmul(L, lower_half(inner)), jnp.zeros_like(jitter))


# Cholesky factors and triangular solves, by LAPACK on the host or by XLA under a trace.


_POTRF = {"f": lapack.spotrf, "d": lapack.dpotrf}
_SYRK = {"f": blas.ssyrk, "d": blas.dsyrk}
_TRTRS = {"f": lapack.strtrs, "d": lapack.dtrtrs}


def column_products(A: Float[Array, "m n"]) -> Float[Array, "n n"]:
    """AᵀA for `lower_factor`, which reads the upper triangle. The host leaves the rest at zero."""
    if namespace(A) is jnp or A.size == 0:
        return A.T @ A
    with threads_to_factorise(A.shape[1]):
        if np.asarray(A).flags.f_contiguous:
            return _SYRK[A.dtype.char](1, A, trans=1, lower=True).T
        return _SYRK[A.dtype.char](1, A.T, lower=True).T


def _factor_by_halves(M: Float[Array, "n n"]) -> Float[Array, "n n"]:
    """For XLA, which in older releases of JAX calls OpenBLAS with threads that we cannot limit."""
    half = len(M) // 2
    first = lower_factor(M[:half, :half])
    below = whitened(first.T, M[:half, half:].T)
    last = lower_factor(M[half:, half:] - matmul(below, below.T))
    L = jnp.block([[first, jnp.zeros_like(below.T)], [below, last]])
    return jnp.where(jnp.isnan(last[-1, -1]), jnp.nan, L)


def lower_factor(M: Float[Array, "n n"]) -> Float[Array, "n n"]:
    """L with LLᵀ = M, or NaN unless M is positive definite. On the host, M is overwritten."""
    # M.T is M, in the column order that LAPACK wants.
    if namespace(M) is jnp:
        if len(M) > SAFE_TO_FACTORISE and on_cpu():
            return _factor_by_halves(M)
        return jax.lax.linalg.cholesky(M.T, symmetrize_input=False)
    with threads_to_factorise(len(M)):
        L, failed = _POTRF[M.dtype.char](M.T, lower=True, overwrite_a=True)
    return L * np.nan if failed else L


def regularised_factor(M: Float[Array, "n n"], relative: Any, absolute: Any) -> Float[Array, "n n"]:
    """`lower_factor`, with a share of the diagonal and a constant added to that diagonal."""
    return lower_factor(add_diagonal(M, relative * abs(M.diagonal()) + absolute))


def solve_lower(L: Float[Array, "n n"], B: Array, *, transpose: bool = False) -> Array:
    """L⁻¹B, or L⁻ᵀB."""
    if namespace(L, B) is jnp:
        return solve_triangular(L, B, lower=True, trans=int(transpose))
    if B.size == 0:
        return B
    # LAPACK reads by columns. A factor that is stored by rows is its transpose, and needs no copy.
    by_rows = np.asarray(L).flags.c_contiguous
    options = {"lower": not by_rows, "trans": int(transpose != by_rows)}
    solution, failed = _TRTRS[L.dtype.char](L.T if by_rows else L, B, **options)
    return solution * np.nan if failed else solution


def _by_halves(upper: Array, rows: Array, depth: int) -> Array:
    if not depth:
        return solve_triangular(upper.T, rows.T, lower=True).T
    half = len(upper) // 2
    left = _by_halves(upper[:half, :half], rows[:, :half], depth - 1)
    rest = rows[:, half:] - matmul(left, upper[:half, half:])
    return jnp.hstack([left, _by_halves(upper[half:, half:], rest, depth - 1)])


def whitened(upper: Float[Array, "n n"], rows: Float[Array, "m n"]) -> Float[Array, "m n"]:
    """rows·upper⁻¹. On a CPU, XLA's solve takes one core and has a sixth of a product's speed.

    So a large one is cut into smaller ones and products, as far as that repays their compilation.
    """
    m, n = rows.shape
    parts = min(32, n // 100, m // 16, m * n**2 // 2**26)
    return _by_halves(upper, rows, int(np.log2(parts)) if parts >= 8 and on_cpu() else 0)


def solve_factored(L: Float[Array, "n n"], B: Array) -> Array:
    """(LLᵀ)⁻¹B."""
    return solve_lower(L, solve_lower(L, B), transpose=True)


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
