"""The smallest ½‖x[:k]‖² that meets constraints, by one quadratic program or a sequence of them."""

from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxkern.host import select
from jaxkern.numerics.optimise import implicit, status
from jaxkern.numerics.optimise.constrained import kkt, qp
from jaxkern.numerics.optimise.constrained.linearisation import (
    Constraints,
    Sizes,
    default_tolerance,
    directions,
    linearise,
    optimality,
)
from jaxkern.numerics.optimise.constrained.sqp_step import Search, step

_RESTARTS = 3
_PATIENCE = 6


class Result(NamedTuple):
    """The last point, with the scales and the active set that its derivative needs."""

    x: Float[Array, " n"]
    multipliers: Float[Array, " m"]
    active: Bool[Array, " m"]
    rows: Float[Array, " m"]
    columns: Float[Array, " n"]
    residual: Float[Array, ""]
    steps: Int[Array, ""]
    status: Int[Array, ""]


def _objective_hessian(x: Float[Array, " n"], sizes: Sizes) -> Float[Array, "n n"]:
    return jnp.diag((jnp.arange(len(x)) < sizes.penalised).astype(x.dtype))


def solve_affine(
    constraints: Constraints, start: Float[Array, " n"], sizes: Sizes, tol: Array | float
) -> Result:
    """Solve a problem whose constraints are affine. The start matters to free unknowns only."""
    k, e = sizes
    x = start.at[:k].set(0)
    along = jax.vmap(lambda v: jax.jvp(constraints, (x,), (v,)), out_axes=(None, 0))
    c, derivatives = along(directions(x, sizes))
    linearisation = J, rows, columns, rounding = linearise(derivatives, x, sizes)
    finite = jnp.isfinite(c @ rounding)
    H, C, hard = _objective_hessian(x, sizes), J * columns / rows[:, None], jnp.zeros((), x.dtype)
    answer = qp.solve(qp.Program(H, jnp.zeros_like(x), C, c / rows, hard), e, identity=k == len(x))
    data = jnp.max(jnp.abs(qp.violation(c / rows, e)))

    x, multipliers = x + columns * answer.x, answer.multipliers / rows
    c = constraints(x)
    verdict = optimality(x, c, multipliers, linearisation, sizes)
    # Infeasible means that every feasible point is provably far beyond the data or the answer.
    beyond_data = data * jnp.finfo(x.dtype).eps ** -0.25
    remote = jnp.minimum(beyond_data, 10 * jnp.maximum(data, jnp.linalg.norm(answer.x)))
    outcome = status.first(
        (~finite, status.NON_FINITE),
        (verdict.residual <= tol, status.CONVERGED),
        ((verdict.infeasibility > tol) & (answer.radius > remote), status.INFEASIBLE),
        otherwise=status.STALLED,
    )
    residual = jnp.where(finite, verdict.residual, jnp.nan)
    active = qp.active_set(c / rows, answer.multipliers, e)
    return Result(x, multipliers, active, rows, columns, residual, jnp.int32(1), outcome)


