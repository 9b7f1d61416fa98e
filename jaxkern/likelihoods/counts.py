"""Counts: Poisson, its mixture with a gamma variable, and successes out of trials."""

import functools
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxkern.core.arrays import namespace
from jaxkern.core.parameters import Parameter, scalar
from jaxkern.likelihoods.crossing import Crossed, Crossing
from jaxkern.likelihoods.expectations import blend, expected_softplus
from jaxkern.likelihoods.given import NOT_NEGATIVE, Given, Key, Parts
from jaxkern.likelihoods.mixtures import capped, log_marginal, sigmoid_moments
from jaxkern.likelihoods.observed import Moments, log_link_moments, over_rows, refuse_covariance
from jaxkern.likelihoods.tails import log_ratio_density
from jaxkern.prediction import Prediction


def _is_count(y: Array) -> Array:
    return (y >= 0) & (y % 1 == 0)


def _log_exposure(exposure: Array) -> Array:
    """Finite even at zero, where it makes the mean as small as a number can be."""
    xp = namespace(exposure)
    return xp.log(xp.maximum(exposure, xp.finfo(exposure.dtype).tiny))


def _exposed(f: Array, exposure: Any) -> Array:
    return f if exposure is None else f + _log_exposure(jnp.asarray(exposure * 1.0))


class Counts(Crossed):
    """Counts with mean μ = exposure·exp(f). Inference takes the exposure as an offset."""

    _is_discrete: ClassVar[bool] = True

    @property
    def _rule(self) -> str:
        return (
            f"a count (a whole number, 0 or more) for {self._name}, and 0 where the exposure is. "
            "For rates or other real numbers, use GP"
        )

    @property
    def _dispersion(self) -> Any:
        """None for Poisson."""

    @property
    def _keys_read(self) -> dict[str, Key]:
        return {"exposure": NOT_NEGATIVE}

    def _parts(self, given: Given) -> Parts:
        offset, weight, read = super()._parts(given)
        if (exposure := read.pop("exposure", None)) is not None:
            offset = _log_exposure(exposure) + (0 if offset is None else offset)
            weight = (exposure != 0).astype(exposure.dtype) * (1 if weight is None else weight)
        return Parts(offset, weight, read)

    def _allows(self, y: Array, exposure: Any = 1) -> Array:
        return _is_count(y) & ((exposure > 0) | (y == 0))

    def _guess(self, y: Array) -> Array:
        return namespace(y).log(y + 0.5)

    def _conditional_moments(self, f: Array) -> tuple[Array, Array]:
        mean = jnp.exp(f)
        return mean, mean if self._dispersion is None else mean + self._dispersion * mean**2

    def _crossing(self, y: Array, exposure: Any = None) -> Crossing:
        # Y > k just when arrival number k + 1 of a unit-rate process comes before the rate.
        a, b = jnp.floor(jnp.maximum(y, 0)) + 1, self._dispersion
        centre = jnp.where(y < 0, -jnp.inf, -_exposed(-jnp.log(a), exposure))
        return Crossing(a, None if b is None else 1 / b, centre)

    def _most(self, mean: Array, std: Array) -> Array:
        margin = 2 if self._dispersion is None else 4 + 80 * self._dispersion
        return margin * jnp.exp(mean + 9 * std) + 100

    def _moments(self, latent: Prediction) -> Moments:
        return log_link_moments(latent, self._dispersion, counts=True)


class Poisson(Counts):
    """Counts 0, 1, 2, … with mean exp(f), times any `exposure` in `given=`."""

    _is_log_concave: ClassVar[bool] = True

    def log_density(self, y: Array, f: Array, exposure: Any = None) -> Array:
        """log p(y | f)."""
        # y f − exp f − log y!, without the cancellation of three terms as large as y log y.
        f, count = capped(_exposed(f, exposure)), jnp.where(y == 0, 1, y)
        positive = log_ratio_density(count, None, f - jnp.log(count)) - jnp.log(count)
        return jnp.where(y == 0, -jnp.exp(f), positive)

    def _slope(self, y: Array, f: Array) -> Array:
        return y - jnp.exp(capped(f))

    def _log_curvature(self, y: Array, f: Array) -> Array:
        return capped(f)

    def _expected(self, y: Array, mean: Array, variance: Array) -> Array:
        return self.log_density(y, mean + variance / 2) - y * variance / 2

    def _log_average(self, y: Array, mean: Array, variance: Array, std: Array) -> Array:
        log_p = functools.partial(self.log_density, y)
        return log_marginal(log_p, mean, std, self._guess(y), jax.lax.rsqrt(1 + y))


