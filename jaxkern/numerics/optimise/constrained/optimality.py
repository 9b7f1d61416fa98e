"""The Karush-Kuhn-Tucker conditions, each relative to the problem's own scale."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Array, Float

from jaxkern.host import namespace, select
from jaxkern.numerics.optimise.constrained.problem import Local, Problem
from jaxkern.numerics.optimise.constrained.qp import length, violation
from jaxkern.numerics.precision import default_tolerance


class Optimality(NamedTuple):
    """How far a point is from a solution.

    Attributes:
        infeasibility: The largest violation of a constraint.
        residual: The largest violation of any condition; NaN if the problem is not finite.
    """

    infeasibility: Float[Array, ""]
    residual: Float[Array, ""]


class _Units(NamedTuple):
    """What violations are measured against. All are distances in the scaled unknowns."""

    norm: Array
    data: Array  # from the origin to the linearised constraints
    least: Array  # below which a distance is rounding
    eps: float
    accuracy: float


def _units(problem: Problem, x: Array, local: Local) -> _Units:
    (k, e), eps = problem.sizes, float(np.finfo(x.dtype).eps)
    norm, free = length(x[:k]), abs(x / local.scales.columns)[k:].sum()
    data = (abs(violation(local.c - local.sums.along, e)) / local.scales.rows).max()
    # A function that is lost in its intercept's rounding is judged to that, even by the rows that
    # the intercept cancels from, such as differences of f.
    lost, accuracy = eps**0.75 * free, default_tolerance(x.dtype)
    if problem.penalty is None:
        return _Units(norm, data, (10 * eps + lost * (norm <= lost)) / accuracy, eps, accuracy)
    # The data of a loss are out of the constraints' sight, and may move the free unknowns alone.
    return _Units(norm, norm, (10 * eps + lost) / accuracy, eps, accuracy)


def _infeasibility(local: Local, e: int, units: _Units) -> Array:
    """c = 0 or c ≥ 0, as a share of the smaller of the norm and the data.

    So a huge norm excuses no miss. But no row is held closer than its rounding allows.
    """
    (c, scales, sums), (norm, data, least, eps, accuracy) = local[:3], units
    of_rounding = 1000 * eps * sums.free_terms + ~scales.genuine * norm * scales.rounding
    reach = scales.rows * (namespace(c).minimum(norm, data) + least)
    return (abs(violation(c, e)) / (reach + of_rounding / accuracy)).max()


def _imbalance(local: Local, multipliers: Array, e: int, units: _Units) -> Array:
    """The gradient equals λᵀJ, and no slack inequality pushes, as a share of the forces at work."""
    (c, scales, sums, goal), (norm, data, least, eps, accuracy) = local[:4], units
    xp, multipliers, floor = namespace(c), multipliers / goal.unit, accuracy * data + least
    blur = length(multipliers * (scales.rounding + 10 * eps * scales.rows)) + goal.blur
    gradient = goal.g - scales.columns * sums.pull / goal.unit
    slack = xp.minimum(xp.maximum(c / scales.rows, 0)[e:] / (norm + floor), 1)
    gap = (multipliers * scales.rows)[e:] @ slack
    force = goal.force + goal.ridge * floor + blur / accuracy
    return xp.maximum(abs(gradient).max(), gap) / (force + np.finfo(c.dtype).tiny ** 0.5)


def is_finite(local: Local) -> Array:
    """Whether the values and their derivatives are."""
    total = local.c @ local.scales.rounding + local.goal.loss + local.goal.force
    return namespace(total).isfinite(total)


def optimality(problem: Problem, x: Array, multipliers: Array, local: Local) -> Optimality:
    """Judge a point by the true values of its constraints."""
    units, e = _units(problem, x, local), problem.sizes.equalities
    infeasibility = _infeasibility(local, e, units)
    residual = namespace(local.c).maximum(infeasibility, _imbalance(local, multipliers, e, units))
    return Optimality(infeasibility, select(~is_finite(local), x.dtype.type(np.nan), residual))
