"""Counts."""

import math
from typing import ClassVar

import jax.numpy as jnp
from jaxtyping import Array

from jaxkern.host import namespace
from jaxkern.likelihoods.base import Likelihood, each_entry
from jaxkern.numerics.execution.programs import program
from jaxkern.numerics.linalg.cholesky import add_diagonal
from jaxkern.numerics.mixtures import count_quantile, log_gamma_density
from jaxkern.prediction import Prediction


class Poisson(Likelihood):
    """Counts 0, 1, 2, … with rate exp(f)."""

    _rule: ClassVar[str] = (
        "a count (a whole number, 0 or more) for Poisson. For rates or other real numbers, use GP"
    )

    def _allows(self, y: Array) -> Array:
        return (y >= 0) & (y % 1 == 0)

    def _log_density(self, y: Array, f: Array) -> Array:
        # y f − exp f − log y!, without the cancellation of three terms as large as y log y.
        f, count = _capped(f), jnp.where(y == 0, 1, y)
        positive = log_gamma_density(count, f - jnp.log(count)) - jnp.log(count)
        return jnp.where(y == 0, -jnp.exp(f), positive)

    def _slope(self, y: Array, f: Array) -> Array:
        return y - jnp.exp(_capped(f))

    def _log_curvature(self, f: Array) -> Array:
        return _capped(f)

    def _guess(self, y: Array) -> Array:
        return namespace(y).log(y + 0.5)

    def _moments(self, latent: Prediction) -> tuple[Array, Array, Array | None]:
        rate, covariance = jnp.exp(latent.mean + latent.variance / 2), latent.covariance
        if covariance is not None:
            column = rate.reshape(len(covariance))
            covariance = add_diagonal(jnp.outer(column, column) * jnp.expm1(covariance), column)
        return rate, rate + rate**2 * jnp.expm1(latent.variance), covariance

    @program
    def _ends(self, latent: Prediction, tail: Array) -> tuple[Array, Array]:
        lower, upper = (
            each_entry(count_quantile, tail, jnp.asarray(side, tail.dtype), latent.mean, latent.std)
            for side in (1, -1)
        )
        return lower, upper


def _capped(f: Array) -> Array:
    """Keep exp f finite, so that a density which underflows has a derivative of zero, not NaN."""
    return jnp.minimum(f, 0.8 * math.log(jnp.finfo(f.dtype).max))
