"""The result of an iterative solver."""

from typing import Any

import equinox as eqx
from jaxtyping import Array, Bool, Float, Int

from jaxkern.display import describe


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
