"""Which rows depend on which. A program asks the host, which remembers its latest answers.

Neighbours depend on no hyperparameter, so all the steps of a fit share one search.
"""

import functools
import hashlib
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.buffer_callback import buffer_callback
from jaxtyping import Array, Bool, Float, Int

from jaxkern.gp.inference.vecchia import search
from jaxkern.inputs import float_dtype
from jaxkern.kernels.base import Kernel

_KEPT_BYTES, _KEPT_ANSWERS = 2**27, 256  # beyond the latest answer
_lock, _answers = threading.Lock(), dict[Any, tuple[np.ndarray, ...]]()


def _remembered(fn: Callable[..., Any], options: tuple, *arrays: Any) -> tuple[np.ndarray, ...]:
    arrays = tuple(map(np.ascontiguousarray, arrays))
    key = fn, options, *((a.shape, a.dtype, hashlib.sha256(a.data).digest()) for a in arrays)
    with _lock:
        if key not in _answers:
            # A site that is not a number gets some neighbours, and spoils the result by itself.
            _answers[key] = fn(
                *(np.nan_to_num(a.astype(float), False, 0, 0, 0) for a in arrays), *options
            )
        found = _answers[key] = _answers.pop(key)
        sizes = [sum(part.nbytes for part in answer) for answer in _answers.values()][:-1]
        while sum(sizes) > _KEPT_BYTES or len(sizes) > _KEPT_ANSWERS:
            del _answers[next(iter(_answers))], sizes[0]
    return found


def _ask_host(fn: Callable[..., Any], options: tuple, shapes: list[tuple], *arrays: Array) -> Any:
    """`fn(*arrays, *options)`, which returns integer arrays of these shapes."""
    answer = functools.partial(_remembered, fn, options)
    types = tuple(jax.ShapeDtypeStruct(shape, jnp.int32) for shape in shapes)

    def fill(_context: Any, results: Any, *buffers: Any) -> None:
        for result, value in zip(results, answer(*map(np.asarray, buffers)), strict=True):
            np.asarray(result)[...] = value

    # On a CPU, `pure_callback` may wait for ever on the thread that was to copy its arguments.
    return jax.lax.platform_dependent(
        *jax.lax.stop_gradient(arrays),
        cpu=buffer_callback(fill, types, vmap_method="sequential"),
        default=functools.partial(jax.pure_callback, answer, types, vmap_method="sequential"),
    )


def sites_of(kernel: Kernel, X: Array) -> Float[Array, "n d"]:
    """The rows, in the coordinates that the kernel reads."""
    columns = kernel._coordinates(X, tuple(range(X.shape[1]))).values()
    return jnp.stack(list(columns) or [0 * X[:, 0]], axis=1).astype(float_dtype(X))


def _order(sites: np.ndarray, ordering: str) -> np.ndarray:
    is_given = ordering == "given" or not len(sites)
    return np.arange(len(sites)) if is_given else search.coarse_to_fine(sites)


def _renumbered(found: np.ndarray, rows: np.ndarray) -> np.ndarray:
    return np.append(rows, -1).astype(np.int32)[found]


def _families(sites: np.ndarray, heard: np.ndarray, count: int, ordering: str) -> Any:
    (rows,) = np.nonzero(heard)
    rows, table = (
        rows[_order(sites[rows], ordering)],
        np.full((len(sites), count + 1), -1, np.int32),
    )
    table[: len(rows), :-1] = _renumbered(search.nearest_earlier(sites[rows], count), rows)
    table[: len(rows), -1] = rows
    return (table,)


def families(
    sites: Array, heard: Bool[Array, " n"], count: int, ordering: str
) -> Int[Array, "n count+1"]:
    """In order, each heard row's nearest earlier ones, and then that row. The rest is −1."""
    return _ask_host(_families, (count, ordering), [(len(sites), count + 1)], sites, heard)[0]


class Graph(NamedTuple):
    """How new rows depend on the data and on each other. All but `order` are in that order."""

    order: Int[Array, " m"]
    observed: Int[Array, "m j"]  # the nearest rows of the data
    earlier: Int[Array, "m k"]  # the places of the nearest new rows that come before
    colours: Int[Array, " m"]


def _graph(new: Any, sites: Any, heard: Any, j: int, k: int, ordering: str, colours: int) -> Any:
    order, (rows,) = _order(new, ordering), np.nonzero(heard)
    new, rows = new[order], rows[np.lexsort(sites[rows].T)]
    observed = _renumbered(search.nearest(sites[rows], new, j), rows)
    earlier = search.nearest_earlier(new, k)
    reach = np.linalg.norm(new - sites[observed[:, 0]], axis=1)
    return order.astype(np.int32), observed, earlier, search.colours(new, earlier, reach, colours)


def graph(new: Array, sites: Array, heard: Array, count: int, ordering: str, colours: int) -> Graph:
    """Up to `count` neighbours of each kind for the `new` sites."""
    m, j, k = len(new), min(count, len(sites)), min(count, max(len(new) - 1, 1))
    shapes = [(m,), (m, j), (m, k), (m,)]
    return Graph(*_ask_host(_graph, (j, k, ordering, colours), shapes, new, sites, heard))
