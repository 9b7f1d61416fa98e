"""A user's own likelihood, pinned to what its `log_density` computed when it was traced."""

from typing import Any, Self

import jax.numpy as jnp
from jaxtyping import Array

from jaxkern.likelihoods.base import Likelihood
from jaxkern.parameters import Scales, replace
from jaxkern.usercode.pinning import Replay


def _from_source(name: str) -> Any:
    return property(lambda self: getattr(self.source, name))


class ReplayedLikelihood(Likelihood, Replay):
    """`source` by its trace. Its other hooks, and its fields, are read as they are."""

    def log_density(self, y: Array, f: Array) -> Array:
        value = jnp.asarray(self.traces.call(self.source, y, f), f.dtype)
        if value.shape != ():
            raise ValueError(
                f"{self._name}.log_density returned shape {value.shape} for one row, where f has "
                f"shape {f.shape}, but must return a scalar."
            )
        return value

    def _guess(self, y: Array) -> Array:
        is_own = type(self.source)._guess is not Likelihood._guess
        return self.source._guess(y) if is_own else super()._guess(y)

    def _start(self, scales: Scales) -> Self:
        return replace(self, source=self.source._start(scales))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "source":
            raise AttributeError(name)
        return getattr(self.source, name)

    n_latent = _from_source("n_latent")
    _name = _from_source("_name")
    _rule = _from_source("_rule")
    _allows = _from_source("_allows")
    _is_log_concave = _from_source("_is_log_concave")
    _is_discrete = _from_source("_is_discrete")
    _has_moments = _from_source("_has_moments")
    _conditional_moments = _from_source("_conditional_moments")
    _cdf = _from_source("_cdf")
