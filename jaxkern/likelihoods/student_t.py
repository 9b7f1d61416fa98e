"""Noise with heavy tails."""

import math
from typing import ClassVar, Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxkern.host import select
from jaxkern.likelihoods.base import Likelihood
from jaxkern.numerics.expectations import expected_log1p_square
from jaxkern.numerics.linalg.cholesky import add_diagonal
from jaxkern.numerics.mixtures import half_width, log_gamma_density
from jaxkern.parameters import Parameter, Scales, replace, scalar
from jaxkern.prediction import Prediction


class StudentT(Likelihood):
    """y = f + scale·t, where t is Student's: regression that outliers hardly move.

    It needs `inference=Variational()`. A prediction's variance is infinite for df ≤ 2, and its
    mean is the centre of symmetry.

    Attributes:
        df: The degrees of freedom. 1 is Cauchy noise, and a large number is normal noise.
        scale: In the units of y.
    """

    df: Parameter = scalar(4.0)
    scale: Parameter = scalar()

    _is_log_concave: ClassVar[bool] = False

    def log_density(self, y: Array, f: Array) -> Array:
        """log p(y | f)."""
        return self._from_tail(jnp.log1p(((y - f) / self.scale) ** 2 / self.df))

    def _from_tail(self, tail: Array) -> Array:
        # log Γ(a + ½) − log Γ(a) − ½ log a, in a form that keeps its digits for a large a.
        a, zero = self.df / 2, 0 * self.df
        ratio = log_gamma_density(a, zero) - log_gamma_density(a + 0.5, zero)
        ratio += (a + 0.5) * jnp.log1p(0.5 / a) - 0.5
        return ratio - 0.5 * math.log(2 * math.pi) - jnp.log(self.scale) - (a + 0.5) * tail

    def _guess(self, y: Array) -> Array:
        return y

    def _start(self, scales: Scales) -> Self:
        return replace(self, scale=select(scales.variance > 0, scales.variance**0.5, self.scale))

    def _expected(self, y: Array, mean: Array, variance: Array) -> Array:
        unit = self.scale * jnp.sqrt(self.df)
        return self._from_tail(expected_log1p_square((y - mean) / unit, variance / unit**2))

    def _moments(self, latent: Prediction) -> tuple[Array, Array, Array | None]:
        finite, covariance = self.df > 2, latent.covariance
        noise = self.scale**2 * self.df / jnp.where(finite, self.df - 2, 1)
        noise += jnp.where(finite, 0, jnp.inf)
        covariance = None if covariance is None else add_diagonal(covariance, noise)
        return latent.mean, latent.variance + noise, covariance

    def _ends(self, latent: Prediction, tail: Array) -> tuple[Array, Array]:
        # The noise is normal, with a precision that is a gamma variable; δ is its logarithm.
        a = self.df / 2
        reach, places = 25 / a + 7 / jnp.sqrt(a), np.linspace(0, 1, 256, dtype=tail.dtype)
        lowest = jnp.maximum(-reach, -0.4 * math.log(np.finfo(tail.dtype).max))
        delta = lowest + places * (jnp.log1p(reach) - lowest)
        noise, logs = self.scale**2 * jnp.exp(-delta), log_gamma_density(a, delta)
        # The lowest node stands for all those below it.
        logs = logs.at[0].add(-jnp.log(-jnp.expm1(a * (delta[0] - delta[1]))))
        width = self._over(lambda _, variance, __: half_width(tail, variance + noise, logs), latent)
        return latent.mean - width, latent.mean + width
