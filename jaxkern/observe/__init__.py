"""Observations of anything linear in f: values, derivatives, integrals and operators.

Each function returns `Observations`, which stand wherever `X` does: in the verbs, `gram`,
`evaluate`, `kernel_ridge` and `interpolate`, and as the centres of a `KernelFunction`.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxkern.core.arrays import is_traced, namespace, to_host
from jaxkern.core.columns import position
from jaxkern.core.frames import Schema, read, require_same_rows
from jaxkern.core.inputs import as_count, as_inputs, as_numbers, as_rows, float_dtype, require
from jaxkern.core.statics import require_callable
from jaxkern.observe.functionals import (
    INTEGRAL,
    Observations,
    Terms,
    joined,
    laid_out,
    sizes_of,
    slots_of,
    write_terms,
)
from jaxkern.observe.kernels import in_precision
from jaxkern.observe.operators import terms_of
from jaxkern.runtime.float64 import follows_data
from jaxkern.runtime.pinning import remembering

__all__ = ["Observations", "derivatives", "gradients", "integrals", "linear", "stack", "values"]


def _group(points: Array, terms: dict[int, Terms]) -> Observations:
    slots = joined(*[(order,) * part.used.shape[1] for order, part in terms.items()], (0,))
    return Observations(write_terms(points, terms, slots), slots, (len(points),))


def _single(points: Array, order: int, vectors: list[Any]) -> Observations:
    """Rows of one term each."""
    xp = namespace(points, *vectors)
    ones, vectors = xp.ones_like(points[:, :1]), xp.broadcast_arrays(*vectors)
    return _group(points, {order: Terms(ones, ones, xp.stack(vectors, axis=1)[:, None])})


def _described(rows: Observations, schema: Schema, kind: str) -> Observations:
    """One group, which remembers its columns and what it observes."""
    return remembering(rows, Schema(schema.columns or None, groups=(kind,)))


@follows_data
def values(X: Any) -> Observations:
    """f(x) at each row: the same as plain `X`, as a group for `stack`."""
    X, schema = read(X)
    X = as_rows(X)
    is_real = jnp.issubdtype(X.dtype, jnp.floating)
    return _described(Observations(as_inputs(X) if is_real else X, (), (len(X),)), schema, "values")


@follows_data
def derivatives(X: Any, axis: int | str = 0, order: int = 1) -> Observations:
    """The derivative of f of this `order` at each row, along the column with this name or number.

    Example:
        ```python
        X = jk.observe.stack(jk.observe.values([0.0]), jk.observe.derivatives([1.0]))
        posterior = jk.condition(jk.GP(jk.RBF(), noise_variance=0.01), X, [1.0, -1.0])
        slope = jk.predict(posterior, jk.observe.derivatives([0.5]))
        ```
    """
    if as_count(order, "order", 0) == 0:
        return values(X)
    X, schema = read(X)
    X = to_host(as_inputs(X))
    if isinstance(axis, str):
        axis = position(axis, schema.names or [None] * X.shape[1], "axis")
    if as_count(axis, "axis", -X.shape[1]) >= X.shape[1]:
        raise ValueError(f"axis is {axis}, but X has shape {X.shape}. Columns count from 0.")
    direction = np.eye(X.shape[1], dtype=X.dtype)[axis]
    along = schema.names and schema.names[axis] or f"column {axis % X.shape[1]}"
    kind = f"derivatives of order {order} along {along}"
    return _described(_single(X, int(order), [X, *[direction] * order]), schema, kind)


@follows_data
def gradients(X: Any) -> Observations:
    """d rows for each point, in the order of `G.ravel()` for gradients `G` of shape `(n, d)`."""
    X, schema = read(X)
    X = to_host(as_inputs(X))
    points, axes = X.repeat(X.shape[1], axis=0), np.eye(X.shape[1], dtype=X.dtype)
    return _described(_single(points, 1, [points, np.tile(axes, (len(X), 1))]), schema, "gradients")


def _limits(limits: Any, name: str) -> tuple[Any, Schema]:
    """Their numbers and their kind. Their own names, such as start, are not the column's."""
    is_scalar = not np.iterable(limits) and not is_traced(limits)
    rows, schema = read([limits] if is_scalar else limits, name)
    if any(column.categories for column in schema.columns or ()):
        rows = limits
    columns = tuple(column._replace(name=None) for column in schema.columns or ())
    return as_numbers(np.reshape(rows, ()) if is_scalar else rows, name), Schema(columns)


