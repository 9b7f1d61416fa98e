"""One step of sequential quadratic programming.

It solves the Newton model of the problem with soft constraints, which has a solution even where
their linearisations contradict each other. The constraints harden as their violation falls, so that
convergence is fast in the end. The step follows an arc that bends with the constraints, and is cut
until a penalty function falls. A cut damps the next step.

A smooth kernel may have no function that meets the constraints: the last digits of each then cost
ever more norm, until rounding decides the answer. Such constraints stay a little soft, by a nugget
(Chen, Hosseini, Owhadi and Stuart, 2021).
"""

from typing import Any, NamedTuple, Self

import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxkern.constrained.problem import (
    Constraints,
    Local,
    Plan,
    Problem,
    Sizes,
    flat_enough,
    objective,
    worst,
)
from jaxkern.constrained.qp import length, violation
from jaxkern.core.arrays import namespace
from jaxkern.optimise.line_search import Attempt, backtrack
from jaxkern.runtime.loops import FALSE, branch, int32, select

_SHORTEST = 2.0**-24


def _softest(problem: Problem) -> float:
    """Under a loss, the first steps fit the data, which is a better start than a user has."""
    return 0.1 if problem.penalty is None else 100.0


def _hardest(dtype: Any) -> Any:
    """The softness that rounding leaves to any factorisation."""
    return dtype.type(np.finfo(dtype).eps ** 0.8)


def allowance(problem: Problem, tol: Any) -> Any:
    """The largest relative violation that a nugget excuses."""
    xp = namespace(tol)
    return xp.maximum(tol, xp.minimum(10 * tol if problem.paired else tol**0.5, 1e-3))


class Search(NamedTuple):
    """What one step hands to the next.

    Attributes:
        anchor: Where the last step began.
        multipliers: In the problem's own units, as are `values`, `penalty` and `record`.
        rows: The scales of the constraints in the last step.
        values: The constraints where the last step began.
        softness: The most that the next step may use.
        nugget: The least that it may use.
        damping: What the next step adds to the Hessian's diagonal.
        penalty: The weight of the violation in the penalty function.
        decrement: The last step's squared length as a share of the squared norm, if it was whole,
            undamped and as hard as can be. Rounding times a large λ may swamp any other measure.
        idle: The number of steps since the last one that made any progress.
        slow: The number since the `record`, a violation and an objective, was last broken.
        saddle: Whether the last model had negative curvature along the constraints.
    """

    x: Float[Array, " n"]
    anchor: Float[Array, " n"]
    multipliers: Float[Array, " m"]
    active: Bool[Array, " m"]
    rows: Float[Array, " m"]
    values: Float[Array, " m"]
    softness: Float[Array, ""]
    nugget: Float[Array, ""]
    damping: Float[Array, ""]
    penalty: Float[Array, ""]
    decrement: Float[Array, ""]
    record: tuple[Float[Array, ""], Float[Array, ""]]
    idle: Int[Array, ""] = int32(0)
    slow: Int[Array, ""] = int32(0)
    saddle: Bool[Array, ""] = FALSE

    @classmethod
    def at(cls, x: Float[Array, " n"], m: int, problem: Problem) -> Self:
        """A search with no history."""
        blank: Any = np.zeros(m, x.dtype)
        active: Any = np.arange(m) < problem.sizes.equalities
        softest, zero, unknown = map(x.dtype.type, (_softest(problem), 0, np.inf))
        scalars = softest, zero, zero, zero, unknown, (unknown, unknown)
        return cls(x, x, blank, active, blank, blank, *scalars)


class _Merit(NamedTuple):
    """The objective + the `price` of the violation, along a step.

    Attributes:
        roundoff: Its rounding error.
        gain: The fall in the objective that counts as progress, if the violation is below `near`.
    """

    penalty: Float[Array, ""]
    nugget: Float[Array, ""]
    slope: Float[Array, ""]
    roundoff: Float[Array, ""]
    gain: Float[Array, ""]
    near: Float[Array, ""]


def _price(miss: Array, penalty: Array, nugget: Array) -> Float[Array, ""]:
    """Huber's loss: miss²/(2·nugget), until its slope reaches the exact penalty's."""
    xp = namespace(miss, penalty)
    excused = xp.minimum(miss, nugget * penalty)
    return penalty * (miss - excused) + excused * xp.fmin(miss / nugget, penalty) / 2


