"""Dense convex quadratic programs, by Mehrotra's predictor-corrector interior-point method.

    minimise ½ xᵀHx + gᵀx  subject to  (Cx + c)ᵢ = 0 for the first rows and ≥ 0 for the others

With `softness` δ > 0, a violation v of a row is allowed at the cost v²/(2δ), so that a solution
exists even when the rows contradict each other.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Array, Bool, Float

from jaxkern.constrained import kkt
from jaxkern.core.arrays import namespace
from jaxkern.linalg.cholesky import column_products
from jaxkern.runtime.loops import branch, int32, repeat_for, repeat_while, select

_MAX_ITERATIONS = 100

Factor = Callable[[Array, Array], Callable[[Array, Array], tuple[Array, Array]]]
"""From d and an amount of regularisation: a solver of the system of `kkt`."""


class Program(NamedTuple):
    """The data of a quadratic program whose rows and columns have about unit size."""

    H: Float[Array, "n n"]
    g: Float[Array, " n"]
    C: Float[Array, "m n"]
    c: Float[Array, " m"]
    softness: Float[Array, ""]


class Answer(NamedTuple):
    """The best point found. The caller judges it.

    Attributes:
        radius: No feasible point lies closer to the origin than this, as the multipliers prove.
    """

    x: Float[Array, " n"]
    multipliers: Float[Array, " m"]
    radius: Float[Array, ""]


def violation(c: Float[Array, " m"], n_equalities: int) -> Float[Array, " m"]:
    """The part of each constraint's value that breaks it."""
    if n_equalities == len(c):
        return c
    xp = namespace(c)
    return xp.where(np.arange(len(c)) < n_equalities, c, xp.minimum(c, 0))


def active_set(
    c: Float[Array, " m"], multipliers: Float[Array, " m"], n_equalities: int
) -> Bool[Array, " m"]:
    """The equalities, and the inequalities that push harder than they have room."""
    return (np.arange(len(c)) < n_equalities) | (multipliers > namespace(c).maximum(c, 0))


def solve(
    program: Program, n_equalities: int, *, identity: bool = False, factor: Factor | None = None
) -> Answer:
    """Solve a program whose H is positive semi-definite on the null space of the equalities.

    `identity` promises that H = I, which allows cheaper iterations. Given a `factor` that knows
    their structure, H and C may be any objects with `@`.
    """
    H, g, C, c, softness = program
    xp = namespace(c)
    if n_equalities == len(c):
        return solve_equalities(
            program, kkt.factor(H, C, xp.full_like(c, softness), len(c)), passes=4
        )
    # The solution is proportional to (g, c), so the iteration may work at unit scale.
    size = xp.maximum(_largest(violation(c, n_equalities)), _largest(g))
    unit = select(size == 0, 1, size)
    scaled = Program(H, g / unit, C, c / unit, softness)
    if identity and len(c) < 1.5 * len(g):
        factor = functools.partial(kkt.dual_solver, C, column_products(C.T))

    def plain(d: Array, regularisation: Array) -> Callable[[Array, Array], tuple[Array, Array]]:
        system = kkt.factor(H, C, d, n_equalities, regularisation)
        return functools.partial(kkt.solve, system, passes=2)

    answer = _interior_point(scaled, n_equalities, factor or plain)
    return Answer(*(size * part for part in answer))


def solve_equalities(program: Program, system: kkt.System, passes: int) -> Answer:
    """Solve a program with no inequality, given its factorised system."""
    x, multipliers = kkt.solve(system, -program.g, -program.c, passes=passes)
    return Answer(x, multipliers, _radius(program, multipliers))


def _radius(program: Program, multipliers: Float[Array, " m"]) -> Float[Array, ""]:
    # Farkas: a feasible x has λᵀ(Cx + c) ≥ 0, so ‖x‖·‖Cᵀλ‖ ≥ −λᵀc.
    precision = np.finfo(multipliers.dtype)
    rounding = precision.eps * _largest(multipliers) + precision.tiny
    return -(multipliers @ program.c) / (length(multipliers @ program.C) + rounding)


def _largest(values: Array) -> Float[Array, ""]:
    return abs(values).max(initial=0)


def length(v: Float[Array, " n"]) -> Float[Array, ""]:
    """‖v‖₂ by an inner product, which compiles to less than a reduction does."""
    return namespace(v).sqrt(v @ v)


class _State(NamedTuple):
    x: Array
    multipliers: Array
    slacks: Array
    regularisation: Array
    best: Answer
    best_error: Array
    idle: Array
    iteration: Array


