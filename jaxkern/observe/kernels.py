"""The kernels that read functionals, outputs and gaps from further columns of X."""

import functools
import itertools
import operator
from collections.abc import Hashable
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxkern.core.arrays import is_traced, to_host
from jaxkern.core.inputs import as_inputs, float_dtype, on_device
from jaxkern.core.parameters import replace
from jaxkern.core.precision import matmul
from jaxkern.kernels.base import Kernel
from jaxkern.observe.functionals import (
    INTEGRAL,
    Observations,
    Rows,
    Slots,
    Terms,
    derivative,
    joined,
    laid_out,
    points_of,
    read_terms,
    slots_of,
    weighted,
)
from jaxkern.runtime.tiles import count_rows, map_rows

_INTERVALS = 16  # at a time, since quadrature holds hundreds of nodes for each pair


def _between(kernel: Kernel, p: int, left: Array, q: int, right: Array) -> Float[Array, "n m"]:
    """The covariance of terms of orders p and q, given their vectors."""
    if p != INTEGRAL and q == INTEGRAL:
        return _between(kernel, q, right, p, left).T
    if q == INTEGRAL:

        def with_all(first: Array) -> Array:
            return jax.vmap(kernel._double_integral, (None, 0))(first[:, 0], right[..., 0])

        return jax.lax.map(jax.checkpoint(with_all, prevent_cse=False), left)

    def against(Z: Array) -> Array:
        if p == INTEGRAL:
            each = jax.vmap(lambda limits: kernel._integrals(Z, *limits[:, 0]))
            return map_rows(each, left, _INTERVALS)
        G = kernel._features(Z)
        return derivative(lambda X: kernel._block(kernel._features(X), G), left)

    return derivative(against, right)


def _too_rough(smoothness: Float[Array, " d"], terms: Terms) -> Bool[Array, "n t"]:
    """Whether a term has more directions among the rough columns than those allow."""
    moves = terms.vectors[:, :, 1:] != 0
    as_rough = smoothness[:, None] >= smoothness  # row j: the columns that are no smoother than j
    counts = (moves[..., None, :] & as_rough).any(axis=-1).sum(axis=2)
    return (counts > smoothness).any(axis=-1) & moves.any(axis=-1).all(axis=-1)


class Observed(Kernel):
    """`kernel` between rows of functionals on points with so many `columns`."""

    kernel: Kernel
    columns: int = eqx.field(static=True)
    slots: Slots = eqx.field(static=True)

    _is_encoded: ClassVar[bool] = True

    def check_inputs(self, X: Any, name: str = "X") -> Array:
        """A model builds these rows from ones that it has checked."""
        return X

    def _features(self, X: Array) -> dict[int, Terms]:
        smoothness = self.kernel._smoothness_along(self.columns)
        found = read_terms(jnp.asarray(X), self.columns, self.slots)
        for order, terms in found.items():
            if order > 0 and (is_traced(smoothness) or order > smoothness.min()):
                spoilt = jnp.where(_too_rough(smoothness, terms), jnp.nan, 1).astype(X.dtype)
                found[order] = terms._replace(weight=terms.weight * spoilt)
        return found

    def _block(self, F: dict[int, Terms], G: dict[int, Terms]) -> Array:
        total = jnp.zeros((count_rows(F), count_rows(G)), F[0].weight.dtype)
        for (p, left), (q, right) in itertools.product(F.items(), G.items()):

            def add(total: Array, left: Terms, right: Terms, p: int = p, q: int = q) -> Array:
                K = _between(self.kernel, p, left.flat, q, right.flat)
                K = left.weight.reshape(-1, 1) * K * right.weight.reshape(-1)
                return total + K.reshape(*left.used.shape, *right.used.shape).sum(axis=(1, 3))

            # A tile usually lies within one group, and so has few kinds of term.
            present = left.used.any() & right.used.any()
            total = jax.lax.cond(present, add, lambda total, *_: total, total, left, right)
        return total

    def _coordinates(self, X: Array, names: tuple[Hashable, ...]) -> dict[Hashable, Array]:
        return self.kernel._coordinates(X[:, : self.columns], names[: self.columns])

    def _lifted(self, Z: Array) -> Array:
        return laid_out(Z, self.slots)

    def _rescaled(self, X: Array, weights: Array) -> Array:
        return weighted(X, self.columns, self.slots, weights)

    def _markov(self) -> Any:
        raise ValueError(
            "StateSpace takes values of f, and no derivatives, integrals or operators. Use "
            "inference=Exact(), Vecchia(), Iterative() or Sparse(points)."
        )


def over(kernel: Kernel, d: int, slots: Slots) -> Kernel:
    """The kernel that reads rows in this layout."""
    return Observed(kernel, d, slots) if slots else kernel


