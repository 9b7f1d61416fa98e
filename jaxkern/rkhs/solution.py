"""The result of an iterative solver."""

from typing import Any

import equinox as eqx
from jaxtyping import Array, Bool, Float, Int

from jaxkern.display import describe
from jaxkern.errors import is_traced
from jaxkern.host import to_device
from jaxkern.numerics.poison import unless
from jaxkern.numerics.status import Report
from jaxkern.parameters import replace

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
    """

    value: Any
    converged: Bool[Array, ""]
    steps: Int[Array, ""]
    residual: Float[Array, ""]
    violation: Float[Array, ""] | None = None
    multipliers: dict[str, Any] | None = eqx.field(default=None, repr=False)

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
