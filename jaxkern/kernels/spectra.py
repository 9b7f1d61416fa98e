"""Random frequencies of stationary kernels: ω and a with E[a² cos(ω·τ)] = k(τ), by Bochner.

A posterior's variance lies in the high frequencies, which the prior seldom draws. So frequencies
come from stratified proposals with heavier tails, and the amplitudes a carry importance weights.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxkern.inputs import require
from jaxkern.kernels.algebra import Power, Product, Scaled, Sum
from jaxkern.kernels.base import Kernel
from jaxkern.kernels.dot_product import Constant
from jaxkern.kernels.spectral_mixture import SpectralMixture
from jaxkern.kernels.stationary import (
    RBF,
    Matern12,
    Matern32,
    Matern52,
    Periodic,
    RationalQuadratic,
)
from jaxkern.kernels.wrappers import Columns
from jaxkern.numerics.mixtures import log_gamma_density
from jaxkern.numerics.uniforms import Source

Frequencies: TypeAlias = tuple[Float[Array, "count d"], Float[Array, " count"]]

_HARMONICS = 4096
_SHORTEST = 8 / _HARMONICS  # Periodic's harmonics spread over 1 / lengthscale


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


def _normal(source: Source, d: int) -> Frequencies:
    z = source.normal(d)
    delta, amplitude = _gamma(source, jnp.asarray(d / 2, z.dtype))
    squares = jnp.maximum(jnp.sum(z**2, axis=1), jnp.finfo(z.dtype).tiny)
    return z * (jnp.sqrt(d * jnp.exp(delta)) * jax.lax.rsqrt(squares))[:, None], amplitude


def _rbf(kernel: RBF, source: Source, d: int) -> Frequencies:
    omega, amplitude = _normal(source, d)
    return omega * kernel._scale(d), amplitude * jnp.sqrt(kernel.variance)


def _scale_mixture(kernel: Any, source: Source, d: int, *, shape: Any, power: float) -> Frequencies:
    """RBFs whose frequencies are multiplied by (G / shape)^power."""
    # A Matérn kernel's high frequencies come from small G, and matter over many decades.
    shape = jnp.asarray(shape, kernel.variance.dtype)
    delta, amplitude = _gamma(source, shape, 4 if power < 0 else 0)
    omega = source.normal(d) * jnp.exp(power * delta)[:, None]
    return omega * kernel._scale(d), amplitude * jnp.sqrt(kernel.variance)


def _rational(kernel: RationalQuadratic, source: Source, d: int) -> Frequencies:
    return _scale_mixture(kernel, source, d, shape=kernel.alpha, power=0.5)


def _periodic(kernel: Periodic, source: Source, d: int) -> Frequencies:
    # exp(κ(cos θ − 1)) = Σ e^−κ Iₖ(κ) cos kθ over all integers k, with κ = 1 / lengthscale².
    (frequency, scale), dtype = kernel._rates(d), kernel.variance.dtype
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
    amplitude = jnp.sqrt(kernel.variance) * jnp.exp(0.5 * jnp.sum(weights, axis=0))
    amplitude = jnp.where(jnp.max(scale) * _SHORTEST <= 1, amplitude, jnp.nan)
    return 2 * frequency * jnp.asarray(harmonics, dtype)[picks.T], amplitude


def _spectral_mixture(kernel: SpectralMixture, source: Source, d: int) -> Frequencies:
    (centre, scale), (omega, amplitude) = kernel._rates(d), _normal(source, d)
    q, signs = source.turns(len(centre)), jnp.where(source.uniform(d) < 0.5, -1, 1)
    amplitude *= jnp.sqrt(len(centre) * kernel.variance[q])
    return signs * centre[q] + omega * scale[q], amplitude


def _constant(kernel: Constant, source: Source, d: int) -> Frequencies:
    amplitude = jnp.full(source.count, jnp.sqrt(kernel.variance))
    return jnp.zeros((source.count, d), amplitude.dtype), amplitude


def _sum(kernel: Sum, source: Source, d: int) -> Frequencies:
    parts = [spectrum(part, source, d) for part in kernel.kernels]
    chosen = source.turns(len(parts)), jnp.arange(source.count)
    omega, amplitude = (jnp.stack(values)[chosen] for values in zip(*parts, strict=True))
    return omega, len(parts) ** 0.5 * amplitude


def _product(kernel: Product | Power, source: Source, d: int) -> Frequencies:
    # The frequencies of factors add. Their strata are paired at random.
    parts = kernel.kernels if isinstance(kernel, Product) else (kernel.kernel,) * kernel.exponent
    omega, amplitude = spectrum(parts[0], source, d)
    for part in parts[1:]:
        (shift, factor), order = spectrum(part, source, d), jnp.argsort(source.uniform(1)[:, 0])
        omega, amplitude = omega + shift[order], amplitude * factor[order]
    return omega, amplitude


def _scaled(kernel: Scaled, source: Source, d: int) -> Frequencies:
    omega, amplitude = spectrum(kernel.kernel, source, d)
    return omega, amplitude * jnp.sqrt(kernel.variance)


def _columns(kernel: Columns, source: Source, d: int) -> Frequencies:
    columns = kernel._map(jnp.arange(d)[None])[0]
    omega, amplitude = spectrum(kernel.kernel, source, len(columns))
    return jnp.zeros((source.count, d), omega.dtype).at[:, columns].add(omega), amplitude


# By exact type, because a subclass may have another formula.
_SPECTRA: dict[type, Callable[..., Frequencies]] = {
    RBF: _rbf,
    Matern12: functools.partial(_scale_mixture, shape=0.5, power=-0.5),
    Matern32: functools.partial(_scale_mixture, shape=1.5, power=-0.5),
    Matern52: functools.partial(_scale_mixture, shape=2.5, power=-0.5),
    RationalQuadratic: _rational,
    Periodic: _periodic,
    SpectralMixture: _spectral_mixture,
    Constant: _constant,
    Sum: _sum,
    Product: _product,
    Power: _product,
    Scaled: _scaled,
    Columns: _columns,
}


def spectrum(kernel: Kernel, source: Source, d: int) -> Frequencies:
    """`source.count` frequencies in d columns, and their amplitudes, for a cast kernel."""
    if type(kernel) not in _SPECTRA:
        raise ValueError(
            f"The kernel holds a {type(kernel).__name__} where a known spectrum is needed. "
            "sample_functions takes RBF, Matern12, Matern32, Matern52, RationalQuadratic, "
            "Periodic, SpectralMixture and Constant, with their sums, scalings, products and "
            "Columns, and also Linear and Warped outside a product. For any other, use sample."
        )
    return _SPECTRA[type(kernel)](kernel, source, d)


def require_harmonics(kernels: Any) -> None:
    """Refuse a `Periodic`, anywhere in a pytree, with more harmonics than are tabulated."""
    for node in jax.tree.leaves(kernels, is_leaf=lambda node: isinstance(node, Periodic)):
        if isinstance(node, Periodic):
            rule = f"at least {_SHORTEST:.2g} for sample_functions; use sample"
            require(node.lengthscale, lambda v: v >= _SHORTEST, "Periodic's lengthscale", rule)
