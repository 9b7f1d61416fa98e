"""Kernels that are polynomials in x·z."""

from collections.abc import Hashable
from typing import Any, ClassVar, Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxkern.host import select
from jaxkern.inputs import as_count
from jaxkern.kernels.base import Kernel
from jaxkern.kernels.derived.spectra import Frequencies
from jaxkern.kernels.derived.waves import Plane
from jaxkern.numerics.precision import matmul
from jaxkern.numerics.series.chains import Chain, Powers
from jaxkern.numerics.uniforms import Source
from jaxkern.parameters import Parameter, Scales, amount, replace, scalar


class Constant(Kernel):
    """variance, whatever the points: a random intercept."""

    variance: Parameter = scalar(units="y2")

    def __call__(self, x: Array, z: Array) -> Array:
        return self.variance

    def _integrals(self, centers: Array, a: Array, b: Array) -> Array:
        return jnp.full(len(centers), self.variance * (b - a))

    def _double_integral(self, first: Array, second: Array) -> Array:
        return self.variance * (first[1] - first[0]) * (second[1] - second[0])

    def _spectrum(self, source: Source, d: int) -> Frequencies:
        amplitude = jnp.full(source.count, jnp.sqrt(self.variance))
        return jnp.zeros((source.count, d), amplitude.dtype), amplitude

    def _markov(self) -> list[Chain]:
        return [Chain(self.variance)]

    def _coordinates(self, X: Array, names: tuple[Hashable, ...]) -> dict[Hashable, Array]:
        return {}


class Linear(Kernel):
    """variance · x·z: a random plane through the origin."""

    variance: Parameter = scalar(units="y2")

    _has_second_guess: ClassVar[bool] = True

    def __call__(self, x: Array, z: Array) -> Array:
        return self.variance * matmul(x, z)

    def _integrals(self, centers: Array, a: Array, b: Array) -> Array:
        return self.variance * centers[:, 0] * (b - a) * (b + a) / 2

    def _double_integral(self, first: Array, second: Array) -> Array:
        return self._integrals(jnp.mean(second)[None, None], *first)[0] * (second[1] - second[0])

    def _draw(self, source: Source, d: int, variance: Any) -> Plane:
        return Plane(jnp.sqrt(variance * self.variance) * source.normal(d)[0])

    def _markov(self) -> list[Chain]:
        return [Chain(self.variance, bases=(Powers(1, None),))]

    def _start(self, scales: Scales) -> Self:
        return _far_from_zero(self._with_variance(scales), scales, 1)


class Polynomial(Kernel):
    """variance · (x·z + offset)^degree.

    The degree is a static positive integer. An offset of zero is structure, and is not trained.
    """

    degree: int = eqx.field(static=True, converter=lambda p: as_count(p, "degree"))
    offset: Parameter = scalar(units="x2", may_be_zero=True)
    variance: Parameter = scalar(units="y2")

    _has_second_guess: ClassVar[bool] = True

    def __call__(self, x: Array, z: Array) -> Array:
        return self.variance * jnp.power(matmul(x, z) + amount(self.offset), self.degree)

    def _markov(self) -> list[Chain]:
        offset = self.offset if eqx.is_array(self.offset) else None
        return [Chain(self.variance, bases=(Powers(self.degree, offset),))]

    def _start(self, scales: Scales) -> Self:
        return _far_from_zero(super()._start(scales)._with_variance(scales), scales, self.degree)


def _far_from_zero(kernel: Any, scales: Scales, degree: int) -> Any:
    """For a second guess, the variance at which the highest power alone varies as much as y does.

    On inputs such as years, a kernel that is only as large as y's variance is all but constant.
    """
    X = scales.X.astype(kernel.variance.dtype)
    value = scales.variance / (X - X[0]).var(axis=0).sum() ** degree
    usable = (scales.attempt > 2) & (value > 0) & (value < np.inf)
    return replace(kernel, variance=select(usable, value, kernel.variance))
