"""Steps for a problem that has only equalities, by projection."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxkern.constrained.dense import Dense, scaled
from jaxkern.constrained.problem import (
    MEND,
    Constraints,
    Goal,
    Local,
    Plan,
    Problem,
    Sums,
    norm_goal,
    penalised_part,
    probes,
)
from jaxkern.constrained.qp import length
from jaxkern.core.arrays import namespace
from jaxkern.linalg.cholesky import add_diagonal, column_products, lower_factor, solve_factored
from jaxkern.linalg.krylov import Conjugate, Iterate
from jaxkern.runtime.loops import repeat_for
from jaxkern.runtime.programs import for_loop, program

# Projected conjugate gradients, with the residual update of Gould, Hribar and Nocedal (2001).
#
# They solve a `qp.System` with d = δ. A slack s for each row makes its soft rows hard:
#
#     minimise ½ xᵀHx + ½‖s‖² − topᵀ(x, s)  subject to  Cx + √δ·s = bottom


Projection = Callable[[Array, Array], tuple[Array, Array]]
"""From `v` = (x, s) and `bottom`: the nearest point that meets the rows, and its multipliers."""

_TOL, _STEPS = 1e-2, 50  # for one Newton step, which need not be exact


@program
def bent(values: Constraints, x: Array, weights: Array, v: Array) -> Float[Array, " n"]:
    """The Hessian of the values' weighted sum, times v."""
    return jax.jvp(lambda x: jax.vjp(values, x)[1](weights)[0], (x,), (v,))[1]


def hessian_of(
    bend: Callable[[Array], Array], goal: Goal, columns: Array, k: int, damping: Any
) -> Callable[[Array], Array]:
    """The product with the Lagrangian's Hessian in scaled unknowns, given that of λᵀc − loss."""

    def multiply(v: Array) -> Array:
        curved = columns * bend(columns * v) / goal.unit
        curved = namespace(curved).where(namespace(curved).isfinite(curved), curved, 0)
        return goal.ridge * penalised_part(v, k) + damping * v - curved

    return multiply


def solve(
    project: Projection, hessian: Callable, top: Array, bottom: Array, tol: Any, limit: int
) -> tuple[Float[Array, " n"], Float[Array, " m"]]:
    """x and λ. The search ends early on a direction along which H is not positive."""
    xp, n = namespace(top, bottom), len(top) - len(bottom)
    still, eps = xp.zeros_like(bottom), np.finfo(top.dtype).eps

    def multiply(direction: tuple[Array, Array]) -> tuple[Array, Array]:
        v, _ = direction
        image = xp.append(hessian(v[:n]), v[n:])
        return image, xp.where(v @ image > eps**0.9 * (v @ v), v @ image, 0)

    def precondition(solution: tuple[Array, Array], residual: Array) -> tuple[Iterate, Any]:
        (v, multipliers), (residual, change) = solution, project(residual, still)
        return Iterate((v, multipliers + change), residual, residual @ residual), (residual, still)

    def enough(now: Iterate, first_energy: Array) -> Array:
        return now.energy <= xp.maximum(tol**2 * first_energy, eps**1.5 * (start @ start))

    # The solution for H = I comes first. It is a step downhill, whatever follows.
    start, multipliers = project(top, bottom)
    search = Conjugate.from_guess((start, multipliers), start)
    v, multipliers = search.run(multiply, precondition, enough, limit).now.solution
    return v[:n], multipliers


def projected_plan(
    project: Projection, hessian: Any, local: Local, known: Array, rows: Array, softness: Array
) -> Plan:
    """The Newton step. It solves for the change in the `known` λ, so that its errors fall too."""
    xp, goal, n = namespace(known, rows), local.goal, len(local.goal.g)
    c, known = local.c / rows, known * rows / goal.unit
    pull = local.scales.columns * local.sums.pull / goal.unit
    top = xp.append(pull - goal.g, softness**0.5 * known)
    d, change = solve(project, hessian, top, -c, _TOL, _STEPS)

    def correction(change: Array) -> Array:
        return project(xp.zeros_like(top), change)[0][:n]

    multipliers, active = known + change, xp.ones(len(c), bool)
    slopes = -c - softness * multipliers
    return Plan(d, slopes, multipliers, length(multipliers), active, 0 * softness, correction)


# Steps from the Jacobian's m rows and a factor of their products: O(m²n), and not O(n³).


@program(mend=MEND)
def _rows(values: Constraints, x: Array, *, k: int) -> tuple[Array, Array, Array]:
    """The values, their Jacobian, and the rounding error in each row of that."""
    c, pullback = jax.vjp(values, x)
    (J,), V = jax.vmap(pullback)(jnp.eye(len(c), dtype=c.dtype)), probes(len(x), k, x.dtype)
    along = jax.vmap(lambda v: jax.jvp(values, (x,), (v,))[1])(V)
    return c, J, abs(along - V @ J.T).max(axis=0)


def _projection(C: Float[Array, "m n"], softness: Array) -> Projection:
    xp, n, root = namespace(C), C.shape[1], softness**0.5
    L = lower_factor(add_diagonal(column_products(C.T), softness + n * np.finfo(C.dtype).eps))

    def project(v: Array, bottom: Array) -> tuple[Array, Array]:
        def refine(last: tuple[Array, Array]) -> tuple[Array, Array]:
            v, multipliers = last
            change = solve_factored(L, bottom - C @ v[:n] - root * v[n:])
            return v + xp.append(change @ C, root * change), multipliers + change

        return repeat_for(2, refine, (v, xp.zeros_like(bottom)))

    return project


def from_rows(
    problem: Problem, x: Array, multipliers: Array, rows: tuple[Array, ...], bend: Callable
) -> Local:
    """The problem near x, given its `_rows` there and the product with the Hessian of λᵀc."""
    k, (c, J, rounding) = problem.sizes.penalised, rows
    J, scales, _ = scaled(problem, x, c, J, rounding, 0 * x[None], None)
    goal = norm_goal(x, k)

    def plan(rows: Array, softness: Array, damping: Array, _: Array) -> Plan:
        project = _projection(J * scales.columns / rows[:, None], softness)
        hessian = hessian_of(bend, goal, scales.columns, k, damping)
        return projected_plan(project, hessian, local, multipliers, rows, softness)

    local = Local(c, scales, Sums.of(J, x, multipliers, k), goal)
    return local._replace(plan=plan)


@dataclasses.dataclass(frozen=True)
class Factored(Dense):
    """The `Method` for the least norm under many equalities. Its steps tend to those of `Dense`."""

    def expander(self, problem: Problem) -> Callable[[Array, Array], Local]:
        """A function of x and λ, for many calls."""
        rows_at = for_loop(_rows, problem.values, k=problem.sizes.penalised)
        bend = for_loop(bent, problem.values)
        return lambda x, weights: from_rows(
            problem, x, weights, rows_at(x), functools.partial(bend, x, weights)
        )
