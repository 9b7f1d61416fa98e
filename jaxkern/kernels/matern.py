"""The Matérn kernel of any smoothness."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array, Float

from jaxkern.core.inputs import concrete
from jaxkern.core.parameters import Parameter, scalar
from jaxkern.core.precision import matmul
from jaxkern.kernels.spectra import Frequencies, Source, scale_mixture
from jaxkern.kernels.stationary import Radial

# The Matérn correlation of any smoothness ν, with its derivatives of every order.
#
# It is a mixture of Gaussians: f₀(z) at z = r²/2, where fₖ(z) = E[W⁻ᵏ exp(−z/W)] and
# W ~ Gamma(ν)/ν. So the slope of fₖ in z is −fₖ₊₁, and no difference of Bessel functions cancels.
# Quadrature gives log fₖ at a fixed set of points, and Chebyshev pieces in log z carry it to each
# pair of rows. That keeps its relative accuracy from z = 0 to underflow.


_DEPTH = 38.0  # the quadrature ends where its integrand has fallen by this many e-folds
_NODES, _WEIGHTS = np.polynomial.legendre.leggauss(96)

# The pieces are of equal length in asinh(log z / 8), and cover z from 1e-308 to 1e15.
_FIRST, _LENGTH, _PIECES, _DEGREE = -5.2, 0.125, 59, 13
_POINTS = np.polynomial.chebyshev.chebpts1(_DEGREE + 1)
_LOG_Z = 8 * np.sinh(_FIRST + _LENGTH * (np.arange(_PIECES) + (1 + _POINTS[:, None]) / 2))
_TO_SERIES = np.linalg.inv(np.polynomial.chebyshev.chebvander(_POINTS, _DEGREE))


def _window(log_z: Array, k: Array, nu: Array) -> tuple[Array, Float[Array, "2 n"]]:
    """The integrand's peak in log W, and how far it reaches to the right and to the left.

    At a distance u it has fallen by a·(eᵘ − 1 − u) + b·(e⁻ᵘ − 1 + u), where a − b = ν − k and
    ab = νz. Each of the two terms bounds the reach.
    """
    half, product = jnp.log(jnp.abs(nu - k) / 2), jnp.log(nu) + log_z
    larger = jnp.logaddexp(half, jnp.logaddexp(2 * half, product) / 2)
    both = jnp.stack([larger, product - larger])
    log_ab = jnp.where(nu >= k, both, both[::-1])
    depth = math.log(_DEPTH) - log_ab
    gentle = jnp.logaddexp(depth, (depth + math.log(2)) / 2)
    return log_ab[0] - jnp.log(nu), jnp.minimum(jax.nn.softplus(gentle), jnp.exp(gentle[::-1]))


def _log_integral(log_z: Float[Array, " n"], k: Float[Array, " n"], nu: Array) -> Array:
    """log fₖ, plus a function of ν alone. The nodes crowd towards both ends, which are steep."""
    peak, reach = _window(log_z, k, jax.lax.stop_gradient(nu))
    nodes, weights = (jnp.asarray(v, nu.dtype) for v in ((1 + _NODES) / 2, _WEIGHTS))
    sides, growth = np.array([[1], [-1]], nu.dtype), jnp.log1p(jnp.sum(reach, axis=0) / 8)[:, None]
    inwards = 4 * jnp.expm1(growth * nodes)
    t = (peak + sides * reach)[..., None] - sides[..., None] * inwards

    def exponent(t: Array) -> Array:
        return -nu * (jnp.expm1(t) - t) - k[:, None] * t - jnp.exp(log_z[:, None] - t)

    top = jax.lax.stop_gradient(exponent(peak[:, None]))
    terms = jnp.exp(exponent(t) - top) * (4 + inwards) * growth * weights
    return top[:, 0] + jnp.log(jnp.sum(terms, axis=(0, 2)))


def _series(k: int, nu: Array) -> Float[Array, "terms pieces"]:
    """The Chebyshev coefficients of log fₖ. One further integral, f₀(0) = 1, normalises it."""
    log_z, orders = np.append(_LOG_Z, -np.inf), np.append(np.full(_LOG_Z.size, k), 0)
    logs = _log_integral(jnp.asarray(log_z, nu.dtype), jnp.asarray(orders, nu.dtype), nu)
    return matmul(jnp.asarray(_TO_SERIES, nu.dtype), (logs[:-1] - logs[-1]).reshape(_LOG_Z.shape))


def _interpolated(series: Array, z: Array) -> Array:
    """The series at each z > 0, by Clenshaw's recurrence."""
    place = jnp.clip((jnp.arcsinh(jnp.log(z) / 8) - _FIRST) / _LENGTH, 0, _PIECES)
    piece = jnp.clip(place.astype(jnp.int32), 0, _PIECES - 1)
    x, b1, b2 = 2 * (place - piece) - 1, jnp.zeros_like(place), jnp.zeros_like(place)
    for j in range(_DEGREE, 0, -1):
        b1, b2 = series[j].at[piece].get(mode="clip") + 2 * x * b1 - b2, b1
    return series[0].at[piece].get(mode="clip") + x * b1 - b2


