"""Kernels that are polynomials in x·z."""

from typing import Any, Self

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array

from jaxkern.inputs import as_count
from jaxkern.kernels.base import Kernel
from jaxkern.kernels.spectra import Frequencies
from jaxkern.kernels.waves import Plane
from jaxkern.numerics.precision import matmul
from jaxkern.numerics.uniforms import Source
from jaxkern.parameters import Parameter, Scales, amount, scalar


class Constant(Kernel):
    """variance, whatever the points: a random intercept."""

    variance: Parameter = scalar(units="y2")

    def __call__(self, x: Array, z: Array) -> Array:
        return self.variance

    def _spectrum(self, source: Source, d: int) -> Frequencies:
        amplitude = jnp.full(source.count, jnp.sqrt(self.variance))
        return jnp.zeros((source.count, d), amplitude.dtype), amplitude


class Linear(Kernel):
    """variance · x·z: a random plane through the origin."""

    variance: Parameter = scalar(units="y2")

    def __call__(self, x: Array, z: Array) -> Array:
        return self.variance * matmul(x, z)

    def _draw(self, source: Source, d: int, variance: Any) -> Plane:
        return Plane(jnp.sqrt(variance * self.variance) * source.normal(d)[0])

    def _start(self, scales: Scales) -> Self:
        return self._with_variance(scales)


class Polynomial(Kernel):
    """variance · (x·z + offset)^degree.

    The degree is a static positive integer. An offset of zero is structure, and is not trained.
    """

    degree: int = eqx.field(static=True, converter=lambda p: as_count(p, "degree"))
    offset: Parameter = scalar(units="x2", may_be_zero=True)
    variance: Parameter = scalar(units="y2")

    def __call__(self, x: Array, z: Array) -> Array:
        return self.variance * jnp.power(matmul(x, z) + amount(self.offset), self.degree)

    def _start(self, scales: Scales) -> Self:
        return super()._start(scales)._with_variance(scales)
