"""The result of `predict` and `leave_one_out`."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
import scipy.special
from jax.scipy.special import ndtri
from jaxtyping import Array, Float

from jaxkern.errors import is_traced
from jaxkern.host import namespace, to_device, to_host
from jaxkern.inputs import as_floats, require
from jaxkern.numerics.precision import safe_sqrt
from jaxkern.parameters import Module


class Prediction(Module):
    """A distribution at each of m points.

    Attributes:
        mean: Of shape `(m,)`, or `(m, p)` when y had p columns.
        variance: Shaped like the mean, and never negative.
        covariance: The `(m, m)` matrix that all outputs share, or None unless it was asked for.
    """

    mean: Float[Array, "m *p"]
    variance: Float[Array, "m *p"]
    covariance: Float[Array, "m m"] | None = None

    @property
    def std(self) -> Float[Array, "m *p"]:
        """The standard deviation, with a finite derivative where it is zero."""
        return safe_sqrt(self.variance)

    def interval(self, level: Any = 0.95) -> tuple[Float[Array, "m *p"], Float[Array, "m *p"]]:
        """The lower and upper ends of the central interval with probability `level`."""
        level = as_floats(level, "level", self.mean.dtype)
        if level.ndim:
            raise ValueError(f"level has shape {level.shape}, but must be one number.")
        require(level, lambda v: (v > 0) & (v < 1), "level", "between 0 and 1, such as 0.95")
        return self._interval(jnp.where(level > 0, level, jnp.nan) if is_traced(level) else level)

    def log_density(self, y: Any) -> Float[Array, "m *p"]:
        """The log density of each entry of `y` under its own marginal, shaped like `y`."""
        y = as_floats(y, "y", self.mean.dtype)
        rows = len(self.mean)
        if y.shape != self.mean.shape and not {y.shape, self.mean.shape} <= {(rows,), (rows, 1)}:
            raise ValueError(
                f"y has shape {y.shape}, but must have the prediction's shape, {self.mean.shape}."
            )
        return self._log_density(y.reshape(self.mean.shape)).reshape(y.shape)

    def _interval(self, level: Array) -> tuple[Array, Array]:
        mean, variance, level = to_host((self.mean, self.variance, level))
        if namespace(mean, level) is jnp:
            width = -ndtri((1 - level) / 2) * self.std
        else:  # JAX would compile each operation for each new shape
            width = -scipy.special.ndtri((1 - level) / 2) * np.sqrt(variance)
        return to_device((mean - width, mean + width))

    def _log_density(self, y: Array) -> Array:
        certain = self.variance == 0
        variance = jnp.where(certain, 1, self.variance)
        density = -0.5 * ((y - self.mean) ** 2 / variance + jnp.log(2 * math.pi * variance))
        return jnp.where(certain, jnp.where(y == self.mean, jnp.inf, -jnp.inf), density)