def _miss(c: Float[Array, " m"], sizes: Sizes) -> Float[Array, ""]:
    return length(violation(c, sizes.equalities))


def step(
    problem: Problem, values: Constraints, tol: Any, search: Search, local: Local, reach: Array
) -> Search:
    """Move on from `search.x`. The `reach` is that of its `Optimality`."""
    own, scales, goal, x, sizes = local.c, local.scales, local.goal, search.x, problem.sizes
    xp, k = namespace(own), sizes.penalised
    # A row's scale may shrink only as fast as the violation does, so that the penalty function
    # settles when progress stops.
    progress = _miss(own / scales.rows, sizes) / _miss(search.values / scales.rows, sizes)
    rows = xp.maximum(scales.rows, xp.fmin(progress, 1) * search.rows)
    c, norm = own / rows, _norm(problem, x, local)

    def values_after(move: Array) -> tuple[Array, Array]:
        """The scaled constraints, and the growth of the scaled objective."""
        new, loss = problem.split(values(x + scales.columns * move))
        return new / rows, goal.ridge * (x + move / 2)[:k] @ move[:k] + loss / goal.unit - goal.loss

    # Affine constraints that contradict each other have no solution nearby either.
    bends = not problem.affine
    least = xp.maximum(search.nugget, _hardest(x.dtype)) * bends
    softness = xp.maximum(_softness(search, _miss(c, sizes), norm, rows / goal.unit), least) * bends
    plan = local.plan(rows, softness, search.damping, search.active)
    merit = _merit(search, plan, local, rows, norm, least, sizes)
    last = _along_arc(values_after, c, plan, merit, sizes)
    t, accepted, (move, _, closer, lower) = last.t, last.accepted, last.found

    # How far the softness has kept the model's solution from the constraints, and swayed it.
    left = xp.where(plan.active, c + plan.slopes, 0)
    shortfall = abs(left * rows / reach).max()
    could_sway = (softness < np.finfo(x.dtype).eps ** 0.5) & (_miss(c, sizes) < merit.near) & bends
    sway = branch(could_sway, lambda: length(plan.correction(left)) / norm, lambda: 0 * norm)

    whole, change = t == 1, t * (plan.multipliers * goal.unit / rows - search.multipliers)
    raised = xp.maximum(search.damping + plan.shift, 0.01) / xp.maximum(t, 0.01)
    damping = select(whole, search.damping / 10, select(t < 0.5, raised, search.damping))
    is_newton = whole & (search.damping == 0) & (softness == least) & bends
    headway, record = _record(problem, search, local, lower)
    return Search(
        x=x + scales.columns * move,
        anchor=x,
        multipliers=select(accepted, search.multipliers + change, search.multipliers),
        active=plan.active,
        rows=rows,
        values=own,
        softness=xp.minimum(select(whole, 10 * softness, 100 * softness), _softest(problem)),
        nugget=_nugget(problem, tol, search.nugget, softness, shortfall, sway),
        damping=damping * (damping >= 1e-3),
        penalty=select(accepted, merit.penalty * goal.unit, search.penalty),
        decrement=select(is_newton, (move @ move) / (x[:k] @ x[:k]), x.dtype.type(np.inf)),
        record=record,
        idle=(search.idle + 1) * ~(closer | lower),
        slow=(search.slow + 1) * ~headway,
        saddle=(plan.shift > flat_enough(goal.ridge)) & ~(sway > 1e-5),
    )


def _record(problem: Problem, search: Search, local: Local, lower: Array) -> tuple[Array, tuple]:
    """Whether the violation has halved, or is small while the objective falls to a new low.

    The start may be feasible and far from any optimum, so it sets no record.
    """
    miss, value = worst(local.c, problem.sizes.equalities), objective(problem, search.x, local)
    least_miss, least_value = search.record
    halved = (miss < least_miss / 2) & (search.rows[0] > 0)
    headway = halved | lower & (value < least_value)
    return headway, (select(halved, miss, least_miss), select(headway, value, least_value))


def _norm(problem: Problem, x: Array, local: Local) -> Float[Array, ""]:
    """The size of the unknowns that the objective sees."""
    if problem.penalty is None:
        return local.goal.force
    return length(x / local.scales.columns)


