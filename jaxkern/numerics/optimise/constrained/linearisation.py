"""Constraints to first order, in units of their own.

The problem is to minimise ½‖x[:k]‖² subject to c(x), whose first rows are equalities and whose
others are inequalities. The first k unknowns are penalised; the others are free.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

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


class Linearisation(NamedTuple):
    """A Jacobian with the scales that make `J * columns / rows[:, None]` about unit size.

    Attributes:
        rounding: The size of the rounding error in each row of `J`; not finite if the row is not.
        genuine: Whether a row depends on the penalised unknowns by more than that.
    """

    J: Float[Array, "m n"]
    rows: Float[Array, " m"]
    columns: Float[Array, " n"]
    rounding: Float[Array, " m"]
    genuine: Bool[Array, " m"]

    def scaled(self, rows: Float[Array, " m"]) -> Float[Array, "m n"]:
        """The Jacobian in the scaled unknowns, with these scales for its rows."""
        return self.J * self.columns / rows[:, None]


@functools.lru_cache(maxsize=32)
def _probes(n: int, k: int, dtype: Any) -> Float[np.ndarray, "3 n"]:
    return np.pad(np.random.default_rng(0).standard_normal((3, k)), ((0, 0), (0, n - k))).astype(
        dtype
    )


def directions(x: Float[Array, " n"], sizes: Sizes) -> Float[Array, "n+3 n"]:
    """The unit vectors, and three generic ones whose derivatives reveal the rounding error."""
    return jnp.vstack([jnp.eye(len(x), dtype=x.dtype), _probes(len(x), sizes.penalised, x.dtype)])


def linearise(
    derivatives: Float[Array, "n+3 m"],
    x: Float[Array, " n"],
    sizes: Sizes,
    curvature: Float[Array, "n+3 n"] | None = None,
) -> Linearisation:
    """Scale the derivatives of the constraints along `directions(x, sizes)`.

    A row is scaled to unit norm, so that its value is a distance, whatever its units. A row that
    cancels to rounding error, as f(a) − f(b) does when b is next to a, must not be blown up into
    a constraint of its own: it is set to zero. `curvature` is the Hessian of λᵀc, if any.
    """
    xp, n, k = namespace(derivatives), len(x), sizes.penalised
    J = derivatives[:n].T
    rounding = abs(derivatives[n:] - _probes(n, k, x.dtype) @ derivatives[:n]).max(axis=0)
    penalised = xp.sqrt(J**2 @ (np.arange(n) < k).astype(x.dtype))
    genuine = penalised > 10 * rounding
    J = xp.where(genuine[:, None] | (np.arange(n) >= k), J, 0)

    columns = xp.ones(k, x.dtype)
    if k < n:
        free = _free_scales(abs(J[:, k:]), xp.where(genuine, penalised, 0), x[k:])
        if curvature is not None:
            # An unknown in one active row has no slope at the solution, so its curvature sets the
            # scale.
            bend = abs(curvature[k:n, k:].diagonal())
            free = xp.where(xp.isfinite(bend), xp.minimum(free, 10 / xp.sqrt(bend)), free)
        columns = xp.concatenate([columns, free])
    rows = xp.maximum(xp.sqrt(J**2 @ columns**2), rounding / default_tolerance(x.dtype))
    overall = length(rows)
    rows = xp.where(rows > 0, rows, select(overall > 0, overall, x.dtype.type(1)))
    return Linearisation(J, rows, columns, rounding, genuine)


def _free_scales(
    J: Float[Array, "m q"], norms: Float[Array, " m"], values: Float[Array, " q"]
) -> Float[Array, " q"]:
    """The change in each free unknown that moves its rows as far as a unit of norm does."""
    xp = namespace(J)

    def spread(scales: Array) -> Array:
        # An unknown that meets no function takes its scale from those that have one already.
        reach = xp.where(norms > 0, norms, xp.sqrt(J**2 @ scales**2))[:, None]
        meets = (J > 0) & (reach > 0)
        ratios = xp.sort(xp.where(meets, reach / J, xp.inf), axis=0)
        quartile = xp.take_along_axis(ratios, meets.sum(0, keepdims=True) // 4, axis=0)[0]
        return xp.where((scales == 0) & xp.isfinite(quartile), quartile, scales)

    scales = repeat_for(min(len(values), 3), spread, xp.zeros_like(values))
    return xp.where(scales > 0, scales, xp.where(values == 0, 1, xp.abs(values)))
