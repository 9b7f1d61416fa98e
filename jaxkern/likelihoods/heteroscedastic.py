"""Normal noise whose variance is a latent function too."""

import math
from typing import ClassVar

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxkern.host import namespace
from jaxkern.likelihoods.base import Likelihood
from jaxkern.numerics.linalg.cholesky import add_diagonal
from jaxkern.numerics.mixtures import half_width, log_marginal
from jaxkern.prediction import Prediction


def _log_normal(square: Array, log_variance: Array, log_precision: Array) -> Array:
    return -0.5 * (math.log(2 * math.pi) + log_variance + square * jnp.exp(log_precision))


class Heteroscedastic(Likelihood):
    """y is normal, with mean f₀ and variance exp f₁. It needs `inference=Variational()`.

    The two latent functions differ in their units, so give each a kernel and a mean of its own.

    Example:
        ```python
        kernels, means = (jk.RBF(), jk.RBF(2.0)), (jk.ZeroMean(), jk.ConstantMean(-2.0))
        gp = jk.LatentGP(kernels, jk.Heteroscedastic(), means, inference=jk.Variational())
        posterior = jk.condition(gp, [0.0, 1.0, 2.0, 3.0], [0.1, 0.2, -0.9, 1.4])
        lower, upper = jk.predict(posterior, [0.5, 2.5], noisy=True).interval()
        ```
    """

    n_latent: ClassVar[int] = 2

    _is_log_concave: ClassVar[bool] = False

    def log_density(self, y: Array, f: Array) -> Array:
        """log p(y | f), for f of shape `(2,)`."""
        return _log_normal((y - f[0]) ** 2, f[1], -f[1])

    def _guess(self, y: Array) -> Array:
        xp, variance = namespace(y), (y - y[0]).var()
        return xp.stack([y, xp.log(xp.where(variance > 0, variance / 4, 1)) + 0 * y], axis=1)

    def _expected(self, y: Array, mean: Array, variance: Array) -> Array:
        return _log_normal((y - mean[0]) ** 2 + variance[0], mean[1], variance[1] / 2 - mean[1])

    def _log_average(self, y: Array, mean: Array, variance: Array, std: Array) -> Array:
        square, tiny = (y - mean[0]) ** 2, np.finfo(y.dtype).tiny

        def given_noise(f: Array) -> Array:
            total = jnp.logaddexp(jnp.log(variance[0] + tiny), f)
            return _log_normal(square, total, -total)

        bend = jnp.log(square + variance[0] + tiny)
        return log_marginal(given_noise, mean[1], std[1], bend, None)

    def _moments(self, latent: Prediction) -> tuple[Array, Array, Array | None]:
        noise, covariance = jnp.exp(latent.mean + latent.variance / 2)[:, 1], latent.covariance
        covariance = None if covariance is None else add_diagonal(covariance[:, 0, :, 0], noise)
        return latent.mean[:, 0], latent.variance[:, 0] + noise, covariance

    def _ends(self, latent: Prediction, tail: Array) -> tuple[Array, Array]:
        z, most = np.linspace(-8, 8, 257, dtype=tail.dtype), math.log(np.finfo(tail.dtype).max) - 1

        def one(mean: Array, variance: Array, std: Array) -> Array:
            noise = jnp.exp(jnp.clip(mean[1] + std[1] * z, -most, most))
            return half_width(tail, variance[0] + noise, -(z**2) / 2)

        width = self._over(one, latent)
        return latent.mean[:, 0] - width, latent.mean[:, 0] + width
