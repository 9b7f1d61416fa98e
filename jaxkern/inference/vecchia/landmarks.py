"""The low-rank part, Φβ with standard normal β: what the values at some landmarks explain of f.

What remains has the covariance K − ΦΦᵀ, which is short in range, and is left to the neighbours.
"""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, Bool, Float, Int

from jaxkern.core.precision import matmul
from jaxkern.covariance.matrices import dense, diagonal, rows_per_tile
from jaxkern.kernels.base import Kernel
from jaxkern.linalg.cholesky import add_diagonal, lower_factor
from jaxkern.runtime.tiles import map_rows, take

_POOL = 3  # candidates of each kind, for each landmark


def _noise(variance: Array) -> Array:
    """That of a landmark. Any is valid, and this keeps what remains clear of rounding."""
    return jnp.where(variance == 0, 1, jnp.finfo(variance.dtype).eps ** 0.5 * variance)


def choose_landmarks(
    kernel: Kernel, X: Array, order: Int[Array, " n"], rank: int
) -> Int[Array, " rank"]:
    """Rows of which, in turn, those before explain little: a pivoted Cholesky factorisation.

    The candidates are the first rows of the `order`, which ends in −1 for each gap, and others
    from all along it. Each pivot is the first that is near the best, so rounding seldom moves it.
    """
    if not rank:
        return jnp.zeros(0, jnp.int32)
    kernel, X = jax.lax.stop_gradient((kernel, X))
    places, count = jnp.arange(_POOL * rank), jnp.maximum(jnp.sum(order >= 0), 1)
    along = (places * (count / len(places))).astype(places.dtype)
    pool = order[jnp.append(places % count, along)]
    F, prior = kernel._features(X[pool]), diagonal(kernel, X[pool])

    def pivot(state: tuple[Array, Array], i: Array) -> tuple[tuple[Array, Array], Array]:
        factor, left = state
        best = jnp.argmax(left >= 0.7 * jnp.max(left))
        column = kernel._block(take(F, best[None]), F)[0] - matmul(factor[:, best], factor)
        column *= jax.lax.rsqrt(jnp.maximum(left[best], 0) + _noise(prior[best]))
        return (factor.at[i].set(column), left - column**2), pool[best]

    blank = jnp.zeros((rank, len(pool)), prior.dtype)
    return jax.lax.scan(pivot, (blank, prior), jnp.arange(rank))[1]


class Basis(NamedTuple):
    """The landmarks, and the factor of their covariance."""

    Z: Array
    L: Float[Array, "r r"]

    @classmethod
    def of(cls, kernel: Kernel, Z: Array) -> Self:
        """That of the kernel which the data have."""
        if not len(Z):
            return cls(Z, jnp.zeros((0, 0)))
        K = dense(kernel, Z)
        return cls(Z, lower_factor(add_diagonal(K, _noise(jnp.diagonal(K)))))

    def at(self, kernel: Kernel, X: Array) -> Float[Array, "n r"]:
        """Φ, for that kernel or for one part of its sum."""
        if not len(self.Z):
            return diagonal(kernel, X)[:, None][:, :0]
        G = kernel._features(self.Z)

        def tile(F: Array) -> Array:
            return solve_triangular(self.L, kernel._block(F, G).T, lower=True).T

        return map_rows(tile, kernel._features(X), rows_per_tile(len(self.Z)))


def remainder(
    K: Float[Array, "k k"], basis: Float[Array, "k r"], present: Bool[Array, " k"]
) -> Float[Array, "k k"]:
    """K − ΦΦᵀ among a family's members, and zero for those that are missing."""
    return jnp.where(present[:, None] & present, K - matmul(basis, basis.T), 0)
