"""Kernels for maps: on the globe, and with a finite range."""

from collections.abc import Hashable
from typing import Any, ClassVar

import jax.numpy as jnp
from jaxtyping import Array

from jaxkern.core.inputs import as_inputs, require
from jaxkern.core.parameters import Parameter, fixed
from jaxkern.core.precision import safe_sqrt
from jaxkern.kernels.stationary import Radial
from jaxkern.kernels.wrappers import Mapped


class Geographic(Mapped):
    """`kernel` on the 3-D positions of points that are given as (longitude, latitude) in degrees.

    Distances are chords, so any kernel on three columns stays positive definite, across the date
    line and at the poles. A chord is within 0.1% of its arc up to 1,000 km on the Earth.

    Attributes:
        kernel: A kernel on three columns, whose lengthscale is in the units of the radius.
        radius: That of the sphere, which is not trained. By default the Earth's, in kilometres.

    Example:
        ```python
        k = jk.Geographic(jk.Matern32(lengthscale=500.0))
        k([179.5, -17.0], [-179.5, -17.0])  # 106 km apart
        ```
    """

    radius: Parameter = fixed(default=6371.0)

    def _check(self) -> None:
        super()._check()
        if getattr(self.radius, "shape", None) != ():
            raise ValueError(f"radius is {self.radius!r}, but must be one positive number.")
        require(self.radius, lambda radius: radius > 0, "radius", "positive")

    def check_inputs(self, X: Any, name: str = "X") -> Array:
        """Rows of a longitude and a latitude."""
        if (X := as_inputs(X, name)).shape[1] != 2:
            raise ValueError(
                f"{name} has shape {X.shape}, but Geographic takes two columns: longitude and "
                "latitude, in degrees. Select them with Columns(kernel, indices)."
            )
        rule = "a latitude from −90 to 90 degrees. Longitude comes first"
        require(X, lambda rows: abs(rows) <= [float("inf"), 90], name, rule)
        return X

    def _map(self, X: Array) -> Array:
        # Points that are the same get the same bits: ±180°, and every longitude at a pole.
        longitude, latitude = self.check_inputs(X).T
        longitude -= 360 * jnp.round(longitude / 360)
        east = jnp.radians(jnp.where(longitude >= 180, longitude - 360, longitude))
        ring = jnp.sin(jnp.radians(90 - jnp.where(latitude < 0, -latitude, latitude)))
        unit = ring * jnp.cos(east), ring * jnp.sin(east), jnp.sin(jnp.radians(latitude))
        valid = (jnp.abs(latitude) <= 90) & (self.radius > 0)
        radius = (self.radius * jnp.where(valid, 1, jnp.nan)).astype(X.dtype)
        return radius[:, None] * jnp.stack(unit, axis=1)

    def _coordinates(self, X: Array, names: tuple[Hashable, ...]) -> dict[Hashable, Array]:
        return self.kernel._coordinates(self._map(X), tuple((*names, axis) for axis in "xyz"))


# The spherical covariance, which ends at a finite range.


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
