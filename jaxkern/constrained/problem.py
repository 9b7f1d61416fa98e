"""A constrained problem, what a method must say of one point, and what a solution must meet.

The first rows of c(x) are equalities, and the others inequalities. The first k unknowns are
penalised; the others are free.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import equinox as eqx
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxkern.constrained.qp import length, violation
from jaxkern.core.arrays import namespace
from jaxkern.core.precision import default_tolerance
from jaxkern.runtime.loops import select
from jaxkern.runtime.programs import applied, for_loop

MEND = "Use fewer centres or constraints, or for equalities solver=Iterative()."

Constraints = Callable[[Array], Array]


class Sizes(NamedTuple):
    """The numbers of penalised unknowns and of equalities."""

    penalised: int
    equalities: int


class Scaling(NamedTuple):
    """The scales that make the Jacobian `J * columns / rows[:, None]` about unit size.

    Attributes:
        rounding: The size of the rounding error in each row of J; not finite if the row is not.
        genuine: Whether a row depends on the penalised unknowns by more than that.
    """

    rows: Float[Array, " m"]
    columns: Float[Array, " n"]
    rounding: Float[Array, " m"]
    genuine: Bool[Array, " m"]

    @classmethod
    def of(cls, lengths: Array, columns: Array, rounding: Array, norms: Array) -> Self:
        """Rows of these `lengths` get unit norm, so that a value is a distance, in any units."""
        xp = namespace(lengths)
        rows = xp.maximum(lengths, rounding / default_tolerance(lengths.dtype))
        overall = length(rows)
        rows = xp.where(rows > 0, rows, select(overall > 0, overall, lengths.dtype.type(1)))
        return cls(rows, columns, rounding, norms > 0)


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
    V = np.random.default_rng(0).standard_normal((3, k))
    return np.pad(V, ((0, 0), (0, n - k))).astype(dtype)


class Problem(eqx.Module):
    """Minimise loss(x) + (penalty/2)·‖x[:k]‖² subject to c(x), or with no penalty ½‖x[:k]‖².

    Attributes:
        values: c(x), and after it the loss, if there is a penalty.
        affine: Whether c is.
        linear: Whether the loss is too.
        paired: Whether some rows stand for complementary pairs.
    """

    values: Constraints
    penalty: Float[Array, ""] | None
    sizes: Sizes = eqx.field(static=True)
    affine: bool = eqx.field(static=True, default=False)
    linear: bool = eqx.field(static=True, default=False)
    paired: bool = eqx.field(static=True, default=False)

    @property
    def ridge(self) -> Any:
        """The weight of ½‖x[:k]‖²."""
        return 1 if self.penalty is None else self.penalty

    @property
    def factor(self) -> int:
        """A user's objective over this one: the least norm is stated without the ½."""
        return 2 if self.penalty is None else 1

    def split(self, values: Float[Array, "... m+1"]) -> tuple[Float[Array, "... m"], Any]:
        """The constraints' part of some values or derivatives, and the loss's."""
        return (values, 0) if self.penalty is None else (values[..., :-1], values[..., -1])

    def weights(self, multipliers: Float[Array, " m"]) -> Float[Array, " m+1"]:
        """The weights on the values in λᵀc − loss."""
        if self.penalty is None:
            return multipliers
        return namespace(multipliers).append(multipliers, multipliers.dtype.type(-1))


class Point(NamedTuple):
    """An answer in the problem's own units, with the scales and active set of its derivative.

    Attributes:
        nugget: In scaled rows, the constraints hold for c + nugget·λ. It is usually zero.
    """

    x: Float[Array, " n"]
    multipliers: Float[Array, " m"]
    c: Float[Array, " m"]
    active: Bool[Array, " m"]
    rows: Float[Array, " m"]
    columns: Float[Array, " n"]
    unit: Float[Array, ""]
    saddle: Bool[Array, ""]
    nugget: Float[Array, ""]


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
    scales: Scaling
    sums: Sums
    goal: Goal
    plan: Any = None


