"""How a solver's status becomes an error."""

import numpy as np
from jaxtyping import Array, Int

from jaxkern.errors import ConvergenceError, InfeasibleError, is_traced, raise_if
from jaxkern.numerics.optimise import status
from jaxkern.rkhs.solution import Solution


def raise_failure(
    solution: Solution, outcome: Int[Array, ""], messages: dict[int, str]
) -> Solution:
    """Return the solution, unless its status has one of these messages."""
    seen = outcome if is_traced(outcome) else np.asarray(outcome)
    for code, message in messages.items():
        solution = raise_if(
            solution,
            seen == code,
            message,
            detail=lambda s=solution: (  # type: ignore[misc]
                f"The residual was {s.residual:.3g} after {s.steps} step(s); throw=False returns "
                "that point."
            ),
            error=InfeasibleError if code == status.INFEASIBLE else ConvergenceError,
        )
    return solution
