"""How labels and counts depend on the latent function, and what is predicted of them."""

import abc
import functools
from collections.abc import Callable
from typing import ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxkern.errors import is_traced
from jaxkern.inputs import require
from jaxkern.numerics.execution.programs import program
from jaxkern.numerics.execution.tiles import map_rows
from jaxkern.numerics.mixtures import log_marginal
from jaxkern.parameters import Module, replace
from jaxkern.prediction import Prediction


def each_entry(fn: Callable[..., Array], *arrays: Array) -> Array:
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

    @program
    def _log_marginal(self, latent: Prediction, y: Array) -> Array:
        return each_entry(functools.partial(log_marginal, self), y, latent.mean, latent.std)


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

    def _map_rows(self, fn: Callable[..., Array], *others: Self) -> Self:
        bare = (replace(each, likelihood=None) for each in (self, *others))
        return replace(jax.tree.map(fn, *bare), likelihood=self.likelihood)

    def _log_density(self, y: Array) -> Array:
        return self.likelihood._log_marginal(self.latent, self.likelihood._checked(y))
