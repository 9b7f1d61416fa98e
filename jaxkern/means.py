"""Mean functions. Any callable pytree of one point is one too."""

from collections.abc import Callable
from typing import Any, Self, TypeAlias

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxkern.host import namespace
from jaxkern.inputs import as_floats, as_point, float_dtype
from jaxkern.numerics.precision import matmul
from jaxkern.parameters import Module, Parameter, Role, Scales, declare, replace
from jaxkern.statics import require_callable

Mean: TypeAlias = Callable[[Array], Any]


class ZeroMean(Module):
    """m(x) = 0."""

    def __call__(self, x: Any) -> Float[Array, ""]:
        return jnp.zeros((), float_dtype(as_point(x)))


class ConstantMean(Module):
    """m(x) = value: a scalar, or one value for each output."""

    value: Parameter = declare(Role(units="y", max_ndim=1), default=0.0)

    def __call__(self, x: Any) -> Float[Array, "*p"]:
        as_point(x)
        return self.value

    def _start(self, scales: Scales) -> Self:
        return replace(self, value=_shaped(scales.y.mean(axis=0), self.value))


class LinearMean(Module):
    """m(x) = x·weights + intercept.

    The weights have shape `(d,)`, or `(d, p)` for p outputs; a scalar will do when d = 1.
    """

    weights: Parameter = declare(Role(units="y/x"))
    intercept: Parameter = declare(Role(units="y", max_ndim=1), default=0.0)

    def __call__(self, x: Any) -> Float[Array, "*p"]:
        x, weights = as_floats(as_point(x), "x"), jnp.atleast_1d(self.weights)
        if weights.ndim > 2 or len(weights) != len(x):
            raise ValueError(
                f"weights has shape {self.weights.shape}, but the points have shape {x.shape}. "
                "Give one weight for each column of X."
            )
        return matmul(x, weights) + self.intercept

    def _start(self, scales: Scales) -> Self:
        xp, X = namespace(scales.y), scales.X.astype(scales.y.dtype)
        centre, spread = xp.mean(X, axis=0), xp.std(X - X[0], axis=0)
        spread = xp.where(spread > 0, spread, xp.inf)
        level = xp.mean(scales.y, axis=0)
        weights = xp.linalg.lstsq((X - centre) / spread, scales.y - level)[0] / spread[:, None]
        weights = _shaped(weights, self.weights)
        intercept = level - centre @ weights.reshape(len(centre), -1)
        return replace(self, weights=weights, intercept=_shaped(intercept, self.intercept))


def _shaped(per_output: Array, given: Array) -> Array:
    """Values with a last axis of outputs, averaged over it if `given` is shared by them."""
    value = per_output if per_output.size == given.size else per_output.mean(axis=-1)
    return value.reshape(given.shape).astype(given.dtype)


def require_mean(mean: Any) -> None:
    """Refuse anything but a mean function."""
    require_callable(mean, "mean", "of one point, such as ConstantMean(1.0)")


def mean_values(mean: Mean, X: Array, shape: tuple[int, ...] | None = None) -> Array:
    """m at each row of X, broadcast to the targets' `shape`, `(n,)` or `(n, p)`, if it is given."""
    values = jax.vmap(lambda x: jnp.asarray(mean(x), float_dtype(X)))(X)
    columns = values.reshape(len(X), -1)
    outputs = columns.shape[1] if shape is None else (*shape, 1)[1]
    if values.ndim > 2 or columns.shape[1] not in (1, outputs):
        raise ValueError(
            f"mean returned shape {values.shape[1:]} for one point, but must return a scalar, or "
            f"one value for each of the {outputs} outputs."
        )
    if shape is None:
        return columns[:, 0] if outputs == 1 else columns
    return jnp.broadcast_to(columns, (len(X), outputs)).reshape(shape)
