"""Natural-gradient ascent, with Anderson's acceleration in the Fisher metric.

An exponential family has natural parameters x, and dual ones: its moments. The natural gradient r
is the plain gradient in the duals. So each past step gives, at no cost, the Fisher product of that
step with any vector, and with it a Newton step within the span of the past steps. On a quadratic
this is the method of conjugate gradients.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxkern.core.precision import matmul
from jaxkern.runtime import status
from jaxkern.runtime.loops import int32, select
from jaxkern.runtime.status import Report

_DEPTH = 12
_ENTRIES = 2**22  # in the memory of past steps, which is shallower for a large problem
_PATIENCE = 8  # steps without a lower residual, after which only rounding may be left


class Point(NamedTuple):
    """What is known at one x.

    Attributes:
        x: The natural parameters.
        gradient: The natural gradient.
        dual: The moments, whose change along a step is the Fisher matrix times that step.
        value: The objective; NaN where x is no distribution.
        roundoff: The rounding error of the value.
        residual: The size of the gradient.
        floor: The residual that rounding may leave.
        reach: The largest share of the gradient that is worth trying.
        extra: Anything to keep with the point.
    """

    x: Array
    gradient: Array
    dual: Array
    value: Float[Array, ""]
    roundoff: Float[Array, ""]
    residual: Float[Array, ""]
    floor: Float[Array, ""]
    reach: Float[Array, ""]
    extra: Any

    @classmethod
    def at(cls, x: Array, extra: Any) -> Self:
        """A start, of which nothing else is known yet."""
        return cls(x, x, x, *[jnp.ones((), x.dtype)] * 5, extra)  # type: ignore[call-arg]


class _Trust(NamedTuple):
    """How far a step may go."""

    share: Array  # of the gradient
    stretch: Array  # in the span of the past steps, as a multiple of the longest of them

    def after(self, better: Array, quadratic: Array, was_plain: Array, reach: Array) -> "_Trust":
        less = jnp.minimum(self.share, reach) / jnp.where(was_plain, 4, 2)
        share = jnp.where(better, jnp.minimum(1.5 * self.share, 1), less)
        stretch = jnp.where(better, 2 * self.stretch, self.stretch / jnp.where(quadratic, 1, 4))
        return _Trust(share, jnp.clip(stretch, 0.25, 4))


class _State(NamedTuple):
    best: Point
    trial: Array
    memory: Float[Array, "3 depth size"]  # changes in x, in the gradient and in the dual
    trust: _Trust
    lowest: Array  # residual
    idle: Array
    steps: Array
    status: Array


def _following(here: Point, memory: Array, trust: _Trust) -> Array:
    """The best point in the span of the past steps, and a share of the gradient from there."""
    (dx, dr, dual), r = memory, here.gradient.ravel()
    H, F = -matmul(dual, dr.T), matmul(dual, dx.T)
    size = jnp.abs(jnp.diagonal(H))
    unit = jnp.where(size > 0, jax.lax.rsqrt(size), 0)
    H = unit[:, None] * H * unit
    values, vectors = jnp.linalg.eigh(H)
    # Curvature of the wrong sign is turned round, which leads away from a saddle. What makes H
    # unsymmetric is no quadratic, and eigenvalues as small as that say nothing.
    doubt = 0.3 * jnp.max(jnp.abs(H - H.T)) + jnp.finfo(H.dtype).eps ** 0.5
    along = matmul(unit * matmul(dual, r), vectors) / jnp.maximum(jnp.abs(values), doubt)
    weights = unit * matmul(vectors, along)
    squared, most = matmul(weights, matmul(F, weights)), trust.stretch**2 * jnp.max(jnp.diagonal(F))
    weights *= jnp.where(squared > most, jnp.sqrt(jnp.abs(most / squared)), 1)
    step = matmul(weights, dx) + jnp.minimum(trust.share, here.reach) * (r + matmul(weights, dr))
    return here.x + step.reshape(here.x.shape)


def _judge(best: Point, new: Point) -> tuple[Array, Array]:
    """Whether to move to the new point, and whether the objective was near a quadratic between."""
    rise, roundoff = new.value - best.value, new.roundoff + best.roundoff
    # The trapezoid rule gives the rise without the cancellation of two values.
    first, last = (jnp.sum(point.gradient * (new.dual - best.dual)) for point in (best, new))
    estimate, finite = (first + last) / 2, jnp.isfinite(new.value + new.residual)
    quadratic = jnp.abs(rise - estimate) <= 0.1 * (jnp.abs(first) + jnp.abs(last)) + roundoff
    seems_better = (estimate >= 0) | (new.residual < best.residual)
    return finite & jnp.where(jnp.abs(rise) > roundoff, rise > 0, seems_better), finite & quadratic


def ascend(
    evaluate: Callable[[Array, Point], Point], start: Point, tol: Any, max_steps: int
) -> tuple[Point, Report]:
    """A local maximum, where the residual is within `tol`, or is rounding that no step lowers.

    Args:
        evaluate: Takes an x, and the best point so far.
        start: The first x, with what `evaluate` needs to see it, and any numbers for the rest.
        tol: The residual to reach.
        max_steps: The limit on evaluations after the first.
    """

    def step(state: _State) -> _State:
        last, steps, memory = state.best, state.steps + 1, state.memory
        new, is_first = evaluate(state.trial, last), steps == 0
        better, quadratic = _judge(last, new)
        better |= is_first | (new.residual <= tol)
        best = select(better, new, last)
        trust = state.trust.after(better, quadratic, ~memory[0].any(), last.reach)
        change = jnp.stack([(a - b).ravel() for a, b in zip(new[:3], last[:3], strict=True)])
        memory = jnp.where(quadratic & ~is_first, memory.at[:, steps % depth].set(change), 0)
        idle = (state.idle + 1) * (best.residual >= 0.9 * state.lowest)
        outcome = status.first(
            (~jnp.isfinite(best.value + best.residual), status.NON_FINITE),
            (best.residual <= tol, status.CONVERGED),
            ((idle >= _PATIENCE) & (best.residual <= best.floor), status.CONVERGED),
            (steps >= max_steps, status.OUT_OF_STEPS),
            otherwise=status.RUNNING,
        )
        lowest = jnp.where(idle == 0, best.residual, state.lowest)
        trial = _following(best, memory, trust)
        return _State(best, trial, memory, trust, lowest, idle, steps, outcome)

    size, one = start.x.size, jnp.ones((), start.x.dtype)
    depth = min(_DEPTH, max(3, _ENTRIES // (3 * size)))
    memory, counts = jnp.zeros((3, depth, size), one.dtype), map(int32, (0, -1, status.RUNNING))
    first = _State(start, start.x, memory, _Trust(one, one), jnp.inf * one, *counts)
    end = jax.lax.while_loop(lambda state: state.status == status.RUNNING, step, first)
    return end.best, Report(end.best.residual, end.steps, end.status)
