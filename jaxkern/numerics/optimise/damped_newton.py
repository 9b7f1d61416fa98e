"""The loop that unconstrained Newton methods share: a line search, whose cuts raise the damping."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxkern.numerics.optimise import status

_SHORTEST = 2.0**-50


class Model(NamedTuple):
    """A problem near one point.

    Attributes:
        value: The objective there.
        slope: Its derivative along the damped Newton step.
        residual: The relative violation of stationarity.
        blur: The rounding error of the objective.
        arc: The point at a share t of the step, and the objective there.
    """

    value: Float[Array, ""]
    slope: Float[Array, ""]
    residual: Float[Array, ""]
    blur: Float[Array, ""]
    arc: Callable[[Array], tuple[Array, Array]]


class Result(NamedTuple):
    """The last point."""

    x: Float[Array, " n"]
    residual: Float[Array, ""]
    steps: Int[Array, ""]
    status: Int[Array, ""]


def minimise(
    model: Callable[[Array, Array], Model],
    start: Float[Array, " n"],
    tol: Array | float,
    max_steps: Array | int,
    *,
    damping: float,
    least_damping: float,
) -> Result:
    """Minimise from `start`, given `model(x, damping)`. Damping below the least is dropped."""

    def iterate(state: tuple[Array, Array, Array, Result]) -> tuple[Array, Array, Array, Result]:
        x, damping, idle, last = state
        value, slope, residual, blur, arc = model(x, damping)
        steps = last.steps + 1
        finite = jnp.isfinite(value + slope + residual)
        # Damping shortens the step that the residual may be read from, so only none will do.
        within = (residual <= tol) & (damping == 0)
        earlier = last.status == status.CONVERGED
        # Once within tolerance, one more Newton step usually doubles the digits.
        done = earlier | within & ((residual <= 1e-3 * tol) | (steps >= max_steps))
        outcome = status.first(
            (earlier | within, status.CONVERGED),
            (~finite, status.NON_FINITE),
            (idle >= 6, status.STALLED),
            (steps >= max_steps, status.OUT_OF_STEPS),
            otherwise=status.RUNNING,
        )
        keep = earlier & ~(residual <= last.residual)
        result = Result(
            jnp.where(keep, last.x, x), jnp.where(keep, last.residual, residual), steps, outcome
        )
        running = (outcome == status.RUNNING) | within & ~done

        def cut(trial: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            return trial[0] / 2, *arc(trial[0] / 2)

        def enough(t: Array, reached: Array) -> Array:
            return reached <= value + 1e-4 * t * slope + blur

        t, moved, reached = jax.lax.while_loop(
            lambda trial: running & ~enough(trial[0], trial[2]) & (trial[0] > _SHORTEST),
            cut,
            (jnp.full_like(value, 2), x, jnp.full_like(value, jnp.inf)),
        )
        raised = jnp.maximum(damping, least_damping) / jnp.maximum(t, 1e-2) ** 2
        damping = jnp.where(t >= 1, damping / 10, jnp.where(t < 0.5, raised, damping))
        damping = jnp.where((damping < least_damping) | (residual <= tol), 0, damping)
        useful = (reached < value - blur) | (residual < 0.9 * last.residual)
        idle = jnp.where(running, jnp.where(useful, 0, idle + 1), -1)
        return jnp.where(enough(t, reached), moved, x), damping, idle, result

    zero = jnp.zeros((), start.dtype)
    first = Result(start, zero + jnp.inf, jnp.int32(-1), jnp.int32(status.RUNNING))
    state = start, zero + damping, jnp.int32(0), first
    return jax.lax.while_loop(lambda state: state[2] >= 0, iterate, state)[3]
