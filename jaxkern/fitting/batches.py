"""Random batches of rows, from data that may stay in a NumPy array or a memory map."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int, PRNGKeyArray

from jaxkern.gp.model import Data, Model
from jaxkern.gp.verbs import check_problem
from jaxkern.host import namespace
from jaxkern.kernels.encoded.functionals import Observations
from jaxkern.parameters import replace

_CHUNK = 2**16  # rows that are checked at once


class Strata(NamedTuple):
    """Stretches of rows. A batch takes one row from each, and weighs it by the stretch's size.

    So sorted data are covered evenly, and each group of a stack has a fixed share of the batch.
    """

    first: Int[Array, " b"]
    size: Int[Array, " b"]

    @classmethod
    def of(cls, groups: tuple[int, ...], batch_size: int) -> tuple[Self, tuple[int, ...]]:
        """The strata for groups of these sizes, and how many each group has."""
        counts = tuple(int(np.clip(round(batch_size * n / sum(groups)), 1, n)) for n in groups)
        pairs = zip(groups, counts, strict=True)
        size = np.concatenate([np.diff(np.arange(b + 1) * n // b) for n, b in pairs])
        return cls(np.cumsum(size) - size, size), counts  # type: ignore[arg-type]

    def draw(self, key: PRNGKeyArray, step: Any) -> Int[Array, " b"]:
        """The rows of one step."""
        bits = jax.random.bits(jax.random.fold_in(key, step), self.size.shape, jnp.uint32)
        return self.first + (bits % self.size.astype(jnp.uint32)).astype(self.first.dtype)


class Batches(NamedTuple):
    """`take(strata.draw(key, step))` is a checked batch."""

    strata: Strata
    take: Callable[[Array], Data]


def taken(data: Data, rows: Array, sizes: tuple[int, ...]) -> Data:
    """Some rows of checked data, whose groups have these sizes."""
    xp = namespace(rows, *jax.tree.leaves(data))
    batch = jax.tree.map(lambda leaf: xp.asarray(leaf)[rows] if leaf.ndim else leaf, data)
    is_stack = isinstance(batch.X, Observations)
    return batch._replace(X=replace(batch.X, _sizes=sizes)) if is_stack else batch


def stays_on_host(X: Any, y: Any, y_variance: Any, where: Any) -> bool:
    """Whether these are large NumPy arrays, whose shapes agree."""
    rows = [X, y] + [a for a in (y_variance, where) if a is not None and np.ndim(a)]
    if not all(isinstance(a, np.ndarray) and a.shape[:1] == X.shape[:1] != () for a in rows):
        return False
    return len(X) > _CHUNK and (
        where is None or where.ndim == 1 and where.dtype == bool and where.sum() > _CHUNK
    )


def in_place(model: Model, X: Any, y: Any, y_variance: Any, where: Any, batch_size: int) -> Batches:
    """Batches of arrays that are checked a chunk at a time, and never copied whole."""
    kept = None if where is None else np.flatnonzero(where)

    def raw(rows: Any) -> tuple[Any, Any, Any]:
        return X[rows], y[rows], y_variance[rows] if np.ndim(y_variance) else y_variance

    for first in range(0, len(X), _CHUNK):
        rows = slice(max(0, min(first, len(X) - _CHUNK)), first + _CHUNK)
        if where is None or where[rows].any():
            try:
                check_problem(model, *raw(rows), None if where is None else where[rows])
            except ValueError as error:
                raise ValueError(f"With rows counted from {rows.start:,}: {error}") from error

    def take(rows: Array) -> Data:
        X_b, y_b, known = raw(rows if kept is None else kept[rows])
        return model._check_targets(model._check_rows(X_b), y_b, known, None)

    return Batches(Strata.of((len(X) if kept is None else len(kept),), batch_size)[0], take)
