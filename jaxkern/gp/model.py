"""What a model provides to the verbs. All but `_check_data` is called inside `jit`."""

import abc
from typing import TYPE_CHECKING, Any, Self

import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from jaxkern.gp.inference.base import Conditioned, Evidence
from jaxkern.kernels.base import Kernel, require_kernel
from jaxkern.means import Mean, mean_values, require_mean
from jaxkern.parameters import Module, Scales, replace, start
from jaxkern.prediction import Prediction


class Model(Module):
    """A Gaussian-process prior on f, and a way of observing it."""

    kernel: Kernel
    if TYPE_CHECKING:  # each model places this field among its own

        @property
        def mean(self) -> Mean: ...

    def _check(self) -> None:
        require_kernel(self.kernel)
        require_mean(self.mean)

    @abc.abstractmethod
    def _check_data(self, X: Any, y: Any, y_variance: Any) -> tuple[Array, Array, Array | None]:
        """The user's data as checked arrays."""

    @abc.abstractmethod
    def _evidence(self, X: Array, y: Array, y_variance: Array | None) -> Evidence:
        """The log marginal likelihood."""

    @abc.abstractmethod
    def _condition(self, X: Array, y: Array, y_variance: Array | None) -> Conditioned:
        """The posterior of f − m."""

    @abc.abstractmethod
    def _leave_one_out(self, X: Array, y: Array, y_variance: Array | None) -> Prediction:
        """The distribution of each observation, given the others."""

    @abc.abstractmethod
    def _observe(self, latent: Prediction) -> Prediction:
        """The distribution of an observation, from that of f."""

    @abc.abstractmethod
    def _sample_prior(self, key: PRNGKeyArray, X: Array, count: int, p: int) -> Array:
        """Joint draws of f − m, of shape `(count, m, p)`."""

    def _latent_targets(self, y: Array) -> Array:
        """Rough values of f at the observations, from which `fit` takes its scales."""
        return y

    def _residual(self, scales: Scales) -> Array:
        return scales.y - mean_values(self.mean, scales.X, scales.y.shape)

    def _start(self, scales: Scales) -> Self:
        """The mean first, and then a kernel with the variance that the mean leaves."""
        model = replace(self, mean=start(self.mean, scales))
        variance = jnp.mean(model._residual(scales) ** 2)
        return replace(model, kernel=self.kernel._start(scales._replace(variance=variance)))
