"""The functions of smallest norm or loss that meet equalities, inequalities and complementarity."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array

from jaxkern.constrained import complementarity, sqp
from jaxkern.constrained.dense import Dense
from jaxkern.constrained.equalities import Factored
from jaxkern.constrained.matrix_free import MatrixFree
from jaxkern.constrained.problem import MEND, Method, Point, Problem, Sizes
from jaxkern.core.arrays import is_traced, namespace, on_host, to_host
from jaxkern.core.errors import raise_if
from jaxkern.core.parameters import replace
from jaxkern.covariance.solve import Solver
from jaxkern.optimise.implicit import constant, differentiable
from jaxkern.rkhs.collocation import Collocation, collocated
from jaxkern.rkhs.quantities import NO_VARIANCE, predicted
from jaxkern.rkhs.statement import (
    DETAIL,
    RAN_AWAY,
    Solution,
    check_args,
    check_limits,
    check_scalar,
    check_solver,
    checked_solution,
    count_numbers,
    place_of,
    reported,
    require_pair,
    shaped_like,
    tolerance,
)
from jaxkern.rkhs.unknowns import (
    Stacked,
    Unknowns,
    check_unknowns,
    precision_of,
    traced_on,
)
from jaxkern.runtime import status
from jaxkern.runtime.float64 import deferred, follows_data
from jaxkern.runtime.hoisting import hoisted
from jaxkern.runtime.loops import watching_newton
from jaxkern.runtime.memory import require_memory
from jaxkern.runtime.programs import driver
from jaxkern.runtime.status import Report
from jaxkern.runtime.threads import threads_for_lapack
from jaxkern.runtime.tiles import on_cpu
from jaxkern.runtime.traces import Traced

_FACTORED_FROM = 1000  # unknowns

_MESSAGES = {
    status.INFEASIBLE: (
        "found the constraints infeasible: they contradict each other, or no function on these "
        "centres meets them at working precision. Drop or relax some, add centres, take a rougher "
        "kernel, or fit them with least_squares. Nonlinear ones may need another start."
    ),
    status.NON_FINITE: (
        "met non-finite values (NaN or inf) in your functions or their derivatives. Check args, "
        "and that the kernels are positive semi-definite. Start the unknowns where the functions "
        "are defined."
    ),
    status.OUT_OF_STEPS: (
        "ran out of steps. Raise max_steps, or start the unknowns nearer to a solution."
    ),
    status.RAN_AWAY: RAN_AWAY,
    status.STALLED: (
        "stalled short of tol. The constraints may have a corner at the solution, or be too "
        "ill-conditioned: take a rougher kernel, a shorter lengthscale or another start, raise "
        "tol, or fit them with least_squares."
    ),
}
_OF_LOSS = (
    " The loss must be bounded below, and smooth: state a corner, as of abs or maximum, by an "
    "unknown that inequalities hold above each piece."
)
_OF_SOLVER = " Or raise the solver's max_steps or rank."


class Functions(NamedTuple):
    """A user's constraints, in the order of their rows."""

    equalities: Any
    inequalities: Any
    complementarity: Any


