"""Real observations whose noise is normal, has heavy tails, or varies."""

import math
from typing import ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import log_ndtr, ndtri
from jax.scipy.stats import norm
from jaxtyping import Array

from jaxkern.core.arrays import namespace
from jaxkern.core.parameters import Parameter, Scales, replace, scalar
from jaxkern.core.precision import log_gamma_density
from jaxkern.likelihoods.base import Likelihood
from jaxkern.likelihoods.expectations import expected_log1p_square
from jaxkern.likelihoods.mixtures import float_range, half_width, log_marginal
from jaxkern.likelihoods.observed import Moments, over_rows
from jaxkern.likelihoods.tails import log_ratio_tail
from jaxkern.linalg.cholesky import add_diagonal
from jaxkern.prediction import Prediction
from jaxkern.runtime.loops import select


def _with_noise(latent: Prediction, noise: Array) -> Moments:
    covariance = None if latent.covariance is None else add_diagonal(latent.covariance, noise)
    return latent.mean, latent.variance + noise, covariance


def _log_normal(square: Array, log_variance: Array, log_precision: Array) -> Array:
    return -0.5 * (math.log(2 * math.pi) + log_variance + square * jnp.exp(log_precision))


class Normal(Likelihood):
    """y = f + Gaussian noise, for `Censored` to wrap. On its own, a `GP` is the same and quicker.

    Attributes:
        variance: That of the noise.
    """

    variance: Parameter = scalar(units="y2")

    _is_log_concave: ClassVar[bool] = True

    def log_density(self, y: Array, f: Array) -> Array:
        """log p(y | f)."""
        return norm.logpdf(y, f, jnp.sqrt(self.variance))

    def _guess(self, y: Array) -> Array:
        return y

    def _conditional_moments(self, f: Array) -> tuple[Array, Array]:
        return f, self.variance

    def _log_tail(self, y: Array, f: Array, side: Array) -> Array:
        return log_ndtr(side * (f - y) * jax.lax.rsqrt(self.variance))

    def _expected(self, y: Array, mean: Array, variance: Array) -> Array:
        return self.log_density(y, mean) - variance / self.variance / 2

    def _log_average(self, y: Array, mean: Array, variance: Array, std: Array) -> Array:
        return norm.logpdf(y, mean, jnp.sqrt(self.variance + variance))

    def _average_cdf(self, y: Array, mean: Array, variance: Array, std: Array) -> Array:
        return norm.cdf(y, mean, jnp.sqrt(self.variance + variance))

    def _moments(self, latent: Prediction) -> Moments:
        return _with_noise(latent, self.variance)

    def _ends(self, latent: Prediction, tail: Array) -> tuple[Array, Array]:
        width = -ndtri(tail) * jnp.sqrt(self.variance + latent.variance)
        return latent.mean - width, latent.mean + width


class StudentT(Likelihood):
    """y = f + scale·t, where t is Student's: regression that outliers hardly move.

    A prediction's variance is infinite for df ≤ 2, and its mean is the centre of symmetry.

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

    def _conditional_moments(self, f: Array) -> tuple[Array, Array]:
        finite = self.df > 2
        noise = self.scale**2 * self.df / jnp.where(finite, self.df - 2, 1)
        return f, noise + jnp.where(finite, 0, jnp.inf)

    def _log_tail(self, y: Array, f: Array, side: Array) -> Array:
        # t is √df·sinh(Δ / 2), where both of Δ's shapes are df / 2.
        delta = 2 * jnp.arcsinh((y - f) / (self.scale * jnp.sqrt(self.df)))
        return log_ratio_tail(self.df / 2, self.df / 2, delta, side)

    def _moments(self, latent: Prediction) -> Moments:
        return _with_noise(latent, self._conditional_moments(latent.mean)[1])

    def _ends(self, latent: Prediction, tail: Array) -> tuple[Array, Array]:
        # The noise is normal, with a precision that is a gamma variable; δ is its logarithm.
        a = self.df / 2
        reach, places = 25 / a + 7 / jnp.sqrt(a), np.linspace(0, 1, 256, dtype=tail.dtype)
        lowest = jnp.maximum(-reach, -0.4 * jnp.log(float_range(tail.dtype)[1]))
        delta = lowest + places * (jnp.log1p(reach) - lowest)
        noise, logs = self.scale**2 * jnp.exp(-delta), log_gamma_density(a, delta)
        # The lowest node stands for all those below it.
        logs = logs.at[0].add(-jnp.log(-jnp.expm1(a * (delta[0] - delta[1]))))
        width = over_rows(lambda _, variance, __: half_width(tail, variance + noise, logs), latent)
        return latent.mean - width, latent.mean + width


# Normal noise whose variance is a latent function too.


def _noises(mean: Array, std: Array) -> tuple[Array, Array]:
    """Values of the noise's variance, and the logarithms of their weights."""
    z, most = np.linspace(-8, 8, 257, dtype=mean.dtype), jnp.log(float_range(mean.dtype)[1]) - 1
    return jnp.exp(jnp.clip(mean[1] + std[1] * z, -most, most)), jnp.asarray(-(z**2) / 2)


class Heteroscedastic(Likelihood):
    """y is normal, with mean f₀ and variance exp f₁.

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

    def _log_tail(self, y: Array, f: Array, side: Array) -> Array:
        return log_ndtr(side * (f[0] - y) * jnp.exp(-f[1] / 2))

    def _average_cdf(self, y: Array, mean: Array, variance: Array, std: Array) -> Array:
        noise, logs = _noises(mean, std)
        return jax.nn.softmax(logs) @ norm.cdf(y, mean[0], jnp.sqrt(variance[0] + noise))

    def _log_average(self, y: Array, mean: Array, variance: Array, std: Array) -> Array:
        square, tiny = (y - mean[0]) ** 2, float_range(y.dtype)[0]

        def given_noise(f: Array) -> Array:
            total = jnp.logaddexp(jnp.log(variance[0] + tiny), f)
            return _log_normal(square, total, -total)

        bend = jnp.log(square + variance[0] + tiny)
        return log_marginal(given_noise, mean[1], std[1], bend, None)

    def _moments(self, latent: Prediction) -> Moments:
        noise, covariance = jnp.exp(latent.mean + latent.variance / 2)[:, 1], latent.covariance
        covariance = None if covariance is None else add_diagonal(covariance[:, 0, :, 0], noise)
        return latent.mean[:, 0], latent.variance[:, 0] + noise, covariance

    def _ends(self, latent: Prediction, tail: Array) -> tuple[Array, Array]:
        def one(mean: Array, variance: Array, std: Array) -> Array:
            noise, logs = _noises(mean, std)
            return half_width(tail, variance[0] + noise, logs)

        width = over_rows(one, latent, shape=(2,))
        return latent.mean[:, 0] - width, latent.mean[:, 0] + width
