"""Newton's model with its Jacobian and Hessian as matrices, for any constraints.

Only the values and their derivatives are compiled. Given NumPy's arrays, the host does the rest.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxkern.constrained import qp
from jaxkern.constrained.problem import (
    MEND,
    Constraints,
    Local,
    Method,
    Plan,
    Point,
    Problem,
    Scaling,
    Sizes,
    Sums,
    flat_enough,
    loss_goal,
    norm_goal,
    optimality,
    penalised_part,
    probes,
    units,
    worst,
)
from jaxkern.constrained.qp import length
from jaxkern.core.arrays import namespace, to_host
from jaxkern.linalg.cholesky import add_diagonal
from jaxkern.runtime import status
from jaxkern.runtime.loops import FALSE, branch, int32, repeat_for, repeat_while
from jaxkern.runtime.memory import along_each
from jaxkern.runtime.programs import applied, for_loop, program
from jaxkern.runtime.status import Report

# The softness of a row that holds nothing. Its square is in range, in a TPU's float64 too.
_SLACK = 1e19


def _rounding_in(derivatives: Float[Array, "n+3 m"], sizes: Sizes) -> Float[Array, " m"]:
    """By how much the derivatives of `_along_directions` fail to be linear."""
    n = len(derivatives) - 3
    V = probes(n, sizes.penalised, derivatives.dtype)
    return abs(derivatives[n:] - V @ derivatives[:n]).max(axis=0)


def _cleaned(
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


def _free_scales(J: Float[Array, "m q"], norms: Float[Array, " m"]) -> Float[Array, " q"]:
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


def _along_directions(fn: Callable[[Array], Any], x: Array, sizes: Sizes) -> tuple[Any, Any]:
    """Along the unit vectors, and three generic ones that reveal the rounding error."""
    V = jnp.vstack([jnp.eye(len(x), dtype=x.dtype), probes(len(x), sizes.penalised, x.dtype)])
    return along_each(fn, x, V)


@program(mend=MEND)
def _slopes(values: Constraints, x: Array, *, sizes: Sizes) -> tuple[Array, Array]:
    """The values, and their derivatives `_along_directions`."""
    return _along_directions(values, x, sizes)


@program(mend=MEND)
def _expand(
    values: Constraints, x: Array, weights: Float[Array, "w m"], *, sizes: Sizes
) -> tuple[Float[Array, " m"], Float[Array, "r m"], Float[Array, "w r n"]]:
    """`_slopes`, and the derivatives of the gradient of each weighted sum of the values."""

    def value_and_pullback(x: Array) -> tuple[Array, Array]:
        c, pullback = jax.vjp(values, x)
        return c, jax.vmap(pullback)(weights)[0]

    (c, _), (derivatives, curvature) = _along_directions(value_and_pullback, x, sizes)
    return c, derivatives, curvature.swapaxes(0, 1)


def scaled(
    problem: Problem, x: Array, c: Array, J: Array, rounding: Array, bends: Array, slope: Any
) -> tuple[Float[Array, "m n"], Scaling, Float[Array, ""]]:
    """The Jacobian without its rows of rounding, its scales, and the objective's unit."""
    xp, k = namespace(J), problem.sizes.penalised
    J, norms = _cleaned(J, rounding, k)
    free = _free_scales(J[:, k:], norms)
    lengths = lambda free: xp.sqrt(norms**2 + J[:, k:] ** 2 @ free**2)  # noqa: E731
    reach = lengths(free if k else xp.ones_like(free))
    distances = xp.where(reach > 0, (c - J @ x) / reach, 0)
    unit, columns = units(problem, x, free, bends, slope, distances)
    return J, Scaling.of(lengths(columns[k:]), columns, rounding, norms), unit


def _linearised(
    problem: Problem, x: Array, c: Array, derivatives: Array, bends: Array
) -> tuple[Float[Array, "m n"], Scaling, Float[Array, ""]]:
    n, (derivatives, slope) = len(x), problem.split(derivatives)
    slope = None if problem.penalty is None else slope[:n]
    rounding = _rounding_in(derivatives, problem.sizes)
    return scaled(problem, x, c, derivatives[:n].T, rounding, bends, slope)


