"""Likelihoods that change another: by further zeros, or where only a bound is seen."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxkern.core.arrays import namespace
from jaxkern.core.inputs import require
from jaxkern.core.parameters import Parameter, scalar
from jaxkern.likelihoods.base import Likelihood, from_field
from jaxkern.likelihoods.expectations import expectation
from jaxkern.likelihoods.given import Given, Key, Parts
from jaxkern.likelihoods.mixtures import float_range
from jaxkern.likelihoods.observed import Moments
from jaxkern.linalg.cholesky import add_diagonal
from jaxkern.prediction import Prediction
from jaxkern.runtime.pinning import is_ours


def _inner(name: str) -> Any:
    return from_field("likelihood", name)


class Wrapper(Likelihood):
    """What a wrapper takes from its likelihood as it is."""

    likelihood: Likelihood

    n_latent = _inner("n_latent")
    _is_discrete = _inner("_is_discrete")
    _has_tails = _inner("_has_tails")
    _as_numbers = _inner("_as_numbers")
    _exercise = _inner("_exercise")

    @property
    def _name(self) -> str:
        return f"{type(self).__name__}({self.likelihood._name})"

    def _check(self) -> None:
        if not isinstance(self.likelihood, Likelihood):
            raise ValueError(
                f"likelihood is {self.likelihood!r}, but {type(self).__name__} wraps an instance "
                "of a Likelihood, such as Poisson()."
            )
        if isinstance(self.likelihood, Censored | type(self)):
            raise ValueError(
                f"likelihood is {self.likelihood._name}, which {type(self).__name__} cannot wrap. "
                "Use each wrapper once, with Censored outermost."
            )


class ZeroInflated(Wrapper):
    """y is zero with some probability, and otherwise as the likelihood has it.

    Attributes:
        likelihood: One for counts, whose own zeros add to these; or one that rules zero out, such
            as `Gamma`, whose zeros then say nothing of f.
        probability: That of a further zero, between 0 and 1.

    Example:
        ```python
        gp = jk.LatentGP(jk.RBF(2.0), jk.ZeroInflated(jk.Poisson(), 0.3), jk.Trend())
        posterior = jk.condition(gp, [0.0, 1.0, 2.0, 3.0, 4.0], [7, 0, 9, 12, 0])
        ```
    """

    probability: Parameter = scalar(0.1)

    _keys_read = _inner("_keys_read")
    _parts = _inner("_parts")

    def _check(self) -> None:
        super()._check()
        require(self.probability, lambda p: p < 1, "ZeroInflated's probability", "below 1")
        inner = self.likelihood
        is_known = is_ours(type(inner).log_density)
        if is_known and (inner.n_latent > 1 or inner._allows(np.array(-1.0))):  # type: ignore[arg-type]
            raise ValueError(
                f"likelihood is {inner._name}, but ZeroInflated takes counts or positive numbers, "
                "such as Poisson() or Gamma(). For numbers that are cut off at zero, use Censored."
            )

    @property
    def _is_log_concave(self) -> bool | None:
        """Only where its zeros are all further ones."""
        return not self._is_discrete and self.likelihood._is_log_concave

    @property
    def _rule(self) -> str:
        return f"zero, or else {self.likelihood._rule}"

    def _allows(self, y: Array, **given: Any) -> Array:
        return (y == 0) | (y > 0) & self.likelihood._allows(y, **given)

    def _stand_in(self, y: Array, given: Given) -> Array:
        """y, with a typical value for each zero that the likelihood rules out."""
        xp, count = namespace(y), (y > 0).sum().astype(y.dtype)
        typical = xp.where(count > 0, y.sum() / xp.maximum(count, 1), 0.5)
        return xp.where((y == 0) & ~self.likelihood._allows(y, **given), typical, y)

    def _with_zeros(self, log_p: Any, y: Array, given: Given) -> Array:
        """The mixture's log density, from a function that gives the likelihood's."""
        seen = self._stand_in(y, given)
        own = jnp.log1p(-self.probability) + log_p(seen)
        zero = jnp.logaddexp(jnp.log(self.probability), jnp.where(seen == 0, own, -jnp.inf))
        return jnp.where(y == 0, zero + 0 * jnp.log1p(-self.probability), own)

    def log_density(self, y: Array, f: Array, **given: Any) -> Array:
        """log p(y | f), given the keys that the likelihood reads."""
        return self._with_zeros(
            lambda y: self.likelihood.log_density(y, f, **given), jnp.asarray(y * 1.0), given
        )

    def _guess(self, y: Array, **given: Any) -> Array:
        return self.likelihood._guess(self._stand_in(y, given), **given)

    def _sites(self, y: Array, /, **given: Any) -> tuple[Array, Array]:
        return self.likelihood._sites(self._stand_in(y, given), **given)

    def _conditional_moments(self, f: Array, **given: Any) -> tuple[Array, Array] | None:
        found = self.likelihood._conditional_moments(f, **given)
        return None if found is None else self._thinned(*found)

    def _thinned(self, mean: Array, variance: Array) -> tuple[Array, Array]:
        p = self.probability
        return (1 - p) * mean, (1 - p) * (variance + p * mean**2)

    def _log_tail(self, y: Array, f: Array, side: Array, /, **given: Any) -> Array:
        own = jnp.log1p(-self.probability) + self.likelihood._log_tail(y, f, side, **given)
        has_zero = (y >= 0) != (side > 0)
        return jnp.where(has_zero, jnp.logaddexp(jnp.log(self.probability), own), own)

    def _expected(self, y: Array, mean: Array, variance: Array, /, **given: Any) -> Array:
        own = self.likelihood._expected(self._stand_in(y, given), mean, variance, **given)
        zero = super()._expected(0 * y, mean, variance, **given)
        return jnp.where(y == 0, zero, jnp.log1p(-self.probability) + own)

    def _log_average(self, y: Array, *moments: Array, **given: Any) -> Array:
        return self._with_zeros(
            lambda y: self.likelihood._log_average(y, *moments, **given), y, given
        )

    def _average_cdf(self, y: Array, *moments: Array, **given: Any) -> Array:
        own = self.likelihood._average_cdf(y, *moments, **given)
        return self.probability * (y >= 0) + (1 - self.probability) * own

    def _moments(self, latent: Prediction, /, **given: Any) -> Moments | None:
        if (found := self.likelihood._moments(latent, **given)) is None:
            return None
        (mean, variance), covariance = self._thinned(*found[:2]), found[2]
        if covariance is not None:
            covariance *= (1 - self.probability) ** 2
            covariance = add_diagonal(covariance, variance.ravel() - jnp.diagonal(covariance))
        return mean, variance, covariance

    def _ends(self, latent: Prediction, tail: Array, /, **given: Any) -> tuple[Array, Array]:
        p = self.probability

        def end(which: int, own: Array) -> Array:
            is_zero = (own <= 0) | (own >= 1)
            found = self.likelihood._ends(latent, jnp.where(is_zero, 0.5, own), **given)[which]
            return jnp.where(is_zero & ~jnp.isnan(found), 0, found)

        return end(0, (tail - p) / (1 - p)), end(1, tail / (1 - p))


def _of_truth(name: str) -> Any:
    """A hook that is the wrapped likelihood's own, whatever is censored."""

    def hook(self: Any, *args: Any, censored: Any = None, **given: Any) -> Any:
        return getattr(self.likelihood, name)(*args, **given)

    return hook


