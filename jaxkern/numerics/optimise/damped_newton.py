"""Newton's method without constraints: a line search, whose cuts raise the damping."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy as np
from jaxtyping import Array, Float

from jaxkern.host import int32, namespace, repeat_while, select, to_host
from jaxkern.numerics import status
from jaxkern.numerics.execution.programs import program
from jaxkern.numerics.optimise import newton
from jaxkern.numerics.status import Report

_SHORTEST = 2.0**-50


class Model(NamedTuple):
    """A problem near one point.

    Attributes:
        value: The objective there.
        slope: Its derivative along the damped Newton step.
        residual: The relative violation of stationarity.
        blur: The rounding error of the objective.
    """

    value: Float[Array, ""]
    slope: Float[Array, ""]
    residual: Float[Array, ""]
    blur: Float[Array, ""]


class Smooth(Protocol):
    """An objective, as a pytree."""

    def model(self, x: Array, damping: Array) -> tuple[Model, Any]:
        """The problem near x, and whatever `arc` needs of the step from there."""

    def arc(self, step: Any, t: Array) -> tuple[Array, Array]:
        """The point at a share t of the step, and the objective there."""


@program(mend="Use fewer centres, rows or residuals.")
def _model(problem: Smooth, x: Array, damping: Array) -> tuple[Model, Any]:
    return problem.model(x, damping)


@program
def _arc(problem: Smooth, step: Any, t: Array) -> tuple[Array, Array]:
    return problem.arc(step, t)


class _Search(NamedTuple):
    x: Array
    damping: Array
    idle: Array  # steps since the last that made progress
    residual: Array  # before the last step


def _line_search(problem: Smooth, x: Array, model: Model, step: Any) -> tuple[Array, Array, Array]:
    """The share of the step that is taken, the point that it reaches, and the objective there."""

    def enough(t: Array, reached: Array) -> Array:
        return reached <= model.value + 1e-4 * t * model.slope + model.blur

    def halve(trial: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        moved, reached = to_host(_arc(problem, step, trial[0] / 2))
        return trial[0] / 2, moved, reached

    number = x.dtype.type
    t, moved, reached = repeat_while(
        lambda trial: ~enough(trial[0], trial[2]) & (trial[0] > _SHORTEST),
        halve,
        (number(2), x, model.value * 0 + np.inf),
    )
    return t, select(enough(t, reached), moved, x), reached


def minimise(
    problem: Smooth,
    start: Float[Array, " n"],
    tol: Array | float,
    max_steps: Array | int,
    *,
    damping: float,
    least_damping: float,
    watch: Callable[[Any], None] | None = None,
) -> tuple[Float[Array, " n"], Report]:
    """Minimise from `start`. Damping below the least is dropped."""
    xp, number = namespace(start), start.dtype.type

    def look(search: _Search) -> newton.Look:
        model, step = _model(problem, search.x, search.damping)
        model = to_host(model)
        finite = xp.isfinite(model.value + model.slope + model.residual)
        trouble = status.first(
            (~finite, status.NON_FINITE),
            (search.idle >= newton.PATIENCE, status.STALLED),
            otherwise=status.RUNNING,
        )
        # Damping shortens the step that the residual may be read from, so only none will do.
        within = (model.residual <= tol) & (search.damping == 0)
        advance = functools.partial(take, search, model, step)
        final = model.residual <= 1e-3 * tol
        return newton.Look(search.x, model.residual, within, final, trouble, advance)

    def take(search: _Search, model: Model, step: Any) -> _Search:
        t, x, reached = _line_search(problem, search.x, model, step)
        raised = xp.maximum(search.damping, least_damping) / xp.maximum(t, 1e-2) ** 2
        damping = select(t >= 1, search.damping / 10, select(t < 0.5, raised, search.damping))
        needless = (damping < least_damping) | (model.residual <= tol)
        useful = (reached < model.value - model.blur) | (model.residual < 0.9 * search.residual)
        return _Search(x, damping * ~needless, (search.idle + 1) * ~useful, model.residual)

    first = _Search(start, number(damping), int32(0), number(np.inf))
    return newton.iterate(look, first, start, max_steps, watch=watch)
