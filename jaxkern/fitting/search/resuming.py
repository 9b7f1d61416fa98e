"""A loss whose inner search begins where the last one ended. It gives the same values, sooner."""

from typing import Any

import jax
import numpy as np
from jaxtyping import Array

from jaxkern.fitting.coordinates import Coordinates
from jaxkern.fitting.problem import Problem
from jaxkern.gp.inference.base import TOO_LARGE
from jaxkern.host import on_host
from jaxkern.numerics.execution.programs import for_loop, program
from jaxkern.numerics.optimise import lbfgs


@program(mend=TOO_LARGE)
def _loss(problem: Problem, coordinates: Coordinates, x: Array, hint: Any) -> Any:
    def loss(x: Array) -> tuple[Array, Any]:
        value, *rest = problem.resumed(coordinates.raw(x), hint)
        return value, rest

    (value, (error, hint)), gradient = jax.value_and_grad(loss, has_aux=True)(x)
    return (value, error, gradient), hint


def resuming(problem: Problem, coordinates: Coordinates) -> lbfgs.Loss | None:
    """That loss, for a loop on the host and a model that takes hints."""
    if problem.objective is not None or not on_host(problem):
        return None
    if (blank := problem.model._first_hint(problem.data)) is None:
        return None
    run, last = for_loop(_loss, problem, coordinates), blank

    def loss(x: Array) -> tuple[Array, Array, Array]:
        nonlocal last
        found, hint = run(x, last)
        if not np.isfinite(found[0]) and last is not blank:
            found, hint = run(x, blank)
        last = hint if np.isfinite(found[0]) else blank
        return found

    return loss
