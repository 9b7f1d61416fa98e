"""One step of sequential quadratic programming.

It solves the Newton model of the problem with soft constraints, which has a solution even where
their linearisations contradict each other. The constraints harden as their violation falls, so
that convergence is fast in the end. The step follows an arc that bends with the constraints, and
is cut until an exact penalty function falls. A cut damps the next step.
"""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxkern.numerics.optimise.constrained import kkt, qp
from jaxkern.numerics.optimise.constrained.linearisation import (
    Constraints,
    Linearisation,
    Sizes,
    length,
)

_SOFTEST = 0.1
_MAX_TRIALS = 50


class Search(NamedTuple):
    """What one step hands to the next.

    Attributes:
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
        blank, zero = jnp.zeros(m, x.dtype), jnp.zeros((), x.dtype)
        active = jnp.arange(m) < sizes.equalities
        fresh = jnp.int32(0), jnp.bool_(False)
        return cls(x, blank, active, blank, blank, zero + _SOFTEST, zero, zero, *fresh)


def step(
    constraints: Constraints,
    search: Search,
    values: Float[Array, " m"],
    linearisation: Linearisation,
    H: Float[Array, "n n"],
    sizes: Sizes,
) -> Search:
    """Move on from `search.x`, where H is the Lagrangian's Hessian in scaled unknowns."""
    k, e = sizes
    J, rows, columns, rounding = linearisation
    x, precision = search.x, jnp.finfo(H.dtype)
    g = jnp.where(jnp.arange(len(x)) < k, x, 0)

    def miss(c: Array) -> Array:
        return length(qp.violation(c, e))

    # A row's scale may shrink only as fast as the violation does, so that the penalty function
    # settles when progress stops.
    progress = jnp.fmin(miss(values / rows) / miss(search.values / rows), 1)
    rows = jnp.maximum(rows, progress * search.rows)
    c, C = values / rows, J * columns / rows[:, None]
    before, norm = miss(c), length(g)

    # A soft step leaves a violation of softness·λ: choose what share of today's that should be.
    share = jnp.where(search.damping > 0, 0.3, jnp.fmin(0.01, before / norm))
    softness = jnp.fmin(share * before / length(search.multipliers * rows), search.softness)
    program = qp.Program(H + search.damping * jnp.eye(len(x), dtype=x.dtype), g, C, c, softness)
    system, stiffness, shift = _convexify(program, search.active, e)
    program = program._replace(H=system.H)
    answer = qp.solve_equalities(program, system, passes=2) if e == len(c) else qp.solve(program, e)
    d, multipliers, active = answer.x, answer.multipliers, search.active
    slopes = C @ d
    if e < len(c):
        active = qp.active_set(c + slopes + softness * multipliers, multipliers, e)
        multipliers = (multipliers - stiffness * slopes).at[e:].max(0)
        system = kkt.factor(program.H, C, jnp.where(active, softness, precision.max**0.5), e)

    # The step minimises the model of the penalty function whose weight is ‖λ‖, so that one falls.
    # A larger weight is safe only if the step lessens the violation.
    force, gain = length(answer.multipliers), before - miss(c + slopes)
    penalty = jnp.where(
        gain > 0, jnp.sqrt(2 * force * jnp.maximum(2 * force, search.penalty)), force
    )
    slope = jnp.minimum(g @ d - penalty * gain, 0)
    # Near the solution the penalty function changes by less than its own rounding error.
    blur = 100 * precision.eps * (norm**2 + penalty * length(x / columns))
    blur += 10 * penalty * norm * length(rounding / rows)

    def attempt(trial: _Trial) -> _Trial:
        t = trial.next_length
        move = t * d + t**2 * trial.bend
        c_new = constraints(x + columns * move) / rows
        growth = (g + move / 2)[:k] @ move[:k]
        after = miss(c_new)
        # NaN fails the comparison, so a step into it is cut like any other bad step.
        accepted = growth + penalty * (after - before) <= 1e-4 * t * slope + blur

        def correction() -> Array:
            second_order = jnp.where(active, (c_new - c - t * slopes) / t**2, 0)
            return kkt.solve(system, jnp.zeros_like(d), -second_order, passes=1)[0]

        straight = trial.tries % 2 == 0
        bend = jax.lax.cond(straight & ~accepted, correction, lambda: jnp.zeros_like(d))
        retry = straight & (t**2 * (bend @ bend) < d @ d)
        useful = (after < 0.999 * before) | (growth < -1e-9 * norm**2) & (before < 1e-3 * norm)
        return _Trial(
            jnp.where(accepted | retry, t, t / 2),
            jnp.where(retry, bend, 0),
            jnp.where(accepted, move, 0),
            accepted,
            accepted & useful,
            trial.tries + jnp.where(straight & ~retry, 2, 1),
        )

    no, still = jnp.bool_(False), jnp.zeros_like(d)
    t, _, move, accepted, useful, _ = jax.lax.while_loop(
        lambda trial: ~trial.accepted & (trial.tries < _MAX_TRIALS),
        attempt,
        _Trial(jnp.ones((), x.dtype), still, still, no, no, jnp.int32(0)),
    )
    raised = jnp.maximum(search.damping + shift, 0.01) / jnp.maximum(t, 0.01)
    damping = jnp.where(t == 1, search.damping / 10, jnp.where(t < 0.5, raised, search.damping))
    return Search(
        x + columns * move,
        search.multipliers + jnp.where(accepted, t * (multipliers / rows - search.multipliers), 0),
        active,
        rows,
        values,
        jnp.clip(softness * jnp.where(t == 1, 10, 100), 1e3 * precision.eps, _SOFTEST),
        jnp.where(damping < 1e-3, 0, damping),
        jnp.where(accepted, penalty, search.penalty),
        jnp.where(useful, 0, search.idle + 1),
        shift > 0.01,
    )


class _Trial(NamedTuple):
    """The line search, which tries each length along the straight step and then along the arc."""

    next_length: Array
    bend: Array
    move: Array
    accepted: Array
    useful: Array
    tries: Array


def _convexify(
    program: qp.Program, active: Bool[Array, " m"], e: int
) -> tuple[kkt.System, Float[Array, " m"], Float[Array, ""]]:
    """Add to H until it is positive on the null space of the equalities, and factorise it.

    Stiffness along the active inequalities comes first: while they stay active, it changes no
    step. Only then is the diagonal shifted.
    """
    H, _, C, c, softness = program
    held = jnp.where(active, 100 * jnp.maximum(jnp.max(jnp.abs(H)), 1), 0).at[:e].set(0)

    def additions(level: Array) -> tuple[Array, Array]:
        rung = level - (e < len(c))
        return held * (level > 0), jnp.where(rung > 0, 1e-4 * 8 ** rung.astype(H.dtype), 0)

    def attempt(state: tuple[Array, kkt.System]) -> tuple[Array, kkt.System]:
        stiffness, shift = additions(state[0] + 1)
        added = shift * jnp.eye(len(H), dtype=H.dtype) + C[e:].T @ (stiffness[e:, None] * C[e:])
        return state[0] + 1, kkt.factor(H + added, C[:e], jnp.full(e, softness), e)

    level, system = jax.lax.while_loop(
        lambda state: ~state[1].ok & (state[0] < 30),
        attempt,
        (jnp.int32(-1), kkt.unfactored(H, C[:e])),
    )
    return system, *additions(level)
