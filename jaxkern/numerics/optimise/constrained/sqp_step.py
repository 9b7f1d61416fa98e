"""One step of sequential quadratic programming.

It solves the Newton model of the problem with soft constraints, which has a solution even where
their linearisations contradict each other. The constraints harden as their violation falls, so
that convergence is fast in the end. The step follows an arc that bends with the constraints, and
is cut until an exact penalty function falls. A cut damps the next step.
"""

from typing import Any, NamedTuple, Self

import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxkern.host import FALSE, branch, int32, namespace, repeat_while, select
from jaxkern.numerics.optimise.constrained.linearisation import Constraints, Sizes
from jaxkern.numerics.optimise.constrained.problem import Local, Plan, Problem
from jaxkern.numerics.optimise.constrained.qp import length, violation

_SOFTEST = 0.1
_MAX_TRIALS = 50


class Search(NamedTuple):
    """What one step hands to the next.

    Attributes:
        anchor: Where the last step began.
        multipliers: In the problem's own units, as are `values` and `penalty`.
        rows: The scales of the constraints in the last step.
        values: The constraints where the last step began.
        softness: The most that the next step may use.
        damping: What the next step adds to the Hessian's diagonal.
        penalty: The weight of the violation in the penalty function.
        idle: The number of steps since the last one that made progress.
        saddle: Whether the last model had negative curvature along the constraints.
    """

    x: Float[Array, " n"]
    anchor: Float[Array, " n"]
    multipliers: Float[Array, " m"]
    active: Bool[Array, " m"]
    rows: Float[Array, " m"]
    values: Float[Array, " m"]
    softness: Float[Array, ""]
    damping: Float[Array, ""]
    penalty: Float[Array, ""]
    idle: Int[Array, ""]
    saddle: Bool[Array, ""]

    @classmethod
    def at(cls, x: Float[Array, " n"], m: int, sizes: Sizes) -> Self:
        """A search with no history."""
        blank, zero, active = np.zeros(m, x.dtype), x.dtype.type(0), np.arange(m) < sizes.equalities
        fresh: Any = (
            blank,
            active,
            blank,
            blank,
            zero + _SOFTEST,
            zero,
            zero,
            int32(0),
            FALSE,
        )
        return cls(x, x, *fresh)


class _Merit(NamedTuple):
    """The objective + penalty·‖violation‖ along a step.

    Attributes:
        blur: Its rounding error.
        gain: The fall in the objective that counts as progress, if the violation is below `near`.
    """

    penalty: Float[Array, ""]
    slope: Float[Array, ""]
    blur: Float[Array, ""]
    gain: Float[Array, ""]
    near: Float[Array, ""]


class _Trial(NamedTuple):
    """The line search, which tries each length along the straight step and then along the arc."""

    next_length: Array
    bend: Array
    move: Array
    accepted: Array
    useful: Array
    tries: Array


def _miss(c: Float[Array, " m"], sizes: Sizes) -> Float[Array, ""]:
    return length(violation(c, sizes.equalities))