class Method:
    """The linear algebra of a solver."""

    def evaluator(self, problem: Problem) -> Constraints:
        """The values as a function of x, for many calls."""
        return for_loop(applied, problem.values)

    def expander(self, problem: Problem) -> Callable[[Array, Array], Local]:
        """A function of x and λ, for many calls."""
        raise NotImplementedError

    def inverse(self, problem: Problem, point: Point) -> Callable[[Any, Array], Array]:
        """`solve(multiply, right)` for the scaled conditions, which are symmetric in (x, −λ)."""
        raise NotImplementedError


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
    problem: Problem, x: Array, free: Array, bends: Array, slope: Any, distances: Array
) -> tuple[Float[Array, ""], Float[Array, " n"]]:
    """The unit of the objective, and the scale of each unknown.

    Args:
        problem: The problem.
        x: The point.
        free: The scales that the constraints give to the free unknowns, or zero for none.
        bends: The curvature in each unknown, without the penalty: in the first row the
            Lagrangian's, and in the last the loss's. A unit that grew with λ would make λ grow.
        slope: The loss's gradient.
        distances: From the origin to each linearised constraint, signed as its value.
    """
    xp, (k, e), one = namespace(x, bends), problem.sizes, x.dtype.type(1)
    bends = xp.where(xp.isfinite(bends), abs(bends), 0)
    bend, given = bends[0], xp.append(np.ones(k, x.dtype), free)
    columns, unit = xp.where(given > 0, given, xp.where(x == 0, 1, abs(x))), one
    if problem.penalty is not None:
        trusted = given if k else columns
        curvature, data = (bends[-1] * trusted**2).max(), worst(distances, e)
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
        reach: What the violation of each constraint is a share of.
        infeasibility: The largest such share.
        imbalance: The largest violation of the other conditions; NaN if the problem is not finite.
    """

    reach: Float[Array, " m"]
    infeasibility: Float[Array, ""]
    imbalance: Float[Array, ""]


class _Distances(NamedTuple):
    """What violations are measured against. All are distances in the scaled unknowns."""

    norm: Array
    data: Array  # from the origin to the linearised constraints
    least: Array  # below which a distance is rounding


def _distances(problem: Problem, x: Array, local: Local) -> _Distances:
    (k, e), eps = problem.sizes, float(np.finfo(x.dtype).eps)
    norm, free = length(x[:k]), abs(x / local.scales.columns)[k:].sum()
    data = worst((local.c - local.sums.along) / local.scales.rows, e)
    # A function that is lost in its intercept's rounding is judged to that, even by the rows that
    # the intercept cancels from, such as differences of f.
    lost, accuracy = eps**0.75 * free, default_tolerance(x.dtype)
    if problem.penalty is None:
        return _Distances(norm, data, (10 * eps + lost * (norm <= lost)) / accuracy)
    # The data of a loss are out of the constraints' sight, and may move the free unknowns alone.
    return _Distances(norm, norm, (10 * eps + lost) / accuracy)


def _reach(local: Local, distances: _Distances) -> Float[Array, " m"]:
    """A violation counts as a share of the smaller of the norm and the data.

    So a huge norm excuses no miss. But no row is held closer than its rounding allows.
    """
    c, scales, (norm, data, least) = local.c, local.scales, distances
    eps, accuracy = float(np.finfo(c.dtype).eps), default_tolerance(c.dtype)
    of_rounding = 1000 * eps * local.sums.free_terms + ~scales.genuine * norm * scales.rounding
    return scales.rows * (namespace(c).minimum(norm, data) + least) + of_rounding / accuracy


def worst(c: Float[Array, " m"], e: int) -> Float[Array, ""]:
    """The largest violation among these values."""
    return abs(violation(c, e)).max()


def _imbalance(local: Local, multipliers: Array, e: int, distances: _Distances) -> Array:
    """The gradient equals λᵀJ, and no slack inequality pushes, as a share of the forces at work."""
    c, scales, goal, (norm, data, least) = local.c, local.scales, local.goal, distances
    eps, accuracy = float(np.finfo(c.dtype).eps), default_tolerance(c.dtype)
    xp, multipliers, floor = namespace(c), multipliers / goal.unit, accuracy * data + least
    roundoff = length(multipliers * (scales.rounding + 10 * eps * scales.rows)) + goal.roundoff
    gradient = goal.g - scales.columns * local.sums.pull / goal.unit
    slack = xp.minimum(xp.maximum(c / scales.rows, 0)[e:] / (norm + floor), 1)
    gap = (multipliers * scales.rows)[e:] @ slack
    force = goal.force + goal.ridge * floor + roundoff / accuracy
    return xp.maximum(abs(gradient).max(), gap) / select(force == 0, 1, force)


def objective(problem: Problem, x: Array, local: Local) -> Float[Array, ""]:
    """The objective as a user states it."""
    z, goal = x[: problem.sizes.penalised], local.goal
    return problem.factor * goal.unit * (goal.loss + goal.ridge / 2 * (z @ z))


def is_finite(local: Local) -> Array:
    """Whether the values and their derivatives are."""
    total = local.c @ local.scales.rounding + local.goal.loss + local.goal.force
    return namespace(total).isfinite(total)


def optimality(problem: Problem, x: Array, multipliers: Array, local: Local) -> Optimality:
    """Judge a point by the true values of its constraints."""
    distances, e = _distances(problem, x, local), problem.sizes.equalities
    reach, imbalance = _reach(local, distances), _imbalance(local, multipliers, e, distances)
    imbalance = select(~is_finite(local), x.dtype.type(np.nan), imbalance)
    return Optimality(reach, worst(local.c / reach, e), imbalance)


def flat_enough(ridge: Array) -> Float[Array, ""]:
    """The most negative curvature, in scaled unknowns, that does not make a saddle point."""
    return 0.01 * namespace(ridge).maximum(ridge, np.finfo(ridge.dtype).eps ** 0.25)
