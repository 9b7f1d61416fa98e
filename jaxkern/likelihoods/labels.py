"""Labels of two or more classes."""

import functools
from typing import ClassVar, NoReturn

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import logsumexp
from jaxtyping import Array

from jaxkern.core.inputs import as_count
from jaxkern.core.precision import safe_sqrt
from jaxkern.likelihoods.base import Likelihood
from jaxkern.likelihoods.expectations import MOST_LATENTS, expected_softplus, normal_nodes
from jaxkern.likelihoods.mixtures import log_marginal
from jaxkern.likelihoods.observed import over_rows, refuse_covariance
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
        rare = jnp.exp(over_rows(self._log_average, latent, negative.astype(latent.mean.dtype)))
        return jnp.where(negative, 1 - rare, rare), jnp.where(negative, rare, 1 - rare)

    def _moments(self, latent: Prediction) -> tuple[Array, Array, None]:
        refuse_covariance(self, latent)
        zero, one = self._chances(latent)
        return one, zero * one, None

    def _ends(self, latent: Prediction, tail: Array) -> tuple[Array, Array]:
        zero, one = self._chances(latent)
        unknown = 0 * (one + tail)  # carries a NaN through the comparisons
        return (zero < tail) + unknown, (one > tail) + unknown


# Labels of any number of classes.


class Softmax(Likelihood):
    """Codes 0, 1, …, n_classes − 1, with P(y = c | f) = exp f_c / Σ exp f.

    It takes up to 1,000 classes. With `noisy=True`, a prediction's `.mean` holds the
    probabilities, of shape `(m, n_classes)`.

    Example:
        ```python
        gp = jk.LatentGP(jk.RBF(1.0, 4.0), jk.Softmax(3), inference=jk.Variational())
        posterior = jk.condition(gp, [0.0, 0.2, 2.0, 2.2, 4.0], [0, 0, 1, 1, 2])
        probabilities = jk.predict(posterior, [0.1, 3.5], noisy=True).mean
        ```
    """

    n_classes: int = eqx.field(
        static=True, converter=lambda c: as_count(c, "n_classes", 2, MOST_LATENTS)
    )

    _is_log_concave: ClassVar[bool] = True
    _is_discrete: ClassVar[bool] = True

    @property
    def n_latent(self) -> int:  # type: ignore[override]
        """One for each class."""
        return self.n_classes

    @property
    def _rule(self) -> str:  # type: ignore[override]
        return (
            f"a class's code for Softmax: a whole number from 0 to {self.n_classes - 1}. "
            "np.unique(y, return_inverse=True) makes such codes"
        )

    def log_density(self, y: Array, f: Array) -> Array:
        """log p(y | f), for f of shape `(n_classes,)`."""
        return self._own(y, jax.nn.log_softmax(f))

    def _own(self, y: Array, values: Array) -> Array:
        """The value for class y."""
        return jnp.sum(jnp.where(np.arange(self.n_classes) == y, values, 0)) + 0 * y

    def _allows(self, y: Array) -> Array:
        return (y >= 0) & (y < self.n_classes) & (y % 1 == 0)

    def _guess(self, y: Array) -> Array:
        return 4 * ((y[:, None] == np.arange(self.n_classes)).astype(y.dtype) - 1 / self.n_classes)

    def _sites(self, y: Array) -> tuple[Array, Array]:
        centre = self._guess(y)
        return centre, jnp.full_like(centre, 0.4 / self.n_classes)

    def _expected(self, y: Array, mean: Array, variance: Array) -> Array:
        nodes, weights = (part.astype(mean.dtype) for part in normal_nodes(self.n_classes))
        f = mean[:, None] + safe_sqrt(variance)[:, None] * nodes.T
        return self._own(y, mean) - jnp.sum(weights * logsumexp(f, axis=0))

    def _conditional_moments(self, f: Array) -> tuple[Array, Array]:
        p = jax.nn.softmax(f)
        return p, p * (1 - p)

    def _ends(self, latent: Prediction, tail: Array) -> NoReturn:
        raise ValueError(
            "Classes have no order, so Softmax has no interval. .mean holds their probabilities, "
            "and .latent.interval() gives bands for f."
        )
