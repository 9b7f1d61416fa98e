"""Standard errors from the observed information, which is found from differences of gradients.

So it needs no program but the fit's own, and no second derivative of any inference method.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxkern.core.arrays import namespace, to_host
from jaxkern.fitting.objective import Coordinates, Problem, ravel
from jaxkern.fitting.search import loss_and_gradient
from jaxkern.inference.base import TOO_LARGE
from jaxkern.optimise.lbfgs import Loss
from jaxkern.runtime.loops import repeat_while, select
from jaxkern.runtime.programs import driver, for_loop


class Information(NamedTuple):
    """What the data say of the k trained numbers, with the positive ones in logarithms.

    Attributes:
        loss: The negative objective.
        gain: What a Newton step promises, in nats.
        root: That of their covariance, in the directions that the data determine.
        rest: The other directions, weighted so that they exceed `root` unless they are rounding.
    """

    loss: Float[Array, ""]
    gain: Float[Array, ""]
    root: Float[Array, "k k"]
    rest: Float[Array, "k k"]

    def errors(self, sums: Float[Array, "s k"]) -> Float[Array, " s"]:
        """The standard errors of these weighted sums: NaN where held or not identified."""
        known, unknown = (((sums @ part) ** 2).sum(axis=1) for part in (self.root, self.rest))
        return namespace(known).where(unknown < known, known**0.5, np.nan)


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
def information(problem: Problem, on_bounds: Any) -> Information:
    """That at the problem's model. The entries that `on_bounds` marks are held."""
    padded, problem = problem.padded(), to_host(problem)
    coordinates = Coordinates.of(problem)
    loss = for_loop(loss_and_gradient, padded, coordinates)
    x = coordinates.vector(coordinates.template)
    (value, error, gradient), xp = loss(x), namespace(x)
    identity, number = xp.eye(len(x), dtype=x.dtype), x.dtype.type
    if not len(x):
        return Information(value, 0 * error, identity, identity)
    h = select((error > 0) | (x.dtype == np.float32), number(0.02), number(1e-3))
    H = _each(lambda direction: _curvature(loss, x, h, direction), identity)
    # A logarithm that may be ten more or less says nothing, as for a variance that goes to zero.
    least = coordinates.each(lambda _, role: 0.01 if role.positive else 1e-10)
    held = ravel(to_host(on_bounds), x) > 0
    root, rest = (
        xp.where(held[:, None], 0, part) for part in _inverse(H, held | ~(H.diagonal() > least), h)
    )
    origin = ravel(coordinates.raw(0 * x), x)
    J = _each(lambda direction: ravel(coordinates.raw(direction), x) - origin, identity).T
    J = xp.where(held[:, None], 0, J)
    return Information(
        value, ((gradient @ root) ** 2).sum() / 2, J @ root, J @ rest / (10**0.5 * h)
    )
