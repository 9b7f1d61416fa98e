"""The low-rank part, Φβ with standard normal β: what the values at some landmarks explain of f.

What remains has the covariance K − ΦΦᵀ, which is short in range, and is left to the neighbours.
Under a sum of kernels, a landmark is the value of one part: a value of the whole would hide a
station's lasting level, or a season, behind the weather of its day.
"""

import functools
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, Float, Int

from jaxkern.core.parameters import replace
from jaxkern.core.precision import matmul
from jaxkern.covariance.matrices import diagonal, rows_per_tile
from jaxkern.kernels.algebra import Sum
from jaxkern.kernels.base import Kernel
from jaxkern.linalg.cholesky import add_diagonal, lower_factor
from jaxkern.observe.kernels import Observed
from jaxkern.runtime.tiles import map_rows, stored, take

_POOL = 3  # candidates of each kind, for each landmark
_SPENT = 0.02  # what a part's next landmark explains, as a share of any part's


def _noise(variance: Array) -> Array:
    """That of a landmark. Any is valid, and this keeps what remains clear of rounding."""
    return jnp.where(variance == 0, 1, jnp.finfo(variance.dtype).eps ** 0.5 * variance)


def parts_of(kernel: Kernel) -> tuple[Kernel, ...]:
    """The independent processes that f is a sum of."""
    if isinstance(kernel, Observed):
        return tuple(replace(kernel, kernel=part) for part in parts_of(kernel.kernel))
    return kernel.kernels if isinstance(kernel, Sum) else (kernel,)


def choose_landmarks(kernel: Kernel, X: Array, order: Int[Array, " n"], rank: int) -> Array:
    """Rows, each followed by the number of a part, by a pivoted Cholesky factorisation of each.

    The parts take turns, for as long as they have enough to tell. The candidates are the first rows
    of the `order`, which ends in −1 for each gap, and others from all along it. Each pivot is the
    first that is near the best, so rounding seldom moves it.
    """
    if not rank:
        return jnp.zeros((0, X.shape[1] + 1), X.dtype)
    places, count = jnp.arange(_POOL * rank), jnp.maximum(jnp.sum(order >= 0), 1)
    along = (places * (count / len(places))).astype(places.dtype)
    pool = X[chosen_from := order[jnp.append(places % count, along)]]
    parts, rows = jax.lax.stop_gradient((parts_of(kernel), pool))
    features = [part._features(rows) for part in parts]
    prior = jnp.stack([part._diagonal(F) for part, F in zip(parts, features, strict=True)])
    numbers = jnp.arange(len(parts))

    def pivot(state: tuple[Array, Array, Array], i: Array) -> tuple[Any, tuple[Array, Array]]:
        factor, left, owners = state
        best = jnp.argmax(left >= 0.7 * jnp.max(left, axis=1, keepdims=True), axis=1)
        each = [
            k._block(take(F, b[None]), F)[0] for k, F, b in zip(parts, features, best, strict=True)
        ]
        is_own = owners == numbers[:, None]
        columns = jnp.stack(each) - matmul(factor[:, best].T * is_own, factor)
        pivots = jnp.maximum(left[numbers, best], 0) + _noise(prior[numbers, best])
        columns *= jax.lax.rsqrt(pivots)[:, None]
        # What a landmark tells of other rows than its own, neighbours might not.
        told = jnp.sum(columns**2 * (chosen_from != chosen_from[best, None]), axis=1)
        owner = jnp.argmin(jnp.where(told < _SPENT * jnp.max(told), rank, jnp.sum(is_own, axis=1)))
        column, best = columns[owner], best[owner]
        state = factor.at[i].set(column), left.at[owner].add(-(column**2)), owners.at[i].set(owner)
        return state, (best, owner)

    first = jnp.zeros((rank, len(pool)), prior.dtype), prior, jnp.full(rank, -1, int)
    chosen, owners = jax.lax.scan(pivot, first, jnp.arange(rank))[1]
    return jnp.column_stack([pool[chosen], owners.astype(pool.dtype)])


class Basis(NamedTuple):
    """The landmarks, the part that each is a value of, and the factor of their covariance."""

    Z: Array
    owners: Array
    L: Float[Array, "r r"]

    @classmethod
    def of(cls, kernel: Kernel, landmarks: Array) -> Self:
        """That of the kernel which the data have."""
        Z, owners, K = landmarks[:, :-1], landmarks[:, -1], jnp.zeros((0, 0))
        if len(Z):
            K = _cross(dict(enumerate(parts_of(kernel))), Z, Z, owners) * (
                owners[:, None] == owners
            )
            K = lower_factor(add_diagonal(K, _noise(jnp.diagonal(K))))
        return cls(Z, owners, K)

    def at(self, kernel: Kernel, X: Array, kept: tuple[int, ...] = ()) -> Float[Array, "n r"]:
        """Φ, for that kernel, or for the one that has `kept` some of its parts."""
        if not len(self.Z):
            return diagonal(kernel, X)[:, None][:, :0]
        parts = (kernel,) if len(kept) == 1 else parts_of(kernel)
        numbered = dict(zip(kept or range(len(parts)), parts, strict=True))

        def tile(X: Array) -> Array:
            cross = _cross(numbered, X, self.Z, self.owners)
            return solve_triangular(self.L, cross.T, lower=True).T

        return map_rows(tile, X, rows_per_tile(len(self.Z)))


def _cross(parts: dict[int, Kernel], X: Array, Z: Array, owners: Array) -> Float[Array, "n r"]:
    """The covariance of the sum of these numbered parts with the landmarks."""
    blocks = ((owners == i) * k._block(k._features(X), k._features(Z)) for i, k in parts.items())
    return functools.reduce(jnp.add, blocks)


def remainder(
    K: Float[Array, "k k"], basis: Float[Array, "k r"], family: Int[Array, " k"]
) -> Float[Array, "k k"]:
    """K − ΦΦᵀ among a family's members, and zero for those that are missing."""
    present, K = family >= 0, stored(K, family[0] < -1)
    return jnp.where(present[:, None] & present, K - matmul(basis, basis.T), 0)
