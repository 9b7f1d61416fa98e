"""Linear functionals of f, as the rows of one array.

A row is its own point, and then a slot for each term of its sum. A term is a weight times a
derivative of f along some directions, or times an integral. Its slot holds a flag that it is used,
the weight, and then the point and the directions, or the two limits. The layout is the tuple of the
slots' orders, which begins with a value's. Rows with no slots are plain values.
"""

import functools
import itertools
from collections import Counter
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, TypeAlias

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Shaped

from jaxkern.core.arrays import namespace, to_device, to_host
from jaxkern.core.frames import Schema
from jaxkern.core.parameters import Module, Role, replace
from jaxkern.kernels.integrals import quadrature
from jaxkern.runtime.pinning import remembering, schema_field

INTEGRAL = -1  # the order of an integral's slot
Slots: TypeAlias = tuple[int, ...]


class Terms(NamedTuple):
    """Each row's t terms of one order."""

    used: Float[Array, "n t"]
    weight: Float[Array, "n t"]
    vectors: Float[Array, "n t k d"]  # the point and the directions, or the limits

    @property
    def flat(self) -> Float[Array, "nt k d"]:
        """The vectors of one term in each row."""
        return self.vectors.reshape(-1, *self.vectors.shape[2:])


def _count_vectors(order: int) -> int:
    return 2 if order == INTEGRAL else order + 1


def _places(d: int, slots: Slots) -> list[slice]:
    ends = itertools.accumulate((2 + d * _count_vectors(order) for order in slots), initial=d)
    return [slice(*pair) for pair in itertools.pairwise(ends)]


def read_terms(rows: Array, d: int, slots: Slots) -> dict[int, Terms]:
    """The terms of each order. Narrow rows have only the first slots, or are plain values."""
    xp, found = namespace(rows), dict[int, list[Array]]()
    if rows.shape[1] == d:
        ones = xp.ones((len(rows), 1), rows.dtype)
        return {0: Terms(ones, ones, rows[:, None, None])}
    for order, place in zip(slots, _places(d, slots), strict=True):
        if place.stop <= rows.shape[1]:
            found.setdefault(order, []).append(rows[:, place])
    stacks = {order: xp.stack(parts, axis=1) for order, parts in found.items()}
    return {
        order: Terms(S[..., 0], S[..., 1], S[..., 2:].reshape(*S.shape[:2], -1, d))
        for order, S in stacks.items()
    }


def write_terms(points: Array, terms: dict[int, Terms], slots: Slots) -> Array:
    """The inverse of `read_terms`. An unused slot is at the row's own point, which is valid."""
    xp, (n, d) = namespace(points, *jax.tree.leaves(terms)), points.shape
    columns, taken = [points], Counter[int]()
    for order in slots:
        t, taken[order] = taken[order], taken[order] + 1
        if order in terms and t < terms[order].used.shape[1]:
            columns += [part[:, t].reshape(n, -1) for part in terms[order]]
        else:
            rest = points if order == INTEGRAL else xp.zeros((n, order * d), points.dtype)
            columns += [xp.zeros((n, 2), points.dtype), points, rest]
    return xp.concatenate(columns, axis=1)


def weighted(rows: Array, d: int, slots: Slots, weights: Float[Array, " n"]) -> Array:
    """The rows of these multiples of the functionals."""
    is_weight = np.isin(np.arange(rows.shape[1]), [place.start + 1 for place in _places(d, slots)])
    return rows * jnp.where(is_weight, weights[:, None], 1)


def joined(*layouts: Slots) -> Slots:
    """The least layout that begins with the first, and has room for each of the others."""
    slots: Slots = (0,) if any(layouts) else ()
    for layout in layouts:
        for i, order in enumerate(layout):
            if layout[: i + 1].count(order) > slots.count(order):
                slots += (order,)
    return slots


def derivative(fn: Callable[[Array], Array], vectors: Float[Array, "n k d"]) -> Array:
    """A row-wise function's derivative at each point, along all of that row's directions."""

    def once_more(fn: Callable[[Array], Array], j: int) -> Callable[[Array], Array]:
        return lambda points: jax.jvp(fn, (points,), (vectors[:, j],))[1]

    return functools.reduce(once_more, range(1, vectors.shape[1]), fn)(vectors[:, 0])


