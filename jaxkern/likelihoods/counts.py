"""Counts: Poisson, and its mixture with a gamma variable."""

import functools
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxkern.core.arrays import namespace
from jaxkern.core.parameters import Parameter, scalar
from jaxkern.core.precision import log_gamma_density
from jaxkern.likelihoods.base import Likelihood
from jaxkern.likelihoods.mixtures import count_quantile, float_range, log_marginal, log_ratio_kernel
from jaxkern.likelihoods.observed import over_rows
from jaxkern.linalg.cholesky import add_diagonal
from jaxkern.prediction import Prediction


class Counts(Likelihood):
    """Counts with mean exp(f)."""

    _is_discrete: ClassVar[bool] = True

    @property
    def _rule(self) -> str:  # type: ignore[override]
        return (
            f"a count (a whole number, 0 or more) for {self._name}. For rates or other real "
            "numbers, use GP"
        )

    def _allows(self, y: Array) -> Array:
        return (y >= 0) & (y % 1 == 0)

    def _guess(self, y: Array) -> Array:
        return namespace(y).log(y + 0.5)


class Poisson(Counts):
    """Counts 0, 1, 2, … with rate exp(f)."""

    _is_log_concave: ClassVar[bool] = True

    def log_density(self, y: Array, f: Array) -> Array:
        """log p(y | f)."""
        # y f − exp f − log y!, without the cancellation of three terms as large as y log y.
        f, count = _capped(f), jnp.where(y == 0, 1, y)
        positive = log_gamma_density(count, f - jnp.log(count)) - jnp.log(count)
        return jnp.where(y == 0, -jnp.exp(f), positive)

    def _slope(self, y: Array, f: Array) -> Array:
        return y - jnp.exp(_capped(f))

    def _log_curvature(self, y: Array, f: Array) -> Array:
        return _capped(f)

    def _expected(self, y: Array, mean: Array, variance: Array) -> Array:
        return self.log_density(y, mean + variance / 2) - y * variance / 2

    def _log_average(self, y: Array, mean: Array, variance: Array, std: Array) -> Array:
        log_p = functools.partial(self.log_density, y)
        return log_marginal(log_p, mean, std, self._guess(y), jax.lax.rsqrt(1 + y))

    def _moments(self, latent: Prediction) -> tuple[Array, Array, Array | None]:
        return _count_moments(latent, None)

    def _ends(self, latent: Prediction, tail: Array) -> tuple[Array, Array]:
        return over_rows(functools.partial(_count_ends, tail, None), latent)


class NegativeBinomial(Counts):
    """Counts with mean μ = exp(f) and variance μ + dispersion·μ².

    Attributes:
        dispersion: The variance of a gamma factor on each row's rate. Near zero it is `Poisson`.
    """

    dispersion: Parameter = scalar()

    _is_log_concave: ClassVar[bool] = True

    def log_density(self, y: Array, f: Array) -> Array:
        """log p(y | f)."""
        # Its value at μ = y, and the fall from there, neither of which cancels.
        r, count = 1 / self.dispersion, jnp.where(y == 0, 1, y)
        a, b, both = (log_gamma_density(shape, 0 * r) for shape in (count, r, count + r))
        positive = a + b - both - jnp.log(count) + log_ratio_kernel(count, r, f - jnp.log(count))
        return jnp.where(y == 0, -r * jax.nn.softplus(f - jnp.log(r)), positive)

    def _slope(self, y: Array, f: Array) -> Array:
        odds = f + jnp.log(self.dispersion)
        return y * jax.nn.sigmoid(-odds) - jax.nn.sigmoid(odds) / self.dispersion

    def _log_curvature(self, y: Array, f: Array) -> Array:
        odds = f + jnp.log(self.dispersion)
        return jnp.log(y + 1 / self.dispersion) - jax.nn.softplus(odds) - jax.nn.softplus(-odds)

    def _moments(self, latent: Prediction) -> tuple[Array, Array, Array | None]:
        return _count_moments(latent, self.dispersion)

    def _ends(self, latent: Prediction, tail: Array) -> tuple[Array, Array]:
        return over_rows(functools.partial(_count_ends, tail, 1 / self.dispersion), latent)


def _capped(f: Array) -> Array:
    """Keep exp f finite, so that a density which underflows has a derivative of zero, not NaN."""
    return jnp.minimum(f, 0.8 * jnp.log(float_range(jnp.asarray(f * 1.0).dtype)[1]))


def _count_moments(latent: Prediction, dispersion: Any) -> tuple[Array, Array, Array | None]:
    rate, covariance = jnp.exp(latent.mean + latent.variance / 2), latent.covariance
    excess = jnp.expm1(latent.variance)
    own = rate + dispersion * rate**2 * (1 + excess) if dispersion is not None else rate
    if covariance is not None:
        covariance = add_diagonal(jnp.outer(rate, rate) * jnp.expm1(covariance), own.ravel())
    return rate, own + rate**2 * excess, covariance


def _count_ends(tail: Array, shape: Array | None, mean: Array, _: Array, std: Array) -> tuple:
    sides = jnp.asarray([1, -1], tail.dtype)
    return tuple(jax.vmap(lambda side: count_quantile(tail, side, mean, std, shape))(sides))
