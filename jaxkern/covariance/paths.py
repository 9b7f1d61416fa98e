"""Draws from a kernel's prior as functions: a sum of random waves for each term of the kernel."""

import math
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from jaxkern.inputs import float_dtype
from jaxkern.kernels.algebra import Scaled, Sum
from jaxkern.kernels.base import Kernel
from jaxkern.kernels.dot_product import Linear
from jaxkern.kernels.spectra import spectrum
from jaxkern.kernels.wrappers import Columns, Warped
from jaxkern.numerics.precision import matmul
from jaxkern.numerics.tiles import map_rows
from jaxkern.numerics.uniforms import Source, repeat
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


def terms(kernel: Any, X: Array, variance: Any = 1.0) -> list[tuple[Kernel, Array, Any]]:
    """Each independent term of a kernel, with the inputs that it sees and its multiplier."""
    if type(kernel) is Sum:
        return [term for part in kernel.kernels for term in terms(part, X, variance)]
    if type(kernel) is Scaled:
        return terms(kernel.kernel, X, variance * kernel.variance)
    if type(kernel) in (Columns, Warped):
        return terms(kernel.kernel, kernel._map(X), variance)
    return [(kernel, X, variance)]


def _draw_term(source: Source, kernel: Kernel, X: Array, variance: Any) -> Waves | Plane:
    if type(kernel) is Linear:
        return Plane(jnp.sqrt(variance * kernel.variance) * source.normal(X.shape[1])[0])
    omega, amplitude = spectrum(kernel, source, X.shape[1])
    # A Rayleigh amplitude and a uniform phase make a Gaussian sine plus a Gaussian cosine.
    u, v = source.uniform(2).T
    radius = jnp.sqrt(-2 / source.count * jnp.log(u))
    return Waves(omega, variance**0.5 * amplitude * radius, 2 * math.pi * v)


def draw_paths(
    key: PRNGKeyArray, kernel: Kernel, X: Array, batch: tuple[int, ...], count: int
) -> tuple[Waves | Plane, ...]:
    """Independent draws with `count` waves a term, for inputs like X, whose values are not used.

    Each draw has frequencies of its own, so the draws' covariance is the kernel for any `count`.
    """
    parts = terms(kernel, X)

    def one(source: Source) -> tuple[Waves | Plane, ...]:
        return tuple(_draw_term(source, *term) for term in parts)

    return repeat(one, key, batch, count, float_dtype(X))


def path_values(
    kernel: Kernel, paths: tuple[Waves | Plane, ...], X: Array, origin: Array | None
) -> Float[Array, "*batch m"]:
    """The draws at the rows of X. Phases count from one row, so an offset costs no digits."""
    rows = [term[1] for term in terms(kernel, X)]
    origins = [0] * len(rows) if origin is None else [term[1] for term in terms(kernel, origin)]
    values = [path(x, start) for path, x, start in zip(paths, rows, origins, strict=True)]
    return sum(values[1:], values[0])
