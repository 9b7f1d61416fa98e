"""Labels of two classes."""

from typing import ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxkern.likelihoods.base import Likelihood
from jaxkern.numerics.execution.programs import program
from jaxkern.prediction import Prediction


class Bernoulli(Likelihood):
    """Labels 0 and 1, or False and True, with P(y = 1 | f) = 1 / (1 + exp(−f))."""

    _rule: ClassVar[str] = (
        "0 or 1 (or False or True) for Bernoulli. For other labels, such as -1 and 1, pass "
        "y == positive_label"
    )

    def _allows(self, y: Array) -> Array:
        return (y == 0) | (y == 1)

    def _log_density(self, y: Array, f: Array) -> Array:
        return y * jax.nn.log_sigmoid(f) + (1 - y) * jax.nn.log_sigmoid(-f)

    def _slope(self, y: Array, f: Array) -> Array:
        return y * jax.nn.sigmoid(-f) - (1 - y) * jax.nn.sigmoid(f)

    def _log_curvature(self, f: Array) -> Array:
        return jax.nn.log_sigmoid(f) + jax.nn.log_sigmoid(-f)

    def _guess(self, y: Array) -> Array:
        return 2 * y - 1

    def _chances(self, latent: Prediction) -> tuple[Array, Array]:
        """P(y = 0) and P(y = 1). The rarer is integrated, so that both keep their digits."""
        negative = latent.mean < 0
        rare = jnp.exp(self._log_marginal(latent, negative.astype(latent.mean.dtype)))
        return jnp.where(negative, 1 - rare, rare), jnp.where(negative, rare, 1 - rare)

    def _moments(self, latent: Prediction) -> tuple[Array, Array, None]:
        if latent.covariance is not None:
            raise ValueError(
                "full_covariance=True with noisy=True has no closed form for Bernoulli labels. "
                "Leave out one of them, or take jax.nn.sigmoid of joint draws from sample."
            )
        zero, one = self._chances(latent)
        return one, zero * one, None

    @program
    def _ends(self, latent: Prediction, tail: Array) -> tuple[Array, Array]:
        zero, one = self._chances(latent)
        unknown = 0 * (one + tail)  # carries a NaN through the comparisons
        return (zero < tail) + unknown, (one > tail) + unknown