def solve_affine(problem: Problem, start: Array, tol: Array | float) -> tuple[Point, Report]:
    """The least norm under affine constraints. The start matters to free unknowns only."""
    xp, (k, e) = namespace(start), problem.sizes
    x = start - penalised_part(start, k)
    c, derivatives = to_host(_slopes(problem.values, x, sizes=problem.sizes))
    J, scales, unit = _linearised(problem, x, c, derivatives, 0 * x[None])
    rows, columns, H = scales.rows, scales.columns, xp.diag(penalised_part(xp.ones_like(x), k))
    hard = qp.Quadratic(H, xp.zeros_like(x), J * columns / rows[:, None], c / rows, 0 * unit)
    answer, data = qp.solve(hard, e, identity=k == len(x)), worst(c / rows, e)
    finite = xp.isfinite(c @ scales.rounding)

    x, multipliers = x + columns * answer.x, answer.multipliers / rows
    c = to_host(applied(problem.values, x))
    local = Local(c, scales, Sums.of(J, x, multipliers, k), norm_goal(x, k))
    verdict = optimality(problem, x, multipliers, local)
    residual = xp.maximum(verdict.infeasibility, verdict.imbalance)
    # Infeasible means that every feasible point is provably far beyond the data or the answer.
    beyond_data = data * np.finfo(x.dtype).eps ** -0.25
    remote = xp.minimum(beyond_data, 10 * xp.maximum(data, length(answer.x)))
    outcome = status.first(
        (~finite, status.NON_FINITE),
        (residual <= tol, status.CONVERGED),
        ((verdict.infeasibility > tol) & (answer.radius > remote), status.INFEASIBLE),
        otherwise=status.STALLED,
    )
    active = qp.active_set(c / rows, answer.multipliers, e)
    point = Point(x, multipliers, c, active, rows, columns, unit, FALSE, 0 * unit)
    return point, Report(residual, int32(1), outcome)


def _local(problem: Problem, expand: Callable[..., Any], x: Array, multipliers: Array) -> Local:
    xp, n, (k, e) = namespace(x), len(x), problem.sizes
    # The curvature of the Lagrangian, and then that of the loss if it is another.
    apart = problem.penalty is not None and not problem.affine
    weights = xp.stack([problem.weights(v) for v in (multipliers, 0 * multipliers)[: 1 + apart]])
    values, derivatives, curvatures = expand(x, weights)
    (c, loss), curvature = problem.split(values), curvatures[0]
    J, scales, unit = _linearised(problem, x, c, derivatives, curvatures.diagonal(0, 1, 2))
    goal, columns = norm_goal(x, k), scales.columns
    if problem.penalty is not None:
        roundoff = 10 * np.finfo(x.dtype).eps * (abs(x) @ abs(curvature[:n]))
        roundoff += _rounding_in(curvature, problem.sizes) * length(x[:k]) / max(k, 1) ** 0.5
        roundoff = xp.where(xp.isfinite(roundoff), roundoff, 0)
        goal = loss_goal(x, problem, unit, columns, loss, derivatives[:n, -1], roundoff)

    def plan(rows: Array, softness: Array, damping: Array, active: Array) -> Plan:
        diagonal = goal.ridge * penalised_part(xp.ones_like(x), k) + damping

        def hessian(curvature: Array) -> Array:
            H = (-columns / unit)[:, None] * curvature[:n] * columns
            return add_diagonal(xp.where(xp.isfinite(H), H, 0), diagonal)

        def of_objective() -> Array:
            return xp.diag(diagonal) if problem.penalty is None else hessian(curvatures[-1])

        C = J * columns / rows[:, None]
        model = qp.Quadratic(hessian(curvature), goal.g, C, c / rows, softness)
        return _plan(model, of_objective, active, e, goal.ridge)

    return Local(c, scales, Sums.of(J, x, multipliers, k), goal, plan)


