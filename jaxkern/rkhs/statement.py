"""How a user states a problem, and the solution that comes back."""

import itertools
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxkern.core.arrays import is_traced, to_device, to_host
from jaxkern.core.errors import unless
from jaxkern.core.inputs import as_count, as_nonnegative, require, unmasked
from jaxkern.core.parameters import hold, replace
from jaxkern.core.paths import describe
from jaxkern.core.precision import default_tolerance
from jaxkern.core.statics import require_callable
from jaxkern.covariance.solve import Solver
from jaxkern.optimise.implicit import constant
from jaxkern.runtime.status import Report
from jaxkern.runtime.traces import Traced, trace


def check_args(args: Any) -> Any:
    """`args` with its numbers as arrays, and with whatever else it holds as structure."""

    def one(leaf: Any) -> Any:
        is_table = hasattr(leaf, "__array__") and not isinstance(leaf, jax.Array)
        return np.asarray(unmasked(leaf)) if is_table or type(leaf) is int else leaf

    return hold(jax.tree.map(one, args))


def check_scalar(value: Any, name: str, dtype: Any = float) -> Float[Array, ""]:
    """One number that is zero or positive."""
    array = as_nonnegative(value, name, jax.dtypes.canonicalize_dtype(dtype))
    if array.ndim != 0:
        raise ValueError(
            f"{name} has shape {array.shape}, but must be one number. For many, use jax.vmap."
        )
    return array


def check_limits(tol: Any, max_steps: Any, dtype: Any = float) -> tuple[Any, int]:
    """A solver's tolerance, which may be None for the default, and its limit on steps."""
    if tol is not None:
        tol = check_scalar(tol, "tol", dtype)
        require(tol, lambda value: value > 0, "tol", "positive")
    return tol, as_count(max_steps, "max_steps")


def traced_numbers(function: Any, name: str, form: str, *args: Any) -> Traced:
    """What a user's function computes now, for arguments like `args`. It must return numbers."""
    require_callable(function, name, form)
    traced = trace(function, *args, origin=function)
    kinds = [leaf.dtype for leaf in jax.tree.leaves(traced.shapes)]
    if traced.shapes is None or any(kind.kind in "bc" for kind in kinds):
        found = "None" if traced.shapes is None else [kind.name for kind in kinds]
        raise ValueError(
            f"{name} returned {found}, but must return real numbers. State a == b or a >= b as "
            "a - b."
        )
    return traced


def flattened(arrays: Any, dtype: Any) -> Float[Array, " m"]:
    """A pytree of arrays, as one vector."""
    pieces = (jnp.ravel(leaf).astype(dtype) for leaf in jax.tree.leaves(arrays))
    return jnp.concatenate([jnp.zeros(0, dtype), *pieces])


def count_numbers(traced: Traced | None) -> int:
    """How many numbers a function returns."""
    return 0 if traced is None else sum(leaf.size for leaf in jax.tree.leaves(traced.shapes))


def tolerance(tol: Array | None, dtype: Any) -> Any:
    """A checked tolerance, or the default for this precision, for a solver's loop."""
    return default_tolerance(dtype) if tol is None else to_host(constant(tol))


def check_solver(solver: Any, **refused: Any) -> None:
    """Refuse anything but `Iterative()` or None, and with the first, these arguments."""
    if not (solver is None or isinstance(solver, Solver)):
        raise ValueError(f"solver is {solver!r}, but must be Iterative(...) or None.")
    for name, value in refused.items():
        if solver is not None and value is not None:
            raise ValueError(
                f"solver=Iterative() takes only equalities and one device, but {name} is given. "
                "Leave out one of the two."
            )