def solve_nonlinear(
    constraints: Constraints,
    start: Float[Array, " n"],
    sizes: Sizes,
    tol: Array | float,
    max_steps: Array | int,
) -> Result:
    """Find a local solution from `start`."""
    n, (m,) = len(start), jax.eval_shape(constraints, start).shape
    nudges = jnp.asarray(np.random.default_rng(1).normal(0, n**-0.5, (_RESTARTS, n)), start.dtype)
    coarse = default_tolerance(start.dtype) ** 0.5

    def iterate(state: tuple[Search, Result, Array]) -> tuple[Search, Result, Array]:
        search, last, restarts = state
        x, multipliers, steps = search.x, search.multipliers, last.steps + 1
        c, derivatives, curvature = _expand(constraints, x, multipliers, directions(x, sizes))
        linearisation = _, rows, columns, rounding = linearise(derivatives, x, sizes, curvature)
        verdict = optimality(x, c, multipliers, linearisation, sizes)
        finite = jnp.isfinite(c @ rounding)
        residual = jnp.where(finite, verdict.residual, jnp.nan)

        # Once within tolerance, one more Newton step usually doubles the digits.
        polished = (last.residual <= tol) | (residual <= coarse * tol) | (steps >= max_steps)
        solved = (last.residual <= tol) | (residual <= tol) & polished
        stuck = search.idle >= _PATIENCE
        infeasible = stuck & (verdict.infeasibility > jnp.maximum(tol, coarse))
        # A start at zero is often a point of symmetry, which Newton's steps never leave.
        restart = jnp.where(solved, search.saddle, infeasible)
        restart &= (restarts < _RESTARTS) & (steps < max_steps)
        outcome = status.first(
            (restart, status.RUNNING),
            (solved, status.CONVERGED),
            (~finite & (stuck | (steps == 0)), status.NON_FINITE),
            (infeasible, status.INFEASIBLE),
            (stuck, status.STALLED),
            (steps >= max_steps, status.OUT_OF_STEPS),
            otherwise=status.RUNNING,
        )
        worse = (steps > 0) & (~finite | (last.residual <= tol) & ~(residual <= last.residual))
        kept = select(worse, last[:6], (x, multipliers, search.active, rows, columns, residual))
        result = Result(*kept[:5], jnp.where(restart, jnp.inf, kept[5]), steps, outcome)

        def advance() -> Search:
            bend = columns[:, None] * curvature[:n] * columns
            H = _objective_hessian(x, sizes) - jnp.where(jnp.isfinite(bend), bend, 0)
            return step(constraints, search, c, linearisation, H, sizes)

        def start_again() -> Search:
            """Near this point after a restart; otherwise halfway back from a NaN derivative."""
            reach = jnp.where(solved, 0.1, 1 + 2 * restarts.astype(x.dtype) ** 2)
            nudged = x + reach * jnp.maximum(verdict.norm, 1) * columns * nudges[restarts]
            fresh = Search.at(jnp.where(restart, nudged, (x + last.x) / 2), m, sizes)
            return fresh._replace(idle=jnp.where(restart, 0, search.idle + 1))

        proceed = (outcome == status.RUNNING) & finite & ~restart
        return jax.lax.cond(proceed, advance, start_again), result, restarts + restart

    search = Search.at(start, m, sizes)
    unknown = search.penalty + jnp.inf, jnp.int32(-1), jnp.int32(status.RUNNING)
    state = search, Result(*search[:4], jnp.ones_like(start), *unknown), jnp.int32(0)
    return jax.lax.while_loop(lambda state: state[1].status == status.RUNNING, iterate, state)[1]


def _expand(
    constraints: Constraints,
    x: Float[Array, " n"],
    multipliers: Float[Array, " m"],
    along: Float[Array, "r n"],
) -> tuple[Float[Array, " m"], Float[Array, "r m"], Float[Array, "r n"]]:
    """c(x), and the derivatives of c and of the gradient of λᵀc along some directions."""

    def value_and_pullback(x: Array) -> tuple[Array, Array]:
        c, pullback = jax.vjp(constraints, x)
        return c, pullback(multipliers)[0]

    (c, _), (derivatives, curvature) = jax.vmap(
        lambda v: jax.jvp(value_and_pullback, (x,), (v,)), out_axes=(None, 0)
    )(along)
    return c, derivatives, curvature


class ConstrainedOptimum(implicit.Optimum):
    """The conditions on (x, λ), in which the active inequalities count as equalities.

    Attributes:
        gradient: The objective's gradient, whose parameters may move away from ½‖x[:k]‖².
    """

    gradient: Callable[[Array], Array]
    constraints: Constraints
    result: Result
    sizes: Sizes = eqx.field(static=True)

    def conditions(self, point: tuple[Array, Array]) -> tuple[Array, Array]:
        x, multipliers = point
        c, pullback = jax.vjp(self.constraints, x)
        force = pullback(jnp.where(self.result.active, multipliers, 0))[0]
        return self.gradient(x) - force, jnp.where(self.result.active, c, 0)

    def solve(self, point: tuple[Array, Array], right: tuple[Array, Array]) -> tuple[Array, Array]:
        x, multipliers = point
        active, rows, columns = self.result[2:5]
        multipliers = jnp.where(active, multipliers, 0)
        along = directions(x, self.sizes)
        _, derivatives, curvature = _expand(self.constraints, x, multipliers, along)
        J = linearise(derivatives, x, self.sizes).J
        H = columns[:, None] * (jax.jacfwd(self.gradient)(x) - curvature[: len(x)]) * columns
        C = jnp.where(active[:, None], J * columns / rows[:, None], 0)
        system = kkt.factor(H, C, (~active).astype(x.dtype), self.sizes.equalities)
        dx, d_multipliers = kkt.solve(system, columns * right[0], right[1] / rows, passes=5)
        return columns * dx, d_multipliers / rows
