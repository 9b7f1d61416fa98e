"""The functions of smallest norm that meet equalities and inequalities."""

import math
from collections.abc import Callable
from typing import Any

from jaxtyping import Array

from jaxkern.numerics import status
from jaxkern.numerics.execution.memory import require_memory
from jaxkern.numerics.execution.programs import driver
from jaxkern.numerics.optimise.affine import is_affine
from jaxkern.numerics.optimise.constrained import sqp
from jaxkern.numerics.optimise.constrained.linearisation import Sizes
from jaxkern.numerics.optimise.implicit import constant, differentiable
from jaxkern.numerics.status import Report
from jaxkern.rkhs.coordinates import (
    Coordinates,
    Part,
    Parts,
    Stacked,
    check_unknowns,
    count,
    precision_of,
    traced_on,
)
from jaxkern.rkhs.solution import RAN_AWAY, Solution, checked_solution, reported
from jaxkern.rkhs.statement import check_args, check_limits, count_numbers, tolerance
from jaxkern.usercode.traces import Traced

_MESSAGES = {
    status.INFEASIBLE: (
        "min_norm found the constraints infeasible: they contradict each other, or no function on "
        "these centres meets them at working precision. Drop or relax some, add centres, take a "
        "rougher kernel, or fit them with least_squares. Nonlinear ones may need another start."
    ),
    status.NON_FINITE: (
        "min_norm met non-finite values (NaN or inf) in the constraints or their derivatives. "
        "Check args, and that the kernels are positive semi-definite. Start the unknowns where "
        "the constraints are defined."
    ),
    status.OUT_OF_STEPS: (
        "min_norm ran out of steps. Raise max_steps, or start the unknowns nearer to a solution."
    ),
    status.RAN_AWAY: f"min_norm {RAN_AWAY}",
    status.STALLED: (
        "min_norm stalled short of tol. The constraints may have a corner at the solution, or be "
        "too ill-conditioned: raise tol, take a rougher kernel or a shorter lengthscale, or fit "
        "them with least_squares."
    ),
}


def min_norm(
    unknowns: Any,
    equalities: Callable[[Any, Any], Any] | None = None,
    inequalities: Callable[[Any, Any], Any] | None = None,
    *,
    args: Any = None,
    frozen: Callable[[Any], Any] | None = None,
    tol: float | None = None,
    max_steps: int = 200,
    throw: bool = True,
) -> Solution:
    """Minimise Σ αᵀKα subject to equalities = 0 and inequalities ≥ 0.

    Linear constraints make one quadratic program. Nonlinear ones make a sequence of them, which
    ends at a local solution. Constraints may be redundant and in any units, and Gram matrices may
    be singular. The solution is differentiable in `args` and in the kernels' hyperparameters.

    Args:
        unknowns: A pytree of `KernelFunction`s and numbers. Coefficients, mean parameters and the
            bare numbers are solved for, from the values given. Only coefficients are penalised.
        equalities: `g(unknowns, args)`, which returns any pytree of arrays that must be zero.
        inequalities: The same, for arrays that must not be negative. An entry of +inf always holds.
        args: Any pytree. New values of the same shapes need no new compilation.
        frozen: Selects leaves or subtrees of `unknowns` to hold, as `lambda u: u["f"].mean`.
        tol: The largest relative violation of the Karush-Kuhn-Tucker conditions to accept:
            1e-6 by default, and 1e-3 in float32.
        max_steps: The most quadratic programs to solve.
        throw: Whether to raise on failure. Otherwise `converged` is false, and derivatives NaN.

    Returns:
        A `Solution` whose `value` has the structure of `unknowns`.

    Raises:
        ConvergenceError: If the constraints are infeasible (then it is a `ValueError` too) or
            non-finite, or if the search stalls or runs out of steps. The message says which.

    Example:
        ```python
        grid = jnp.linspace(0.0, 1.0, 11)
        f = jk.KernelFunction(jk.Matern52(0.3), grid)
        through_ends = lambda f, args: (f(0.0), f(1.0) - 1.0)
        increasing = lambda f, args: jnp.diff(jk.evaluate(f, grid))
        f = jk.min_norm(f, through_ends, increasing).value
        ```
    """
    unknowns, parts = check_unknowns(unknowns, frozen)
    args, limits = check_args(args), check_limits(tol, max_steps)
    functions = tuple(
        None if g is None else traced_on(unknowns, args, g, name)
        for g, name in [(equalities, "equalities"), (inequalities, "inequalities")]
    )
    n = count(unknowns, parts, Part.PENALISED, Part.FREE)
    # The host's matrices are in no program.
    shape = n + sum(map(count_numbers, functions)), n + count_numbers(functions[0])
    require_memory(6 * precision_of(unknowns).itemsize * math.prod(shape), shape, sqp.MEND)
    found = _min_norm(unknowns, functions, args, *limits, rows=n, parts=parts)
    return checked_solution(found, _MESSAGES, throw)


@driver(mend=sqp.MEND, host_algebra=True)
def _min_norm(
    unknowns: Any,
    functions: tuple[Traced | None, Traced | None],
    args: Any,
    tol: Array | None,
    max_steps: Array,
    *,
    parts: Parts,
) -> tuple[Solution, Report]:
    coordinates = Coordinates.of(unknowns, parts)
    constraints, start = Stacked(coordinates, functions, args), coordinates.start()
    sizes = Sizes(coordinates.penalised, count_numbers(functions[0]))
    held, limit = constant(constraints), tolerance(tol, start.dtype)
    if is_affine(held, start):
        point, report = sqp.solve_affine(held, start, sizes, limit)
    else:
        point, report = sqp.solve_nonlinear(held, start, sizes, limit, max_steps)
    optimum = sqp.ConstrainedOptimum(coordinates, constraints, point, sizes)
    x, _ = differentiable(optimum, (point.x, point.multipliers), report.converged)
    return reported(coordinates.decode(x), report)
