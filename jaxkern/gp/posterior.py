"""A model together with what it has learnt from data."""

import functools
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from jaxkern.core.arrays import namespace, on_host, to_device, to_host
from jaxkern.core.errors import unless, warn
from jaxkern.core.frames import Schema
from jaxkern.core.parameters import replace
from jaxkern.core.paths import describe
from jaxkern.core.precision import matmul
from jaxkern.covariance.matrices import diagonal
from jaxkern.function import KernelFunction
from jaxkern.gp.model import Data, Model, design, known_mean, rows_each, unviewed, view
from jaxkern.gp.regression import GP
from jaxkern.inference.base import AtRows, Conditioned
from jaxkern.inference.trend import Coefficients
from jaxkern.kernels.base import Kernel
from jaxkern.means import FittedTrend, Trend
from jaxkern.observe.functionals import Observations, Rows, Slots, joined, points_of, slots_of
from jaxkern.prediction import Prediction, shaped
from jaxkern.runtime.float64 import follows_data
from jaxkern.runtime.pinning import (
    Result,
    Traces,
    remembering,
    restored,
    schema_field,
    traces_field,
)
from jaxkern.runtime.tiles import SMALL, pad_rows, shared_size

Verb = TypeVar("Verb", bound=Callable[..., Any])


class Posterior(Result):
    """The result of `condition`, for `predict` and `sample`. It keeps its factorisation.

    Attributes:
        model: The model that was conditioned, in the precision of the data.
    """

    model: Model
    _state: Conditioned
    _output_shape: tuple[int, ...] = eqx.field(static=True)  # y.shape[1:]
    # For a component, the parts of the sum that it leaves out.
    _others: tuple[Kernel, ...] | None = None
    _traces: Traces | None = traces_field()
    _slots: Slots = eqx.field(static=True, default=())  # the layout of the state's functionals
    _trend: Coefficients | None = None
    _schema: Schema = schema_field()

    def __repr__(self) -> str:
        method, rows = type(self.model.inference).__name__, self._schema.rows
        size = f"{self._inputs.shape[-2]:,} centres" if rows is None else f"{rows:,} rows"
        return describe(self).replace("Posterior", f"Posterior of {size}, by {method}", 1)

    @property
    def _inputs(self) -> jax.ShapeDtypeStruct:
        """The shape and dtype of the points that the state's centres stand at."""
        rows = self._state.centers
        found = (
            jax.eval_shape(lambda r: points_of(unviewed(self.model, r, self._slots)), rows)
            if self._slots or self.model._shape
            else rows
        )
        return jax.ShapeDtypeStruct(found.shape, found.dtype)

    def _pinned_at(self) -> tuple[Any, Any]:
        return (self.model, *(self._others or ())), self._inputs

    def _padded(self, size: int) -> "Posterior":
        """On the host, with further rows that say nothing, if the state `_pads`."""
        return replace(self, _state=self._state._padded(size))  # type: ignore[attr-defined]

    def _predicted(self, one: Callable[["Posterior"], Prediction]) -> Prediction:
        """The prediction, given how to get it from a posterior with one set of hyperparameters."""
        return one(self)

    def _at(self, X: Rows) -> AtRows:
        """The distribution of f at the rows. Its variances have a row for each of `view`'s."""
        kernel, rows = view(self.model, X, joined(self._slots, slots_of(X)))
        f, shape = self._state._at(kernel, rows), (len(X), *self._output_shape)
        if self._trend is not None and (H := design(self.model, X)) is not None:
            f = self._trend.added_to(f, H)
        known, failed = known_mean(self.model, X, shape), ~self.converged

        def moments() -> tuple[Array, Array]:
            mean, variance = f.moments()
            if variance.dtype == np.float32:  # what rounding has swamped is not known to be zero
                rounding = 4 * np.finfo(np.float32).eps * diagonal(kernel, rows)
                variance = jnp.where(variance <= 0, jax.lax.stop_gradient(rounding), variance)
            return unless(failed, (known + mean.reshape(shape), variance))

        def sample(key: PRNGKeyArray, count: int) -> Array:
            return known + unless(failed, f.sample(key, count)).reshape(count, *shape)

        return AtRows(moments, lambda: unless(failed, f.covariance()), sample)

    @property
    @follows_data
    def trend(self) -> Prediction:
        """The distribution of a `Trend`'s coefficients: shape `(q,)`, or `(q, p)` for p outputs."""
        if self._trend is None:
            raise ValueError("This posterior has no trend. Give the model mean=Trend(basis).")
        mean, root = to_host(unless(~self.converged, (self._trend.mean, self._trend.root)))
        covariance = root @ root.T
        variance = namespace(mean).broadcast_to(covariance.diagonal()[:, None], mean.shape)
        return to_device(shaped(mean.reshape(-1, *self._output_shape), variance, covariance))

    @property
    @follows_data
    def mean_function(self) -> KernelFunction:
        """The posterior mean of f, as a function that can be called and differentiated."""
        model, state = restored(self).model, self._state
        f: Any = model._mean
        coefficients = unless(~self.converged, to_host(state._weights()))
        if self._trend is not None:
            f = FittedTrend(f, self.trend.mean) if isinstance(f, Trend) else f
            coefficients = coefficients[:, : self._trend.mean.shape[1]]
        each: Any = [coefficients.reshape(-1, *self._output_shape)]
        if model._shape:  # each row has a weight on its output, and each kernel has its matrix
            weights = to_host(state.centers)[:, -rows_each(model) :].sum(axis=1)
            each = matmul(each[0] * weights.reshape(each[0].shape), model._matrices(weights.dtype))
        # Each further kernel makes a function that serves as the mean of the one before.
        centers = unviewed(model, state.centers, self._slots)
        for kernel, own in reversed(list(zip(model._kernels, each, strict=True))):
            f = replace(KernelFunction(kernel, centers, mean=f), coefficients=to_device(own))
        return remembering(f, self._schema)

    @property
    def jitter(self) -> Float[Array, ""]:
        """What was added to the Gram matrix's diagonal to factorise it; usually zero.

        For observations and correlated outputs, it is a share of each row's own variance.
        """
        return self._state.jitter

    @property
    def converged(self) -> Bool[Array, ""]:
        """Whether conditioning succeeded: what to look at after `throw=False`."""
        return self._state.converged


