"""The Karush-Kuhn-Tucker conditions, each relative to the problem's own scale."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Array, Float

from jaxkern.host import namespace, select
from jaxkern.numerics.optimise.constrained.linearisation import Linearisation, Sizes
from jaxkern.numerics.optimise.constrained.qp import length, violation
from jaxkern.numerics.precision import default_tolerance


class Optimality(NamedTuple):
    """How far a point is from a solution.

    Attributes:
        infeasibility: The largest violation of a constraint.
        residual: The largest violation of any condition; NaN if the constraints are not finite.
        norm: ‖x[:k]‖.
    """

    infeasibility: Float[Array, ""]
    residual: Float[Array, ""]
    norm: Float[Array, ""]


class _Units(NamedTuple):
    """What violations are measured against. All are distances in the scaled unknowns."""

    norm: Array
    data: Array  # from the origin to the linearised constraints
    least: Array  # below which a distance is rounding
    eps: float
    accuracy: float


def _units(x: Array, c: Array, linear: Linearisation, sizes: Sizes) -> _Units:
    (k, e), eps, accuracy = sizes, float(np.finfo(x.dtype).eps), default_tolerance(x.dtype)
    norm = length(x[:k])
    data = (abs(violation(c - linear.J @ x, e)) / linear.rows).max()
    # A function that is lost in its intercept's rounding is judged to that, even by the rows that
    # the intercept cancels from, such as differences of f.
    lost = eps**0.75 * abs(x / linear.columns)[k:].sum()
    return _Units(norm, data, (10 * eps + lost * (norm <= lost)) / accuracy, eps, accuracy)


def _infeasibility(x: Array, c: Array, linear: Linearisation, sizes: Sizes, units: _Units) -> Array:
    """c = 0 or c ≥ 0, as a share of the smaller of the norm and the data.

    So a huge norm excuses no miss. But no row is held closer than its rounding allows.
    """
    (k, e), (norm, data, least, eps, accuracy) = sizes, units
    of_free_terms = 1000 * eps * abs(linear.J[:, k:]) @ abs(x[k:])
    of_cancellation = ~linear.genuine * norm * linear.rounding
    reach = linear.rows * (namespace(c).minimum(norm, data) + least)
    return (abs(violation(c, e)) / (reach + (of_free_terms + of_cancellation) / accuracy)).max()


def _imbalance(
    x: Array, c: Array, multipliers: Array, linear: Linearisation, sizes: Sizes, units: _Units
) -> Array:
    """The gradient equals λᵀJ, and no slack inequality pushes, as a share of the forces at work."""
    xp, (k, e), (norm, data, least, eps, accuracy) = namespace(c), sizes, units
    force = norm + accuracy * data + least
    blur = length(multipliers * (linear.rounding + 10 * eps * linear.rows)) / accuracy
    gradient = x * (np.arange(len(x)) < k) - linear.columns * (multipliers @ linear.J)
    slack = xp.minimum(xp.maximum(c / linear.rows, 0)[e:] / force, 1)
    gap = (multipliers * linear.rows)[e:] @ slack
    return xp.maximum(abs(gradient).max(), gap) / (force + blur)


def optimality(
    x: Float[Array, " n"],
    c: Float[Array, " m"],
    multipliers: Float[Array, " m"],
    linear: Linearisation,
    sizes: Sizes,
) -> Optimality:
    """Judge a point by the true values `c` of its constraints."""
    xp, units = namespace(c), _units(x, c, linear, sizes)
    infeasibility = _infeasibility(x, c, linear, sizes, units)
    residual = xp.maximum(infeasibility, _imbalance(x, c, multipliers, linear, sizes, units))
    finite = xp.isfinite(c @ linear.rounding)
    return Optimality(infeasibility, select(~finite, x.dtype.type(np.nan), residual), units.norm)
