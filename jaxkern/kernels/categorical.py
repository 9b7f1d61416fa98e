"""Kernels on things that whole numbers name: categories and outputs."""

from collections.abc import Sequence
from typing import Any, ClassVar, Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, Shaped

from jaxkern.core.arrays import namespace
from jaxkern.core.columns import Column
from jaxkern.core.inputs import as_count, as_numbers, as_rows, float_dtype, on_device, require
from jaxkern.core.labels import listed
from jaxkern.core.parameters import Parameter, Role, Scales, declare, replace, scalar
from jaxkern.core.precision import matmul
from jaxkern.kernels.base import Kernel, per_column
from jaxkern.linalg.cholesky import add_diagonal

MAX_CODES = 2**24  # float32 holds every whole number up to here


def _are_codes(X: Any, first: int, count: Any) -> Any:
    return (first <= X) & (count > X) & (X % 1 == 0)


def as_codes(X: Any, name: str, rule: str, count: Any, first: int = 0) -> Shaped[Array, "n d"]:
    """Rows of whole numbers in [first, count). Floats stay floats, as beside numeric columns."""
    X = as_rows(X, name)
    require(X, lambda values: _are_codes(values.astype(float), first, count), name, rule)
    if jnp.issubdtype(X.dtype, jnp.floating):
        return on_device(X, float_dtype(X))
    return on_device(X, int)


def read_codes(
    X: Array, dtype: Any, count: Any, first: int = 0
) -> tuple[Int[Array, "n d"], Float[Array, " n"]]:
    """Codes that are safe to index with, and a factor for each row: 1, or NaN if it is bad."""
    good = _are_codes(X, first, np.asarray(count))
    factor = jnp.where(jnp.all(good, axis=1), 1, jnp.nan).astype(dtype)
    return jnp.where(good, X, 0).astype(jnp.int32), factor


def _require_room(kernel: Kernel, columns: Sequence[Column], counts: Any) -> None:
    for column, count in zip(columns, np.resize(counts, len(columns)), strict=True):
        if len(column.categories) > count:
            raise ValueError(
                f"The column {column.name!r} has {len(column.categories)} categories, "
                f"{listed(column.categories)}, but {kernel._name} was given {count}. Mend the "
                "labels, or raise that count."
            )


def _as_counts(value: Any) -> Any:
    counts = tuple(as_count(n, "n_categories") for n in np.atleast_1d(value).tolist())
    if not counts or max(counts) > MAX_CODES:
        raise ValueError(f"n_categories is {value!r}, but must be counts up to {MAX_CODES:,}.")
    return counts if np.ndim(value) else counts[0]


class Categorical(Kernel):
    """variance · exp(−Σⱼ [xⱼ ≠ zⱼ] / lengthscaleⱼ), on columns of codes 0, 1, …, n_categories − 1.

    Two different categories have correlation exp(−1/lengthscale), so `fit` learns how much they
    share. The order of the codes means nothing. They may be whole floats, so one array can hold
    them beside numeric columns.

    Attributes:
        n_categories: How many categories there are: a number, or one for each column.
        lengthscale: A scalar, or one value for each column. It has no units.
        variance: k(x, x).

    Example:
        ```python
        k = jk.Columns(jk.RBF(), [0]) * jk.Columns(jk.Categorical(3), [1])
        K = jk.gram(k, [[0.5, 0], [0.7, 2], [0.9, 0]])
        ```
    """

    n_categories: Any = eqx.field(static=True, converter=_as_counts)
    lengthscale: Parameter = declare(Role(positive=True, max_ndim=1), default=1.0)
    variance: Parameter = scalar(units="y2")

    _smoothness: ClassVar[int] = 0

    def _bound(self, columns: Sequence[Column]) -> Self:
        _require_room(self, columns, self.n_categories)
        return self

    def check_inputs(self, X: Any, name: str = "X") -> Array:
        """Rows of codes, with a column for each categorical variable."""
        X, counts = as_rows(X, name), np.asarray(self.n_categories)
        if counts.shape not in ((), X.shape[1:]):
            raise ValueError(
                f"{name} has shape {X.shape}, but n_categories is {self.n_categories}. Give one "
                "count for each column, and select the columns with Columns(kernel, indices)."
            )
        rule = f"a category's code: a whole number from 0 to {(counts - 1).tolist()}"
        return as_codes(X, name, rule, counts)

    def _features(self, X: Array) -> Any:
        return read_codes(X, self.variance.dtype, self.n_categories)

    def _block(self, F: Any, G: Any) -> Array:
        (X, left), (Z, right) = F, G
        rates = 1 / per_column(self.lengthscale, X.shape[1], "lengthscale")
        distance = sum((X[:, j, None] != Z[:, j]) * rates[j] for j in range(X.shape[1]))
        return self.variance * jnp.exp(-distance) * left[:, None] * right


