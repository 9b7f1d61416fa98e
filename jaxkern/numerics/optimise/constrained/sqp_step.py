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
from jaxkern.numerics.linalg.either import plus_diagonal
from jaxkern.numerics.optimise.constrained import kkt, qp
from jaxkern.numerics.optimise.constrained.linearisation import Constraints, Linearisation, Sizes
from jaxkern.numerics.optimise.constrained.qp import length

_SOFTEST = 0.1
_MAX_TRIALS = 50


class Search(NamedTuple):
    """What one step hands to the next.

    Attributes:
        anchor: Where the last step began.
        multipliers: In the constraints' own units, as are `values`.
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


class _Plan(NamedTuple):
    """The solution of the Newton model, in scaled rows and unknowns."""

    program: qp.Program
    system: kkt.System  # factorised for the active rows
    d: Float[Array, " n"]
    slopes: Float[Array, " m"]  # C d
    multipliers: Float[Array, " m"]
    force: Float[Array, ""]  # the norm of the model's own multipliers
    active: Bool[Array, " m"]
    shift: Float[Array, ""]  # what H's diagonal needed to be convex


class _Merit(NamedTuple):
    """½‖x[:k]‖² + penalty·‖violation‖ along a step: its weight, its slope and its rounding."""

    penalty: Float[Array, ""]
    slope: Float[Array, ""]
    blur: Float[Array, ""]


class _Trial(NamedTuple):
    """The line search, which tries each length along the straight step and then along the arc."""

    next_length: Array
    bend: Array
    move: Array
    accepted: Array
    useful: Array
    tries: Array


def _miss(c: Float[Array, " m"], sizes: Sizes) -> Float[Array, ""]:
    return length(qp.violation(c, sizes.equalities))


def step(
    constraints: Constraints,
    search: Search,
    values: Float[Array, " m"],
    linear: Linearisation,
    H: Float[Array, "n n"],
    sizes: Sizes,
) -> Search:
    """Move on from `search.x`, where H is the Lagrangian's Hessian in scaled unknowns."""
    xp, x, eps = namespace(H), search.x, float(np.finfo(H.dtype).eps)
    # A row's scale may shrink only as fast as the violation does, so that the penalty function
    # settles when progress stops.
    progress = _miss(values / linear.rows, sizes) / _miss(search.values / linear.rows, sizes)
    rows = xp.maximum(linear.rows, xp.fmin(progress, 1) * search.rows)

    program = _soft_program(search, values / rows, linear.scaled(rows), H, rows, sizes)
    plan = _plan(program, search.active, sizes.equalities)
    merit = _merit(search, plan, linear, rows, sizes)
    t, _, move, accepted, useful, _ = _line_search(
        lambda move: constraints(x + linear.columns * move) / rows, plan, merit, sizes
    )

    whole, change = t == 1, t * (plan.multipliers / rows - search.multipliers)
    raised = xp.maximum(search.damping + plan.shift, 0.01) / xp.maximum(t, 0.01)
    damping = select(whole, search.damping / 10, select(t < 0.5, raised, search.damping))
    softness = select(whole, 10 * program.softness, 100 * program.softness)
    return Search(
        x + linear.columns * move,
        x,
        select(accepted, search.multipliers + change, search.multipliers),
        plan.active,
        rows,
        values,
        xp.minimum(xp.maximum(softness, 1e3 * eps), _SOFTEST),
        damping * (damping >= 1e-3),
        select(accepted, merit.penalty, search.penalty),
        (search.idle + 1) * ~useful,
        plan.shift > 0.01,
    )


def _soft_program(
    search: Search, c: Array, C: Array, H: Array, rows: Array, sizes: Sizes
) -> qp.Program:
    """A soft step leaves a violation of softness·λ: choose what share of today's that should be."""
    xp, g = namespace(H), search.x * (np.arange(len(H)) < sizes.penalised)
    before = _miss(c, sizes)
    share = select(search.damping > 0, 0.3, xp.fmin(0.01, before / length(g)))
    softness = xp.fmin(share * before / length(search.multipliers * rows), search.softness)
    return qp.Program(plus_diagonal(H, search.damping), g, C, c, softness)


