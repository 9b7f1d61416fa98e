"""Constraints to first order, in units of their own.

The first rows of c(x) are equalities, and the others inequalities. The first k unknowns are
penalised; the others are free.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxkern.host import namespace, repeat_for, select
from jaxkern.numerics.optimise.constrained.qp import length
from jaxkern.numerics.precision import default_tolerance

Constraints = Callable[[Array], Array]


class Sizes(NamedTuple):
    """The numbers of penalised unknowns and of equalities."""

    penalised: int
    equalities: int


class Scales(NamedTuple):
    """The scales that make the Jacobian `J * columns / rows[:, None]` about unit size.

    Attributes:
        rounding: The size of the rounding error in each row of J; not finite if the row is not.
        genuine: Whether a row depends on the penalised unknowns by more than that.
    """

    rows: Float[Array, " m"]
    columns: Float[Array, " n"]
    rounding: Float[Array, " m"]
    genuine: Bool[Array, " m"]


class Sums(NamedTuple):
    """The products with J by which a point is judged."""

    along: Float[Array, " m"]  # Jx
    free_terms: Float[Array, " m"]  # |J||x| over the free unknowns
    pull: Float[Array, " n"]  # Jᵀλ

    @classmethod
    def of(cls, J: Float[Array, "m n"], x: Array, multipliers: Array, k: int) -> Self:
        """Those of a Jacobian that is at hand."""
        return cls(J @ x, abs(J[:, k:]) @ abs(x[k:]), multipliers @ J)


@functools.lru_cache(maxsize=32)
def probes(n: int, k: int, dtype: Any) -> Float[np.ndarray, "3 n"]:
    """Three generic directions in the penalised unknowns."""
    return np.pad(np.random.default_rng(0).standard_normal((3, k)), ((0, 0), (0, n - k))).astype(
        dtype
    )


def directions(x: Float[Array, " n"], sizes: Sizes) -> Float[Array, "n+3 n"]:
    """The unit vectors, and three generic ones whose derivatives reveal the rounding error."""
    return jnp.vstack([jnp.eye(len(x), dtype=x.dtype), probes(len(x), sizes.penalised, x.dtype)])


def rounding_in(derivatives: Float[Array, "n+3 m"], sizes: Sizes) -> Float[Array, " m"]:
    """By how much the derivatives along `directions` fail to be linear."""
    n = len(derivatives) - 3
    V = probes(n, sizes.penalised, derivatives.dtype)
    return abs(derivatives[n:] - V @ derivatives[:n]).max(axis=0)


def cleaned(
    J: Float[Array, "m n"], rounding: Float[Array, " m"], k: int
) -> tuple[Float[Array, "m n"], Float[Array, " m"]]:
    """The Jacobian, and the norm of each row's penalised part.

    A row that cancels to rounding error, as f(a) − f(b) does when b is next to a, must not be
    blown up into a constraint of its own: it is set to zero.
    """
    xp, is_free = namespace(J), np.arange(J.shape[1]) >= k
    norms = xp.sqrt(xp.einsum("ij,ij->i", J[:, :k], J[:, :k]))
    genuine = norms > 10 * rounding
    if xp is jnp or not genuine.all():
        J = xp.where(genuine[:, None] | is_free, J, 0)
    return J, xp.where(genuine, norms, 0)


def scales_of(lengths: Array, columns: Array, rounding: Array, norms: Array) -> Scales:
    """Rows of these `lengths` get unit norm, so that a value is a distance, whatever its units."""
    xp = namespace(lengths)
    rows = xp.maximum(lengths, rounding / default_tolerance(lengths.dtype))
    overall = length(rows)
    rows = xp.where(rows > 0, rows, select(overall > 0, overall, lengths.dtype.type(1)))
    return Scales(rows, columns, rounding, norms > 0)


def free_scales(J: Float[Array, "m q"], norms: Float[Array, " m"]) -> Float[Array, " q"]:
    """The change in each free unknown that moves its rows as a unit of norm does, or zero."""
    xp, J = namespace(J), abs(J)

    def spread(scales: Array) -> Array:
        # An unknown that meets no function takes its scale from those that have one already.
        reach = xp.where(norms > 0, norms, xp.sqrt(J**2 @ scales**2))[:, None]
        meets = (J > 0) & (reach > 0)
        ratios = xp.sort(xp.where(meets, reach / J, xp.inf), axis=0)
        quartile = xp.take_along_axis(ratios, meets.sum(0, keepdims=True) // 4, axis=0)[0]
        return xp.where((scales == 0) & xp.isfinite(quartile), quartile, scales)

    return repeat_for(min(J.shape[1], 3), spread, xp.zeros(J.shape[1], J.dtype))
