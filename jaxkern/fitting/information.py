"""Standard errors from the observed information, which is found from differences of gradients.

So it needs no program but the fit's own, and no second derivative of any inference method.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxkern.fitting.coordinates import Coordinates, ravel
from jaxkern.fitting.problem import Problem
from jaxkern.fitting.search.multistart import loss_and_gradient
from jaxkern.gp.inference.base import TOO_LARGE
from jaxkern.host import namespace, repeat_while, select, to_host
from jaxkern.numerics.execution.programs import driver, for_loop
from jaxkern.numerics.optimise.lbfgs import Loss
from jaxkern.parameters import map_roles


def _each(fn: Any, rows: Array) -> Any:
    return jax.lax.map(fn, rows) if namespace(rows) is jnp else np.array(list(map(fn, rows)))


def _curvature(loss: Loss, x: Array, longest: Array, direction: Array) -> Float[Array, " k"]:
    """A column of the Hessian. The step shrinks until it is well within a standard error."""

    def shorter(state: tuple[Array, Array]) -> tuple[Array, Array]:
        h = state[0] / 8
        ahead, behind = _each(
            lambda point: loss(point)[2], x + h * direction * np.array([[1], [-1]], x.dtype)
        )
        return h, (ahead - behind) / (2 * h)

    def too_long(state: tuple[Array, Array]) -> Array:
        h, column = state
        return ~(h**2 * abs(column @ direction) < 20 * longest) & (h > 1e-4 * longest)

    return repeat_while(too_long, shorter, (8 * longest, x * np.nan))[1]


def _inverse(H: Array, flat: Bool[Array, " k"], h: Array) -> tuple[Array, Array]:
    """Roots of the inverse where the curvature is clearly positive, and of the other directions."""
    xp = namespace(H)
    scale = xp.where(flat, 1, H.diagonal()) ** -0.5
    S = xp.where(flat | flat[:, None] | ~xp.isfinite(H), 0, scale * H * scale[:, None])
    values, vectors = xp.linalg.eigh((S + S.T) / 2)
    # The asymmetry shows the rounding error of the differences, and h² their truncation error.
    clear = values > 2 * abs(S - S.T).max() + 2 * h**2
    vectors = scale[:, None] * vectors
    return vectors * clear / xp.sqrt(xp.where(clear, values, 1)), vectors * ~clear


@driver(mend=TOO_LARGE)
def standard_errors(problem: Problem) -> tuple[Array, Any, Array]:
    """The loss, the trained leaves' standard errors, and what a Newton step promises to gain."""
    padded, problem = problem.padded(), to_host(problem)
    coordinates = Coordinates.of(problem)
    loss, x = (
        for_loop(loss_and_gradient, padded, coordinates),
        coordinates.vector(coordinates.template),
    )
    (value, error, gradient), xp = loss(x), namespace(x)
    if not len(x):
        return value, coordinates.template, 0 * error
    identity, number = xp.eye(len(x), dtype=x.dtype), x.dtype.type
    h = select((error > 0) | (x.dtype == np.float32), number(0.02), number(1e-3))
    H = _each(lambda direction: _curvature(loss, x, h, direction), identity)
    # A logarithm that may be ten more or less says nothing, as for a variance that goes to zero.
    least = coordinates.each(lambda _, role: 0.01 if role.positive else 1e-10)
    root, rest = _inverse(H, ~(H.diagonal() > least), h)
    origin = ravel(coordinates.raw(0 * x), x)
    J = _each(lambda direction: ravel(coordinates.raw(direction), x) - origin, identity).T
    known, unknown = (((J @ part) ** 2).sum(axis=1) for part in (root, rest))
    errors = coordinates.unravel(xp.where(unknown < 10 * h**2 * known, xp.sqrt(known), np.nan))
    sizes = map_roles(lambda v, role: v if role.positive else 1, problem.trained(problem.model))
    return (
        value,
        jax.tree.map(lambda a, b: a * b, errors, sizes),
        ((gradient @ root) ** 2).sum() / 2,
    )
