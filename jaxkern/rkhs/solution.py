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

_DETAIL = "The residual was {residual:.3g} after {steps} step(s); throw=False returns that point."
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
    """

    value: Any
    converged: Bool[Array, ""]
    steps: Int[Array, ""]
    residual: Float[Array, ""]

    def __repr__(self) -> str:
        return describe(self)


def reported(value: Any, report: Report) -> tuple[Solution, Report]:
    """A solver's result, and the report that `checked_solution` needs."""
    return to_device(Solution(value, report.converged, report.steps, report.residual)), report


def checked_solution(
    found: tuple[Solution, Report], messages: dict[int, str], throw: bool, detail: str = _DETAIL
) -> Solution:
    """The solution, unless it failed and `throw` is set. Call it outside the program."""
    solution, report = found
    if not throw:
        return solution
    if is_traced(report):  # where nothing can be raised, as on a TPU, the failure still shows
        solution = replace(solution, value=unless(~report.converged, solution.value))
    return report.unless_failed(solution, messages, detail)
