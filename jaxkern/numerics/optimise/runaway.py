"""An unknown on its way to infinity, whose slope has underflowed, is at no optimum."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxkern.host import int32, namespace, select
from jaxkern.numerics import status
from jaxkern.numerics.status import Report


def _probes(x: Array, start: Array, k: int) -> Float[Array, "4*q n"]:
    """x with each free unknown in turn further out, halfway back, at its start, and at zero."""
    xp, now, then = namespace(x), x[k:], start[k:]
    further = now + xp.sign(now - then) * xp.maximum(abs(now), abs(now - then))
    values = xp.stack([further, (now + then) / 2, then, 0 * now])
    is_moved = np.arange(len(x)) == np.arange(k, len(x))[:, None]
    return xp.where(is_moved, values[..., None], x).reshape(-1, len(x))


def unless_ran_away(
    report: Report, values: Callable[[Array], Array], x: Array, start: Array, k: int
) -> Report:
    """The report, unless it claims convergence on a plateau that a free unknown has run out onto.

    There the problem's `values` stay the same far to either side, yet the unknown does matter
    elsewhere. One that never matters is only unidentified.

    Args:
        report: How the search ended.
        values: The residuals, the constraints or the objective.
        x: Where it ended. The unknowns from number k on are free.
        start: Where it began.
        k: The number of penalised unknowns, which cannot run away.
    """
    if k == len(x):
        return report
    xp, eps = namespace(x), np.finfo(x.dtype).eps
    points = xp.concatenate([xp.stack([x, start]), _probes(x, start, k)])
    found = jax.vmap(values)(points) if xp is jnp else np.stack(list(map(values, points)))
    found = found.reshape(len(points), -1)
    unseen = 100 * eps * (abs(found[0]) + abs(found[1]))
    same = (abs(found[2:] - found[0]) <= unseen).all(axis=1)
    further, halfway, at_start, at_zero = same.reshape(4, -1)
    lost = report.converged & (further & halfway & (x != start)[k:] & ~(at_start & at_zero)).any()
    return Report(
        report.residual, report.steps, select(lost, int32(status.RAN_AWAY), report.status)
    )
