"""The spherical covariance, which ends at a finite range."""

from typing import ClassVar

import jax.numpy as jnp
from jaxtyping import Array

from jaxkern.kernels.stationary import Radial
from jaxkern.numerics.precision import safe_sqrt


class Spherical(Radial):
    """variance · (1 − 1.5r + 0.5r³) for r < 1, and zero beyond: gstat's `Sph`.

    The lengthscale is the range, and the variance the partial sill. It is a covariance on up to
    three columns, and its draws are as rough as those of `Matern12`.

    Example:
        ```python
        K = jk.gram(jk.Spherical(lengthscale=900.0, variance=0.6), [0.0, 450.0, 1000.0])
        ```
    """

    _smoothness: ClassVar[int] = 0

    def _scale(self, d: int) -> Array:
        if d > 3:
            raise ValueError(
                f"The points have shape ({d},), but Spherical is positive definite on at most 3 "
                "columns. Select them with Columns(kernel, indices), or use Matern12."
            )
        return super()._scale(d)

    def _profile(self, r2: Array) -> Array:
        r = safe_sqrt(jnp.minimum(r2, 1))
        return (1 - r) ** 2 * (1 + r / 2)
