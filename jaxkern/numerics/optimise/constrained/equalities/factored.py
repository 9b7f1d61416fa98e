"""Steps from the Jacobian's m rows and a factor of their products: O(m²n), and not O(n³)."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxkern.host import namespace, repeat_for
from jaxkern.numerics.execution.programs import for_loop, program
from jaxkern.numerics.linalg.either import (
    column_products,
    lower_factor,
    plus_diagonal,
    solve_factored,
)
from jaxkern.numerics.optimise.constrained.dense import Dense, scaled
from jaxkern.numerics.optimise.constrained.equalities import projection
from jaxkern.numerics.optimise.constrained.linearisation import Constraints, Sums, probes
from jaxkern.numerics.optimise.constrained.problem import MEND, Local, Plan, Problem, norm_goal


@program(mend=MEND)
def _rows(values: Constraints, x: Array, *, k: int) -> tuple[Array, Array, Array]:
    """The values, their Jacobian, and the rounding error in each row of that."""
    c, pullback = jax.vjp(values, x)
    (J,), V = jax.vmap(pullback)(jnp.eye(len(c), dtype=c.dtype)), probes(len(x), k, x.dtype)
    along = jax.vmap(lambda v: jax.jvp(values, (x,), (v,))[1])(V)
    return c, J, abs(along - V @ J.T).max(axis=0)


def _projection(C: Float[Array, "m n"], softness: Array) -> projection.Projection:
    xp, n, root = namespace(C), C.shape[1], softness**0.5
    L = lower_factor(plus_diagonal(column_products(C.T), softness + n * np.finfo(C.dtype).eps))

    def project(v: Array, bottom: Array) -> tuple[Array, Array]:
        def refine(last: tuple[Array, Array]) -> tuple[Array, Array]:
            change = solve_factored(L, bottom - C @ last[0][:n] - root * last[0][n:])
            return last[0] + xp.append(change @ C, root * change), last[1] + change

        return repeat_for(2, refine, (v, xp.zeros_like(bottom)))

    return project


def _local(
    problem: Problem, rows_at: Callable, bent: Callable, x: Array, multipliers: Array
) -> Local:
    k, (c, J, rounding) = problem.sizes.penalised, rows_at(x)
    J, scales, _ = scaled(problem, x, c, J, rounding, 0 * x, None)
    goal, bend = norm_goal(x, k), functools.partial(bent, x, multipliers)

    def plan(rows: Array, softness: Array, damping: Array, _: Array) -> Plan:
        project = _projection(J * scales.columns / rows[:, None], softness)
        hessian = projection.hessian_of(bend, goal, scales.columns, k, damping)
        return projection.plan(project, hessian, local, multipliers, rows, softness)

    local = Local(c, scales, Sums.of(J, x, multipliers, k), goal)
    return local._replace(plan=plan)


@dataclasses.dataclass(frozen=True)
class Factored(Dense):
    """The `Method` for the least norm under many equalities. Its steps tend to those of `Dense`."""

    def expander(self, problem: Problem) -> Callable[[Array, Array], Local]:
        """A function of x and λ, for many calls."""
        rows_at = for_loop(_rows, problem.values, k=problem.sizes.penalised)
        return functools.partial(
            _local, problem, rows_at, for_loop(projection.bent, problem.values)
        )