def _plan(program: qp.Program, active: Bool[Array, " m"], e: int) -> _Plan:
    """Make the program convex, solve it, and find the rows that hold the step."""
    system, stiffness, shift = _convexify(program, active, e)
    program = program._replace(H=system.H)
    H, _, C, c, softness = program
    if e == len(c):
        d, multipliers = kkt.solve(system, -program.g, -c, passes=2)
        return _Plan(program, system, d, C @ d, multipliers, length(multipliers), active, shift)
    xp, (d, pushes, _) = namespace(H), qp.solve(program, e)
    slopes = C @ d
    active = qp.active_set(c + slopes + softness * pushes, pushes, e)
    multipliers = pushes - stiffness * slopes
    multipliers = xp.where(np.arange(len(c)) < e, multipliers, xp.maximum(multipliers, 0))
    system = kkt.factor(H, C, xp.where(active, softness, np.finfo(H.dtype).max ** 0.5), e)
    return _Plan(program, system, d, slopes, multipliers, length(pushes), active, shift)


def _convexify(
    program: qp.Program, active: Bool[Array, " m"], e: int
) -> tuple[kkt.System, Float[Array, " m"], Float[Array, ""]]:
    """Add to H until it is positive on the null space of the equalities, and factorise it.

    Stiffness along the active inequalities comes first: while they stay active, it changes no
    step. Only then is the diagonal shifted.
    """
    H, _, C, c, softness = program
    xp, has_inequalities = namespace(H), e < len(c)
    held = (active & (np.arange(len(c)) >= e)) * (100 * abs(H).max(initial=1))

    def additions(level: Array) -> tuple[Array, Array]:
        rung = (level - has_inequalities).astype(H.dtype)
        return held * (level > 0), 1e-4 * 8**rung * (rung > 0)

    def attempt(state: tuple[Array, kkt.System]) -> tuple[Array, kkt.System]:
        stiffness, shift = additions(state[0] + 1)
        stiffened = H + C[e:].T @ (stiffness[e:, None] * C[e:]) if has_inequalities else H
        d = xp.full(e, softness)
        return state[0] + 1, kkt.factor(plus_diagonal(stiffened, shift), C[:e], d, e)

    first: Any = int32(-1), kkt.unfactored(H, C[:e])
    level, system = repeat_while(lambda state: ~state[1].ok & (state[0] < 30), attempt, first)
    return system, *additions(level)


def _merit(search: Search, plan: _Plan, linear: Linearisation, rows: Array, sizes: Sizes) -> _Merit:
    """The step minimises the model of the penalty function whose weight is ‖λ‖, so that one falls.

    A larger weight is safe only if the step lessens the violation.
    """
    xp, g, c, force = namespace(plan.d), plan.program.g, plan.program.c, plan.force
    gain, norm = _miss(c, sizes) - _miss(c + plan.slopes, sizes), length(g)
    penalty = select(gain > 0, xp.sqrt(2 * force * xp.maximum(2 * force, search.penalty)), force)
    # Near the solution the penalty function changes by less than its own rounding error.
    blur = 100 * np.finfo(g.dtype).eps * (norm**2 + penalty * length(search.x / linear.columns))
    blur += 10 * penalty * norm * length(linear.rounding / rows)
    return _Merit(penalty, xp.minimum(g @ plan.d - penalty * gain, 0), blur)


def _line_search(values_after: Constraints, plan: _Plan, merit: _Merit, sizes: Sizes) -> _Trial:
    """Cut the step until the penalty function falls, and bend it where a straight one fails."""
    d, g, c, k = plan.d, plan.program.g, plan.program.c, sizes.penalised
    xp, before, norm = namespace(d), _miss(c, sizes), length(g)
    still = xp.zeros_like(d)

    def attempt(trial: _Trial) -> _Trial:
        t = trial.next_length
        move = t * d + t**2 * trial.bend
        c_new = values_after(move)
        growth, after = (g + move / 2)[:k] @ move[:k], _miss(c_new, sizes)
        # NaN fails the comparison, so a step into it is cut like any other bad step.
        accepted = growth + merit.penalty * (after - before) <= 1e-4 * t * merit.slope + merit.blur

        def correction() -> Array:
            second_order = xp.where(plan.active, (c_new - c - t * plan.slopes) / t**2, 0)
            return kkt.solve(plan.system, still, -second_order, passes=1)[0]

        straight = trial.tries % 2 == 0
        bend = branch(straight & ~accepted, correction, lambda: still)
        retry = straight & (t**2 * (bend @ bend) < d @ d)
        useful = (after < 0.999 * before) | (growth < -1e-9 * norm**2) & (before < 1e-3 * norm)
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
