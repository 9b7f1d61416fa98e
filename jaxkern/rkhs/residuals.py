"""Penalised least squares on any residuals of whole functions."""

from collections.abc import Callable
from typing import Any

from jaxtyping import Array

from jaxkern.host import to_host
from jaxkern.numerics import status
from jaxkern.numerics.execution.programs import driver
from jaxkern.numerics.optimise import gauss_newton
from jaxkern.numerics.optimise.implicit import constant, differentiable
from jaxkern.numerics.status import Report
from jaxkern.rkhs.coordinates import (
    Coordinates,
    Part,
    Parts,
    Stacked,
    check_unknowns,
    count,
    traced_on,
)
from jaxkern.rkhs.solution import RAN_AWAY, Solution, checked_solution, reported
from jaxkern.rkhs.statement import check_args, check_limits, check_scalar, tolerance
from jaxkern.usercode.traces import Traced

_MESSAGES = {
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
    unknowns, parts = check_unknowns(unknowns, frozen)
    penalty, limits = check_scalar(penalty, "penalty"), check_limits(tol, max_steps)
    args = check_args(args)
    function = traced_on(unknowns, args, residuals, "residuals")
    n = count(unknowns, parts, Part.PENALISED, Part.FREE)
    found = _least_squares(unknowns, function, penalty, args, *limits, rows=n, parts=parts)
    return checked_solution(found, _MESSAGES, throw)


@driver(mend="Use fewer centres or residuals.", dense=True)
def _least_squares(
    unknowns: Any,
    function: Traced,
    penalty: Array,
    args: Any,
    tol: Array | None,
    max_steps: Array,
    *,
    parts: Parts,
) -> tuple[Solution, Report]:
    coordinates = Coordinates.of(unknowns, parts)
    residuals, start = Stacked(coordinates, (function,), args), coordinates.start()
    k, ridge = coordinates.penalised, to_host(penalty).astype(start.dtype) / 2
    limits = tolerance(tol, start.dtype), max_steps
    x, report = gauss_newton.minimise(constant(residuals), start, k, constant(ridge), *limits)
    optimum = gauss_newton.LeastSquaresOptimum(coordinates, residuals, ridge, k)
    return reported(coordinates.decode(differentiable(optimum, x, report.converged)), report)
