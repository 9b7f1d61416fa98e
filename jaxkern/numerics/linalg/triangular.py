"""Products with triangular and symmetric matrices that skip most of the redundant half."""

import itertools

import jax.numpy as jnp
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, Float

from jaxkern.numerics.precision import matmul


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
