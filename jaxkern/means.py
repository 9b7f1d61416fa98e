"""Mean functions. Any callable pytree of one point is one too."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Self, TypeAlias

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxkern.core.arrays import namespace
from jaxkern.core.columns import Column, position
from jaxkern.core.inputs import as_floats, as_point, float_dtype
from jaxkern.core.parameters import Module, Parameter, Role, Scales, declare, replace
from jaxkern.core.precision import matmul
from jaxkern.core.statics import require_callable
from jaxkern.kernels.reading import as_keys, find, positions
from jaxkern.observe.functionals import Rows, observed, points_of, slots_of

Mean: TypeAlias = Callable[[Array], Any]


class ZeroMean(Module):
    """m(x) = 0."""

    _readers: ClassVar[tuple[str, ...]] = ()

    def __call__(self, x: Any) -> Float[Array, ""]:
        return jnp.zeros((), float_dtype(as_point(x)))


class ConstantMean(Module):
    """m(x) = value: a scalar, or one value for each output."""

    value: Parameter = declare(Role(units="y", max_ndim=1), default=0.0)

    _readers: ClassVar[tuple[str, ...]] = ()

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


def mean_values(mean: Mean, X: Rows, shape: tuple[int, ...] | None = None) -> Array:
    """m at each row of X, broadcast to the targets' `shape`, `(n,)` or `(n, p)`, if it is given."""
    each = jax.vmap(lambda x: jnp.asarray(mean(x), float_dtype(X)))
    values = each(points_of(X))
    columns = values.reshape(len(X), -1)
    if slots_of(X) and not isinstance(mean, ZeroMean):
        columns = observed(lambda rows: each(rows).reshape(len(rows), -1), X)
    outputs = columns.shape[1] if shape is None else (*shape, 1)[1]
    if values.ndim > 2 or columns.shape[1] not in (1, outputs):
        raise ValueError(
            f"mean returned shape {values.shape[1:]} for one point, but must return a scalar, or "
            f"one value for each of the {outputs} outputs."
        )
    if shape is None:
        return columns[:, 0] if outputs == 1 else columns
    return jnp.broadcast_to(columns, (len(X), outputs)).reshape(shape)


class Covariates(Module):
    """A `Trend`'s basis: one, and then some columns. A category is a dummy for each later level."""

    columns: Any = eqx.field(static=True, converter=lambda keys: as_keys(keys, "basis"))
    # Where the names were found and the levels of each column, when a table was last read.
    _found: tuple[int, ...] = eqx.field(static=True, default=(), init=False)
    _levels: tuple[int, ...] = eqx.field(static=True, default=(), init=False)

    def __repr__(self) -> str:
        return repr(list(self.columns))

    @property
    def _keys(self) -> tuple[str | int, ...]:
        return self.columns

    def _bound(self, columns: Sequence[Column]) -> Self:
        found = find(self.columns, columns, "Trend")
        levels = tuple(len(columns[j].categories) for j in found or self.columns)
        return replace(self, _found=found, _levels=levels if any(levels) else ())

    def _names(self, columns: Sequence[Column] | None) -> list[str]:
        """That of each term."""
        names = ["intercept"]
        for j in self._found or self.columns:
            column = columns[j] if columns else Column(None)
            name = column.name or f"x[{j}]"
            names += (
                [f"{name}: {level}" for level in column.categories[1:]]
                if column.categories
                else [name]
            )
        return names

    def __call__(self, x: Any) -> Float[Array, " q"]:
        x, places = as_point(x), positions(self.columns, self._found, "Trend")
        terms = [jnp.ones(1, float_dtype(x))]
        for j, levels in zip(places, self._levels or (0,) * len(places), strict=True):
            value = x[position(j, [None] * len(x), "Trend")]
            if levels:  # a value that is no code gives NaN
                dummies = value == jnp.arange(levels)
                value = jnp.where(dummies.any(), dummies[1:], jnp.nan)
            terms.append(jnp.atleast_1d(value).astype(float_dtype(x)))
        return jnp.concatenate(terms)


def _as_basis(basis: Any) -> Any:
    return Covariates(basis) if np.iterable(basis) and not callable(basis) else basis


class Trend(Module):
    """A mean basis(x)·β whose coefficients have a flat prior, as in universal kriging.

    The evidence is then the restricted likelihood, predictions include the uncertainty of β, and
    `posterior.trend` describes β. Each output has its own β.

    Attributes:
        basis: The names or numbers of columns, for an intercept and then a term for each; a
            category gives one for each level after its first. Or a function of one point that
            returns q numbers. None is a constant.

    Example:
        ```python
        gp = jk.GP(jk.Matern32(), jk.Trend(lambda x: jnp.array([1.0, x[0]])), 0.1)
        beta = jk.condition(gp, [0.0, 1.0, 2.0, 3.0], [1.0, 2.9, 5.2, 7.0]).trend
        beta.mean, beta.std
        ```
    """

    basis: Any = eqx.field(default=None, converter=_as_basis)

    _readers: ClassVar[tuple[str, ...]] = ("basis",)

    def _check(self) -> None:
        if self.basis is not None:
            require_callable(self.basis, "basis", "of one point, a list of columns, or None")

    def __call__(self, x: Any) -> Array:
        raise ValueError(
            "A Trend has no values until a model is conditioned on data, since its prior is flat. "
            "For a prior or a KernelFunction, use ConstantMean or LinearMean."
        )

    def _row(self, x: Array) -> Float[Array, " q"]:
        row = jnp.asarray(1 if self.basis is None else self.basis(x), float_dtype(x))
        if row.ndim > 1:
            raise ValueError(f"basis returned shape {row.shape}, but must return a vector.")
        return row.reshape(-1)

    def _names(self, columns: Sequence[Column] | None) -> list[str]:
        """That of each term, or none if they are a function's."""
        if isinstance(self.basis, Covariates):
            return self.basis._names(columns)
        return ["intercept"] if self.basis is None else []

    def _design(self, X: Rows) -> Float[Array, "n q"]:
        """H."""
        return observed(jax.vmap(self._row), X)


class FittedTrend(Module):
    """basis(x)·coefficients: the mean of a posterior's `mean_function`."""

    trend: Trend
    coefficients: Float[Array, "q *p"]

    _readers: ClassVar[tuple[str, ...]] = ("trend",)

    def __call__(self, x: Any) -> Array:
        return matmul(self.trend._row(as_point(x)), self.coefficients)


class Silenced(Module):
    """Zeros for a trend's basis. A part of f without the trend still depends on its estimate."""

    trend: Trend

    _readers: ClassVar[tuple[str, ...]] = ("trend",)

    def __call__(self, x: Any) -> Array:
        return jnp.zeros_like(self.trend._row(x))
