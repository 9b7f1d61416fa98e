"""The covariance of Brownian motion."""

from typing import ClassVar, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxkern.kernels.base import Kernel, corners
from jaxkern.numerics.precision import safe_sqrt
from jaxkern.parameters import Parameter, Scales, scalar


class Brownian(Kernel):
    """variance · min(x, z) for times x, z ≥ 0: a random walk that is zero at time zero.

    In general it is variance · (‖x‖ + ‖z‖ − ‖x − z‖)/2. Negative times are then an independent
    walk, and several columns give Lévy's Brownian field. Add `Constant()` for an unknown start.

    Example:
        ```python
        K = jk.gram(jk.Brownian(), [1.0, 2.0, 3.0])  # K[i, j] is min(i, j) + 1
        ```
    """

    variance: Parameter = scalar(units="y2")

    _smoothness: ClassVar[int] = 0

    def __call__(self, x: Array, z: Array) -> Array:
        return self._value(x, z) + corners(x[None], z[None], 0)[0, 0]

    def _block(self, F: Array, G: Array) -> Array:
        values = jax.vmap(jax.vmap(self._value, (None, 0)), (0, None))(F, G)
        return values + (len(F) == 1 and F is not G and corners(F, G, 0))

    def _value(self, x: Array, z: Array) -> Array:
        if x.size == 1:
            # The same value, without the cancellation when one time is far larger than the other.
            after, before = jnp.minimum(x[0], z[0]), -jnp.maximum(x[0], z[0])
            return self.variance * (jnp.maximum(after, 0) + jnp.maximum(before, 0))
        a, b, between = (safe_sqrt(jnp.sum(v**2)) for v in (x, z, x - z))
        return self.variance * (a + b - between) / 2

    def _start(self, scales: Scales) -> Self:
        return self._with_variance(scales)
