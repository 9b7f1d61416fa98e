"""The kernel of an infinitely wide neural network with one hidden layer."""

import functools
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxkern.inputs import as_count
from jaxkern.kernels.base import Kernel
from jaxkern.numerics.linalg.distance import squared_distances
from jaxkern.numerics.precision import safe_sqrt
from jaxkern.parameters import Parameter, Scales, scalar


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def _angular(s: Array, t: Array, order: int) -> Array:
    """J(θ), from s = ‖u − v‖² and t = ‖u + v‖² for unit vectors; arccos(u·v) would lose digits."""
    rest = jnp.pi - 2 * jnp.arctan2(jnp.sqrt(s), jnp.sqrt(t))
    sin, cos = jnp.sqrt(s * t) / 2, (t - s) / 4
    return (rest, sin + rest * cos, 3 * sin * cos + rest * (1 + 2 * cos**2))[order]


@_angular.defjvp
def _angular_jvp(order: int, primals: Any, tangents: Any) -> Any:
    # The slope in cos θ is order² times J one order down, which keeps the curvature at x = z.
    (s, t), (ds, dt) = primals, tangents
    if order > 0:
        slope = order**2 * _angular(s, t, order - 1)
    else:
        slope = jnp.where(s * t == 0, 0, 2 / jnp.sqrt(jnp.where(s * t == 0, 1, s * t)))
    return _angular(s, t, order), slope * jnp.where(s < t, -ds, dt) / 2


class ArcCosine(Kernel):
    """2·variance·E[φ(w·x̃) φ(w·z̃)], for w ~ N(0, I), x̃ = (x, √offset) and φ(a) = aᵒʳᵈᵉʳ·[a > 0].

    It equals variance · (‖x̃‖‖z̃‖)ᵒʳᵈᵉʳ · J(θ)/π, where θ is the angle between x̃ and z̃:

    | order | hidden units | J(θ) |
    |---|---|---|
    | 0 | step | π − θ |
    | 1 | ReLU | sin θ + (π − θ) cos θ |
    | 2 | squared ReLU | 3 sin θ cos θ + (π − θ)(1 + 2 cos²θ) |

    The order is static. The offset is the variance of the units' biases; zero is structure, and
    is not trained. The units' kinks lie around the origin, so centre the inputs.

    Example:
        ```python
        K = jk.gram(jk.ArcCosine(order=1), [[0.0, 1.0], [1.0, -1.0]])
        ```
    """

    order: int = eqx.field(static=True, default=1, converter=lambda p: as_count(p, "order", 0))
    offset: Parameter = scalar(units="x2", may_be_zero=True)
    variance: Parameter = scalar(units="y2")

    def _check(self) -> None:
        if self.order > 2:
            raise ValueError(f"order is {self.order}, but must be 0, 1 or 2.")

    def __call__(self, x: Array, z: Array) -> Array:
        return self._block(self._features(x[None]), self._features(z[None]))[0, 0]

    def _features(self, X: Array) -> Any:
        X = jnp.hstack([X, jnp.full((len(X), 1), self.offset**0.5, X.dtype)])
        norms = safe_sqrt(jnp.sum(X**2, axis=1))
        return X / jnp.where(norms == 0, 1, norms)[:, None], norms**self.order

    def _block(self, F: Any, G: Any) -> Array:
        (U, left), (V, right) = F, G
        ones = jnp.ones_like(U[0])
        s, t = (squared_distances(U, W, ones, self.order > 0) for W in (V, -V))
        return self.variance / jnp.pi * left[:, None] * right * _angular(s, t, self.order)

    @property
    def _smoothness(self) -> int | None:  # type: ignore[override]
        return self.order

    def _start(self, scales: Scales) -> Self:
        return super()._start(scales)._with_variance(scales)