class Observations(Module):
    """Linear functionals of f, one for each row, as `jaxkern.observe` makes them.

    It is a pytree with a `len`, and stands wherever `X` does.
    """

    _rows: Array = eqx.field(metadata={"jaxkern": Role(fixed=True)})
    _slots: Slots = eqx.field(static=True)
    _sizes: tuple[int, ...] = eqx.field(static=True)  # of the groups of a stack
    _schema: Schema = schema_field()

    _holds_data: ClassVar[bool] = True

    @property
    def shape(self) -> tuple[int, ...]:
        """The number of rows, and the number of columns of the points that f takes."""
        *rows, width = self._rows.shape
        return *rows, (width - 2 * len(self._slots)) // (1 + sum(map(_count_vectors, self._slots)))

    @property
    def dtype(self) -> np.dtype:
        """That of the points."""
        return self._rows.dtype

    def __len__(self) -> int:
        return len(self._rows)

    def __repr__(self) -> str:
        return f"Observations(rows={' + '.join(map(str, self._sizes))}, columns={self.shape[-1]})"

    @property
    def _terms(self) -> dict[int, Terms]:
        return read_terms(self._rows, self.shape[1], self._slots)

    def _read_as(self, schema: Schema, name: str) -> "Observations":
        """The same functionals on the columns of a schema, by position from now on."""
        own, seen = self._schema, to_host(self)
        plain = remembering(self, Schema())
        if not own.columns or not schema.columns or own.columns == schema.columns:
            schema.numbers(points_of(seen), name)  # which checks the width
            return plain
        rows = schema.recoded(points_of(seen), own, name)

        def moved(order: int, terms: Terms) -> Terms:
            split = 2 if order == INTEGRAL else 1
            points = schema.recoded(terms.vectors[:, :, :split], own, name)
            directions = schema.recoded(terms.vectors[:, :, split:], own, name, are_points=False)
            return terms._replace(vectors=namespace(points).concatenate([points, directions], 2))

        if self._slots:
            terms = {order: moved(order, part) for order, part in seen._terms.items()}
            rows = write_terms(rows, terms, self._slots)
        return replace(plain, _rows=to_device(rows))


Rows: TypeAlias = Any
"""Checked inputs: an array of points, or `Observations`."""


def slots_of(X: Rows) -> Slots:
    """The layout, which is empty for plain values."""
    return X._slots if isinstance(X, Observations) else ()


def sizes_of(X: Rows) -> tuple[int, ...]:
    """The number of rows in each group."""
    return X._sizes if isinstance(X, Observations) else (len(X),)


def points_of(X: Rows) -> Shaped[Array, "n d"]:
    """Each row's own point. That of an integral is its midpoint."""
    if not isinstance(X, Observations):
        return X
    return to_host(X._rows)[..., : X.shape[-1]] if X._slots else X._rows


def laid_out(X: Rows, slots: Slots) -> Array:
    """The rows in a layout that has room for them."""
    rows, d = X._rows if isinstance(X, Observations) else X, X.shape[1]
    if slots == slots_of(X):
        return rows
    return write_terms(rows[:, :d], read_terms(rows, d, slots_of(X)), slots)


def from_layout(rows: Array, slots: Slots) -> Rows:
    """The inverse of `laid_out`, as one group."""
    if not slots:
        return rows
    # No constructor: rows that a failure has spoilt must pass, as must a stack of results.
    fields = {"_slots": slots, "_sizes": rows.shape[-2:-1], "_schema": Schema()}
    return replace(object.__new__(Observations), _rows=rows, **fields)


def observed(fn: Callable[[Array], Float[Array, "n p"]], X: Rows) -> Float[Array, "n p"]:
    """The functionals of a function, which is given by its values at any rows."""
    if not slots_of(X):
        return fn(points_of(X))

    def integral(limits: Array) -> Array:
        return quadrature(lambda x: fn(x[None])[0], *limits[:, 0])

    total: Any = 0
    for order, terms in X._terms.items():
        values = jax.vmap(integral)(terms.flat) if order == INTEGRAL else derivative(fn, terms.flat)
        values = values.reshape(*terms.weight.shape, -1) * terms.weight[..., None]
        total += jnp.sum(jnp.where(terms.used[..., None] != 0, values, 0), axis=1)
    return total


def _kept(arrays: tuple[Array, ...], keep: Bool[Array, " n"]) -> tuple[Array, ...]:
    """The rows to keep. Under a trace they are repeated, to fill the same shape."""
    if namespace(keep, *arrays) is np:
        return tuple(array[keep] for array in arrays)
    rows = jnp.argsort(~keep, stable=True)[jnp.arange(len(keep)) % jnp.maximum(keep.sum(), 1)]
    return tuple(jnp.asarray(array)[rows] for array in arrays)


def as_values(X: Rows, y: Float[Array, "n p"], where: Any) -> tuple[Array, Array]:
    """Points, and values of the size that f must have there to explain these observations."""
    points = points_of(X)
    if not slots_of(X):
        return (points, y) if where is None else _kept((points, y), where)  # type: ignore[return-value]
    xp, spread = namespace(points, y), (points - points[0]).std(axis=0)
    spread, level, slope = xp.where(spread > 0, spread, 1), 0 * y[:, 0], 0 * y[:, 0]
    for order, (_, weight, vectors) in X._terms.items():
        if order > 0:  # as if f changed by its own size across the points
            slope += (abs(weight) * (abs(vectors[:, :, 1:]) / spread).sum(-1).prod(-1)).sum(1)
        else:
            level += (weight * (vectors[..., 1, 0] - vectors[..., 0, 0] if order else 1)).sum(1)
    keep = np.ones(len(y), bool) if where is None else where
    direct = keep & (slope == 0) & (level != 0)  # values and averages
    size = xp.where(direct, level, slope + abs(level))
    y = y / xp.where(size == 0, 1, size)[:, None]
    mean = (y * direct[:, None]).sum(axis=0) / xp.maximum(direct.sum(), 1).astype(y.dtype)
    y = xp.where(direct[:, None], y, y + mean)
    return _kept((points, y), xp.where(direct.sum() >= 5, direct, keep))  # type: ignore[return-value]
