"""Work on the rows of a pytree, a tile at a time."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp


def on_cpu() -> bool:
    """Whether to choose the sizes and routines that suit a CPU. Either choice is correct."""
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
