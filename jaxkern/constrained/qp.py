"""Dense convex quadratic programs, by Mehrotra's predictor-corrector interior-point method.

    minimise ½ xᵀHx + gᵀx  subject to  (Cx + c)ᵢ = 0 for the first rows and ≥ 0 for the others

With `softness` δ > 0, a violation v of a row is allowed at the cost v²/(2δ), so that a solution
exists even when the rows contradict each other. Each step solves a saddle-point `System`.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import numpy as np
from jaxtyping import Array, Bool, Float

from jaxkern.core.arrays import namespace
from jaxkern.linalg.cholesky import column_products, regularised_factor, solve_factored, solve_lower
from jaxkern.runtime.loops import branch, int32, repeat_for, repeat_while, select

_MAX_ITERATIONS = 100

Solve = Callable[[Array, Array], tuple[Array, Array]]
Factor = Callable[[Array, Array], Solve]
"""From d and an amount of regularisation: a solver of a `System`."""


class System(NamedTuple):
    """Hx − Cᵀλ = top and Cx + diag(d)λ = bottom, with the factors of a slightly regularised copy.

    H may be singular, or indefinite away from the null space of C, and rows of C may repeat. Rows
    and columns are taken to be scaled to about unit size. Only Cholesky factors are used, so
    success also shows that H is positive on that null space.
    """

    H: Float[Array, "n n"]
    C: Float[Array, "m n"]
    d: Float[Array, " m"]
    weights: Float[Array, " m"]
    share: Float[Array, ""]
    L: Float[Array, "n n"]
    B: Float[Array, "n e"]
    L_schur: Float[Array, "e e"]

    @classmethod
    def of(cls, H: Array, C: Array, d: Array, e: int, regularisation: Any = 1.0) -> Self:
        """Factorise. The first e rows are equalities, and their entries of `d` must be equal.

        A row is eliminated by adding CᵢᵀCᵢ/dᵢ to H, which drowns H as dᵢ nears zero. So an equality
        enters with a moderate weight only, and a Schur complement enforces the rest of it.
        """
        eps, equality = float(np.finfo(H.dtype).eps), (np.arange(len(C)) < e).astype(H.dtype)
        least, moderate = regularisation * eps**0.8, 10 * eps**0.5
        weights = 1 / (d + equality * moderate + (1 - equality) * least)
        stiffened = H + column_products(weights[:, None] ** 0.5 * C)
        L = regularised_factor(stiffened, 8 * eps * regularisation, eps)

        softness = d[: min(e, 1)].sum()
        share, B = moderate / (softness + moderate), solve_lower(L, C[:e].T)
        schur = regularised_factor(share * column_products(B), 8 * eps * len(H), softness + 4 * eps)
        return cls(H, C, d, weights, share, L, B, schur)

    @classmethod
    def failed(cls, H: Float[Array, "n n"], A: Float[Array, "e n"]) -> Self:
        """One with equalities alone, for a loop to start from."""
        (e, n), nan = A.shape, H.dtype.type(np.nan)
        blank = functools.partial(namespace(H).broadcast_to, nan)
        return cls(H, A, blank((e,)), blank((e,)), nan, blank((n, n)), blank((n, e)), blank((e, e)))

    @property
    def ok(self) -> Bool[Array, ""]:
        """Whether both factorisations succeeded."""
        return namespace(self.L).isfinite(self.L[-1, -1] + self.L_schur[-1:, -1:].sum())

    def solve(self, top: Array, bottom: Array, passes: int = 2) -> tuple[Array, Array]:
        """x and λ. Each pass after the first refines away more of the regularisation."""
        C, B, e, xp = self.C, self.B, self.B.shape[1], namespace(self.L, top, bottom)

        def refine(guess: tuple[Array, Array]) -> tuple[Array, Array]:
            x, multipliers = guess
            r_top = top - self.H @ x + multipliers @ C
            r_bottom = bottom - C @ x - self.d * multipliers
            u = solve_lower(self.L, r_top + (self.weights * r_bottom) @ C)
            equalities = solve_factored(self.L_schur, r_bottom[:e] - u @ B)
            dx = solve_lower(self.L, u + self.share * (B @ equalities), transpose=True)
            others = self.weights[e:] * (r_bottom[e:] - C[e:] @ dx)
            return x + dx, multipliers + xp.concatenate([equalities, others])

        return repeat_for(passes, refine, (xp.zeros_like(top), xp.zeros_like(bottom)))


def _dual_solver(C: Array, products: Float[Array, "m m"], d: Array, regularisation: Array) -> Solve:
    """`System.solve` for H = I, given `products` = CCᵀ. A new d costs one factor and no product."""
    L = regularised_factor(products, 0.0, d + regularisation * np.finfo(d.dtype).eps ** 0.85)

    def solve(top: Array, bottom: Array) -> tuple[Array, Array]:
        multipliers = solve_factored(L, bottom - C @ top)
        return top + multipliers @ C, multipliers

    return solve


class Quadratic(NamedTuple):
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
    program: Quadratic, n_equalities: int, *, identity: bool = False, factor: Factor | None = None
) -> Answer:
    """Solve a program whose H is positive semi-definite on the null space of the equalities.

    `identity` promises that H = I, which allows cheaper iterations. Given a `factor` that knows
    their structure, H and C may be any objects with `@`.
    """
    H, g, C, c, softness = program
    xp = namespace(c)
    if n_equalities == len(c):
        system = System.of(H, C, xp.full_like(c, softness), len(c))
        x, multipliers = system.solve(-g, -c, passes=4)
        return Answer(x, multipliers, _radius(program, multipliers))
    # The solution is proportional to (g, c), so the iteration may work at unit scale.
    size = xp.maximum(_largest(violation(c, n_equalities)), _largest(g))
    unit = select(size == 0, 1, size)
    scaled = Quadratic(H, g / unit, C, c / unit, softness)
    if identity and len(c) < 1.5 * len(g):
        factor = functools.partial(_dual_solver, C, column_products(C.T))

    def plain(d: Array, regularisation: Array) -> Solve:
        return System.of(H, C, d, n_equalities, regularisation).solve

    answer = _interior_point(scaled, n_equalities, factor or plain)
    return Answer(*(size * part for part in answer))


def _radius(program: Quadratic, multipliers: Float[Array, " m"]) -> Float[Array, ""]:
    # Farkas: a feasible x has λᵀ(Cx + c) ≥ 0, so ‖x‖·‖Cᵀλ‖ ≥ −λᵀc.
    rounding = np.finfo(multipliers.dtype).eps * _largest(multipliers)
    pull = length(multipliers @ program.C) + rounding
    return -(multipliers @ program.c) / select(pull == 0, 1, pull)


def _largest(values: Array) -> Float[Array, ""]:
    return abs(values).max(initial=0)


def length(v: Float[Array, " n"]) -> Float[Array, ""]:
    """‖v‖₂ by an inner product, which compiles to less than a reduction does."""
    return namespace(v).sqrt(v @ v)


class _Point(NamedTuple):
    """An iterate, or a direction from one. The slacks of equalities are zero."""

    x: Float[Array, " n"]
    multipliers: Float[Array, " m"]
    slacks: Float[Array, " m"]

    def moved(self, t: Array, direction: "_Point") -> "_Point":
        return _Point(*(here + t * change for here, change in zip(self, direction, strict=True)))

    def room(self, direction: "_Point", e: int) -> Float[Array, ""]:
        """The longest step that keeps the inequalities' multipliers and slacks positive."""
        xp = namespace(self.slacks)
        rates = xp.minimum(
            direction.multipliers[e:] / self.multipliers[e:], direction.slacks[e:] / self.slacks[e:]
        )
        return 1 / xp.maximum(-rates.min(), np.finfo(rates.dtype).eps)

    def centred(self, e: int) -> "_Point":
        """A well-centred start, as large as this point says that the solution is."""
        xp, inequality = namespace(self.slacks), np.arange(len(self.slacks)) >= e
        slack, force = 1 + _largest(xp.minimum(self.slacks, 0)), 1 + _largest(self.multipliers)
        slacks = xp.where(inequality, xp.maximum(self.slacks, slack), 0)
        return _Point(
            self.x, xp.where(inequality, force * slack / slacks, self.multipliers), slacks
        )


