"""Kernels that depend on x − z alone. Throughout, r = ‖(x − z) / lengthscale‖₂."""

import abc
import functools
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxkern.kernels.base import Kernel, per_column
from jaxkern.numerics.linalg.distance import squared_distances
from jaxkern.parameters import Parameter, Role, declare, scalar


class Radial(Kernel):
    """variance · profile(r²), with a lengthscale that is a scalar or one value for each column."""

    lengthscale: Parameter = declare(Role(positive=True, units="x", max_ndim=1), default=1.0)
    variance: Parameter = scalar(units="y2")

    _smooth: ClassVar[bool] = True  # whether the profile's slope in r² is bounded

    @abc.abstractmethod
    def _profile(self, r2: Array) -> Array:
        """The correlation at squared distance r², which is 1 at 0."""

    def _scale(self, d: int) -> Array:
        return 1 / per_column(self.lengthscale, d, "lengthscale")

    def __call__(self, x: Array, z: Array) -> Array:
        return self.variance * self._profile(jnp.sum(((x - z) * self._scale(x.size)) ** 2))

    def _block(self, F: Array, G: Array) -> Array:
        r2 = squared_distances(F, G, self._scale(F.shape[1]), self._smooth)
        return self.variance * self._profile(r2)

    def _diagonal(self, F: Array) -> Array:
        # The product with zero carries a NaN in a point or a lengthscale into the result.
        return self.variance + jnp.sum(0 * F * self._scale(F.shape[1]), axis=1)


class RBF(Radial):
    """variance · exp(−r²/2), with r = ‖(x − z) / lengthscale‖₂. Its draws are infinitely smooth.

    Example:
        ```python
        k = jk.RBF(lengthscale=[1.0, 10.0], variance=2.0)
        k([0.0, 0.0], [1.0, 5.0])
        ```
    """

    def _profile(self, r2: Array) -> Array:
        return jnp.exp(-0.5 * r2)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _matern(s: Array, order: int) -> Array:
    """The Matérn correlation of smoothness order + ½, as a function of s = a² = 2νr²."""
    # JAX drops the rule below when it splits a loop, so the series keeps higher derivatives right.
    series = 1 + s * (0, -1 / 2, s * (1 / 24) - 1 / 6)[order]
    a = jnp.sqrt(jnp.where(s == 0, 1, s))
    return jnp.where(s == 0, series, (1, 1 + a, 1 + a + s * (1 / 3))[order] * jnp.exp(-a))


@_matern.defjvp
def _matern_jvp(order: int, primals: Any, tangents: Any) -> Any:
    # The slope in s is the correlation one order down. Going through √s instead would lose the
    # curvature at x = z.
    (s,), (ds,) = primals, tangents
    if order > 0:
        slope = _matern(s, order - 1) * (-1 / (4 * order - 2))
    else:
        slope = jnp.where(s == 0, 0, -0.5 * _matern(s, 0) / jnp.sqrt(jnp.where(s == 0, 1, s)))
    return _matern(s, order), slope * ds


class Matern12(Radial):
    """variance · exp(−r). Its draws are continuous and nowhere differentiable.

    It has a corner at x = z, where its derivative in x is reported as zero.
    """

    _smooth: ClassVar[bool] = False

    def _profile(self, r2: Array) -> Array:
        return _matern(r2, 0)


class Matern32(Radial):
    """variance · (1 + a) exp(−a), with a = √3·r. Its draws have one derivative."""

    def _profile(self, r2: Array) -> Array:
        return _matern(3 * r2, 1)


class Matern52(Radial):
    """variance · (1 + a + a²/3) exp(−a), with a = √5·r. Its draws have two derivatives."""

    def _profile(self, r2: Array) -> Array:
        return _matern(5 * r2, 2)


class RationalQuadratic(Radial):
    """variance · (1 + r²/(2α))^−α: a mixture of RBFs of many lengthscales, and one as α → ∞."""

    alpha: Parameter = scalar()

    def _profile(self, r2: Array) -> Array:
        return jnp.exp(-self.alpha * jnp.log1p(r2 * (0.5 / self.alpha)))


class Periodic(Kernel):
    """variance · exp(−2 Σⱼ sin²(π(xⱼ − zⱼ)/period) / lengthscale²).

    The lengthscale has no units. It and the period are scalars, or one value for each column.
    `fit` starts the period only from the value given, so give one near the truth.
    """

    lengthscale: Parameter = declare(Role(positive=True, max_ndim=1), default=1.0)
    variance: Parameter = scalar(units="y2")
    period: Parameter = declare(Role(positive=True, max_ndim=1), default=1.0)

    def _rates(self, d: int) -> tuple[Array, Array]:
        period = per_column(self.period, d, "period")
        return jnp.pi / period, 1 / per_column(self.lengthscale, d, "lengthscale")

    def __call__(self, x: Array, z: Array) -> Array:
        frequency, scale = self._rates(x.size)
        return self.variance * jnp.exp(-2 * jnp.sum((jnp.sin(frequency * (x - z)) * scale) ** 2))

    def _block(self, F: Array, G: Array) -> Array:
        # 2 sin(θ/2) is the chord between two points of a circle, which takes n + m sines, not n·m.
        frequency, scale = self._rates(F.shape[1])
        origin = jax.lax.stop_gradient(G[0])

        def on_circle(X: Array) -> Array:
            angle = 2 * frequency * (X - origin)
            return jnp.hstack([jnp.cos(angle), jnp.sin(angle)])

        chords = squared_distances(on_circle(F), on_circle(G), jnp.tile(scale, 2), True)
        return self.variance * jnp.exp(-0.5 * chords)
