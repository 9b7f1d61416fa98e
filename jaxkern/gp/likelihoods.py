"""How labels and counts depend on the latent function, and what is predicted of them."""

import abc
import functools
import math
from collections.abc import Callable
from typing import ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxkern.errors import is_traced
from jaxkern.gp.prediction import Prediction
from jaxkern.inputs import require
from jaxkern.numerics.cholesky import add_diagonal
from jaxkern.numerics.mixtures import count_quantile, log_gamma_density, log_marginal
from jaxkern.numerics.tiles import map_rows
from jaxkern.parameters import Module


def _each(fn: Callable[..., Array], *arrays: Array) -> Array:
    """A function of scalars at each entry, in tiles, since it holds hundreds of nodes for each."""
    arrays = tuple(jnp.broadcast_arrays(*arrays))
    flat = tuple(array.ravel() for array in arrays)
    return map_rows(lambda rows: jax.vmap(fn)(*rows), flat, 1024).reshape(arrays[0].shape)


class Likelihood(Module):
    """p(y | f) for one observation: an exponential family in which f is the natural parameter."""

    _rule: ClassVar[str]  # what y must be, as the end of a sentence

    @abc.abstractmethod
    def _allows(self, y: Array) -> Array:
        """Whether each entry can be observed. It takes NumPy arrays too."""

    @abc.abstractmethod
    def _log_density(self, y: Array, f: Array) -> Array:
        """log p(y | f)."""

    @abc.abstractmethod
    def _slope(self, y: Array, f: Array) -> Array:
        """The derivative of log p in f."""

    @abc.abstractmethod
    def _log_curvature(self, f: Array) -> Array:
        """The logarithm of minus its second derivative."""

    @abc.abstractmethod
    def _guess(self, y: Array) -> Array:
        """A finite f that makes y likely."""

    @abc.abstractmethod
    def _moments(self, latent: Prediction) -> tuple[Array, Array, Array | None]:
        """The mean, variance and covariance of observations of an uncertain f."""

    @abc.abstractmethod
    def _ends(self, latent: Prediction, tail: Array) -> tuple[Array, Array]:
        """The quantiles `tail` and 1 − `tail` of those observations."""

    def _checked(self, y: Array) -> Array:
        """y, unless it cannot be observed: then an error, or NaN when it is traced."""
        require(y, self._allows, "y", self._rule)
        return jnp.where(self._allows(y), y, jnp.nan) if is_traced(y) else y

    @jax.jit
    def _log_marginal(self, latent: Prediction, y: Array) -> Array:
        return _each(functools.partial(log_marginal, self), y, latent.mean, latent.std)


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

    @jax.jit
    def _ends(self, latent: Prediction, tail: Array) -> tuple[Array, Array]:
        zero, one = self._chances(latent)
        unknown = 0 * (one + tail)  # carries a NaN through the comparisons
        return (zero < tail) + unknown, (one > tail) + unknown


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
        return jnp.log(y + 0.5)

    def _moments(self, latent: Prediction) -> tuple[Array, Array, Array | None]:
        rate, covariance = jnp.exp(latent.mean + latent.variance / 2), latent.covariance
        if covariance is not None:
            column = rate.reshape(len(covariance))
            covariance = add_diagonal(jnp.outer(column, column) * jnp.expm1(covariance), column)
        return rate, rate + rate**2 * jnp.expm1(latent.variance), covariance

    @jax.jit
    def _ends(self, latent: Prediction, tail: Array) -> tuple[Array, Array]:
        lower, upper = (
            _each(count_quantile, tail, jnp.asarray(side, tail.dtype), latent.mean, latent.std)
            for side in (1, -1)
        )
        return lower, upper


def _capped(f: Array) -> Array:
    """Keep exp f finite, so that a density which underflows has a derivative of zero, not NaN."""
    return jnp.minimum(f, 0.8 * math.log(jnp.finfo(f.dtype).max))


class DiscretePrediction(Prediction):
    """The distribution of labels or counts, with the uncertainty of f integrated out.

    `.mean` is a probability or a rate, `.log_density(y)` is a log probability, and `.interval`
    gives the whole numbers that hold at least the probability asked for.

    Attributes:
        latent: The prediction of f. The inverse link of its interval is a band for the
            probability or the rate itself.
        likelihood: How an observation depends on f.
    """

    latent: Prediction = eqx.field(kw_only=True)
    likelihood: Likelihood = eqx.field(kw_only=True)

    def _interval(self, level: Array) -> tuple[Array, Array]:
        return self.likelihood._ends(self.latent, (1 - level) / 2)

    def _log_density(self, y: Array) -> Array:
        return self.likelihood._log_marginal(self.latent, self.likelihood._checked(y))