def step(problem: Problem, values: Constraints, search: Search, local: Local) -> Search:
    """Move on from `search.x`."""
    (own, scales, _, goal, _), x, sizes = local, search.x, problem.sizes
    xp, eps = namespace(own), float(np.finfo(x.dtype).eps)
    # A row's scale may shrink only as fast as the violation does, so that the penalty function
    # settles when progress stops.
    progress = _miss(own / scales.rows, sizes) / _miss(search.values / scales.rows, sizes)
    rows = xp.maximum(scales.rows, xp.fmin(progress, 1) * search.rows)
    c, norm = own / rows, _norm(problem, x, local)

    def values_after(move: Array) -> tuple[Array, Array]:
        """The scaled constraints, and the growth of the scaled objective."""
        (new, loss), k = problem.split(values(x + scales.columns * move)), sizes.penalised
        return new / rows, goal.ridge * (x + move / 2)[:k] @ move[:k] + loss / goal.unit - goal.loss

    # Affine constraints that contradict each other have no solution nearby either.
    softness = _softness(search, _miss(c, sizes), norm, rows / goal.unit) * (not problem.affine)
    plan = local.plan(rows, softness, search.damping, search.active)
    merit = _merit(search, plan, local, rows, norm, sizes)
    t, _, move, accepted, useful, _ = _line_search(values_after, c, plan, merit, sizes)

    whole, change = t == 1, t * (plan.multipliers * goal.unit / rows - search.multipliers)
    raised = xp.maximum(search.damping + plan.shift, 0.01) / xp.maximum(t, 0.01)
    damping = select(whole, search.damping / 10, select(t < 0.5, raised, search.damping))
    softness = select(whole, 10 * softness, 100 * softness)
    return Search(
        x + scales.columns * move,
        x,
        select(accepted, search.multipliers + change, search.multipliers),
        plan.active,
        rows,
        own,
        xp.minimum(xp.maximum(softness, 1e3 * eps), _SOFTEST),
        damping * (damping >= 1e-3),
        select(accepted, merit.penalty * goal.unit, search.penalty),
        (search.idle + 1) * ~useful,
        plan.shift > 0.01 * xp.maximum(goal.ridge, eps**0.25),
    )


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


def _merit(
    search: Search, plan: Plan, local: Local, rows: Array, norm: Array, sizes: Sizes
) -> _Merit:
    """The step minimises the model of the penalty function whose weight is ‖λ‖, so that one falls.

    A larger weight is safe only if the step lessens the violation.
    """
    xp, c, force, (_, scales, _, goal, _) = namespace(plan.d), local.c / rows, plan.force, local
    gain, last = _miss(c, sizes) - _miss(c + plan.slopes, sizes), search.penalty / goal.unit
    penalty = select(gain > 0, xp.sqrt(2 * force * xp.maximum(2 * force, last)), force)
    # Near the solution the penalty function changes by less than its own rounding error.
    size = goal.force * norm + abs(goal.loss) + penalty * length(search.x / scales.columns)
    blur = 100 * np.finfo(c.dtype).eps * size
    blur += 10 * penalty * norm * length(scales.rounding / rows) + goal.blur * goal.force
    slope = xp.minimum(goal.g @ plan.d - penalty * gain, 0)
    return _Merit(penalty, slope, blur, 1e-9 * goal.force * norm, 1e-3 * norm)


def _line_search(values_after: Any, c: Array, plan: Plan, merit: _Merit, sizes: Sizes) -> _Trial:
    """Cut the step until the penalty function falls, and bend it where a straight one fails."""
    xp, d, before = namespace(plan.d), plan.d, _miss(c, sizes)
    still = xp.zeros_like(d)

    def attempt(trial: _Trial) -> _Trial:
        t = trial.next_length
        move = t * d + t**2 * trial.bend
        c_new, growth = values_after(move)
        after = _miss(c_new, sizes)
        # NaN fails the comparison, so a step into it is cut like any other bad step.
        accepted = growth + merit.penalty * (after - before) <= 1e-4 * t * merit.slope + merit.blur

        def correction() -> Array:
            return plan.correction(xp.where(plan.active, (c + t * plan.slopes - c_new) / t**2, 0))

        straight = trial.tries % 2 == 0
        bend = branch(straight & ~accepted & xp.isfinite(after), correction, lambda: still)
        retry = straight & (t**2 * (bend @ bend) < d @ d) & (bend @ bend > 0)
        useful = (after < 0.999 * before) | (growth < -merit.gain) & (before < merit.near)
        return _Trial(
            select(accepted | retry, t, t / 2),
            select(retry, bend, still),
            select(accepted, move, still),
            accepted,
            accepted & useful,
            trial.tries + 1 + (straight & ~retry),
        )

    first: Any = d.dtype.type(1), still, still, FALSE, FALSE, int32(0)
    return repeat_while(
        lambda trial: ~trial.accepted & (trial.tries < _MAX_TRIALS), attempt, _Trial(*first)
    )
