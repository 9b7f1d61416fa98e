"""Labels of two classes."""

import functools
from typing import ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxkern.likelihoods.base import Likelihood
from jaxkern.numerics.expectations import expected_softplus
from jaxkern.numerics.mixtures import log_marginal
from jaxkern.prediction import Prediction


class Bernoulli(Likelihood):
    """Labels 0 and 1, or False and True, with P(y = 1 | f) = 1 / (1 + exp(−f))."""

    _rule: ClassVar[str] = (
        "0 or 1 (or False or True) for Bernoulli. For other labels, such as -1 and 1, pass "
        "y == positive_label"
    )
    _is_log_concave: ClassVar[bool] = True
    _is_discrete: ClassVar[bool] = True

    def log_density(self, y: Array, f: Array) -> Array:
        """log p(y | f)."""
        return jax.nn.log_sigmoid((2 * y - 1) * f)

    def _allows(self, y: Array) -> Array:
        return (y == 0) | (y == 1)

    def _guess(self, y: Array) -> Array:
        return 2 * y - 1

    def _slope(self, y: Array, f: Array) -> Array:
        return y * jax.nn.sigmoid(-f) - (1 - y) * jax.nn.sigmoid(f)

    def _log_curvature(self, y: Array, f: Array) -> Array:
        return jax.nn.log_sigmoid(f) + jax.nn.log_sigmoid(-f)

    def _expected(self, y: Array, mean: Array, variance: Array) -> Array:
        return -expected_softplus((1 - 2 * y) * mean, variance)

    def _log_average(self, y: Array, mean: Array, variance: Array, std: Array) -> Array:
        log_p = functools.partial(self.log_density, y)
        return log_marginal(log_p, mean, std, self._guess(y), jax.lax.rsqrt(1 + y))

    def _chances(self, latent: Prediction) -> tuple[Array, Array]:
        """P(y = 0) and P(y = 1). The rarer is integrated, so that both keep their digits."""
        negative = latent.mean < 0
        rare = jnp.exp(self._log_marginal(latent, negative.astype(latent.mean.dtype)))
        return jnp.where(negative, 1 - rare, rare), jnp.where(negative, rare, 1 - rare)

    def _moments(self, latent: Prediction) -> tuple[Array, Array, None]:
        self._refuse_covariance(latent)
        zero, one = self._chances(latent)
        return one, zero * one, None

    def _ends(self, latent: Prediction, tail: Array) -> tuple[Array, Array]:
        zero, one = self._chances(latent)
        unknown = 0 * (one + tail)  # carries a NaN through the comparisons
        return (zero < tail) + unknown, (one > tail) + unknown
