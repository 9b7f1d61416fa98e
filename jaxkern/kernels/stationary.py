"""Kernels that depend on x − z alone. Throughout, r = ‖(x − z) / lengthscale‖₂."""

import abc
import functools
import math
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxkern.core.arrays import is_traced
from jaxkern.core.inputs import require
from jaxkern.core.parameters import Parameter, Role, Scales, declare, replace, scalar
from jaxkern.core.precision import safe_sqrt
from jaxkern.kernels.base import Kernel, corners, per_column
from jaxkern.kernels.chains import Chain, Harmonics, Lag
from jaxkern.kernels.distance import squared_distances
from jaxkern.kernels.integrals import by_primitive, twice_by_primitive
from jaxkern.kernels.periodogram import by_series, lowest_alias, periodogram
from jaxkern.kernels.spectra import (
    SHORTEST_PERIODIC,
    Frequencies,
    Source,
    normal_frequencies,
    periodic_harmonics,
    scale_mixture,
)
from jaxkern.runtime.loops import select


class Radial(Kernel):
    """variance · profile(r²), with a lengthscale that is a scalar or one value for each column."""

    lengthscale: Parameter = declare(Role(positive=True, units="x", max_ndim=1), default=1.0)
    variance: Parameter = scalar(units="y2")

    @abc.abstractmethod
    def _profile(self, r2: Array) -> Array:
        """The correlation at squared distance r², which is 1 at 0."""

    def _scale(self, d: int) -> Array:
        return 1 / per_column(self.lengthscale, d, "lengthscale")

    def __call__(self, x: Array, z: Array) -> Array:
        value = self.variance * self._profile(jnp.sum(((x - z) * self._scale(x.size)) ** 2))
        return value + jnp.sum(corners(x[None], z[None], self._smoothness))

    def _block(self, F: Array, G: Array) -> Array:
        smooth = not is_traced(self._smoothness) and self._smoothness != 0
        r2 = squared_distances(F, G, self._scale(F.shape[1]), smooth)
        # Functions are differentiated at one point. A whole Gram matrix would pay for its corners.
        return self.variance * self._profile(r2) + (len(F) == 1 and corners(F, G, self._smoothness))

    def _diagonal(self, F: Array) -> Array:
        # The product with zero carries a NaN in a point or a lengthscale into the result.
        return self.variance + jnp.sum(0 * F * self._scale(F.shape[1]), axis=1)

    def _in_units(self, spectrum: Frequencies) -> Frequencies:
        """A spectrum for unit lengthscale and variance, with this kernel's."""
        omega, amplitude = spectrum
        return omega * self._scale(omega.shape[1]), amplitude * jnp.sqrt(self.variance)


class RBF(Radial):
    """variance · exp(−r²/2), with r = ‖(x − z) / lengthscale‖₂. Its draws are infinitely smooth.

    Example:
        ```python
        k = jk.RBF(lengthscale=[1.0, 10.0], variance=2.0)
        k([0.0, 0.0], [1.0, 5.0])
        ```
    """

    @classmethod
    def _profile(cls, r2: Array) -> Array:
        return jnp.exp(-0.5 * r2)

    @classmethod
    def _primitive(cls, u: Array) -> Array:
        return math.sqrt(math.pi / 2) * jax.lax.erf(u / math.sqrt(2))

    @classmethod
    def _tail(cls, u: Array) -> Array:
        return jnp.exp(-0.5 * u**2) - math.sqrt(math.pi / 2) * u * jax.lax.erfc(u / math.sqrt(2))

    _integrals = by_primitive
    _double_integral = twice_by_primitive

    def _spectrum(self, source: Source, d: int) -> Frequencies:
        return self._in_units(normal_frequencies(source, d))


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
        # XLA would turn a division by the bare root into `rsqrt`, which it does not vectorise.
        slope = jnp.where(s == 0, 0, _matern(s, 0) / (-2 * jnp.sqrt(jnp.where(s == 0, 1, s))))
    return _matern(s, order), slope * ds


