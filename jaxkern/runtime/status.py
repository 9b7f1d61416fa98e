"""How an iterative solver ended, and how a failure becomes an error."""

from typing import Any, TypeVar

import equinox as eqx
from jaxtyping import Array, Bool, Float, Int

from jaxkern.core.arrays import is_traced, to_host
from jaxkern.core.errors import ConvergenceError, InfeasibleError, raise_if
from jaxkern.runtime.loops import int32, select

T = TypeVar("T")

RUNNING = -1
CONVERGED = 0
INFEASIBLE = 1
NON_FINITE = 2
OUT_OF_STEPS = 3
STALLED = 4
RAN_AWAY = 5


def first(*cases: tuple[Any, Any], otherwise: int) -> Int[Array, ""]:
    """The status of the first case that holds."""
    outcome: Any = int32(otherwise)
    for holds, code in reversed(cases):
        outcome = select(holds, code if is_traced(code) else int32(code), outcome)
    return outcome


class Report(eqx.Module):
    """How an iterative solve went.

    Attributes:
        residual: How far the result is from meeting its conditions, by the solver's own measure.
        steps: The number of steps.
        status: Why it stopped: one of this module's integers.
    """

    residual: Float[Array, ""]
    steps: Int[Array, ""]
    status: Int[Array, ""]

    @property
    def converged(self) -> Bool[Array, ""]:
        """Whether it reached its tolerance."""
        return self.status == CONVERGED

    def unless_failed(self, result: T, messages: str | dict[int, str], detail: str) -> T:
        """`result`, or an error. Call it outside the program.

        Args:
            result: What was solved for.
            messages: What to say, or what to say for each status.
            detail: A further sentence, with places for `{steps}` and `{residual}`.
        """
        seen = to_host(self)
        if isinstance(messages, str):
            cases = [(~seen.converged, messages, ConvergenceError)]
        else:
            errors = {INFEASIBLE: InfeasibleError}
            cases = [
                (seen.status == code, message, errors.get(code, ConvergenceError))
                for code, message in messages.items()
            ]

        def figures() -> str:
            return detail.format(steps=seen.steps, residual=seen.residual)

        for failed, message, error in cases:
            result = raise_if(result, failed, message, detail=figures, error=error)
        return result
