"""The loop of every Newton method: look at a point, stop or step, and keep the best answer."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np
from jaxtyping import Array, Float

from jaxkern.core.arrays import namespace, to_host
from jaxkern.optimise.line_search import Attempt, backtrack
from jaxkern.runtime import status
from jaxkern.runtime.loops import TRUE, branch, int32, repeat_while, select
from jaxkern.runtime.programs import program
from jaxkern.runtime.status import Report

PATIENCE = 6  # steps without progress, after which a method has stalled


class Look(NamedTuple):
    """What a method makes of its current point.

    Attributes:
        answer: What to return, should the search end here.
        residual: How far that is from a solution; NaN where the problem is not finite.
        within: Whether it meets the tolerance.
        final: Whether a further step would add nothing to that.
        trouble: The status to end with if the method cannot go on, and otherwise RUNNING.
        advance: Takes the step, and returns the next state of the search.
        score: For a method that may get worse: a failure returns the answer where it was least.
        figures: What a watcher sees beside the residual.
    """

    answer: Any
    residual: Array
    within: Array
    final: Array
    trouble: Array
    advance: Callable[[], Any]
    score: Array | None = None
    figures: Callable[[], dict[str, Array]] = dict


class _State(NamedTuple):
    search: Any
    answer: Any
    residual: Array
    score: Array
    steps: Array
    status: Array
    going: Array


def iterate(
    look: Callable[[Any], Look],
    search: Any,
    answer: Any,
    max_steps: Any,
    *,
    taken: Any = 0,
    watch: Callable[..., None] | None = None,
) -> tuple[Any, Report]:
    """Run a method to its end, on the host or under a trace.

    Args:
        look: The method.
        search: Its first state.
        answer: Any pytree with the shapes of a `Look`'s answer, in the working precision.
        max_steps: The limit on steps.
        taken: The steps that count towards that limit already.
        watch: Called on the host with the residual and the figures at each point.
    """

    def step(last: _State) -> _State:
        here, steps = look(last.search), last.steps + 1
        # Once within tolerance, one more step usually doubles the digits. It is kept if it does.
        polished = last.status == status.CONVERGED
        outcome = status.first(
            (polished | here.within, status.CONVERGED),
            (here.trouble != status.RUNNING, here.trouble),
            (steps >= max_steps, status.OUT_OF_STEPS),
            otherwise=status.RUNNING,
        )
        polish = here.within & ~here.final & ~polished & (steps < max_steps)
        going = (outcome == status.RUNNING) | polish
        broken = (here.residual != here.residual) & (steps > taken)
        worse = broken | polished & (here.residual > last.residual)
        score = last.score if here.score is None else here.score
        worse |= (outcome != status.CONVERGED) & (score > last.score)
        old = last.answer, last.residual, last.score
        answer, residual, score = select(worse, old, (here.answer, here.residual, score))
        if watch:
            watch(here.residual, **here.figures())
        search = branch(going, here.advance, lambda: last.search)
        return _State(search, answer, residual, score, steps, outcome, going)

    unknown = jax.tree.leaves(answer)[0].dtype.type(np.inf)
    first = _State(search, answer, unknown, unknown, int32(-1) + taken, int32(status.RUNNING), TRUE)
    end = repeat_while(lambda state: state.going, step, first)
    return end.answer, Report(end.residual, end.steps, end.status)


# Newton's method without constraints: a line search, whose cuts raise the damping.


_SHORTEST = 2.0**-50


class Expansion(NamedTuple):
    """A problem near one point.

    Attributes:
        value: The objective there.
        slope: Its derivative along the damped Newton step.
        residual: The relative violation of stationarity.
        roundoff: The rounding error of the objective.
    """

    value: Float[Array, ""]
    slope: Float[Array, ""]
    residual: Float[Array, ""]
    roundoff: Float[Array, ""]


class Smooth(Protocol):
    """An objective, as a pytree."""

    def model(self, x: Array, damping: Array) -> tuple[Expansion, Any]:
        """The problem near x, and whatever `arc` needs of the step from there."""

    def arc(self, step: Any, t: Array) -> tuple[Array, Array]:
        """The point at a share t of the step, and the objective there."""


@program(mend="Use fewer centres, rows or residuals.")
def _model(problem: Smooth, x: Array, damping: Array) -> tuple[Expansion, Any]:
    return problem.model(x, damping)


@program
def _arc(problem: Smooth, step: Any, t: Array) -> tuple[Array, Array]:
    return problem.arc(step, t)


class _Search(NamedTuple):
    x: Array
    damping: Array
    idle: Array  # steps since the last that made progress
    residual: Array  # before the last step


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

    def look(search: _Search) -> Look:
        model, step = _model(problem, search.x, search.damping)
        model = to_host(model)
        finite = xp.isfinite(model.value + model.slope + model.residual)
        trouble = status.first(
            (~finite, status.NON_FINITE),
            (search.idle >= PATIENCE, status.STALLED),
            otherwise=status.RUNNING,
        )
        # Damping shortens the step that the residual may be read from, so only none will do.
        within = (model.residual <= tol) & (search.damping == 0)
        advance = functools.partial(take, search, model, step)
        final = model.residual <= 1e-3 * tol
        figures: Any = functools.partial(dict, objective=model.value)
        return Look(search.x, model.residual, within, final, trouble, advance, figures=figures)

    def take(search: _Search, model: Expansion, step: Any) -> _Search:
        def attempt(t: Array, _: Attempt) -> Attempt:
            moved, reached = to_host(_arc(problem, step, t))
            enough = reached <= model.value + 1e-4 * t * model.slope + model.roundoff
            return Attempt(t, enough, (select(enough, moved, search.x), reached))

        last = backtrack(attempt, (search.x, model.value), number(_SHORTEST))
        t, (x, reached) = last.t, last.found
        raised = xp.maximum(search.damping, least_damping) / xp.maximum(t, 1e-2) ** 2
        damping = select(t >= 1, search.damping / 10, select(t < 0.5, raised, search.damping))
        needless = (damping < least_damping) | (model.residual <= tol)
        useful = (reached < model.value - model.roundoff) | (model.residual < 0.9 * search.residual)
        return _Search(x, damping * ~needless, (search.idle + 1) * ~useful, model.residual)

    first = _Search(start, number(damping), int32(0), number(np.inf))
    return iterate(look, first, start, max_steps, watch=watch)