def require_posterior(posterior: Any) -> None:
    """Refuse anything but a posterior."""
    if not isinstance(posterior, Posterior):
        raise ValueError(
            f"posterior is a {type(posterior).__name__}, but must be the result of "
            "infer(model, X, y) or condition(model, X, y)."
        )


# A fitted model is easily taken for a posterior. It is known by its identity, since a mark in the
# pytree would give it another structure than the model that it was fitted from.


_FITTED = weakref.WeakValueDictionary[int, Any]()


def noting_model(verb: Verb) -> Verb:
    """A verb whose result's `.model` is noted as fitted."""

    @functools.wraps(verb)
    def run(*args: Any, **kwargs: Any) -> Any:
        if isinstance((result := verb(*args, **kwargs)).model, Model):
            _FITTED[id(result.model)] = result.model
        return result

    return run  # type: ignore[return-value]


def warn_of_prior(source: Any) -> None:
    """Warn if a prediction is asked of a model that has just been fitted."""
    if id(source) in _FITTED:
        message = (
            "This is the prior of a fitted model, which holds hyperparameters but no data. For the "
            "posterior, use infer(model, X, y) or condition(model, X, y). If the prior is what you "
            "want, pass copy.copy(model)."
        )
        warn(message, UserWarning)


# Small problems are padded on the host, exactly, so that neighbouring sizes share programs.
#
# Results are cut back before a user sees them. Larger problems, and traced ones, are left alone.


def _is_small(X: Rows, *others: Any) -> bool:
    return len(X) <= SMALL and not isinstance(X, Observations) and on_host(X, others)


def _padded(tree: Any, size: int) -> Any:
    return jax.tree.map(lambda rows: pad_rows(rows, size) if rows.ndim else rows, to_host(tree))


def padded_data(model: Model, data: Data) -> Data:
    """The data with further rows that `where` leaves out, if the model can take them."""
    can_pad = isinstance(model, GP) and model.inference._pads
    if not can_pad or not _is_small(data.X, model, data):
        return data
    n, size = len(data.X), shared_size(len(data.X))
    padded, real = _padded(data, size), np.arange(size) < n
    return padded._replace(where=real if data.where is None else real & padded.where)


def padded_queries(source: Any, X: Rows, y_variance: Any) -> tuple[Any, ...]:
    """A prior or a posterior that predicts the same, and the queries with further rows."""
    if isinstance(source, Posterior):
        n = source._inputs.shape[-2]
        if n > SMALL or not source._state._pads or source.model._shape or not on_host(source, X):
            return source, X, y_variance
        source = source._padded(shared_size(n))
    if not _is_small(X, source, y_variance):
        return source, X, y_variance
    return source, *_padded((X, y_variance), shared_size(len(X)))


def cropped_rows(prediction: Prediction, m: int) -> Prediction:
    """The first m rows of a prediction that has no covariance."""
    if len(prediction._known.mean) == m:
        return prediction
    return to_device(to_host(prediction)._map_rows(lambda rows: rows[:m]))
