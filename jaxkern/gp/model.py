"""What a model provides to the verbs. The checks are called outside `jit`, and the rest inside."""

import abc
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import jax
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from jaxkern.core.inputs import concrete
from jaxkern.core.parameters import Module, Scales, replace, start
from jaxkern.covariance.matrices import dense, diagonal
from jaxkern.function import KernelFunction
from jaxkern.inference.base import Conditioned, Evidence
from jaxkern.inference.sites.base import Latents
from jaxkern.inference.trend import Coefficients
from jaxkern.kernels.base import Kernel, require_kernel
from jaxkern.means import Mean, Trend, mean_values, require_mean
from jaxkern.observe.functionals import Rows, Slots, as_values, from_layout, laid_out, slots_of
from jaxkern.observe.kernels import check_rows, over
from jaxkern.prediction import Prediction
from jaxkern.runtime.programs import program
from jaxkern.runtime.tiles import on_rows


class Data(NamedTuple):
    """Checked rows. The entries of y for which `where` is false count for nothing."""

    X: Rows
    y: Float[Array, "n *p"]
    y_variance: Array | None = None
    where: Any = None

    @property
    def rows(self) -> int | None:
        """How many rows count, unless that is traced."""
        kept = np.ones(len(self.X), bool) if self.where is None else concrete(self.where)
        return None if kept is None else int(kept.reshape(len(kept), -1).any(axis=1).sum())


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

    def _check_rows(self, X: Any, name: str = "X") -> Rows:
        """The user's points or observations, checked."""
        return check_rows(self.kernel, X, name, groups=True)

    @abc.abstractmethod
    def _check_targets(self, X: Rows, y: Any, y_variance: Any, where: Any) -> Data:
        """The user's data as checked arrays, given checked rows."""

    def _check_problem(self, data: Data) -> None:
        """Refuse checked data that this model, which is pinned, cannot take."""

    @abc.abstractmethod
    def _check_new_noise(self, X: Rows, y_variance: Any) -> Array | None:
        """The known noise of new observations at these rows, checked."""

    @property
    def _block(self) -> int:
        """How many of a method's rows each of the user's becomes."""
        return 1

    def _design(self, X: Rows) -> Any:
        """A `Trend`'s basis at each of a method's rows, or None."""

    def _view(self, X: Rows, slots: Slots) -> tuple[Any, Array]:
        """The kernel and the array that an inference method sees, in a layout with room for X."""
        return over(self.kernel, X.shape[1], slots), laid_out(X, slots)

    def _unviewed(self, rows: Array, slots: Slots) -> Rows:
        """The inverse of `_view`."""
        return from_layout(rows, slots)

    def _outputs(self, y: Array) -> tuple[int, ...]:
        """The shape of f at one point."""
        return y.shape[1:]

    def _mean_at(self, X: Rows, shape: tuple[int, ...] | None = None) -> Array:
        """m, or whatever part of it is known, at the rows."""
        return mean_values(self.mean, X, shape)

    def _prior(self, X: Rows, full_covariance: bool) -> tuple[Array, Array, Array | None]:
        """The mean, variance and covariance of f, each with a row for each of `_view`'s."""
        kernel, rows = self._view(X, slots_of(X))
        covariance = dense(kernel, rows) if full_covariance else None
        return mean_values(self.mean, X), diagonal(kernel, rows), covariance

    def _function(self, centers: Rows, coefficients: Array, mean: Mean) -> KernelFunction:
        """The posterior mean, from a state's coefficients in the shape of the targets."""
        return replace(KernelFunction(self.kernel, centers, mean=mean), coefficients=coefficients)

    def _review(self, state: Any, data: Data) -> None:
        """Warn of a posterior that is a poor approximation. It is called outside `jit`."""

    def _restricted(self, indices: tuple[int, ...]) -> Self:
        """The model of some parts of its kernel, which is a sum."""
        kept = tuple(self.kernel.kernels[i] for i in indices)  # type: ignore[attr-defined]
        return replace(
            self, kernel=kept[0] if len(kept) == 1 else replace(self.kernel, kernels=kept)
        )

    @abc.abstractmethod
    def _evidence(self, data: Data) -> Evidence:
        """The log marginal likelihood."""

    def _first_hint(self, data: Data) -> Any:
        """Something like an evidence's `_hint`, that says nothing. None if there will be none."""

    def _resumed(self, data: Data, hint: Any) -> Evidence:
        """`_evidence`, found sooner from the hint of a similar model."""
        return self._evidence(data)

    @abc.abstractmethod
    def _latents(self, data: Data) -> Latents:
        """The problem as a sum over rows, as approximations and batches see it."""

    @abc.abstractmethod
    def _condition(self, data: Data) -> tuple[Conditioned, Coefficients | None]:
        """The posterior of f − m, and that of a `Trend`'s coefficients."""

    @abc.abstractmethod
    def _leave_one_out(self, data: Data) -> Prediction:
        """The distribution of each observation, given the others."""

    @abc.abstractmethod
    def _observe(self, latent: Prediction, X: Rows, y_variance: Array | None) -> Prediction:
        """The distribution of an observation, from that of f."""

    @abc.abstractmethod
    def _sample_prior(self, key: PRNGKeyArray, X: Rows, count: int, p: int) -> Array:
        """Joint draws of f − m, of shape `(count, m, p)`."""

    @property
    def _pads(self) -> bool:
        """Whether small problems may be padded with rows that `Data.where` leaves out."""
        return False

    @property
    def _has_paths(self) -> bool:
        """Whether f is its mean plus independent draws of its kernel, for `sample_functions`."""
        return self._block == 1 and not isinstance(self.mean, Trend)

    def _prepared(self, X: Rows) -> Self:
        """The model with the work done that every step of `fit` would repeat."""
        return self

    def _sketched(self, data: Data) -> tuple[Self, Data] | None:
        """A problem with the same leaves and about the same optima, which costs far less."""

    def _rough(self, data: Data) -> tuple[Array, Float[Array, "n p"]]:
        """Plain points and rough values of f there, from which `fit` takes its scales."""
        return as_values(data.X, data.y.reshape(len(data.y), -1), data.where)

    def _spreads(self, spreads: Float[Array, " p"]) -> Any:
        """For each leaf, the spreads of those columns of `_rough` that it is about."""
        return jax.tree.map(lambda _: spreads, self)

    def _residual(self, scales: Scales) -> Array:
        return scales.y - on_rows(_mean_values, self.mean, scales.X, outputs=scales.y.shape[1])

    def _start_on(self, data: Data, scales: Scales) -> Self:
        """`_start`, for a model that needs more of the data than their scales."""
        return self._start(scales)

    def _start(self, scales: Scales) -> Self:
        """The mean first, and then a kernel with the variance that the mean leaves."""
        model = replace(self, mean=start(self.mean, scales))
        variance = (model._residual(scales) ** 2).mean()
        return replace(model, kernel=self.kernel._start(scales._replace(variance=variance)))


@program
def _mean_values(mean: Mean, X: Array, *, outputs: int) -> Array:
    return mean_values(mean, X, (len(X), outputs))