class _HalfInteger(Radial):
    """A Matérn kernel with ν = order + ½, which is a polynomial times an exponential."""

    _order: ClassVar[int]

    @property
    def _smoothness(self) -> int:  # type: ignore[override]
        return self._order

    @classmethod
    def _profile(cls, r2: Array) -> Array:
        return _matern((2 * cls._order + 1) * r2, cls._order)

    @classmethod
    def _primitive(cls, u: Array) -> Array:
        rate = math.sqrt(2 * cls._order + 1)
        a = rate * jnp.abs(u)
        whole, rest = (1, 2, 8 / 3)[cls._order], (0 * a, a, a * (5 + a) / 3)[cls._order]
        return jnp.sign(u) * (-whole * jnp.expm1(-a) - rest * jnp.exp(-a)) / rate

    @classmethod
    def _tail(cls, u: Array) -> Array:
        a = math.sqrt(2 * cls._order + 1) * u
        return (1, 3 + a, 5 + a * (7 + a) / 3)[cls._order] * jnp.exp(-a) / (2 * cls._order + 1)

    _integrals = by_primitive
    _double_integral = twice_by_primitive

    def _spectrum(self, source: Source, d: int) -> Frequencies:
        nu = jnp.asarray(self._order + 0.5, self.variance.dtype)
        return self._in_units(scale_mixture(source, d, nu, -0.5))

    def _markov(self) -> list[Chain]:
        rate = math.sqrt(2 * self._order + 1) * self._scale(1)[0]
        return [Chain(self.variance, lags=(Lag(rate, self._order),))]


class Matern12(_HalfInteger):
    """variance · exp(−r). Its draws are continuous and nowhere differentiable.

    It has a corner at x = z, where its derivative in x is the mean of both sides, zero, and its
    second derivative is NaN.
    """

    _order: ClassVar[int] = 0


class Matern32(_HalfInteger):
    """variance · (1 + a) exp(−a), with a = √3·r. Its draws have one derivative."""

    _order: ClassVar[int] = 1


class Matern52(_HalfInteger):
    """variance · (1 + a + a²/3) exp(−a), with a = √5·r. Its draws have two derivatives."""

    _order: ClassVar[int] = 2


class RationalQuadratic(Radial):
    """variance · (1 + r²/(2α))^−α: a mixture of RBFs of many lengthscales, and one as α → ∞."""

    alpha: Parameter = scalar()

    def _profile(self, r2: Array) -> Array:
        return jnp.exp(-self.alpha * jnp.log1p(r2 * (0.5 / self.alpha)))

    def _spectrum(self, source: Source, d: int) -> Frequencies:
        return self._in_units(scale_mixture(source, d, self.alpha, 0.5))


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


class Periodic(Kernel):
    """variance · exp(−2 Σⱼ sin²(π(xⱼ − zⱼ)/period) / lengthscale²).

    The lengthscale has no units. It and the period are scalars, or one value for each column.
    `fit` starts the period from the value given, from the best one near it, and from the highest
    peak of the data's periodogram.
    """

    lengthscale: Parameter = declare(Role(positive=True, max_ndim=1), default=1.0)
    variance: Parameter = scalar(units="y2")
    period: Parameter = declare(Role(positive=True, max_ndim=1, is_length=True), default=1.0)

    _has_second_guess: ClassVar[bool] = True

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

    def _spectrum(self, source: Source, d: int) -> Frequencies:
        frequency, scale = self._rates(d)
        harmonic, amplitude = periodic_harmonics(source, scale)
        return 2 * frequency * harmonic, amplitude * jnp.sqrt(self.variance)

    def _markov(self) -> list[Chain]:
        (frequency,), (scale,) = self._rates(1)
        return [Chain(self.variance, bases=(Harmonics(2 * frequency, scale**2),))]

    def _start(self, scales: Scales) -> Self:
        # A period that several columns share belongs to no one series.
        if self.period.size != scales.X.shape[1]:
            return super()._start(scales)

        def guess(periods: Array, t: Array) -> Array:
            (given,), found = periods, periodogram(t, scales.y)
            two_cycles = 2 / (t.max() - t.min())
            highest = found.peak(two_cycles, np.inf, 1 / given)
            refined = select(scales.attempt > 2, highest, found.near(1 / given))
            return select(scales.attempt == 2, given, 1 / refined)

        return replace(super()._start(scales), period=by_series(guess, self.period, scales.X))

    def _without_aliases(self, X: Array) -> Self:
        if self.period.size != X.shape[1]:
            return self
        given = 1 / self.period
        return replace(self, period=self.period * (given / by_series(lowest_alias, given, X)))


def require_harmonics(kernels: Any) -> None:
    """Refuse a `Periodic`, anywhere in a pytree, with more harmonics than are tabulated."""
    least = SHORTEST_PERIODIC
    for node in jax.tree.leaves(kernels, is_leaf=lambda node: isinstance(node, Periodic)):
        if isinstance(node, Periodic):
            rule = f"at least {least:.2g} for sample_functions; use sample"
            require(node.lengthscale, lambda v: v >= least, "Periodic's lengthscale", rule)