def _at_zero(k: int, nu: Array) -> Array:
    """E[W⁻ᵏ]. Where that is infinite, zero gives the kernel the mean of its slopes at a corner."""
    safe = jnp.where(nu > k, nu, k + 1)
    return jnp.where(nu > k, math.prod(safe / (safe - j) for j in range(1, k + 1)), 0 * nu)


def _plain(z: Array, nu: Array, k: int) -> Array:
    # JAX drops a derivative rule when it splits a loop, so the series keeps the slopes at zero.
    near = _at_zero(k, nu) - z * (_at_zero(k + 1, nu) - z / 2 * _at_zero(k + 2, nu))
    away = jnp.exp(_interpolated(_series(k, nu), jnp.where(z == 0, 1, z)))
    return jnp.where(z == 0, near, away)


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def _mixture(z: Array, nu: Array, k: int) -> Array:
    return _plain(z, nu, k)


def _mixture_jvp(k: int, primals: Any, tangents: Any) -> tuple[Array, Array]:
    (z, nu), (dz, dnu) = primals, tangents
    value = _mixture(z, nu, k)
    change = jnp.zeros_like(value)
    if not isinstance(dz, SymbolicZero):
        change -= _mixture(z, nu, k + 1) * dz
    if not isinstance(dnu, SymbolicZero):
        change += jax.jvp(lambda nu: _plain(z, nu, k), (nu,), (jnp.ones_like(nu),))[1] * dnu
    return value, change


_mixture.defjvp(_mixture_jvp, symbolic_zeros=True)


def matern_correlation(r2: Array, nu: Float[Array, ""]) -> Array:
    """2¹⁻ᵛ aᵛ Kᵥ(a) / Γ(ν) at a = √(2ν·r²)."""
    return _mixture(r2 / 2, nu.astype(r2.dtype), 0)


class Matern(Radial):
    """variance · 2¹⁻ᵛ aᵛ Kᵥ(a) / Γ(ν), with a = √(2ν)·r, for any ν > 0, which `fit` trains.

    Its draws have ⌈ν⌉ − 1 derivatives. At ν = ½, 3/2 and 5/2 it equals `Matern12`, `Matern32` and
    `Matern52`, which are faster, and as ν grows it tends to `RBF`.

    Example:
        ```python
        K = jk.gram(jk.Matern(lengthscale=2.0, nu=0.8), [0.0, 1.0, 2.0])
        ```
    """

    nu: Parameter = scalar(1.5)

    @property
    def _smoothness(self) -> Any:  # type: ignore[override]
        nu = concrete(self.nu)
        return jnp.ceil(jax.lax.stop_gradient(self.nu)) - 1 if nu is None else math.ceil(nu) - 1

    def _profile(self, r2: Array) -> Array:
        return matern_correlation(r2, self.nu)

    def _diagonal(self, F: Array) -> Array:
        return super()._diagonal(F) + 0 * self.nu  # which carries a NaN

    def _spectrum(self, source: Source, d: int) -> Frequencies:
        return self._in_units(scale_mixture(source, d, self.nu, -0.5))
