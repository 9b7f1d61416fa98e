"""Cholesky factors and triangular solves, by LAPACK on the host or by XLA under a trace."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, Float
from scipy.linalg import blas, lapack

from jaxkern.host import namespace
from jaxkern.numerics.linalg.cholesky import add_diagonal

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
