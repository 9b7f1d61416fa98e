"""The loop of every Newton method: look at a point, stop or step, and keep the best answer."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array

from jaxkern.host import TRUE, branch, int32, repeat_while, select
from jaxkern.numerics import status
from jaxkern.numerics.status import Report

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
    """

    answer: Any
    residual: Array
    within: Array
    final: Array
    trouble: Array
    advance: Callable[[], Any]
    score: Array | None = None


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
    watch: Callable[[Any], None] | None = None,
) -> tuple[Any, Report]:
    """Run a method to its end, on the host or under a trace.

    Args:
        look: The method.
        search: Its first state.
        answer: Any pytree with the shapes of a `Look`'s answer, in the working precision.
        max_steps: The limit on steps.
        taken: The steps that count towards that limit already.
        watch: Called on the host with the residual at each point.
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
        kept = select(worse, last[1:4], (here.answer, here.residual, score))
        if watch:
            watch(here.residual)
        search = branch(going, here.advance, lambda: last.search)
        return _State(search, *kept, steps, outcome, going)

    unknown = jax.tree.leaves(answer)[0].dtype.type(np.inf)
    first = _State(search, answer, unknown, unknown, int32(-1) + taken, int32(status.RUNNING), TRUE)
    end = repeat_while(lambda state: state.going, step, first)
    return end.answer, Report(end.residual, end.steps, end.status)
