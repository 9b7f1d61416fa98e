"""The result of `predict` and `leave_one_out`."""

import math
from collections.abc import Callable
from typing import Any, ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.scipy.special
import numpy as np
import scipy.special
from jaxtyping import Array, Float

from jaxkern.core.arrays import is_traced, namespace, to_device, to_host
from jaxkern.core.frames import Schema
from jaxkern.core.inputs import as_floats, require
from jaxkern.core.parameters import Module, replace
from jaxkern.core.precision import safe_sqrt
from jaxkern.optimise.implicit import constant
from jaxkern.runtime.float64 import follows_data
from jaxkern.runtime.loops import int32, repeat_while
from jaxkern.runtime.pinning import schema_field


def special_for(*arrays: Any) -> Any:
    """The special functions that go with `namespace`."""
    return jax.scipy.special if namespace(*arrays) is jnp else scipy.special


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
        width = -special_for(mean, level).ndtri((1 - level) / 2) * std
        return to_device((mean - width, mean + width))

    def _above(self, threshold: Any) -> Array:
        """The probability that f, or a `GP`'s observation, exceeds the threshold."""
        mean, std = to_host((self.mean, self.std))
        return _normal_cdf(mean - threshold, std)

    def _log_density(self, y: Array) -> Array:
        mean, variance, y = to_host((self.mean, self.variance, y))
        xp, certain = namespace(mean, y), variance == 0
        variance = xp.where(certain, 1, variance)
        with np.errstate(over="ignore"):
            density = -0.5 * ((y - mean) ** 2 / variance + xp.log(2 * math.pi * variance))
        at_a_point = xp.where(y == mean, np.inf, -np.inf).astype(density.dtype)
        return to_device(xp.where(certain, at_a_point, density))


def _normal_cdf(x: Any, std: Any) -> Any:
    """That of a centred normal, which may be a point."""
    xp = namespace(x, std)
    return xp.where(std == 0, x > 0, special_for(x, std).ndtr(x / xp.where(std == 0, 1, std)))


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


# A weighted mixture of predictions, which are stacked along a first axis.


class MixedPrediction(Prediction):
    """A prediction from the result of `infer`: a mixture of normals at each point.

    `.interval` gives its own quantiles, which are not symmetric about the mean. Its `.covariance`
    is `(m, p, m, p)` whenever there are several outputs, since they share their hyperparameters.
    """

    _parts: Prediction = eqx.field(kw_only=True)
    _weights: Float[Array, " k"] = eqx.field(kw_only=True)

    def _map_rows(self, fn: Callable[..., Array]) -> Self:  # type: ignore[override]
        parts = on_stack(fn, self._parts)
        return replace(self, mean=fn(self.mean), variance=fn(self.variance), _parts=parts)

    def _interval(self, level: Array) -> tuple[Array, Array]:
        means, stds, weights, level = to_host(
            (self._parts.mean, self._parts.std, self._weights, level)
        )
        # The upper end is the lower one of the mirror image, so both tails keep their digits.
        lower, upper = (_quantile(s * means, stds, weights, (1 - level) / 2) for s in (1, -1))
        return to_device((lower, -upper))

    def _above(self, threshold: Any) -> Array:
        return averaged(to_host(self._weights), self._parts._above(threshold))

    def _log_density(self, y: Array) -> Array:
        return log_averaged(self._weights, self._parts._log_density(y))


def on_stack(fn: Callable[[Array], Array], parts: Any) -> Any:
    """`_map_rows`, for a stack of predictions."""
    return parts._map_rows(lambda stack: fn(stack.swapaxes(0, 1)).swapaxes(0, 1))


def averaged(weights: Any, stack: Any) -> Any:
    """The weighted sum along the first axis."""
    return (stack.T * weights).sum(axis=-1).T


def log_averaged(weights: Any, logs: Any) -> Array:
    """`averaged`, in logarithms."""
    weights, logs = to_host((weights, logs))
    return to_device(special_for(weights, logs).logsumexp(logs.T, axis=-1, b=weights).T)


def pooled(weights: Array, parts: Prediction) -> tuple[Array, Array, Array | None]:
    """The mean, variance and covariance of a mixture, by the law of total variance."""
    mean = averaged(weights, parts.mean)
    apart, covariance = parts.mean - mean, parts.covariance
    if covariance is not None:
        flat, within = apart.reshape(len(apart), -1), averaged(weights, covariance)
        if within.size < mean.size**2:  # independent outputs shared it
            within = jnp.kron(within, jnp.eye(mean.shape[1], dtype=mean.dtype))
        shape = (len(mean),) * 2 if mean.size == len(mean) else mean.shape * 2
        covariance = within.reshape(shape) + ((flat.T * weights) @ flat).reshape(shape)
    return mean, averaged(weights, parts.variance + apart**2), covariance


def mixed(weights: Array, parts: Prediction) -> MixedPrediction:
    """The mixture of normal predictions."""
    marginals = replace(parts, covariance=None)
    return MixedPrediction(*pooled(weights, parts), _parts=marginals, _weights=weights)


@np.errstate(all="ignore")
def _quantile(means: Any, stds: Any, weights: Any, tail: Any) -> Any:
    """The point with this much below it, by Newton's method within the parts' own quantiles."""
    xp, special = namespace(means, tail), special_for(means, tail)
    weights = constant(weights)

    def newton(y: Any, means: Any, stds: Any, tail: Any) -> tuple[Any, Any]:
        """The excess and the step, on the scale of probits, where one normal is a line."""
        probit = special.ndtri(averaged(weights, _normal_cdf(y - means, stds)))
        unit = xp.where(stds == 0, np.inf, stds)
        slope = averaged(weights, xp.exp((probit**2 - ((y - means) / unit) ** 2) / 2) / unit)
        excess = probit - special.ndtri(tail)
        return excess, excess / slope

    held = constant((means, stds, tail))
    own, eps = held[0] + special.ndtri(held[2]) * held[1], np.finfo(means.dtype).eps

    def closer(state: tuple) -> tuple:
        y, low, high, _, count = state
        excess, step = newton(y, *held)
        low, high = xp.where(excess < 0, y, low), xp.where(excess < 0, high, y)
        is_inside = (low <= y - step) & (y - step <= high) & (count < 12)
        following = xp.where(is_inside, y - step, (low + high) / 2)
        moves = (abs(excess) > 100 * eps) & (abs(following - y) > 2 * eps * abs(y))
        return xp.where(moves, following, y), low, high, moves.any(), count + 1

    first = averaged(weights, own), own.min(axis=0), own.max(axis=0), np.True_, int32(0)
    y = repeat_while(lambda state: state[3] & (state[4] < 80), closer, first)[0]
    if xp is np:
        return y
    # A step of no length carries the derivative. Where a part is a point, so are they all.
    is_point = (stds == 0).any(axis=0)
    step = newton(y, means, xp.where(is_point, 1, stds), tail)[1]
    step = xp.where(is_point, -averaged(weights, means), step)
    return y - (step - constant(step))
