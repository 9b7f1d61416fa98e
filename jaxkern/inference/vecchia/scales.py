"""The scales in which rows are near or far, read from the kernel's own values.

Some rows are moved along one column at a time, to values that other rows have there, so that any
kernel can read them. A column's length is the move that loses as much correlation as the distance
to a typical neighbour does. Lengths are rounded to powers of √2, so that similar kernels share one
search.
"""

from collections.abc import Hashable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxkern.core.inputs import float_dtype
from jaxkern.inference.vecchia.neighbours import Stretches, from_host
from jaxkern.kernels.base import Kernel
from jaxkern.kernels.grouped import Grouped
from jaxkern.kernels.wrappers import Columns

_MOVED, _MOVES = 16, 20  # rows, and moves of each along a column
_FAINTEST = -120  # the least of the scales
_STRETCH, _MOST_STRETCHES = 16.0, 5


def _coordinates(kernel: Kernel, X: Array) -> dict[Hashable, Array]:
    return kernel._coordinates(X, tuple(range(X.shape[1])))


def _columns_in(name: Any) -> set[int]:
    """The columns of X that a coordinate is made from."""
    if isinstance(name, tuple):
        return set().union(*map(_columns_in, name))
    return set() if isinstance(name, str) else {int(name)}


def sites_of(kernel: Kernel, X: Array, scales: Any = None) -> Float[Array, "n d"]:
    """The coordinates that the kernel reads, times √2 to the power of their scales."""
    columns = list(_coordinates(kernel, X).values()) or [0 * X[:, 0]]
    sites = jnp.stack(columns, axis=1).astype(float_dtype(X))
    return sites if scales is None else sites * 2 ** (jnp.asarray(scales, sites.dtype) / 2)


def _read_together(kernel: Kernel, columns: list[int]) -> Iterator[set[int]]:
    for node in jax.tree.leaves(kernel, is_leaf=lambda node: isinstance(node, Columns | Grouped)):
        if isinstance(node, Columns | Grouped):
            yield set(own := node._selected(columns))
            yield from _read_together(node.kernel, own)


def stretches_of(kernel: Kernel, X: Array) -> Stretches:
    """Factors for the coordinates, for each search: ones, and then for each part's own columns.

    Stretching space finds a station's other days, and stretching time that day's other stations.
    """
    made_from = list(map(_columns_in, _coordinates(kernel, X)))
    found = [(1.0,) * max(1, len(made_from))]
    for read in _read_together(kernel, list(range(X.shape[1]))):
        is_own = np.array([columns <= read for columns in made_from])
        if is_own.any() and not is_own.all():
            found += [tuple(np.where(side, _STRETCH, 1).tolist()) for side in (is_own, ~is_own)]
    return tuple(dict.fromkeys(found))[:_MOST_STRETCHES]


