"""What a model provides to the verbs. All but `_check_data` is called inside `jit`."""

import abc
from typing import TYPE_CHECKING, Any

from jaxtyping import Array, PRNGKeyArray

from jaxkern.gp.inference import Conditioned, Evidence
from jaxkern.gp.prediction import Prediction
from jaxkern.kernels.base import Kernel
from jaxkern.means import Mean
from jaxkern.parameters import Module


class Model(Module):
    """A Gaussian-process prior on f, and a way of observing it."""

    kernel: Kernel
    if TYPE_CHECKING:  # each model places this field among its own

        @property
        def mean(self) -> Mean: ...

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