def _interior_point(program: Program, e: int, factor: Factor) -> Answer:
    H, g, C, c, softness = program
    xp, eps = namespace(c), float(np.finfo(c.dtype).eps)
    inequality = np.arange(len(c)) >= e
    count = len(c) - e

    def residuals(x: Array, multipliers: Array, slacks: Array) -> tuple[Array, Array]:
        return H @ x + g - multipliers @ C, C @ x + c + softness * multipliers - slacks

    def error(x: Array, multipliers: Array, slacks: Array) -> Array:
        dual, primal = residuals(x, multipliers, slacks)
        force = xp.maximum(_largest(multipliers @ C), _largest(g)) + eps**0.5
        gap = multipliers @ slacks / (xp.abs(x @ (H @ x)) + xp.abs(g @ x) + eps**1.25)
        return xp.maximum(xp.maximum(_largest(dual) / force, _largest(primal / (1 + slacks))), gap)

    def longest_step(state: _State, d_multipliers: Array, d_slacks: Array) -> Array:
        rates = xp.minimum(
            d_multipliers[e:] / state.multipliers[e:], d_slacks[e:] / state.slacks[e:]
        )
        return 1 / xp.maximum(-rates.min(), eps)

    def iterate(state: _State) -> _State:
        x, multipliers, slacks = state[:3]
        divisor = xp.where(inequality, multipliers, 1)
        newton = factor(softness + slacks / divisor, state.regularisation)
        dual, primal = residuals(x, multipliers, slacks)
        gap = multipliers @ slacks
        first = state.iteration == 0

        def direction(last: tuple[Array, ...]) -> tuple[Array, ...]:
            """Newton's step to sᵢλᵢ = the last targetᵢ, after the target that corrects it."""
            wanted = last[0] / divisor - slacks
            dx, d_multipliers = newton(-dual, wanted - primal)
            d_slacks = wanted - slacks * d_multipliers / divisor
            longest = longest_step(state, d_multipliers, d_slacks)
            t = xp.minimum(longest, 1)
            centring = ((multipliers + t * d_multipliers) @ (slacks + t * d_slacks) / gap) ** 3
            target = xp.minimum(centring, 1) * gap / count - t * d_multipliers * d_slacks
            target = xp.where(inequality & ~first, target, 0)
            return target, dx, d_multipliers, d_slacks, longest

        blank: Any = xp.zeros_like(c), x, multipliers, slacks, gap
        _, dx, d_multipliers, d_slacks, longest = repeat_for(2, direction, blank)
        t = select(first, 1, xp.minimum(0.995 * longest, 1))
        point = (x + t * dx, multipliers + t * d_multipliers, slacks + t * d_slacks)
        point = branch(first, lambda: centred(*point), lambda: point)

        new_error = error(*point)
        sound = xp.isfinite(new_error)
        point = select(sound, point, (x, multipliers, slacks))
        better = new_error < state.best_error
        best = Answer(
            select(better, point[0], state.best.x),
            select(better, point[1], state.best.multipliers),
            xp.fmax(state.best.radius, _radius(program, point[1])),
        )
        return _State(
            point[0],
            point[1],
            point[2],
            select(sound, state.regularisation, 30 * state.regularisation),
            best,
            xp.fmin(new_error, state.best_error),
            (state.idle + 1) * ~(new_error < 0.8 * state.best_error),
            state.iteration + 1,
        )

    def centred(x: Array, multipliers: Array, slacks: Array) -> tuple[Array, Array, Array]:
        """A well-centred start, as large as the first full step says that the solution is."""
        slack = 1 + _largest(xp.minimum(slacks, 0))
        force = 1 + _largest(multipliers)
        slacks = xp.where(inequality, xp.maximum(slacks, slack), 0)
        return x, xp.where(inequality, force * slack / slacks, multipliers), slacks

    def unfinished(state: _State) -> Array:
        patience = select(state.best_error < eps**0.5, 2, 25)
        return (
            (state.best_error > eps**0.8)
            & (state.idle < patience)
            & (state.iteration < _MAX_ITERATIONS)
            & (state.regularisation < 1e6)
            & ((softness > 0) | (state.best.radius < eps**-0.5))
        )

    zero = c.dtype.type(0)
    start = centred(xp.zeros_like(g), xp.zeros_like(c), xp.maximum(c, 0))
    best = Answer(start[0], xp.zeros_like(c), zero)
    state = _State(*start, zero + 1, best, zero + xp.inf, int32(0), int32(0))
    return repeat_while(unfinished, iterate, state).best
