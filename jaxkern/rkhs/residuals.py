"""Penalised least squares on any residuals of whole functions."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array

from jaxkern.constrained import sqp
from jaxkern.constrained.problem import Method, Problem, Sizes
from jaxkern.core.arrays import namespace, to_host
from jaxkern.covariance.solve import Solver
from jaxkern.optimise import gauss_newton
from jaxkern.optimise.implicit import constant, differentiable
from jaxkern.rkhs.constrained import matrix_free
from jaxkern.rkhs.statement import (
    RAN_AWAY,
    Solution,
    check_args,
    check_limits,
    check_scalar,
    check_solver,
    checked_solution,
    count_numbers,
    reported,
    tolerance,
)
from jaxkern.rkhs.unknowns import Arrangement, Stacked, Unknowns, check_unknowns, traced_on
from jaxkern.runtime import status
from jaxkern.runtime.float64 import follows_data
from jaxkern.runtime.hoisting import hoisted
from jaxkern.runtime.loops import watching_newton
from jaxkern.runtime.programs import driver
from jaxkern.runtime.status import Report
from jaxkern.runtime.traces import Traced

_MESSAGES = {
    status.INFEASIBLE: (
        "least_squares with solver=Iterative() could not balance the residuals against the "
        "penalty. Raise the penalty or the solver's max_steps, or leave out solver."
    ),
    status.NON_FINITE: (
        "least_squares met non-finite values (NaN or inf) in the residuals or their derivatives. "
        "Check args and the penalty, and start the unknowns where the residuals are defined."
    ),
    status.OUT_OF_STEPS: (
        "least_squares ran out of steps. Raise max_steps or the penalty, or start the unknowns "
        "nearer to a solution."
    ),
    status.RAN_AWAY: f"least_squares {RAN_AWAY}",
    status.STALLED: (
        "least_squares stalled short of tol. The residuals may have a corner at the solution, or "
        "the penalty may be too small for working precision: raise it, or raise tol."
    ),
}


@follows_data
def least_squares(
    unknowns: Any,
    residuals: Callable[[Any, Any], Any],
    penalty: Any,
    *,
    args: Any = None,
    frozen: Callable[[Any], Any] | None = None,
    tol: float | None = None,
    max_steps: int = 200,
    throw: bool = True,
    solver: Solver | None = None,
    progress: bool | None = None,
) -> Solution:
    """Minimise ‖r‖² + (penalty/2)·Σ αᵀKα, where r may use values, derivatives and integrals.

    Nonlinear residuals end at a local minimum. The solution is differentiable in `args`, in
    the penalty and in the kernels' hyperparameters.

    Args:
        unknowns: A pytree of `KernelFunction`s and numbers. Coefficients, mean parameters and the
            bare numbers are solved for, from the values given. Only coefficients are penalised.
        residuals: `r(unknowns, args)`, which returns any pytree of arrays.
        penalty: Zero or positive. On residuals f(X) − y, it is twice the ridge of `kernel_ridge`.
        args: Any pytree. New values of the same shapes need no new compilation.
        frozen: Selects leaves or subtrees of `unknowns` to hold, as `lambda u: u["f"].mean`.
        tol: The square root of the share of the objective that a Newton step may still promise:
            1e-6 by default, and 1e-3 in float32.
        max_steps: The most Newton steps to take.
        throw: Whether to raise on failure. Otherwise `converged` is false, and derivatives NaN.
        solver: `Iterative()` never forms the Jacobian. It suits many equations that can nearly
            all be met, and `tol` is then that of `min_norm`.
        progress: As for `min_norm`.

    Returns:
        A `Solution` whose `value` has the structure of `unknowns`.

    Example:
        ```python
        times = jnp.linspace(0.0, 1.0, 20)

        def decay(f, rate):  # f′ = −rate·f, from f(0) = 1
            return f(0.0) - 1, jax.vmap(lambda t: jax.grad(f)(t) + rate * f(t))(times)

        f = jk.least_squares(jk.KernelFunction(jk.RBF(0.5), times), decay, 1e-9, args=2.0).value
        ```
    """
    unknowns, arrangement = check_unknowns(unknowns, frozen)
    penalty, limits = check_scalar(penalty, "penalty"), check_limits(tol, max_steps)
    args = check_args(args)
    function = traced_on(unknowns, args, residuals, "residuals")
    check_solver(solver)
    method, rows = (matrix_free(solver, function), 0) if solver else (None, arrangement.size)
    static = {"arrangement": arrangement, "method": method, "progress": progress}
    found = _least_squares(unknowns, function, penalty, args, *limits, rows=rows, **static)
    return checked_solution(found, _MESSAGES, throw and (solver is None or solver.throw))


@driver(mend="Use fewer centres or residuals, or solver=Iterative().", dense=True)
def _least_squares(
    tree: Any,
    function: Traced,
    penalty: Array,
    args: Any,
    tol: Array | None,
    max_steps: Array,
    *,
    arrangement: Arrangement,
    method: Method | None,
    progress: bool | None,
) -> tuple[Solution, Report]:
    unknowns = Unknowns.of(tree, arrangement)
    residuals, start = Stacked(unknowns, (function,), args), unknowns.start()
    k, ridge = unknowns.penalised, to_host(penalty).astype(start.dtype) / 2
    limits = tolerance(tol, start.dtype), max_steps
    with watching_newton("least_squares", progress, start) as watch:
        if method is None:
            held = constant(residuals), start, k, constant(ridge)
            x, report = gauss_newton.minimise(*held, *limits, watch)
            optimum = gauss_newton.LeastSquaresOptimum(unknowns, residuals, ridge, k)
            x = differentiable(optimum, x, report.converged)
        else:
            x, report = _as_least_norm(residuals, ridge, start, limits, method, watch)
    return reported(unknowns.decode(x), report)


def _balanced(residuals: Stacked, root: Array, x: Array) -> Array:
    m = max(count_numbers(residuals.functions[0]), 1)
    return residuals(x[m:]) - root * x[:m]


def _gradient(unknowns: Unknowns, slacks: Array, x: Array) -> Array:
    return jnp.append(x[: len(slacks)], unknowns(x[len(slacks) :]))


def _as_least_norm(
    residuals: Stacked, ridge: Array, start: Array, limits: tuple, method: Method, watch: Any
) -> tuple[Array, Report]:
    """With r = √ridge·s, the objective is the ridge times the squared norm of (s, z)."""
    m, unknowns = max(count_numbers(residuals.functions[0]), 1), residuals.unknowns
    slacks, sizes = np.zeros(m, start.dtype), Sizes(m + unknowns.penalised, m)
    values = Partial(_balanced, residuals, ridge**0.5)
    start = namespace(start).append(slacks, start)
    held = Problem(hoisted(constant(values), start), None, sizes)
    point, report = sqp.solve(held, start, *limits, method=method, watch=watch)
    gradient = Partial(_gradient, unknowns, slacks)
    optimum = sqp.ConstrainedOptimum(gradient, Problem(values, None, sizes), point, method)
    x, _ = differentiable(optimum, (point.x, point.multipliers), report.converged)
    return x[m:], report