def require_pair(traced: Traced | None) -> None:
    """Refuse a complementarity function that does not return two like pytrees."""
    if traced is None:
        return
    sides = traced.shapes
    if isinstance(sides, tuple | list) and len(sides) == 2:
        a, b = (
            (jax.tree.structure(side), list(map(np.shape, jax.tree.leaves(side)))) for side in sides
        )
        if a == b:
            return
    raise ValueError(
        f"complementarity returned shapes {jax.tree.map(np.shape, sides)}, but must return a pair "
        "(a, b) of arrays or pytrees with the same shapes, for a ≥ 0, b ≥ 0 and a·b = 0."
    )


def shaped_like(traced: Traced | None, vector: Float[Array, " m"]) -> Any:
    """The inverse of `flattened`, for a function's results."""
    leaves, structure = jax.tree.flatten(traced and traced.shapes)
    ends = itertools.accumulate(leaf.size for leaf in leaves)
    parts = (
        vector[end - leaf.size : end].reshape(leaf.shape)
        for leaf, end in zip(leaves, ends, strict=True)
    )
    return jax.tree.unflatten(structure, parts)


def place_of(results: dict[str, Any], row: int) -> str:
    """Where one of the numbers in some named pytrees is, as `equalities['euler'] at row 3`."""
    for name, tree in results.items():
        for path, leaf in jax.tree.leaves_with_path(tree):
            if row < leaf.size:
                index = tuple(map(int, np.unravel_index(row, leaf.shape)))
                at = f" at row {index[0]}" if index else ""
                within = f", column {', '.join(map(str, index[1:]))}" if index[1:] else ""
                return f"{name}{jax.tree_util.keystr(path)}{at}{within}"
            row -= leaf.size
    return "none"


# The result of an iterative solver.


DETAIL = (
    "After {steps} step(s), the best point had residual {residual:.3g}; throw=False returns it."
)
RAN_AWAY = (
    "found no solution: an unknown ran off towards infinity, until its slope vanished. Start it "
    "nearer to a solution, or state the problem so that it has one."
)


class Solution(eqx.Module):
    """What a solver found, and how well it meets the conditions for an optimum.

    Attributes:
        value: The function that was fitted, or a pytree with the structure of `unknowns`.
        converged: Whether `residual` is at most the solver's `tol`.
        steps: The number of steps taken. For `min_norm`, a step is one quadratic program.
        residual: The largest violation of the optimality conditions at `value`, relative to the
            problem's own scale.
        violation: By how much the worst constraint fails, in its own units; zero if there is none.
        multipliers: `{"equalities": λ, "inequalities": μ}`, each shaped like that function's
            result or None, for the Lagrangian objective − λᵀg − μᵀh with μ ≥ 0. Like `violation`,
            it is None in a file from release 0.1.
        quantities: For `min_loss(..., quantities=g)`, a `Prediction` in place of each array that
            g returns.
    """

    value: Any
    converged: Bool[Array, ""]
    steps: Int[Array, ""]
    residual: Float[Array, ""]
    violation: Float[Array, ""] | None = None
    multipliers: dict[str, Any] | None = eqx.field(default=None, repr=False)
    quantities: Any = eqx.field(default=None, repr=False)

    def __repr__(self) -> str:
        return describe(self)


def reported(
    value: Any, report: Report, violation: Any = None, multipliers: tuple[Any, Any] = (None, None)
) -> tuple[Solution, Report]:
    """A solver's result, and the report that `checked_solution` needs."""
    violation = report.residual.dtype.type(0) if violation is None else violation
    named = dict(zip(("equalities", "inequalities"), multipliers, strict=True))
    solution = Solution(value, report.converged, report.steps, report.residual, violation, named)
    return to_device(solution), report


def checked_solution(
    found: tuple[Solution, Report], messages: dict[int, str], throw: bool, detail: str = DETAIL
) -> Solution:
    """The solution, unless it failed and `throw` is set. Call it outside the program."""
    solution, report = found
    if not throw:
        return solution
    if is_traced(report):  # where nothing can be raised, as on a TPU, the failure still shows
        value, multipliers = unless(~report.converged, (solution.value, solution.multipliers))
        solution = replace(solution, value=value, multipliers=multipliers)
    return report.unless_failed(solution, messages, detail)
