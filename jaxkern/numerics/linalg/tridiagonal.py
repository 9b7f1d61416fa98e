"""The matrices λK + I for several λ at once, from K = QSQᵀ with a tridiagonal S.

That reduction is the first third of an eigendecomposition's time. What follows is O(n) for each
solve or determinant, and O(n²) for each inverse. Nothing here has a derivative, or runs on a TPU.
"""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxkern.numerics.precision import matmul


def _recurrence(factors: Array, terms: Array, *, reverse: bool) -> Array:
    """xᵢ = termsᵢ + factorsᵢ·(the x before it), along the first axis."""

    def step(x: Array, row: tuple[Array, Array]) -> tuple[Array, Array]:
        return (x := row[1] + row[0] * x), x

    return jax.lax.scan(step, jnp.zeros_like(terms[0]), (factors, terms), reverse=reverse)[1]


class Shifted(NamedTuple):
    """λS + I = L diag(pivots) Lᵀ, where L has a unit diagonal and −`ratios` below it.

    The pivots are NaN if rounding hides some of the matrices' eigenvalues.
    """

    Q: Float[Array, "n n"]
    diagonal: Float[Array, "n 1"]
    below: Float[Array, "n 1"]  # it ends in a zero
    lam: Float[Array, " p"]
    pivots: Float[Array, "n p"]

    @classmethod
    def of(cls, K: Float[Array, "n n"], lam: Float[Array, " p"]) -> Self:
        """The factors, for a symmetric K."""
        reflectors, diagonal, below, taus = jax.lax.linalg.tridiagonal(K.T)
        # The reflectors leave the first row alone: one that does nothing goes before them.
        shifted = jnp.pad(reflectors.T[:-1], ((1, 0), (0, 0))).T
        Q = jax.lax.linalg.householder_product(shifted, jnp.pad(taus, (1, 0)))
        diagonal, below = diagonal[:, None], jnp.append(below, 0)[:, None]

        def eliminate(lost: Array, row: tuple[Array, Array]) -> tuple[Array, Array]:
            pivot = lam * row[0] + 1 - lost
            return (lam * row[1]) ** 2 / pivot, pivot

        pivots = jax.lax.scan(eliminate, jnp.zeros_like(lam), (diagonal, below))[1]
        largest = jnp.max(lam * (diagonal + abs(below) + abs(jnp.roll(below, 1))) + 1)
        clear = jnp.minimum(jnp.min(pivots), 1) > 4 * jnp.finfo(K.dtype).eps * largest
        return cls(Q, diagonal, below, lam, jnp.where(clear, pivots, jnp.nan))

    @property
    def ratios(self) -> Float[Array, "n p"]:
        """The last row is zero."""
        return -self.lam * self.below / self.pivots

    def solve(self, R: Float[Array, "k n p"]) -> Float[Array, "k n p"]:
        """(λⱼK + I)⁻¹ times column j."""
        rotated = matmul(self.Q.T, R).swapaxes(0, 1)
        half = _recurrence(jnp.roll(self.ratios, 1, axis=0), rotated, reverse=False)
        solved = _recurrence(self.ratios, half / self.pivots[:, None], reverse=True)
        return matmul(self.Q, solved.swapaxes(0, 1))

    def log_determinant(self) -> Float[Array, ""]:
        """The sum over λ."""
        return jnp.sum(jnp.log(self.pivots))

    def inverses(self) -> tuple[Float[Array, "n n"], Float[Array, " p"], Float[Array, " p"]]:
        """For Z = (λK + I)⁻¹: the sum of λZ, each tr(KZ), and each tr(Z).

        The first is right in its symmetric part only. It is Q(2U − diag U)Qᵀ for the upper triangle
        U of Σ λ(λS + I)⁻¹, in which each entry is a ratio times the one below it.
        """
        ratios = self.ratios
        own = _recurrence(ratios**2, 1 / self.pivots, reverse=True)

        weights, before, n = self.lam * own, jnp.roll(ratios, 1, axis=0), len(own)

        def replace_row(i: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
            rows, sums = state
            sums = (q := rows[i]) + before[i][:, None] * sums
            return rows.at[i].set(2 * weights[i] @ sums - jnp.sum(weights[i]) * q), sums

        # Qᵀ lies in memory by rows already. XLA sees that only through a flat array.
        rows = jax.lax.optimization_barrier(self.Q.T.ravel()).reshape(n, n)
        left, _ = jax.lax.fori_loop(0, n, replace_row, (rows, jnp.zeros_like(own.T)))
        beside = ratios * jnp.roll(own, -1, axis=0)
        traces = jnp.sum(self.diagonal * own + 2 * self.below * beside, axis=0)
        return matmul(self.Q, left), traces, jnp.sum(own, axis=0)