class Coregional(Kernel):
    """B[i, j] on one column of codes 0, 1, …, n_outputs − 1, where B = WWᵀ + diag(κ).

    B is held as its diagonal and its `loadings`, W/√κ, which have no units. So outputs may be in
    any units, and the correlation of two is lᵢ·lⱼ / √((1 + ‖lᵢ‖²)(1 + ‖lⱼ‖²)).

    Attributes:
        n_outputs: How many outputs there are.
        rank: The number of columns of W.
        variance: The diagonal of B: a scalar is given to each output.
        loadings: Of shape `(n_outputs, rank)`. By default they are fixed ones of full rank.

    Example:
        ```python
        k = jk.Columns(jk.RBF(), [0]) * jk.Columns(jk.Coregional(2), [1])
        K = jk.gram(k, [[0.5, 0], [0.7, 1], [0.9, 0]])
        ```
    """

    n_outputs: int = eqx.field(static=True)
    rank: int = eqx.field(static=True)
    variance: Parameter = declare(Role(positive=True, max_ndim=1))
    loadings: Parameter = declare(Role())

    _smoothness: ClassVar[int] = 0

    def __init__(self, n_outputs: int, rank: int = 1, *, variance: Any = 1.0, loadings: Any = None):
        p, r = self.n_outputs, self.rank = as_count(n_outputs, "n_outputs"), as_count(rank, "rank")
        if r > p:
            raise ValueError(f"rank is {r}, but must be at most n_outputs, {p}.")
        self.variance = for_each_output(variance, p, "variance")
        self.loadings = as_numbers(_generic(p, r) if loadings is None else loadings, "loadings")
        if self.loadings.shape != (p, r):
            raise ValueError(f"loadings has shape {self.loadings.shape}, but must have {(p, r)}.")

    @property
    def covariance(self) -> Float[Array, "p p"]:
        """B."""
        shape = add_diagonal(matmul(self.loadings, self.loadings.T), 1)
        scale = jnp.sqrt(self.variance / jnp.diagonal(shape))
        return scale[:, None] * shape * scale

    def _bound(self, columns: Sequence[Column]) -> Self:
        _require_room(self, columns, self.n_outputs)
        return self

    def check_inputs(self, X: Any, name: str = "X") -> Array:
        """One column of codes."""
        if (X := as_rows(X, name)).shape[1] != 1:
            raise ValueError(
                f"{name} has shape {X.shape}, but Coregional takes one column of codes. Select it "
                "with Columns(kernel, indices)."
            )
        rule = f"an output's code: a whole number from 0 to {self.n_outputs - 1}"
        return as_codes(X, name, rule, self.n_outputs)

    def _features(self, X: Array) -> Any:
        return read_codes(X, self.variance.dtype, self.n_outputs)

    def _block(self, F: Any, G: Any) -> Array:
        (i, left), (j, right) = F, G
        return self.covariance[i[:, 0]][:, j[:, 0]] * left[:, None] * right

    def _start(self, scales: Scales) -> Self:
        xp, y = namespace(scales.X, scales.y), scales.y
        belongs = (np.arange(self.n_outputs) == scales.X).astype(y.dtype)
        squares = ((y - y.mean(axis=0)) ** 2).mean(axis=1)
        value = scales.variance * (squares @ belongs) / (belongs.sum(axis=0) * squares.mean())
        return replace(self, variance=xp.where(value > 0, value, self.variance))

    def _like(self, residuals: Float[Array, "n p"], variance: Float[Array, " p"]) -> Self:
        """A start with these variances, and with the main correlations of these columns."""
        xp, lengths = namespace(residuals, variance), (residuals**2).sum(axis=0) ** 0.5
        unit = residuals / xp.where(lengths > 0, lengths, 1)
        values, vectors = (part[..., -self.rank :] for part in xp.linalg.eigh(unit.T @ unit))
        loadings = vectors * xp.sqrt(xp.maximum(values, 0.1))
        return replace(
            self,
            variance=xp.where(variance > 0, variance, self.variance).astype(self.variance.dtype),
            loadings=loadings.astype(self.loadings.dtype),
        )


def _generic(p: int, rank: int) -> np.ndarray:
    """Cosines with unequal rows: equal ones would get equal gradients, and never change sign."""
    place = (np.arange(p)[:, None] + 0.5) / p
    return np.cos(np.pi * place * np.arange(rank)) * (1 - place / 2) / (1 + np.arange(rank))


def for_each_output(value: Any, p: int, name: str) -> Any:
    """A scalar or p numbers, as p numbers."""
    value = as_numbers(value, name)
    if value.shape not in ((), (p,)):
        raise ValueError(
            f"{name} has shape {value.shape}, but must be a scalar or have one value for each "
            f"output: shape ({p},)."
        )
    return namespace(value).broadcast_to(value, (p,))
