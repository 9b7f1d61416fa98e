"""The functions of smallest norm or loss that meet equalities, inequalities and complementarity."""

from collections.abc import Callable
from typing import Any

from jaxkern.covariance.solve import Solver
from jaxkern.rkhs.optimiser import Functions, optimise
from jaxkern.rkhs.solution import Solution
from jaxkern.rkhs.statement import check_scalar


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
    complementarity: Callable[[Any, Any], Any] | None = None,
    solver: Solver | None = None,
    progress: bool | None = None,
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
        throw: Whether to raise on failure. Otherwise `converged` is false, the value is the best
            point found, and derivatives are NaN.
        complementarity: The same as `equalities`, for a pair `(a, b)` of like pytrees with a ≥ 0,
            b ≥ 0 and a·b = 0: a limit that binds at times, and its shadow price.
        solver: `Iterative()` never forms the Jacobian, for many thousands of unknowns. It takes
            only equalities, and does best if each is an array with an axis for the points.
        progress: Whether to show a bar. By default, long solves do in a terminal or a notebook.

    Returns:
        A `Solution` whose `value` has the structure of `unknowns`.

    Raises:
        ConvergenceError: If the constraints are infeasible (then it is a `ValueError` too) or
            non-finite, or if the search stalls or runs out of steps. The message says which,
            and names the worst constraint.

    Example:
        ```python
        grid = jnp.linspace(0.0, 1.0, 11)
        f = jk.KernelFunction(jk.Matern52(0.3), grid)
        through_ends = lambda f, args: (f(0.0), f(1.0) - 1.0)
        increasing = lambda f, args: jnp.diff(jk.evaluate(f, grid))
        f = jk.min_norm(f, through_ends, increasing).value
        ```
    """
    return optimise(
        "min_norm",
        unknowns,
        Functions(equalities, inequalities, complementarity),
        args=args,
        frozen=frozen,
        tol=tol,
        max_steps=max_steps,
        throw=throw,
        solver=solver,
        progress=progress,
    )


def min_loss(
    unknowns: Any,
    loss: Callable[[Any, Any], Any],
    penalty: Any,
    *,
    equalities: Callable[[Any, Any], Any] | None = None,
    inequalities: Callable[[Any, Any], Any] | None = None,
    complementarity: Callable[[Any, Any], Any] | None = None,
    args: Any = None,
    frozen: Callable[[Any], Any] | None = None,
    tol: float | None = None,
    max_steps: int = 200,
    throw: bool = True,
    solver: Solver | None = None,
    progress: bool | None = None,
) -> Solution:
    """Minimise loss + (penalty/2)·Σ αᵀKα under any of the constraints that `min_norm` takes.

    A convex quadratic loss under linear constraints takes one step. A problem that is not convex
    gets a local solution. It is differentiable in `args`, the penalty and the hyperparameters.

    Args:
        unknowns: A pytree of `KernelFunction`s and numbers, as for `min_norm`.
        loss: `loss(unknowns, args)`, a smooth scalar; arrays are summed. State a corner, such as
            |r|, by an unknown s in its place, with the inequalities s − r and s + r.
        penalty: Zero or positive.
        equalities: As for `min_norm`.
        inequalities: As for `min_norm`.
        complementarity: As for `min_norm`.
        args: Any pytree. New values of the same shapes need no new compilation.
        frozen: Selects leaves or subtrees of `unknowns` to hold, as `lambda u: u["f"].mean`.
        tol: The largest relative violation of the Karush-Kuhn-Tucker conditions to accept:
            1e-6 by default, and 1e-3 in float32.
        max_steps: The most quadratic programs to solve.
        throw: Whether to raise on failure. Otherwise `converged` is false, the value is the best
            point found, and derivatives are NaN.
        solver: `Iterative()` never forms the Jacobian, and takes only equalities.
        progress: Whether to show a bar. By default, long solves do in a terminal or a notebook.

    Returns:
        A `Solution` whose `value` has the structure of `unknowns`.

    Raises:
        ConvergenceError: As `min_norm` does.

    Example:
        ```python
        x, y = jnp.arange(6.0), jnp.array([0.0, 1.2, 0.9, 2.1, 1.8, 3.0])
        f = jk.KernelFunction(jk.Matern52(2.0), x, mean=jk.ConstantMean())
        squares = lambda f, y: jnp.sum((jk.evaluate(f, x) - y) ** 2)
        increasing = lambda f, y: jnp.diff(jk.evaluate(f, x))
        f = jk.min_loss(f, squares, 0.01, inequalities=increasing, args=y).value
        ```
    """
    penalty = check_scalar(penalty, "penalty")
    return optimise(
        "min_loss",
        unknowns,
        Functions(equalities, inequalities, complementarity),
        (loss, penalty),
        args=args,
        frozen=frozen,
        tol=tol,
        max_steps=max_steps,
        throw=throw,
        solver=solver,
        progress=progress,
    )
