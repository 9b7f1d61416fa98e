"""Random functions with a kernel's covariance: sums of waves, and planes."""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxkern.kernels.derived.spectra import Frequencies
from jaxkern.numerics.execution.tiles import map_rows
from jaxkern.numerics.precision import matmul
from jaxkern.numerics.uniforms import Source
from jaxkern.parameters import Module

_TILE = 2**21  # cosines at a time


class Waves(Module):
    """Σⱼ amplitudeⱼ cos(frequencyⱼ·(x − origin) + phaseⱼ), for each of a batch of draws."""

    frequency: Float[Array, "*batch count d"]
    amplitude: Float[Array, "*batch count"]
    phase: Float[Array, "*batch count"]

    def __call__(self, X: Array, origin: Any) -> Float[Array, "*batch m"]:
        def tile(rows: Array) -> Array:
            angles = jnp.einsum("md,...jd->m...j", rows, self.frequency, precision="highest")
            return jnp.sum(self.amplitude * jnp.cos(angles + self.phase), axis=-1)

        return jnp.moveaxis(map_rows(tile, X - origin, max(1, _TILE // self.phase.size)), 0, -1)


class Plane(Module):
    """slope·x, for each of a batch of draws."""

    slope: Float[Array, "*batch d"]

    def __call__(self, X: Array, origin: Any) -> Float[Array, "*batch m"]:
        return matmul(self.slope, X.T)


class Term(NamedTuple):
    """An independent part of f: a kernel, the inputs that it sees, and a multiplier."""

    kernel: Any
    X: Array
    variance: Any


def random_waves(source: Source, spectrum: Frequencies, variance: Any) -> Waves:
    """One draw with these frequencies, whose covariance is multiplied by `variance`."""
    # A Rayleigh amplitude and a uniform phase make a Gaussian sine plus a Gaussian cosine.
    (omega, amplitude), (u, v) = spectrum, source.uniform(2).T
    radius = jnp.sqrt(-2 / source.count * jnp.log(u))
    return Waves(omega, variance**0.5 * amplitude * radius, 2 * math.pi * v)
