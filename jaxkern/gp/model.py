"""What a model provides to the verbs. All but `_check_data` is called inside `jit`."""

import abc
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import jax
from jaxtyping import Array, Float, PRNGKeyArray, Shaped

from jaxkern.gp.inference.base import Conditioned, Evidence
from jaxkern.kernels.base import Kernel, require_kernel
from jaxkern.means import Mean, mean_values, require_mean
from jaxkern.numerics.execution.programs import program
from jaxkern.numerics.execution.tiles import on_rows
from jaxkern.parameters import Module, Scales, replace, start
from jaxkern.prediction import Prediction


class Data(NamedTuple):
    """Checked rows. Those for which `where` is false count for nothing."""

    X: Shaped[Array, "n d"]
    y: Float[Array, "n *p"]
    y_variance: Array | None = None
    where: Any = None


class Model(Module):
    """A Gaussian-process prior on f, and a way of observing it."""

    kernel: Kernel
    if TYPE_CHECKING:  # each model places this field among its own

        @property
        def mean(self) -> Mean: ...

    def _check(self) -> None:
        require_kernel(self.kernel)
        require_mean(self.mean)

    def _exercise(self, X: Array) -> None:
        """Run all the code in this model, as a program would on these rows."""
        self.kernel._exercise(X)
        jax.vmap(self.mean)(X)

    @abc.abstractmethod
    def _check_data(self, X: Any, y: Any, y_variance: Any) -> Data:
        """The user's data as checked arrays."""

    @abc.abstractmethod
    def _evidence(self, data: Data) -> Evidence:
        """The log marginal likelihood."""

    @abc.abstractmethod
    def _condition(self, data: Data) -> Conditioned:
        """The posterior of f − m."""

    @abc.abstractmethod
    def _leave_one_out(self, data: Data) -> Prediction:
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

    @property
    def _pads(self) -> bool:
        """Whether it honours `Data.where`."""
        return False

    def _prepared(self, X: Array) -> Self:
        """The model with the work done that every step of `fit` would repeat."""
        return self

    def _residual(self, scales: Scales) -> Array:
        return scales.y - on_rows(_mean_values, self.mean, scales.X, outputs=scales.y.shape[1])

    def _start(self, scales: Scales) -> Self:
        """The mean first, and then a kernel with the variance that the mean leaves."""
        model = replace(self, mean=start(self.mean, scales))
        variance = (model._residual(scales) ** 2).mean()
        return replace(model, kernel=self.kernel._start(scales._replace(variance=variance)))


@program
def _mean_values(mean: Mean, X: Array, *, outputs: int) -> Array:
    return mean_values(mean, X, (len(X), outputs))