@follows_data
def integrals(a: Any, b: Any) -> Observations:
    """∫ₐᵇ f(t) dt, for an f of one column. The limits are vectors of one length, or scalars.

    Between dates, the integral is over days.

    Example:
        ```python
        years = jk.observe.integrals([0.0, 1.0, 2.0], [1.0, 2.0, 3.0])
        posterior = jk.condition(jk.GP(jk.Matern32(), noise_variance=0), years, [1.0, 3.0, 2.0])
        months = jk.predict(posterior, jnp.linspace(0, 3, 36))
        ```
    """
    require_same_rows(a=a, b=b)
    (a, schema), (b, other) = _limits(a, "a"), _limits(b, "b")
    b = schema.recoded(b[..., None], other, "b")[..., 0]
    columns = [t.reshape(-1, 1) for t in (a, b) if t.shape[1:] in ((), (1,)) and t.size]
    if len(columns) < 2 or a.ndim and b.ndim and a.size != b.size:
        raise ValueError(
            f"a has shape {a.shape} and b has shape {b.shape}, but they must be vectors of one "
            "length, or scalars: an integral is over one column."
        )
    dtype = float_dtype(a if a.ndim and jnp.issubdtype(a.dtype, jnp.floating) else b)
    a, b = to_host([as_inputs(t, name, dtype) for t, name in zip(columns, "ab", strict=True)])
    return _described(_single(a / 2 + b / 2, INTEGRAL, [a, b]), schema, "integrals")


def _needed(order: int, terms: Terms) -> Terms:
    """The terms without those that are zero in every row."""
    if is_traced(terms):
        return terms
    needed = (terms.vectors[:, :, -1].any(axis=-1) if order else terms.weight).any(axis=0)
    return jax.tree.map(lambda part: part[:, needed], terms)


@follows_data
def linear(operator: Callable[..., Any], X: Any, *, order: int) -> Observations:
    """`operator(f, x)` at each row: a scalar that is linear in f, such as a Laplacian.

    Args:
        operator: It may call and differentiate f, a function of one point of shape `(d,)`, at x
            or elsewhere, with coefficients that depend on x. It is read once, by this call.
        X: The rows.
        order: Its highest derivative.

    Example:
        ```python
        X = jax.random.uniform(jax.random.key(0), (10, 2))
        laplacians = jk.observe.linear(lambda f, x: jnp.trace(jax.hessian(f)(x)), X, order=2)
        K = jk.gram(jk.RBF(), laplacians)
        ```
    """
    require_callable(operator, "operator", "operator(f, x)")
    X, schema = read(X)
    X, order = as_inputs(X), as_count(order, "order", 0)
    terms, offset = to_host(terms_of(operator, X))
    if max(terms) > order:
        raise ValueError(
            f"order is {order}, but operator takes a derivative of order {max(terms)}."
        )
    rule = "zero: a linear operator has no constant term and finite coefficients. Move it to y"
    require(offset, lambda value: value == 0, "operator's value for f = 0", rule)
    if is_traced(offset):
        spoilt = jnp.where(offset == 0, 1, jnp.nan).astype(X.dtype)[:, None]
        terms = {q: part._replace(weight=part.weight * spoilt) for q, part in terms.items()}
    rows = _group(to_host(X), {q: _needed(q, part) for q, part in terms.items()})
    return _described(rows, schema, f"an operator of order {max(terms)}")


@follows_data
def stack(*groups: Any) -> Observations:
    """The groups' rows, in order, so that `y` is their concatenation. A plain array is values.

    A `GP` may have a noise variance for each group. A stack among the groups adds all of its own.
    """
    parts = [g if isinstance(g, Observations) else values(g) for g in groups]
    if len({part.shape[1] for part in parts}) != 1:
        raise ValueError(
            f"The groups have shapes {[part.shape for part in parts]}, but stack needs one or "
            "more, whose points have the same columns."
        )
    schema = Schema(groups=sum((part._schema.groups for part in parts), ()))
    for part in parts:
        schema = read(part, "A group", known=schema)[1]
    parts = [schema.numbers(part, "A group") for part in parts]
    slots, sizes = joined(*map(slots_of, parts)), sum(map(sizes_of, parts), ())
    if floats := [part.dtype for part in parts if jnp.issubdtype(part.dtype, jnp.floating)]:
        parts = [in_precision(part, "X", np.result_type(*floats)) for part in parts]
    rows = [laid_out(to_host(part), slots) for part in parts]
    return remembering(Observations(namespace(*rows).concatenate(rows), slots, sizes), schema)