def _plan(
    model: qp.Quadratic, plain: Callable[[], Array], active: Array, e: int, ridge: Array
) -> Plan:
    """Make the program convex, solve it, and find the rows that hold the step."""
    system, stiffness, shift = _convexify(model, plain, active, e, ridge)
    model = model._replace(H=system.H)
    xp, (H, g, C, c, softness) = namespace(model.H), model
    if e == len(c):
        d, pushes = system.solve(-g, -c)
        slopes, multipliers = C @ d, pushes
    else:
        d, pushes, _ = qp.solve(model, e)
        slopes = C @ d
        active = qp.active_set(c + slopes + softness * pushes, pushes, e)
        multipliers = pushes - stiffness * slopes
        multipliers = xp.where(np.arange(len(c)) < e, multipliers, xp.maximum(multipliers, 0))
        system = qp.System.of(H, C, xp.where(active, softness, _SLACK), e)

    def correction(change: Array) -> Array:
        return system.solve(xp.zeros_like(g), change, passes=1)[0]

    return Plan(d, slopes, multipliers, length(pushes), active, shift, correction)


def _convexify(
    model: qp.Quadratic, plain: Callable[[], Array], active: Array, e: int, ridge: Array
) -> tuple[qp.System, Float[Array, " m"], Float[Array, ""]]:
    """Add to H until it is positive on the null space of the equalities, and factorise it.

    Stiffness along the active inequalities comes first: while they stay active, it changes no
    step. Only then is the diagonal shifted. If a slight shift does not do, H gives way to the
    objective's own `plain` Hessian, as in Gauss and Newton's method: a shift that outweighed the
    constraints' curvature would raise λ, and so that curvature, from step to step.
    """
    H, C, c, softness = model.H, model.C, model.c, model.softness
    xp, has_inequalities = namespace(H), e < len(c)
    held = (active & (np.arange(len(c)) >= e)) * (100 * abs(H).max(initial=1))
    least = 1e-4 * xp.maximum(ridge, np.finfo(H.dtype).eps ** 0.5)

    def additions(level: Array) -> tuple[Array, Array]:
        rung = (level - has_inequalities).astype(H.dtype)
        return held * (level > 0), least * 8**rung * (rung > 0)

    def attempt(state: tuple[Array, qp.System]) -> tuple[Array, qp.System]:
        level, _ = state
        level, (stiffness, shift) = level + 1, additions(level + 1)
        G = branch(shift > flat_enough(ridge), plain, lambda: H)
        stiffened = lambda: G + C[e:].T @ (stiffness[e:, None] * C[e:])  # noqa: E731
        M = branch(level > 0, stiffened, lambda: G) if has_inequalities else G
        return level, qp.System.of(add_diagonal(M, shift), C[:e], xp.full(e, softness), e)

    def unfinished(state: tuple[Array, qp.System]) -> Array:
        level, system = state
        return ~system.ok & (level < 40)

    first: Any = int32(-1), qp.System.failed(H, C[:e])
    level, system = repeat_while(unfinished, attempt, first)
    return system, *additions(level)


@dataclasses.dataclass(frozen=True)
class Dense(Method):
    """The `Method` that factorises the whole system."""

    def expander(self, problem: Problem) -> Callable[[Array, Array], Local]:
        """A function of x and λ, for many calls."""
        expand = for_loop(_expand, problem.values, sizes=problem.sizes)
        return functools.partial(_local, problem, expand)

    def inverse(self, problem: Problem, point: Point) -> Callable[[Any, Array], Array]:
        """`solve(multiply, right)` for the scaled conditions, which are symmetric in (x, −λ)."""
        x, active, columns, n = point.x, point.active, point.columns, len(point.x)
        (k, e), weights = problem.sizes, problem.weights(jnp.where(active, point.multipliers, 0))
        _, derivatives, (curvature,) = _expand(
            problem.values, x, weights[None], sizes=problem.sizes
        )
        derivatives = problem.split(derivatives)[0]
        J, _ = _cleaned(derivatives[:n].T, _rounding_in(derivatives, problem.sizes), k)
        ridge = penalised_part(jnp.full_like(x, problem.ridge), k)
        H = columns[:, None] * add_diagonal(-curvature[:n], ridge) * columns / point.unit
        C = jnp.where(active[:, None], J * columns / point.rows[:, None], 0)
        system = qp.System.of(H, C, jnp.where(active, point.nugget, 1), e)

        def solve(_: Any, right: Array) -> Array:
            dx, d_multipliers = system.solve(right[:n], right[n:], passes=5)
            return jnp.append(dx, -d_multipliers)

        return solve
