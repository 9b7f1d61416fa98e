"""Real observations that are positive, or between zero and one."""

from typing import ClassVar, Self

import jax
import jax.numpy as jnp
from jax.scipy.special import logit, ndtri
from jaxtyping import Array

from jaxkern.core.arrays import namespace
from jaxkern.core.errors import corner
from jaxkern.core.parameters import Parameter, Scales, replace, scalar
from jaxkern.likelihoods.base import Likelihood
from jaxkern.likelihoods.crossing import Crossed, Crossing
from jaxkern.likelihoods.mixtures import average_cdf, capped, sigmoid_moments
from jaxkern.likelihoods.observed import Moments, log_link_moments, over_rows, refuse_covariance
from jaxkern.likelihoods.pooled import quantiles
from jaxkern.likelihoods.tails import log_ratio_density, log_ratio_tail
from jaxkern.prediction import Prediction
from jaxkern.runtime.loops import select


class Gamma(Crossed):
    """Positive numbers, such as costs or waiting times, with mean μ = exp(f).

    Attributes:
        shape: The variance is μ² / shape. At 1, y is exponential.
    """

    shape: Parameter = scalar()

    _rule: ClassVar[str] = "positive for Gamma. For exact zeros, use ZeroInflated(Gamma())"
    _is_log_concave: ClassVar[bool] = True

    def log_density(self, y: Array, f: Array) -> Array:
        """log p(y | f)."""
        return log_ratio_density(self.shape, None, jnp.log(y) - f) - jnp.log(y)

    def _allows(self, y: Array) -> Array:
        return y > 0

    def _guess(self, y: Array) -> Array:
        return namespace(y).log(y)

    def _start(self, scales: Scales) -> Self:
        return replace(self, shape=select(scales.variance > 0, 1 / scales.variance, self.shape))

    def _conditional_moments(self, f: Array) -> tuple[Array, Array]:
        return jnp.exp(f), jnp.exp(2 * f) / self.shape

    def _crossing(self, y: Array) -> Crossing:
        centre = jnp.where(y <= 0, -jnp.inf, jnp.log(jnp.where(y <= 0, 1, y)))
        return Crossing(self.shape, None, centre, -1)

    def _log_curvature(self, y: Array, f: Array) -> Array:
        return jnp.log(self.shape) + capped(jnp.log(y) - f)

    def _expected(self, y: Array, mean: Array, variance: Array) -> Array:
        return self.log_density(y, mean - variance / 2) - self.shape * variance / 2

    def _moments(self, latent: Prediction) -> Moments:
        return log_link_moments(latent, 1 / self.shape, counts=False)


class Beta(Likelihood):
    """Shares strictly between 0 and 1, with mean μ = 1 / (1 + exp(−f)).

    Attributes:
        precision: The variance is μ(1 − μ) / (1 + precision).
    """

    precision: Parameter = scalar()

    _rule: ClassVar[str] = (
        "strictly between 0 and 1 for Beta. For exact zeros, use ZeroInflated(Beta()), and for "
        "successes out of trials, Binomial"
    )
    _is_log_concave: ClassVar[bool] = False

    def log_density(self, y: Array, f: Array) -> Array:
        """log p(y | f)."""
        return log_ratio_density(*self._as_ratio(logit(y), f)) - jnp.log(y) - jnp.log1p(-y)

    def _as_ratio(self, log_odds: Array, f: Array) -> tuple[Array, Array, Array]:
        """The shapes of the gamma variables whose ratio is y's odds, and its δ."""
        f = -capped(-capped(3 * f)) / 3  # so that neither shape underflows, nor its square
        a, b = (self.precision * jax.nn.sigmoid(x) for x in (f, -f))
        return a, b, log_odds - f

    def _allows(self, y: Array) -> Array:
        return (y > 0) & (y < 1)

    def _guess(self, y: Array) -> Array:
        return namespace(y).log(y / (1 - y))

    def _start(self, scales: Scales) -> Self:
        found = select(scales.variance > 0, 4 / scales.variance, self.precision)
        return replace(self, precision=found)

    def _conditional_moments(self, f: Array) -> tuple[Array, Array]:
        return jax.nn.sigmoid(f), jax.nn.sigmoid(f) * jax.nn.sigmoid(-f) / (1 + self.precision)

    def _log_tail(self, y: Array, f: Array, side: Array) -> Array:
        is_outside = (y <= 0) | (y >= 1)
        found = log_ratio_tail(*self._as_ratio(logit(jnp.where(is_outside, 0.5, y)), f), side)
        return jnp.where(is_outside, jnp.where((y <= 0) == (side > 0), 0, -jnp.inf), found)

    def _moments(self, latent: Prediction) -> Moments:
        refuse_covariance(self, latent)
        mean, within, between = over_rows(sigmoid_moments, latent)
        return mean, within / (1 + self.precision) + between, None

    def _ends(self, latent: Prediction, tail: Array) -> tuple[Array, Array]:
        # The log odds are nearly normal, so a few of their costly cdfs take the place of bisection.
        held, fixed, levels = jax.lax.stop_gradient((self, latent, jnp.stack([tail, 1 - tail])))

        def one(mean: Array, variance: Array, std: Array) -> tuple[Array, ...]:
            def cdf(t: Array) -> Array:
                def at(f: Array) -> Array:
                    return jnp.exp(log_ratio_tail(*held._as_ratio(t, f), -jnp.ones_like(t)))

                return average_cdf(at, mean, std)

            a, b, _ = held._as_ratio(mean, mean)
            guesses = mean + ndtri(levels) * jnp.sqrt(variance + 1 / a + 1 / b)
            return tuple(jax.nn.sigmoid(quantiles(jax.vmap(cdf), guesses, levels, False)))

        unknown = corner(1, jnp.sum(latent.mean + latent.variance), jnp.asarray(True))
        lower, upper = over_rows(one, fixed)
        return lower + unknown, upper + unknown
