"""Random functions with a kernel's covariance, from random frequencies of its spectrum."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxkern.core.parameters import Module
from jaxkern.core.precision import log_gamma_density, matmul
from jaxkern.runtime.tiles import map_rows


@dataclasses.dataclass(frozen=True)
class Source:
    """Fresh random numbers at each call, in `count` rows."""

    count: int
    uniform: Callable[[int], Float[Array, "count k"]]  # k columns, strictly between 0 and 1

    def normal(self, k: int) -> Float[Array, "count k"]:
        """Standard normals, by Box and Muller's method."""
        return jnp.sqrt(-2 * jnp.log(self.uniform(k))) * jnp.cos(math.pi * self.uniform(k))

    def stratified(self) -> Float[Array, " count"]:
        """One uniform number from each of `count` equal parts of (0, 1)."""
        u = self.uniform(1)[:, 0]
        u = (jnp.arange(self.count, dtype=u.dtype) + u) / self.count
        return jnp.minimum(u, 1 - jnp.finfo(u.dtype).eps)

    def turns(self, choices: int) -> Int[Array, " count"]:
        """Choices in rotation, each of which is uniform."""
        return (jnp.arange(self.count) + (choices * self.uniform(1)[0]).astype(int)) % choices


def repeat(
    fn: Callable[[Source], Any], key: PRNGKeyArray, batch: tuple[int, ...], count: int, dtype: Any
) -> Any:
    """A batch of independent results of `fn`. A first trace counts the numbers that it takes."""
    widths: list[int] = []

    def record(k: int) -> Array:
        widths.append(k)
        return jnp.zeros((count, k), dtype)

    def one(numbers: Array) -> Any:
        pieces = iter(jnp.split(numbers, np.cumsum(widths)[:-1]))
        return fn(Source(count, lambda k: next(pieces).T))

    jax.eval_shape(lambda: fn(Source(count, record)))
    shape = math.prod(batch), sum(widths), count
    # The barriers keep the compiler from running the generator itself, or copying it to each use.
    flat = jax.random.uniform(jax.lax.optimization_barrier(key), (math.prod(shape),), dtype)
    numbers = jax.lax.optimization_barrier(jnp.maximum(flat, jnp.finfo(dtype).eps / 2))
    results = jax.vmap(one)(numbers.reshape(shape))
    return jax.tree.map(lambda leaf: leaf.reshape(batch + leaf.shape[1:]), results)


# Random frequencies of stationary kernels: ω and a with E[a² cos(ω·τ)] = k(τ), by Bochner.
#
# A posterior's variance lies in the high frequencies, which the prior seldom draws. So frequencies
# come from stratified proposals with heavier tails, and the amplitudes a carry importance weights.


Frequencies: TypeAlias = tuple[Float[Array, "count d"], Float[Array, " count"]]

_HARMONICS = 4096
SHORTEST_PERIODIC = 8 / _HARMONICS  # Periodic's harmonics spread over 1 / lengthscale


def _gamma(source: Source, shape: Array, least_width: float = 0) -> tuple[Array, Array]:
    """log(G / shape) for G ~ Gamma(shape), and amplitudes.

    The proposal falls exponentially on both sides of 0, on the left over `least_width` or more.
    """
    u, held = source.stratified(), jax.lax.stop_gradient(shape)
    left = jnp.maximum(1 / held + held**-0.5, least_width)
    width = jnp.where(u < 0.5, -left, 1.5 * jnp.log1p(held**-0.5))
    tail = jnp.minimum(u, 1 - u)
    delta = -width * jnp.log(2 * tail)
    return delta, jnp.exp(0.5 * (log_gamma_density(shape, delta) - jnp.log(tail / jnp.abs(width))))


def normal_frequencies(source: Source, d: int) -> Frequencies:
    """The spectrum of an RBF with unit lengthscale and variance."""
    z = source.normal(d)
    delta, amplitude = _gamma(source, jnp.asarray(d / 2, z.dtype))
    squares = jnp.maximum(jnp.sum(z**2, axis=1), float(np.finfo(np.float32).tiny))
    return z * (jnp.sqrt(d * jnp.exp(delta)) * jax.lax.rsqrt(squares))[:, None], amplitude


def scale_mixture(source: Source, d: int, shape: Array, power: float) -> Frequencies:
    """The spectrum of unit RBFs whose frequencies are multiplied by (G / shape)^power."""
    # A Matérn kernel's high frequencies come from small G, and matter over many decades.
    delta, amplitude = _gamma(source, shape, 4 if power < 0 else 0)
    return source.normal(d) * jnp.exp(power * delta)[:, None], amplitude


def periodic_harmonics(source: Source, scale: Float[Array, " d"]) -> Frequencies:
    """The spectrum of a periodic kernel with period 2π, unit variance and lengthscales 1/scale."""
    # exp(κ(cos θ − 1)) = Σ e^−κ Iₖ(κ) cos kθ over all integers k, with κ = 1 / lengthscale².
    d, dtype = len(scale), scale.dtype
    harmonics = np.arange(1 - _HARMONICS, _HARMONICS)

    def ratio(above: Array, k: Array) -> tuple[Array, Array]:
        return (1 / (2 * k / scale**2 + above),) * 2  # Iₖ / Iₖ₋₁

    orders = jnp.arange(1, _HARMONICS, dtype=dtype)
    ratios = jax.lax.scan(ratio, jnp.zeros_like(scale), orders, reverse=True)[1]
    logs = jnp.pad(jnp.cumsum(jnp.log(ratios), axis=0), ((1, 0), (0, 0)))[np.abs(harmonics)].T
    # The columns' weights multiply, so the more there are, the less each proposal is widened.
    proposal = jax.nn.log_softmax(jax.lax.stop_gradient(logs) * (1 - 0.75 / d**0.5))

    total = jnp.cumsum(jnp.exp(proposal), axis=1)
    u = source.stratified()[None] if d == 1 else source.uniform(d).T
    picks = jax.vmap(jnp.searchsorted)(total, total[:, -1:] * u)
    weights = jnp.take_along_axis(jax.nn.log_softmax(logs) - proposal, picks, axis=1)
    amplitude = jnp.exp(0.5 * jnp.sum(weights, axis=0))
    amplitude = jnp.where(jnp.max(scale) * SHORTEST_PERIODIC <= 1, amplitude, jnp.nan)
    return jnp.asarray(harmonics, dtype)[picks.T], amplitude


def of_product(factors: Sequence[Any], source: Source, d: int) -> Frequencies:
    """The frequencies of factors add. Their strata are paired at random."""
    omega, amplitude = factors[0]._spectrum(source, d)
    for factor in factors[1:]:
        (shift, weight), order = factor._spectrum(source, d), jnp.argsort(source.uniform(1)[:, 0])
        omega, amplitude = omega + shift[order], amplitude * weight[order]
    return omega, amplitude


# Random functions with a kernel's covariance: sums of waves, and planes.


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