class Censored(Wrapper):
    """A likelihood whose y may be only a bound, as at the end of a study or a detection limit.

    It reads `censored` from `given=`: 1 where the truth is above y, −1 where it is below, and 0
    where it is y. Predictions describe the truth, and their `log_density` scores any bound.

    Attributes:
        likelihood: One that has a `_cdf`, as all those that are built in do, but for `Softmax`.

    Example:
        ```python
        gp, given = jk.LatentGP(jk.RBF(), jk.Censored(jk.Normal(0.1))), {"censored": [0, 1, 0]}
        posterior = jk.condition(gp, [0.0, 1.0, 2.0], [0.2, 1.0, 0.5], given=given)
        ```
    """

    @property
    def _is_log_concave(self) -> bool | None:
        """So are the tails of each built-in likelihood that is, but for a mixture's."""
        return not isinstance(self.likelihood, ZeroInflated) and self.likelihood._is_log_concave

    def _check(self) -> None:
        super()._check()
        if not self._has_tails:
            raise ValueError(
                f"likelihood is {self.likelihood._name}, which gives no chance of being below a "
                "bound, so Censored cannot wrap it. Define its _cdf(y, f)."
            )

    @property
    def _rule(self) -> str:
        return f"no bound that the truth cannot pass, and {self.likelihood._rule}"

    @property
    def _keys_read(self) -> dict[str, Key]:
        rule = "1 if the truth is above y, -1 if it is below, or else 0"
        own = Key(lambda c: (c == 0) | (abs(c) == 1), rule, to_train=True)
        return self.likelihood._keys_read | {"censored": own}

    def _parts(self, given: Given) -> Parts:
        parts = self.likelihood._parts(given)
        own = {key: given[key] for key in given.keys() & {"censored"}}
        return parts._replace(read=parts.read | own)

    def _allows(self, y: Array, censored: Any = 0, **given: Any) -> Array:
        beyond = y + censored * self._is_discrete
        return self.likelihood._allows(y, **given) & self.likelihood._allows(beyond, **given)

    def _log_beyond(self, y: Array, f: Array, censored: Array, given: Given) -> Array:
        """The log chance of the bound. A row that has none gets any finite number."""
        y = jnp.asarray(y, jnp.result_type(f, 1.0))
        has_above = self._allows(y, 1, **given)
        side = jnp.where(censored == 0, jnp.where(has_above, 1, -1), censored).astype(y.dtype)
        just_below = y - 2 * jnp.finfo(y.dtype).eps * abs(y) - float_range(y.dtype)[0]
        bound = jnp.where(censored < 0, just_below, y)
        return self.likelihood._log_tail(bound, f, side, **given) + 0 * censored

    def log_density(self, y: Array, f: Array, censored: Any = 0, **given: Any) -> Array:
        """log p(y | f), or the logarithm of the chance that the truth is beyond y."""
        exact = self.likelihood.log_density(y, f, **given)
        return jnp.where(censored == 0, exact, self._log_beyond(y, f, censored, given))

    def _expected(self, y: Array, *moments: Array, censored: Any, **given: Any) -> Array:
        exact = self.likelihood._expected(y, *moments, **given)
        bound = expectation(lambda f: self._log_beyond(y, f, censored, given), *moments)
        return jnp.where(censored == 0, exact, bound)

    def _log_average(self, y: Array, *moments: Array, **given: Any) -> Array:
        exact = _of_truth("_log_average")(self, y, *moments, **given)
        if "censored" not in given:
            return exact
        return jnp.where(given["censored"] == 0, exact, super()._log_average(y, *moments, **given))

    _guess = _of_truth("_guess")
    _sites = _of_truth("_sites")
    _conditional_moments = _of_truth("_conditional_moments")
    _log_tail = _of_truth("_log_tail")
    _average_cdf = _of_truth("_average_cdf")
    _moments = _of_truth("_moments")
    _ends = _of_truth("_ends")