def on_arrays(kernel: Kernel, *sets: Rows) -> tuple[Any, ...]:
    """The kernel that reads these sets of rows, and each of them as an array."""
    slots = joined(*map(slots_of, sets))
    arrays = (laid_out(X, slots if slots_of(X) else ()) for X in sets)
    return over(kernel, sets[0].shape[1], slots), *arrays


def _require_smoothness(kernel: Kernel, X: Observations, name: str) -> None:
    smoothness = kernel._smoothness_along(X.shape[1])
    if is_traced(smoothness):
        return
    seen = to_host(X)
    for order in sorted(order for order in set(X._slots) if order > smoothness.min()):
        if not is_traced(seen):
            (rows,) = np.nonzero(_too_rough(smoothness, seen._terms[order]).any(axis=1))
        if order > smoothness.max() if is_traced(seen) else len(rows):
            place = "" if is_traced(seen) else f" at row {rows[0]}"
            raise ValueError(
                f"{name} has a derivative of order {order}{place}, but under this kernel f has "
                f"{smoothness.min():g}. Take a smoother kernel: Matern32 has one derivative, "
                "Matern52 two and RBF any number."
            )


def check_rows(kernel: Kernel, X: Any, name: str = "X", *, groups: bool = False) -> Rows:
    """A user's points or observations, checked. Values alone become plain points.

    With `groups`, a stack of values stays a stack.
    """
    if not isinstance(X, Observations):
        return kernel.check_inputs(X, name)
    points = kernel.check_inputs(points_of(X), name)
    if not X._slots:
        return replace(X, _rows=points) if groups and len(X._sizes) > 1 else points
    _require_smoothness(kernel, X, name)
    return in_precision(X, name, float_dtype(points))


def in_precision(X: Rows, name: str, dtype: Any) -> Rows:
    """The rows in this floating dtype, unless that would merge their points."""
    points = as_inputs(points_of(X), name, dtype)
    if not isinstance(X, Observations):
        return points
    return replace(X, _rows=on_device(to_host(X._rows), dtype))


# The covariance of several correlated outputs.


class Outputs(Kernel):
    """Σ_q k_q(x, z)·aᵀB_q b, where the last p columns hold a and b: weights on the outputs.

    A model's rows come in blocks of p, one for each output at the same point.
    """

    kernels: tuple[Kernel, ...]
    matrices: Float[Array, "q p p"]

    _is_encoded: ClassVar[bool] = True

    @property
    def count(self) -> int:
        """p."""
        return self.matrices.shape[-1]

    def check_inputs(self, X: Any, name: str = "X") -> Array:
        """A model builds these rows from ones that it has checked."""
        return X

    def _features(self, X: Array) -> Any:
        points, weights = X[:, : -self.count], X[:, -self.count :]
        return tuple(k._features(k.check_inputs(points)) for k in self.kernels), weights

    def _block(self, F: Any, G: Any) -> Array:
        parts = zip(self.kernels, self.matrices, F[0], G[0], strict=True)
        terms = (k._block(f, g) * matmul(matmul(F[1], B), G[1].T) for k, B, f, g in parts)
        return functools.reduce(jnp.add, terms)

    def _diagonal(self, F: Any) -> Array:
        parts = zip(self.kernels, self.matrices, F[0], strict=True)
        terms = (k._diagonal(f) * jnp.sum(matmul(F[1], B) * F[1], axis=1) for k, B, f in parts)
        return functools.reduce(jnp.add, terms)

    def each_output(self, X: Array) -> Array:
        """A block of rows for each of X."""
        X, one_hot = X.astype(self.matrices.dtype), np.eye(self.count, dtype=self.matrices.dtype)
        return jnp.hstack([jnp.repeat(X, self.count, axis=0), jnp.tile(one_hot, (len(X), 1))])

    def points(self, X: Array) -> Array:
        """The inverse of `each_output`."""
        return X[:: self.count, : -self.count]

    def _coordinates(self, X: Array, names: tuple[Hashable, ...]) -> dict[Hashable, Array]:
        points = X[:, : -self.count], names[: -self.count]
        return functools.reduce(operator.or_, (k._coordinates(*points) for k in self.kernels))

    def _lifted(self, Z: Array) -> Array:
        return self.each_output(self.kernels[0]._lifted(Z))

    def _rescaled(self, X: Array, weights: Array) -> Array:
        return X.at[:, -self.count :].multiply(weights[:, None])

    def _markov(self) -> Any:
        raise ValueError(
            "StateSpace takes no correlated outputs. Use inference=Exact(), Iterative() or "
            "Sparse(points), or a GP for independent outputs."
        )