def _residuals(program: Quadratic, point: _Point) -> tuple[Array, Array]:
    (H, g, C, c, softness), (x, multipliers, slacks) = program, point
    return H @ x + g - multipliers @ C, C @ x + c + softness * multipliers - slacks


def _error(program: Quadratic, point: _Point) -> Float[Array, ""]:
    """The largest of the dual residual, the primal one and the gap, each in its own scale."""
    (x, multipliers, slacks), (dual, primal) = point, _residuals(program, point)
    xp, eps = namespace(x), float(np.finfo(x.dtype).eps)
    force = xp.maximum(_largest(multipliers @ program.C), _largest(program.g)) + eps**0.5
    gap = multipliers @ slacks / (abs(x @ (program.H @ x)) + abs(program.g @ x) + eps**1.25)
    return xp.maximum(xp.maximum(_largest(dual) / force, _largest(primal / (1 + slacks))), gap)


class _State(NamedTuple):
    point: _Point
    regularisation: Array
    best: Answer
    best_error: Array
    idle: Array  # iterations since the last that made progress
    iteration: Array


def _step(program: Quadratic, e: int, factor: Factor, state: _State) -> _Point:
    """A predictor, and then a corrector. The first iteration only finds a start."""
    point, is_first = state.point, state.iteration == 0
    xp, inequality = namespace(point.slacks), np.arange(len(point.slacks)) >= e
    divisor, gap = xp.where(inequality, point.multipliers, 1), point.multipliers @ point.slacks
    newton = factor(program.softness + point.slacks / divisor, state.regularisation)
    dual, primal = _residuals(program, point)

    def aim(last: tuple[Array, _Point, Array]) -> tuple[Array, _Point, Array]:
        """Newton's step to sᵢλᵢ = the last targetᵢ, after the target that corrects it."""
        target, _, _ = last
        wanted = target / divisor - point.slacks
        dx, change = newton(-dual, wanted - primal)
        direction = _Point(dx, change, wanted - point.slacks * change / divisor)
        room = point.room(direction, e)
        t = xp.minimum(room, 1)
        reached = point.moved(t, direction)
        centring = xp.minimum((reached.multipliers @ reached.slacks / gap) ** 3, 1)
        target = centring * gap / (len(inequality) - e) - t * change * direction.slacks
        return xp.where(inequality & ~is_first, target, 0), direction, room

    _, direction, room = repeat_for(2, aim, (xp.zeros_like(point.slacks), point, gap))
    moved = point.moved(select(is_first, 1, xp.minimum(0.995 * room, 1)), direction)
    return branch(is_first, lambda: moved.centred(e), lambda: moved)


