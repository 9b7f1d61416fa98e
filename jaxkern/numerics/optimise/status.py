"""Why an optimiser stopped, as an integer that can be traced."""

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

RUNNING = -1
CONVERGED = 0
INFEASIBLE = 1
NON_FINITE = 2
OUT_OF_STEPS = 3
STALLED = 4


def first(*cases: tuple[Bool[Array, ""], int], otherwise: int) -> Int[Array, ""]:
    """The status of the first case that holds."""
    outcome = jnp.int32(otherwise)
    for holds, code in reversed(cases):
        outcome = jnp.where(holds, code, outcome)
    return outcome
