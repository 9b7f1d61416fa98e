"""Work on the rows of a pytree, a tile at a time."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxkern.host import namespace, to_host

_SHARED_SIZES = (32, 64, 112, 176, 256)
SMALL = _SHARED_SIZES[-1]


def on_cpu() -> bool:
    """Whether to choose the sizes that suit a CPU. Either choice is correct on any platform."""
    return jax.default_backend() == "cpu"


def count_rows(rows: Any) -> int:
    """The length of the leading axis that all leaves share."""
    return jax.tree.leaves(rows)[0].shape[0]


def take(rows: Any, index: Any) -> Any:
    """The same rows of each leaf."""
    return jax.tree.map(lambda leaf: leaf[index], rows)


def split_rows(rows: Any, size: int, mode: str = "edge") -> Any:
    """Each leaf `(n, ...)` as `(tiles, b, ...)`, in equal tiles of b ≤ `size` rows.

    The last tile is padded with the last row, which is valid input to any kernel, or with zeros
    when `mode` is `"constant"`.
    """
    n = count_rows(rows)
    tiles = -(-n // size)
    b = -(-n // tiles)

    def split(leaf: Any) -> Any:
        padding = [(0, tiles * b - n)] + [(0, 0)] * (leaf.ndim - 1)
        return jnp.pad(leaf, padding, mode).reshape(tiles, b, *leaf.shape[1:])

    return jax.tree.map(split, rows)


def map_rows(fn: Callable[[Any], Any], rows: Any, size: int) -> Any:
    """`fn(rows)` for a row-wise `fn`, holding one tile's intermediates, under `grad` too."""
    n = count_rows(rows)
    if n <= size:
        return fn(rows)
    tiles = jax.lax.map(jax.checkpoint(fn, prevent_cse=False), split_rows(rows, size))
    return jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:])[:n], tiles)


def shared_size(n: int) -> int:
    """The rows to pad a small problem to, so that neighbouring sizes share one compiled program."""
    return next((size for size in _SHARED_SIZES if size >= n), n)


def pad_rows(rows: Any, size: int) -> Any:
    """The rows, with the last one repeated up to `size`: it is valid input to any function."""
    return rows if size == len(rows) else rows[np.minimum(np.arange(size), len(rows) - 1)]


def on_rows(compiled: Callable[..., Array], part: Any, X: Any, **static: Any) -> Any:
    """A row-wise program's result: in NumPy if X is, and then by a program that sizes share."""
    if namespace(X) is jnp:
        return compiled(part, X, **static)
    return to_host(compiled(part, pad_rows(X, shared_size(len(X))), **static))[: len(X)]