def _interior_point(program: Quadratic, e: int, factor: Factor) -> Answer:
    c = program.c
    xp, eps, zero = namespace(c), float(np.finfo(c.dtype).eps), c.dtype.type(0)

    def iterate(state: _State) -> _State:
        point = _step(program, e, factor, state)
        error = _error(program, point)
        point = select(xp.isfinite(error), point, state.point)
        radius = xp.fmax(state.best.radius, _radius(program, point.multipliers))
        best = select(
            error < state.best_error, Answer(point.x, point.multipliers, radius), state.best
        )
        return _State(
            point,
            select(xp.isfinite(error), state.regularisation, 30 * state.regularisation),
            best._replace(radius=radius),
            xp.fmin(error, state.best_error),
            (state.idle + 1) * ~(error < 0.8 * state.best_error),
            state.iteration + 1,
        )

    def unfinished(state: _State) -> Array:
        return (
            (state.best_error > eps**0.8)
            & (state.idle < select(state.best_error < eps**0.5, 2, 25))
            & (state.iteration < _MAX_ITERATIONS)
            & (state.regularisation < 1e6)
            & ((program.softness > 0) | (state.best.radius < eps**-0.5))
        )

    start = _Point(xp.zeros_like(program.g), xp.zeros_like(c), xp.maximum(c, 0)).centred(e)
    best = Answer(start.x, xp.zeros_like(c), zero)
    state = _State(start, zero + 1, best, zero + xp.inf, int32(0), int32(0))
    return repeat_while(unfinished, iterate, state).best
