"""Likelihoods in which y passes a point just when f passes a random level.

That level is the Δ of `tails`, which is the logarithm of a gamma variable or of the ratio of two.
So their tails, for a given f or a normal one, and their quantiles are written once.
"""

import abc
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import ndtr
from jaxtyping import Array

from jaxkern.likelihoods.base import Likelihood
from jaxkern.likelihoods.mixtures import NORMAL, SKEWED, count_quantile, panels
from jaxkern.likelihoods.observed import over_rows
from jaxkern.likelihoods.tails import log_ratio_density, log_ratio_tail
from jaxkern.prediction import Prediction


class Crossing(NamedTuple):
    """Y is above y just when sign·Δ < f − centre. The centre is infinite outside Y's range."""

    a: Array
    b: Array | None
    centre: Array
    sign: int = 1

    def _unless_certain(self, side: Array, chance: Array, never: float, always: float) -> Array:
        certain = jnp.where(side * self.centre > 0, never, always).astype(chance.dtype)
        return jnp.where(jnp.isinf(self.centre), certain, chance)

    def _gap(self, f: Array) -> Array:
        return self.sign * (f - jnp.where(jnp.isinf(self.centre), 0, self.centre))

    def log_tail(self, f: Array, side: Array) -> Array:
        """The logarithm of the chance that Y is on this side of y, given f."""
        found = log_ratio_tail(self.a, self.b, self._gap(f), -side * self.sign)
        return self._unless_certain(side, found, -np.inf, 0)

    def average_tail(self, mean: Array, std: Array, side: Array) -> Array:
        """The chance itself, for a normal f. It integrates over Δ, so f may be any width."""
        (a, b, _, sign), gap, own = self, self._gap(mean), jnp.asarray(SKEWED, mean.dtype)
        if b is not None:
            own = jnp.hstack([own * jnp.sqrt(1 / a + 1 / b), own[4:], own[9:] / b])
        elif sign > 0:  # a count's, whose shape is at least one
            own = own[:-3] * jax.lax.rsqrt(a)
        else:
            own = jnp.hstack([own[:-3] * jax.lax.rsqrt(a), own[:-3] - jnp.log(a), own[:9] / a])
        other = jnp.clip(gap + std * jnp.asarray(NORMAL, mean.dtype), own.min(), own.max())
        delta, weights = panels(jnp.hstack([own, other]))
        weights *= jnp.exp(log_ratio_density(a, b, delta))
        z = side * sign * (gap - delta) / jnp.maximum(std, jnp.finfo(std.dtype).eps)
        return self._unless_certain(side, jnp.sum(weights * ndtr(z)) / jnp.sum(weights), 0, 1)


class Crossed(Likelihood):
    """A likelihood whose tails all follow from one gamma variable, or from the ratio of two."""

    @abc.abstractmethod
    def _crossing(self, y: Array, **given: Any) -> Crossing:
        """When Y is above this y, which is any real number."""

    def _most(self, mean: Array, std: Array, **given: Any) -> Any:
        """If it is discrete, a number that Y does not pass, for a normal f."""
        raise NotImplementedError

    def _log_tail(self, y: Array, f: Array, side: Array, **given: Any) -> Array:
        return self._crossing(y, **given).log_tail(f, side)

    def _average_cdf(
        self, y: Array, mean: Array, variance: Array, std: Array, **given: Any
    ) -> Array:
        return self._crossing(y, **given).average_tail(mean, std, -jnp.ones_like(y))

    def _ends(self, latent: Prediction, tail: Array, **given: Any) -> tuple[Array, Array]:
        if not self._is_discrete:
            return super()._ends(latent, tail, **given)

        def one(mean: Array, _: Array, std: Array, **row: Any) -> tuple[Array, ...]:
            def end(side: Array) -> Array:
                def chance(k: Array) -> Array:
                    return self._crossing(k, **row).average_tail(mean, std, side)

                most = self._most(mean, std, **row) + 0 * (mean + std)  # which carries any NaN
                return count_quantile(chance, tail, side, most)

            return tuple(jax.vmap(end)(jnp.asarray([-1, 1], tail.dtype)))

        return over_rows(one, latent, given=given)