def _moves(columns: np.ndarray, informative: np.ndarray) -> tuple[np.ndarray, ...]:
    """The rows to move, the rows whose values they move to, and how many rows are within a move."""
    rows = np.flatnonzero(informative) if informative.any() else np.arange(len(columns))
    rows = rows[np.lexsort(columns[rows].T)]
    moved = rows[np.random.default_rng(0).integers(len(rows), size=_MOVED)]
    targets, within = [], []
    for column in columns.T:
        values, firsts = np.unique(column[rows], return_index=True)
        steps = np.geomspace(1, max(1, len(values) // 2), _MOVES).round().astype(int)
        places = np.searchsorted(values, column[moved])
        ahead = places + steps[:, None]
        targets.append(rows[firsts[np.where(ahead < len(values), ahead, places - steps[:, None])]])
        within.append(len(rows) * np.minimum(2 * steps, len(values)) // len(values))
    return tuple(np.array(part, np.int32) for part in (moved, targets, within, len(rows)))


def _curve(distances: np.ndarray, losses: np.ndarray, within: np.ndarray) -> np.ndarray:
    """In logarithms, the moves at which the loss of correlation rises: it, they and `within`."""
    # The loss is near a power of the distance, so means of logarithms stay on the curve.
    pairs = np.stack([losses, distances])
    counts = (is_felt := (pairs > 0).all(axis=0)).sum(axis=1)
    means = np.log(np.where(is_felt, pairs, 1)).sum(axis=2) / np.maximum(counts, 1)
    curve = np.vstack([means, np.log(within)])[:, counts > 0]
    return curve[:, curve[0] > np.maximum.accumulate(np.append(-np.inf, curve[0]))[:-1] + 0.05]


def _length(curve: np.ndarray, level: float) -> float:
    """The distance at a level of loss. Past the curve's ends it follows their slopes."""
    loss, distance, _ = curve
    inside = np.clip(level, loss[0], loss[-1])
    ends = slice(0, 2) if level < inside else slice(-2, None)
    slope = np.ptp(distance[ends]) / np.ptp(loss[ends]) if len(loss) > 1 else 0.5
    return np.interp(inside, loss, distance) + np.clip(slope, 0.5, 1) * (level - inside)


def _scales(
    distances: np.ndarray, losses: np.ndarray, within: np.ndarray, n: Any, count: int, reads: tuple
) -> tuple[np.ndarray]:
    curves = dict(enumerate(map(_curve, distances, losses, within)))
    curves = {column: curve for column, curve in curves.items() if curve.size}
    if not curves:
        return (np.zeros(len(reads), np.int32),)
    # The least loss within which, if the columns were independent, a row has twice its neighbours.
    levels, total = np.unique(np.hstack([curve[0] for curve in curves.values()])), np.log(n.item())
    shares = (
        np.interp(levels, loss, rows, left=rows[0] - np.log(2)) - total
        for loss, _, rows in curves.values()
    )
    enough = total + sum(shares) >= np.log(2 * count)
    level = levels[enough.argmax() if enough.any() else -1]
    lengths = {column: _length(curve, level) for column, curve in curves.items()}
    each = np.array([np.mean([lengths[c] for c in own if c in lengths] or np.inf) for own in reads])
    powers = np.maximum((each.min() - each) / np.log(2**0.5), _FAINTEST)
    # Lengths that are all but equal must not round apart.
    powers = np.where(abs(powers[:, None] - powers) < 0.4, powers, _FAINTEST).max(axis=1)
    return (powers.round().astype(np.int32),)


def scales_of(
    kernel: Kernel, X: Array, informative: Bool[Array, " n"], count: int
) -> Int[Array, " d"]:
    """The scale of each coordinate, for a search of `count` neighbours among these rows."""
    kernel, X = jax.lax.stop_gradient((kernel, X))
    made_from = list(map(_columns_in, _coordinates(kernel, X)))
    if len(made_from) < 2:
        return jnp.zeros(1, jnp.int32)
    columns = np.array(sorted(set().union(*made_from)))
    shape = len(columns), _MOVES, _MOVED
    shapes = [(_MOVED,), shape, shape[:2], ()]
    moved, targets, within, n = from_host(_moves, (), shapes, X[:, columns], informative)
    is_moved = columns[:, None, None, None] == np.arange(X.shape[1])
    pairs = jnp.stack(jnp.broadcast_arrays(X[moved], jnp.where(is_moved, X[targets], X[moved])), 3)

    def compare(pair: Array) -> tuple[Array, Array]:
        K = kernel._block(*[kernel._features(pair)] * 2)
        correlation, eps = K[0, 1] / jnp.sqrt(K[0, 0]) / jnp.sqrt(K[1, 1]), jnp.finfo(K.dtype).eps
        loss = -jnp.log(jnp.maximum(correlation, eps))
        distance = jnp.linalg.norm(jnp.diff(sites_of(kernel, pair), axis=0))
        return distance, jnp.where(loss > 100 * eps, loss, 0)

    found = (a.reshape(shape) for a in jax.vmap(compare)(pairs.reshape(-1, 2, X.shape[1])))
    reads = tuple(tuple(np.searchsorted(columns, sorted(own)).tolist()) for own in made_from)
    return from_host(_scales, (count, reads), [(len(reads),)], *found, within, n)[0]
