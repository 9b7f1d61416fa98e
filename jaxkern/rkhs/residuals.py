"""Penalised least squares on any residuals of whole functions."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
from jaxtyping import Array

from jaxkern.callables import UserFunction
from jaxkern.numerics.optimise import gauss_newton, status
from jaxkern.numerics.optimise.constrained.linearisation import default_tolerance
from jaxkern.numerics.optimise.implicit import constant, differentiable
from jaxkern.numerics.programs import program
from jaxkern.rkhs.coordinates import Coordinates, Parts, check_unknowns
from jaxkern.rkhs.failure import raise_failure
from jaxkern.rkhs.solution import Solution
from jaxkern.rkhs.statement import check_args, check_limits, check_scalar

_MESSAGES = {
    status.NON_FINITE: (
        "least_squares met non-finite values (NaN or inf) in the residuals or their derivatives. "
        "Check args and the penalty, and start the unknowns where the residuals are defined."
    ),
    status.OUT_OF_STEPS: (
        "least_squares ran out of steps. Raise max_steps or the penalty, or start the unknowns "
        "nearer to a solution."
    ),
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
    function = UserFunction(residuals, "residuals", "r(unknowns, args)")
    penalty, limits = check_scalar(penalty, "penalty"), check_limits(tol, max_steps)
    solution, outcome = _solve(unknowns, function, penalty, check_args(args), *limits, parts=parts)
    return raise_failure(solution, outcome, _MESSAGES) if throw else solution


def _least_squares(
    unknowns: Any,
    function: UserFunction,
    penalty: Array,
    args: Any,
    tol: Array | None,
    max_steps: Array,
    parts: Parts,
) -> tuple[Solution, Array]:
    coordinates = Coordinates.of(unknowns, parts)
    start, k = coordinates.start(), coordinates.penalised
    residuals = eqx.filter_closure_convert(
        lambda x: function.flat(x.dtype, coordinates.decode(x), args), start
    )

    ridge = penalty.astype(start.dtype) / 2
    limit = default_tolerance(start.dtype) if tol is None else constant(tol)
    result = gauss_newton.minimise(constant(residuals), start, k, constant(ridge), limit, max_steps)
    converged = result.status == status.CONVERGED
    optimum = gauss_newton.LeastSquaresOptimum(coordinates, residuals, ridge, k)
    x = differentiable(optimum, result.x, converged)
    return Solution(coordinates.decode(x), converged, result.steps, result.residual), result.status


_solve = program(_least_squares)