def optimise(
    name: str,
    unknowns: Any,
    given: Functions,
    objective: tuple[Any, Array] | None = None,
    *,
    args: Any,
    tol: Any,
    throw: bool,
    frozen: Any = None,
    max_steps: Any = 200,
    solver: Solver | None = None,
    progress: bool | None = None,
    method: Method | None = None,
    quantities: Any = None,
) -> Solution:
    """The call `name`. Its `objective` is a loss and a penalty, or None for the squared norm."""
    loss, penalty = objective or (None, None)
    check_solver(solver, inequalities=given.inequalities, complementarity=given.complementarity)
    unknowns, arrangement = check_unknowns(unknowns, frozen)
    args, limits = check_args(args), check_limits(tol, max_steps)
    named = given._asdict().items()
    functions = Functions(
        *(g if g is None else traced_on(unknowns, args, g, key) for key, g in named)
    )
    require_pair(functions.complementarity)
    loss = None if penalty is None else traced_on(unknowns, args, loss, "loss")
    if quantities is not None:
        quantities = traced_on(unknowns, args, quantities, "quantities")

    n = arrangement.size
    if solver is None and method is None:  # the host's matrices are in no program
        shape = n + sum(map(count_numbers, functions)), n + count_numbers(functions.equalities)
        require_memory(6 * precision_of(unknowns).itemsize * math.prod(shape), shape, MEND)
    settings = _Settings(name, method or _method(solver, functions, loss, n), progress)
    static: dict[str, Any] = {"rows": 0 if solver else n, "settings": settings}
    with threads_for_lapack():
        problem = _problem(
            Stacked(Unknowns.of(unknowns, arrangement), functions, args, loss), penalty
        )
        search = functools.partial(_searched, given.equalities, **static)
        found = deferred(search, *constant((problem, *limits)))
        solution, lacks_variance = _solution(problem, found, quantities, **static)
    report = found.report

    more = _OF_LOSS * (loss is not None) + _OF_SOLVER * (solver is not None)
    messages = {
        code: f"{name} {text}{more * (code in (status.STALLED, status.OUT_OF_STEPS))}"
        for code, text in _MESSAGES.items()
    }
    failed = not is_traced(solution, report) and not report.converged
    detail = _surplus(functions, n) + _worst(functions, to_host(found.misses)) if failed else ""  # type: ignore[arg-type]
    throw = throw and (solver is None or solver.throw)
    solution = checked_solution((solution, report), messages, throw, detail + DETAIL)
    return raise_if(solution, lacks_variance, NO_VARIANCE) if throw and quantities else solution


def matrix_free(solver: Solver, function: Traced | None) -> MatrixFree:
    """The method that a user's solver asks for, when the equalities are this function's results."""
    check_solver(solver, mesh=solver.mesh)
    shapes = tuple(leaf.shape for leaf in jax.tree.leaves(function and function.shapes))
    shapes = shapes if count_numbers(function) else ((1,),)
    return MatrixFree(shapes, solver._rank, solver.seed, solver.tol, solver.max_steps)


def _method(solver: Solver | None, functions: Functions, loss: Any, n: int) -> Method:
    if solver is not None:
        return matrix_free(solver, functions.equalities)
    e, *others = map(count_numbers, functions)
    is_plain = loss is None and not any(others) and e <= n
    return Factored() if is_plain and n >= _FACTORED_FROM else Dense()


def _surplus(functions: Functions, n: int) -> str:
    """A sentence on the number of equations, if that may be the cause."""
    count = count_numbers(functions.equalities) + count_numbers(functions.complementarity) // 2
    if count <= n:
        return ""
    return f"There are {count} equations and only {n} unknowns, so add centres or drop points. "


def _worst(functions: Functions, misses: np.ndarray) -> str:
    """A sentence on the constraint that fails by most, as part of a format string."""
    if not misses.any():
        return ""
    row = int(np.argmax(misses))  # or the first NaN
    pairs = functions.complementarity and functions.complementarity.shapes[0]
    shapes = (*(g and g.shapes for g in (functions.equalities, functions.inequalities)), pairs)
    place = place_of(dict(zip(Functions._fields, shapes, strict=True)), row)
    place = place.replace("{", "{{").replace("}", "}}")
    return f"The worst constraint is {place}, which is off by {misses[row]:.3g}. "


class _Settings(NamedTuple):
    name: str
    method: Method
    progress: bool | None


class _Found(NamedTuple):
    point: Point
    report: Report
    misses: Array  # of each constraint, in its own units
    weights: Array | None  # of the pairs' sides


def _problem(values: Stacked, penalty: Array | None) -> Problem:
    (e, *others), dtype = map(count_numbers, values.functions), precision_of(values.unknowns.tree)
    sizes = Sizes(values.unknowns.penalised, e if e or any(others) else 1)
    penalty = None if penalty is None else to_host(penalty).astype(dtype)
    affine = values.is_affine(with_loss=False)
    return Problem(values, penalty, sizes, affine, affine and values.is_affine(with_loss=True))


