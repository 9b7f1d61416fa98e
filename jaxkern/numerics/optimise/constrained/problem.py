"""A constrained problem, and what a method of solving it must say about one point."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import equinox as eqx
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxkern.host import namespace, select
from jaxkern.numerics.optimise.constrained.linearisation import Constraints, Scales, Sizes, Sums
from jaxkern.numerics.optimise.constrained.qp import length, violation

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
        blur: Its rounding error.
    """

    unit: Float[Array, ""]
    ridge: Float[Array, ""]
    loss: Float[Array, ""]
    g: Float[Array, " n"]
    force: Float[Array, ""]
    blur: Float[Array, ""]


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
    x: Array, problem: Problem, unit: Array, columns: Array, loss: Array, slope: Array, blur: Array
) -> Goal:
    """The penalised loss, given its gradient and that gradient's rounding in their own units."""
    assert problem.penalty is not None
    ridge, z = problem.penalty / unit, penalised_part(x, problem.sizes.penalised)
    slope, loss = columns * slope / unit, loss / unit
    blur = length(columns * blur) / unit + np.finfo(x.dtype).eps ** 0.8 * abs(loss) ** 0.5
    return Goal(unit, ridge, loss, ridge * z + slope, ridge * length(z) + length(slope), blur)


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
