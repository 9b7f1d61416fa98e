"""A constrained problem, its linearisation, and the conditions that a solution meets."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxkern.constrained.qp import length, violation
from jaxkern.core.arrays import namespace
from jaxkern.core.precision import default_tolerance
from jaxkern.runtime.loops import repeat_for, select

# Constraints to first order, in units of their own.
#
# The first rows of c(x) are equalities, and the others inequalities. The first k unknowns are
# penalised; the others are free.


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


# A constrained problem, and what a method of solving it must say about one point.


MEND = "Use fewer centres or constraints, or for equalities solver=Iterative()."


class Problem(eqx.Module):
    """Minimise loss(x) + (penalty/2)·‖x[:k]‖² subject to c(x), or with no penalty ½‖x[:k]‖².

    Attributes:
        values: c(x), and after it the loss, if there is a penalty.
        affine: Whether c is.
        linear: Whether the loss is too.
    """

    values: Constraints
    penalty: Float[Array, ""] | None
    sizes: Sizes = eqx.field(static=True)
    affine: bool = eqx.field(static=True, default=False)
    linear: bool = eqx.field(static=True, default=False)

    def split(self, values: Float[Array, "... m+1"]) -> tuple[Float[Array, "... m"], Any]:
        """The constraints' part of some values or derivatives, and the loss's."""
        return (values, 0) if self.penalty is None else (values[..., :-1], values[..., -1])

    def weights(self, multipliers: Float[Array, " m"]) -> Float[Array, " m+1"]:
        """The weights on the values in λᵀc − loss."""
        if self.penalty is None:
            return multipliers
        return namespace(multipliers).append(multipliers, multipliers.dtype.type(-1))


class Point(NamedTuple):
    """An answer in the problem's own units, with the scales and active set of its derivative."""

    x: Float[Array, " n"]
    multipliers: Float[Array, " m"]
    c: Float[Array, " m"]
    active: Bool[Array, " m"]
    rows: Float[Array, " m"]
    columns: Float[Array, " n"]
    unit: Float[Array, ""]
    saddle: Bool[Array, ""]


class Goal(NamedTuple):
    """The objective near a point, divided by a `unit` that makes its curvature about one.

    Attributes:
        ridge: The weight of ½‖x[:k]‖².
        g: The gradient in the scaled unknowns.
        force: The size of the terms that add up to that.
        roundoff: Its rounding error.
    """

    unit: Float[Array, ""]
    ridge: Float[Array, ""]
    loss: Float[Array, ""]
    g: Float[Array, " n"]
    force: Float[Array, ""]
    roundoff: Float[Array, ""]


class Plan(NamedTuple):
    """The solution of the Newton model, in scaled rows and unknowns."""

    d: Float[Array, " n"]
    slopes: Float[Array, " m"]  # C d
    multipliers: Float[Array, " m"]
    force: Float[Array, ""]  # the norm of the model's own multipliers
    active: Bool[Array, " m"]
    shift: Float[Array, ""]  # what H's diagonal needed to be convex
    correction: Callable[[Array], Array]  # the move that changes the active rows by so much


class Local(NamedTuple):
    """A problem near one point.

    Attributes:
        plan: `plan(rows, softness, damping, active)` solves its Newton model.
    """

    c: Float[Array, " m"]
    scales: Scales
    sums: Sums
    goal: Goal
    plan: Any = None


class Method(Protocol):
    """The linear algebra of a solver."""

    def expander(self, problem: Problem) -> Callable[[Array, Array], Local]:
        """A function of x and λ, for many calls."""

    def inverse(self, problem: Problem, point: Point) -> Callable[[Any, Array], Array]:
        """`solve(multiply, right)` for the scaled conditions, which are symmetric in (x, −λ)."""


def penalised_part(x: Float[Array, " n"], k: int) -> Float[Array, " n"]:
    """x, with zeros for the free unknowns."""
    return x * (np.arange(len(x)) < k)


def norm_goal(x: Float[Array, " n"], k: int) -> Goal:
    """½‖x[:k]‖²."""
    one, g = x.dtype.type(1), penalised_part(x, k)
    return Goal(one, one, 0 * one, g, length(g), 0 * one)


def loss_goal(
    x: Array,
    problem: Problem,
    unit: Array,
    columns: Array,
    loss: Array,
    slope: Array,
    roundoff: Array,
) -> Goal:
    """The penalised loss, given its gradient and that gradient's rounding in their own units."""
    assert problem.penalty is not None
    ridge, z = problem.penalty / unit, penalised_part(x, problem.sizes.penalised)
    slope, loss = columns * slope / unit, loss / unit
    roundoff = length(columns * roundoff) / unit + np.finfo(x.dtype).eps ** 0.8 * abs(loss) ** 0.5
    return Goal(unit, ridge, loss, ridge * z + slope, ridge * length(z) + length(slope), roundoff)


def units(
    problem: Problem, x: Array, free: Array, bend: Array, slope: Any, distances: Array
) -> tuple[Float[Array, ""], Float[Array, " n"]]:
    """The unit of the objective, and the scale of each unknown.

    Args:
        problem: The problem.
        x: The point.
        free: The scales that the constraints give to the free unknowns, or zero for none.
        bend: The size of the Lagrangian's curvature in each unknown, without the penalty.
        slope: The loss's gradient.
        distances: From the origin to each linearised constraint, signed as its value.
    """
    xp, (k, e), one = namespace(x, bend), problem.sizes, x.dtype.type(1)
    bend, given = xp.where(xp.isfinite(bend), abs(bend), 0), xp.append(np.ones(k, x.dtype), free)
    columns, unit = xp.where(given > 0, given, xp.where(x == 0, 1, abs(x))), one
    if problem.penalty is not None:
        trusted = given if k else columns
        curvature, data = (bend * trusted**2).max(), abs(violation(distances, e)).max()
        # A loss with no curvature, as one of slack variables, moves x about as far as the data.
        steepness = abs(slope * trusted).max() / select(data > 0, data, one)
        penalty = problem.penalty * (k > 0)
        unit = penalty + select(curvature > 0, curvature, steepness * ((data > 0) | (penalty == 0)))
        unit = select((unit > 0) & xp.isfinite(unit), unit, one)
        columns = xp.where((given == 0) & (bend > 0), xp.sqrt(unit / bend), columns)
    # An unknown in one active row has no slope at the solution, so its curvature sets the scale.
    limits = xp.where(np.arange(len(x)) < k, 1, 10 * xp.sqrt(unit / bend))
    return unit, xp.minimum(columns, limits)


# The Karush-Kuhn-Tucker conditions, each relative to the problem's own scale.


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
    roundoff = length(multipliers * (scales.rounding + 10 * eps * scales.rows)) + goal.roundoff
    gradient = goal.g - scales.columns * sums.pull / goal.unit
    slack = xp.minimum(xp.maximum(c / scales.rows, 0)[e:] / (norm + floor), 1)
    gap = (multipliers * scales.rows)[e:] @ slack
    force = goal.force + goal.ridge * floor + roundoff / accuracy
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
