"""The result of `predict` and `leave_one_out`."""

import math
from collections.abc import Callable
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
import scipy.special
from jax.scipy.special import ndtri
from jaxtyping import Array, Float

from jaxkern.core.arrays import is_traced, namespace, to_device, to_host
from jaxkern.core.frames import Schema
from jaxkern.core.inputs import as_floats, require
from jaxkern.core.parameters import Module, replace
from jaxkern.core.precision import safe_sqrt
from jaxkern.runtime.float64 import follows_data
from jaxkern.runtime.pinning import schema_field


class Prediction(Module):
    """A distribution at each of m points.

    Attributes:
        mean: Of shape `(m,)`, or `(m, p)` when y had p columns.
        variance: Shaped like the mean, and never negative.
        covariance: The `(m, m)` matrix that independent outputs share, or `(m, p, m, p)` for
            correlated outputs and several latent functions. None unless it was asked for.
    """

    mean: Float[Array, "m *p"]
    variance: Float[Array, "m *p"]
    covariance: Float[Array, "m m"] | None = None
    _schema: Schema = schema_field()  # the outputs' names

    _holds_data: ClassVar[bool] = True
    _is_answer: ClassVar[bool] = True

    @property
    @follows_data(rounds=False)
    def std(self) -> Float[Array, "m *p"]:
        """The standard deviation, with a finite derivative where it is zero."""
        variance: Any = to_host(self.variance)  # JAX would compile each operation for each shape
        return safe_sqrt(variance) if namespace(variance) is jnp else to_device(np.sqrt(variance))

    @follows_data(rounds=False)
    def interval(self, level: Any = 0.95) -> tuple[Float[Array, "m *p"], Float[Array, "m *p"]]:
        """The lower and upper ends of the central interval with probability `level`."""
        return self._interval(self._level(level))

    def _level(self, level: Any) -> Float[Array, ""]:
        level = as_floats(level, "level", self.mean.dtype)
        if level.ndim:
            raise ValueError(f"level has shape {level.shape}, but must be one number.")
        require(level, lambda v: (v > 0) & (v < 1), "level", "between 0 and 1, such as 0.95")
        return jnp.where(level > 0, level, jnp.nan) if is_traced(level) else level

    @follows_data(rounds=False)
    def log_density(self, y: Any) -> Float[Array, "m *p"]:
        """The log density of each entry of `y` under its own marginal, shaped like `y`."""
        y = as_floats(self._schema.targets(y, "y"), "y", self.mean.dtype)
        rows = len(self.mean)
        if y.shape != self.mean.shape and not {y.shape, self.mean.shape} <= {(rows,), (rows, 1)}:
            raise ValueError(
                f"y has shape {y.shape}, but must have the prediction's shape, {self.mean.shape}."
            )
        return self._log_density(y.reshape(self.mean.shape)).reshape(y.shape)

    @property
    def _known(self) -> "Prediction":
        """A prediction of the same rows that has its moments."""
        return self

    def _named_as(self, source: Any) -> Self:
        """The prediction, with the names that a model or a posterior has for its outputs."""
        return replace(self, _schema=Schema(outputs=source._schema.outputs))

    def _map_rows(self, fn: Callable[..., Array], *others: Self) -> Self:
        """`jax.tree.map` over the arrays that have a row for each point."""
        return jax.tree.map(fn, self, *others)

    def _interval(self, level: Array) -> tuple[Array, Array]:
        mean, std, level = to_host((self.mean, self.std, level))
        quantile = ndtri if namespace(mean, level) is jnp else scipy.special.ndtri
        width = -quantile((1 - level) / 2) * std
        return to_device((mean - width, mean + width))

    def _log_density(self, y: Array) -> Array:
        mean, variance, y = to_host((self.mean, self.variance, y))
        xp, certain = namespace(mean, y), variance == 0
        variance = xp.where(certain, 1, variance)
        with np.errstate(over="ignore"):
            density = -0.5 * ((y - mean) ** 2 / variance + xp.log(2 * math.pi * variance))
        at_a_point = xp.where(y == mean, np.inf, -np.inf).astype(density.dtype)
        return to_device(xp.where(certain, at_a_point, density))


def shaped(mean: Array, variance: Array, covariance: Array | None) -> Prediction:
    """A prediction from moments that are shared by the outputs, or have an entry for each."""
    xp, m = namespace(mean, variance), len(mean)
    variance = xp.maximum(variance, 0)
    if covariance is not None:
        own = variance.reshape(len(covariance), -1)[:, 0]
        covariance = xp.where(xp.eye(len(covariance), dtype=bool), own, covariance)
        covariance = covariance if len(covariance) == m else covariance.reshape(mean.shape * 2)
    variance = xp.broadcast_to(variance.reshape(m, -1), (m, mean.size // m)).reshape(mean.shape)
    return Prediction(mean, variance, covariance)