def _softness(search: Search, miss: Array, norm: Array, units: Array) -> Float[Array, ""]:
    """A soft step leaves a violation of softness·λ: choose what share of today's that should be."""
    xp = namespace(units)
    share = select(search.damping > 0, 0.3, xp.fmin(0.01, miss / norm))
    return xp.fmin(share * miss / length(search.multipliers * units), search.softness)


def _nugget(
    problem: Problem, tol: Any, nugget: Array, softness: Array, shortfall: Array, sway: Array
) -> Float[Array, ""]:
    """The next nugget: none, until a slight violation is seen to be worth much of the norm.

    The least norm still goes on to meet its constraints if working precision can. A loss does not,
    as a norm that rounding has inflated would outweigh its data.
    """
    xp, allowed = namespace(softness), allowance(problem, tol)
    hardest, usual = _hardest(nugget.dtype), nugget.dtype.type(np.finfo(nugget.dtype).eps ** 0.5)
    first = usual
    if problem.penalty is None:
        first = select(shortfall > 10 * tol, usual, hardest) * (softness <= hardest)
    too_soft = (softness == nugget) & (shortfall > allowed)
    later = select(too_soft, xp.maximum(nugget / 10, hardest), nugget)
    return select(nugget == 0, first * ((sway > 0.01) & (shortfall < allowed)), later)


def _merit(
    search: Search, plan: Plan, local: Local, rows: Array, norm: Array, nugget: Array, sizes: Sizes
) -> _Merit:
    """The step minimises the model of the penalty function whose weight is ‖λ‖, so that one falls.

    A larger weight is safe only if the step lessens the violation.
    """
    xp, c, force = namespace(plan.d), local.c / rows, plan.force
    scales, goal, last = local.scales, local.goal, search.penalty / local.goal.unit
    before, after = _miss(c, sizes), _miss(c + plan.slopes, sizes)
    penalty = select(after < before, xp.sqrt(2 * force * xp.maximum(2 * force, last)), force)
    # Near the solution the penalty function changes by less than its own rounding error.
    size = goal.force * norm + abs(goal.loss) + penalty * length(search.x / scales.columns)
    roundoff = 100 * np.finfo(c.dtype).eps * size
    roundoff += 10 * penalty * norm * length(scales.rounding / rows) + goal.roundoff * goal.force
    slope = goal.g @ plan.d + _price(after, penalty, nugget) - _price(before, penalty, nugget)
    gain = 1e-9 * goal.force * norm
    return _Merit(penalty, nugget, xp.minimum(slope, 0), roundoff, gain, 1e-3 * norm)


def _along_arc(values_after: Any, c: Array, plan: Plan, merit: _Merit, sizes: Sizes) -> Attempt:
    """Cut the step until the penalty function falls, and bend it where a straight one fails.

    An attempt finds the move, the bend to try next, and whether the violation and the objective
    have fallen.
    """
    xp, d, before = namespace(plan.d), plan.d, _miss(c, sizes)
    still, paid = xp.zeros_like(d), _price(before, merit.penalty, merit.nugget)

    def attempt(t: Array, last: Attempt) -> Attempt:
        _, bend, _, _ = last.found
        move = t * d + t**2 * bend
        c_new, growth = values_after(move)
        after = _miss(c_new, sizes)
        # NaN fails the comparison, so a step into it is cut like any other bad step.
        rise = growth + (_price(after, merit.penalty, merit.nugget) - paid)
        accepted = rise <= 1e-4 * t * merit.slope + merit.roundoff

        def correction() -> Array:
            return plan.correction(xp.where(plan.active, (c + t * plan.slopes - c_new) / t**2, 0))

        bend = branch(~last.again & ~accepted & xp.isfinite(after), correction, lambda: still)
        again = (t**2 * (bend @ bend) < d @ d) & (bend @ bend > 0)
        closer = accepted & (after < 0.999 * before)
        lower = accepted & (growth < -merit.gain) & (before < merit.near)
        found = select(accepted, move, still), select(again, bend, still), closer, lower
        return Attempt(t, accepted, found, again)

    return backtrack(attempt, (still, still, FALSE, FALSE), d.dtype.type(_SHORTEST))
