"""The functions of smallest norm that meet equalities and inequalities."""

import math
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array

from jaxkern.callables import UserFunction
from jaxkern.numerics.memory import require_memory
from jaxkern.numerics.optimise import status
from jaxkern.numerics.optimise.constrained import sqp
from jaxkern.numerics.optimise.constrained.linearisation import Sizes, default_tolerance, is_affine
from jaxkern.numerics.optimise.implicit import constant, differentiable
from jaxkern.numerics.programs import program
from jaxkern.rkhs.coordinates import Coordinates, Parts, check_unknowns
from jaxkern.rkhs.failure import raise_failure
from jaxkern.rkhs.solution import Solution
from jaxkern.rkhs.statement import check_args, check_limits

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
        inequalities: The same, for arrays that must not be negative.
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
    functions = tuple(
        None if g is None else UserFunction(g, name, "g(unknowns, args)")
        for g, name in [(equalities, "equalities"), (inequalities, "inequalities")]
    )
    limits = check_limits(tol, max_steps)
    solution, outcome = _solve(unknowns, functions, check_args(args), *limits, parts=parts)
    return raise_failure(solution, outcome, _MESSAGES) if throw else solution


def _min_norm(
    unknowns: Any,
    functions: tuple[UserFunction | None, UserFunction | None],
    args: Any,
    tol: Array | None,
    max_steps: Array,
    parts: Parts,
) -> tuple[Solution, Array]:
    coordinates = Coordinates.of(unknowns, parts)
    start = coordinates.start()
    lengths: list[int] = []

    def stacked(x: Array) -> Array:
        point = coordinates.decode(x)
        rows = [x[:0] if g is None else g.flat(x.dtype, point, args) for g in functions]
        lengths.extend(map(len, rows))
        # With no constraint at all, one that always holds keeps the shapes alive.
        return jnp.concatenate(rows if any(lengths) else [jnp.ones(1, x.dtype)])

    # Tracers that the user's functions close over become leaves, and get derivatives too.
    constraints = eqx.filter_closure_convert(stacked, start)
    sizes, n = Sizes(coordinates.penalised, lengths[0]), len(start)
    mend = "Use fewer centres or constraints."
    shape = n + sum(lengths), n + sizes.equalities
    require_memory(6 * start.dtype.itemsize * math.prod(shape), shape, mend)

    held = constant(constraints)
    limit = default_tolerance(start.dtype) if tol is None else constant(tol)
    if is_affine(held, start):
        result = sqp.solve_affine(held, start, sizes, limit)
    else:
        result = sqp.solve_nonlinear(held, start, sizes, limit, max_steps)
    converged = result.status == status.CONVERGED
    optimum = sqp.ConstrainedOptimum(coordinates, constraints, result, sizes)
    x, _ = differentiable(optimum, (result.x, result.multipliers), converged)
    return Solution(coordinates.decode(x), converged, result.steps, result.residual), result.status


_solve = program(_min_norm)