def _searched(
    equalities: Any, problem: Any, *limits: Any, rows: int, settings: _Settings
) -> _Found:
    """`_search`, by collocation where the user's own function allows that."""
    is_large = type(settings.method) is Factored and not problem.affine
    if is_large and on_host(problem, limits) and on_cpu():
        method = collocated(to_host(problem.values), equalities)
        settings = settings._replace(method=method or settings.method)
    return _search(problem, *limits, rows=rows, settings=settings)


@driver(mend=MEND, host_algebra=True)
def _search(problem: Any, tol: Array | None, max_steps: Array, *, settings: _Settings) -> _Found:
    problem, max_steps = to_host((problem, max_steps))
    start, p = problem.values.unknowns.start(), count_numbers(problem.values.functions[2]) // 2
    if not isinstance(settings.method, Collocation):
        problem = replace(problem, values=hoisted(problem.values, start))
    searched, limits, weights = problem, (tolerance(tol, start.dtype), max_steps), None
    if p:
        _, weights = to_host(complementarity.measured(problem, start, p=p))
        searched = complementarity.paired(problem, weights)
    with watching_newton(settings.name, settings.progress, start) as watch:
        point, report = sqp.solve(searched, start, *limits, method=settings.method, watch=watch)
    c = to_host(complementarity.measured(problem, point.x, p=p))[0] if p else point.c
    return _Found(point, report, complementarity.misses(c, problem.sizes.equalities, p), weights)


@driver(mend=MEND)
def _solution(
    problem: Any, found: _Found, quantities: Traced | None, *, settings: _Settings
) -> tuple[Solution, Array | None]:
    """The solution with its derivative, and whether its quantities lack a variance."""
    values, (point, report, misses, weights) = problem.values, to_host(found)
    unknowns, (e, i, sides) = values.unknowns, map(count_numbers, values.functions)
    problem = problem if weights is None else complementarity.paired(problem, weights)
    optimum = sqp.ConstrainedOptimum(unknowns, problem, point, settings.method)
    solved = differentiable(optimum, (point.x, point.multipliers), report.converged)

    x, multipliers = solved
    multipliers = namespace(x).where(point.active, multipliers, 0)[sides // 2 :] * problem.factor
    named = (
        shaped_like(values.functions[0], multipliers[:e]),
        shaped_like(values.functions[1], multipliers[e : e + i]),
    )
    solution, _ = reported(unknowns.decode(x), report, misses.max(), named)
    if not quantities:
        return solution, None
    predictions, failed = predicted(optimum, solved, report.converged, quantities, values)
    return replace(solution, quantities=predictions), failed


@follows_data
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
            1e-6 by default, and 1e-3 in float32. Nonlinear constraints that the kernel cannot
            resolve so finely are met [up to a nugget](constraints.md#smooth-kernels).
        max_steps: The most quadratic programs to solve.
        throw: Whether to raise on failure. Otherwise `converged` is false, the value is the best
            point found, and derivatives are NaN.
        complementarity: The same as `equalities`, for a pair `(a, b)` of like pytrees with a ≥ 0,
            b ≥ 0 and a·b = 0: a limit that binds at times, and its shadow price.
        solver: `Iterative()` never forms the Jacobian, for many thousands of unknowns. It takes
            only equalities, and does best if each is an array with an axis for the points.
        progress: True writes a line for each step to standard error, with the violation and the
            objective. By default, long solves show a bar in a terminal or a notebook.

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


@follows_data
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
    quantities: Callable[[Any, Any], Any] | None = None,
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
        args: As for `min_norm`.
        frozen: As for `min_norm`.
        tol: As for `min_norm`.
        max_steps: As for `min_norm`.
        throw: As for `min_norm`.
        solver: As for `min_norm`.
        progress: As for `min_norm`.
        quantities: `g(unknowns, args)`, which returns any pytree of arrays. The solution's
            `quantities` then has a `Prediction` for each, by Laplace's method within the
            equalities. That reads the loss as a negative log likelihood, and the penalty as a
            prior with the kernel's variance over `penalty`. Inequalities do not narrow it.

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
        quantities=quantities,
        args=args,
        frozen=frozen,
        tol=tol,
        max_steps=max_steps,
        throw=throw,
        solver=solver,
        progress=progress,
    )