class NegativeBinomial(Counts):
    """Counts with mean μ = exp(f) and variance μ + dispersion·μ².

    Any `exposure` in `given=` multiplies μ.

    Attributes:
        dispersion: The variance of a gamma factor on each row's rate. Near zero it is `Poisson`.
    """

    dispersion: Parameter = scalar()

    _is_log_concave: ClassVar[bool] = True

    def log_density(self, y: Array, f: Array, exposure: Any = None) -> Array:
        """log p(y | f)."""
        f, r, count = _exposed(f, exposure), 1 / self.dispersion, jnp.where(y == 0, 1, y)
        positive = log_ratio_density(count, r, f - jnp.log(count)) - jnp.log(count)
        return jnp.where(y == 0, -r * jax.nn.softplus(f - jnp.log(r)), positive)

    def _slope(self, y: Array, f: Array) -> Array:
        odds = f + jnp.log(self.dispersion)
        return y * jax.nn.sigmoid(-odds) - jax.nn.sigmoid(odds) / self.dispersion

    def _log_curvature(self, y: Array, f: Array) -> Array:
        odds = f + jnp.log(self.dispersion)
        return jnp.log(y + 1 / self.dispersion) - jax.nn.softplus(odds) - jax.nn.softplus(-odds)

    @property
    def _dispersion(self) -> Any:
        return self.dispersion


class Binomial(Crossed):
    """Successes out of the `trials` in `given=`, each with probability 1 / (1 + exp(−f)).

    Example:
        ```python
        gp, given = jk.LatentGP(jk.RBF(2.0), jk.Binomial()), {"trials": [20, 35, 12]}
        posterior = jk.condition(gp, [0.0, 1.0, 2.0], [3, 16, 11], given=given)
        prevalence = jk.predict(posterior, [0.5], noisy=True, given={"trials": 1}).mean
        ```
    """

    _rule: ClassVar[str] = (
        "a whole number from 0 to its row's trials for Binomial. For a share, multiply by the "
        "trials and round, or use Beta"
    )
    _is_log_concave: ClassVar[bool] = True
    _is_discrete: ClassVar[bool] = True

    def log_density(self, y: Array, f: Array, trials: Any) -> Array:
        """log p(y | f)."""
        # Without the cancellation of terms as large as the trials, where both outcomes are seen.
        is_mixed, zero = (y > 0) & (y < trials), jnp.zeros_like(f * 1.0)
        a, b = (jnp.where(is_mixed, count, 1) + zero for count in (y, trials - y))
        mixed = log_ratio_density(a, b, f - jnp.log(a / b)) + jnp.log(1 / a + 1 / b)
        return (
            jnp.where(is_mixed, mixed, trials * jax.nn.log_sigmoid(jnp.where(y == 0, -f, f)))
            + 0 * y
        )

    @property
    def _keys_read(self) -> dict[str, Key]:
        return {
            "trials": Key(_is_count, "a whole number, 0 or more", to_train=True, to_predict=True)
        }

    def _allows(self, y: Array, trials: Any = 1) -> Array:
        return _is_count(y) & (y <= trials)

    def _guess(self, y: Array, trials: Any = 1) -> Array:
        return namespace(y).log((y + 0.5) / (trials - y + 0.5))

    def _conditional_moments(self, f: Array, trials: Any) -> tuple[Array, Array]:
        mean = trials * jax.nn.sigmoid(f)
        return mean, mean * jax.nn.sigmoid(-f)

    def _crossing(self, y: Array, trials: Any) -> Crossing:
        # Y > k just when the least k + 1 of so many uniform variables are below the probability.
        a = jnp.floor(jnp.clip(y, 0, trials)) + 1
        b = jnp.maximum(trials - a + 1, 1)
        centre = jnp.where(y < 0, -jnp.inf, jnp.where(y >= trials, jnp.inf, jnp.log(a / b)))
        return Crossing(a, b, centre)

    def _most(self, mean: Array, std: Array, trials: Any) -> Array:
        return trials

    def _slope(self, y: Array, f: Array, trials: Any) -> Array:
        return y * jax.nn.sigmoid(-f) - (trials - y) * jax.nn.sigmoid(f)

    def _log_curvature(self, y: Array, f: Array, trials: Any) -> Array:
        return jnp.log(trials) + jax.nn.log_sigmoid(f) + jax.nn.log_sigmoid(-f)

    def _expected(self, y: Array, mean: Array, variance: Array, trials: Any) -> Array:
        # The first rule keeps its digits for any trials, and the second holds for any variance.
        narrow = super()._expected(y, mean, variance, trials=trials)
        low = jnp.where(mean < 0, mean, -mean)
        loss = trials * (expected_softplus(low, variance) - jax.nn.softplus(low))
        return blend(narrow, self.log_density(y, mean, trials) - loss, variance / 2 - 1)

    def _log_average(
        self, y: Array, mean: Array, variance: Array, std: Array, trials: Any
    ) -> Array:
        log_p = functools.partial(self.log_density, y, trials=trials)
        width = jnp.sqrt(1 / (1 + y) + 1 / (1 + trials - y))
        return log_marginal(log_p, mean, std, self._guess(y, trials), width)

    def _moments(self, latent: Prediction, trials: Any) -> Moments:
        refuse_covariance(self, latent)
        mean, within, between = over_rows(sigmoid_moments, latent)
        n = trials.reshape(mean.shape)
        return n * mean, n * within + n**2 * between, None
