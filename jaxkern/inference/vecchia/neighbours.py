"""Orders and nearest neighbours, in NumPy and SciPy's k-d trees. −1 marks a missing neighbour."""

import functools
import hashlib
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int
from scipy.spatial import KDTree
from scipy.special import ndtri

from jaxkern.runtime.callbacks import ask_host

Sites = Float[np.ndarray, "n d"]
Stretches = tuple[tuple[float, ...], ...]  # a factor for each coordinate, in each search

_ENTRIES = 2**20  # of one query's answer
_REACH = 4  # of further neighbours, in distances to the last of the nearest
_FINEST = 1e-10  # the share of the sites' extent below which they count as tied


def _nudged(sites: Sites) -> Sites:
    """The sites, moved by a hair. That breaks ties, of a grid too, in a way that rounding keeps."""
    centred = sites - sites[:1]
    extent = np.abs(centred).max(initial=0) or 1
    # Far from the origin, rounding is coarser.
    hair = _FINEST * np.clip(np.abs(sites).max(initial=0), extent, 1000 * extent)
    return centred + hair * np.random.default_rng(0).random(sites.shape)


def _nearest_to_centres(cells: Sites, is_free: np.ndarray) -> np.ndarray:
    """In each unit cell whose sites are all free, the one nearest to its centre."""
    corners = np.floor(cells)
    keys = corners.astype(np.int64) @ np.random.default_rng(0).integers(2**62, size=cells.shape[1])
    distance = np.where(is_free, np.sum((cells - corners - 0.5) ** 2, axis=1).round(9), -1)
    ranked = np.lexsort((distance, keys))
    firsts = ranked[np.append(True, np.diff(keys[ranked]) != 0)]
    return firsts[is_free[firsts]]


def coarse_to_fine(sites: Sites) -> Int[np.ndarray, " n"]:
    """An order in which each site is about as far as can be from those before it (maxmin).

    Ever finer grids each add a site to their empty cells. Repeated sites come last. Up to those,
    the result does not depend on the order of the rows.
    """
    rows, random = np.lexsort(sites.T), np.random.default_rng(0)
    is_new = np.append(True, np.diff(sites[rows], axis=0).any(axis=1))
    distinct = sites[rows[is_new]] - (sites.min(axis=0) + sites.max(axis=0)) / 2
    distinct /= 2.0137 * np.abs(distinct).max() or 1  # no grid of the data's lies on cells' edges
    is_free, side, levels = np.ones(len(distinct), bool), 1.0, []
    while is_free.sum() > len(distinct) // 100 and side > _FINEST:
        levels.append(random.permutation(_nearest_to_centres(distinct / side + 0.5, is_free)))
        is_free[levels[-1]], side = False, side / 1.41
    order = np.concatenate([*levels, random.permutation(np.flatnonzero(is_free))])
    return np.concatenate([rows[is_new][order], random.permutation(rows[~is_new])])


def _query(tree: KDTree, sites: Sites, count: int) -> np.ndarray:
    return tree.query(sites, count, workers=-1 if len(sites) > 2000 else 1)[1].reshape(-1, count)


def _batches(rows: np.ndarray, width: int) -> list[np.ndarray]:
    return np.array_split(rows, 1 + len(rows) * width // _ENTRIES)


def nearest(sites: Sites, queries: Sites, count: int) -> Int[np.ndarray, "m count"]:
    """The `count` sites that are nearest to each query."""
    found, k = np.full((len(queries), count), -1, np.int32), min(count, len(sites))
    if k:
        tree, queries = KDTree(_nudged(sites)), queries - sites[0]
        for rows in _batches(np.arange(len(queries)), k):
            found[rows, :k] = _query(tree, queries[rows], k)
    return found


def around(sites: Sites, queries: Sites, near: np.ndarray, count: int) -> np.ndarray:
    """The sites nearest to `count` points on a spiral, beyond those `near` each query.

    They lie on all sides of a gap, whose nearest sites all lie on one.
    """
    if not len(sites):
        return np.full((len(queries), count), -1, np.int32)
    # Multiples of irrational numbers spread the directions evenly.
    steps = ndtri(
        np.outer(np.arange(1, count + 1), 3 ** (1 / np.arange(2, sites.shape[1] + 2))) % 1
    )
    steps *= (np.geomspace(1, _REACH, count) / np.linalg.norm(steps, axis=1))[:, None]
    radius = np.linalg.norm(sites[near] - queries[:, None], axis=2).max(
        1, where=near >= 0, initial=0
    )
    points = queries[:, None] + radius[:, None, None] * steps
    return nearest(sites, points.reshape(-1, sites.shape[1]), 1).reshape(-1, count)


def nearest_earlier(sites: Sites, count: int) -> Int[np.ndarray, "n count"]:
    """The `count` sites that are nearest to each, among those before it.

    A tree on a prefix serves that prefix's last fifth. A site that finds too many later ones
    there asks again, for twice as many.
    """
    sites, found, end = _nudged(sites), np.full((len(sites), count), -1, np.int32), len(sites)
    while end > 1 and count:
        start = 4 * end // 5 if end > 4 * count else 1
        tree, asked = KDTree(sites[:end], balanced_tree=False), 4 * count // 3 + 3
        waiting = tree.indices[tree.indices >= start]  # in this order, queries stay in the cache
        while len(waiting):
            asked, unserved = min(asked, end), []
            for rows in _batches(waiting, asked):
                near = _query(tree, sites[rows], asked)
                is_earlier = near < rows[:, None]
                places = np.cumsum(is_earlier, axis=1)
                i, j = np.nonzero(is_earlier & (places <= count))
                found[rows[i], places[i, j] - 1] = near[i, j]
                unserved.append(rows[places[:, -1] < np.minimum(count, rows)])
            waiting, asked = np.concatenate(unserved), 2 * asked
        end = start
    return found


def _distinct(found: np.ndarray) -> np.ndarray:
    """Each row's sites in their order, without repeats, and then −1."""
    ranked = np.argsort(found, axis=1, kind="stable")
    ascending = np.take_along_axis(found, ranked, axis=1)
    ascending[np.diff(ascending, axis=1, prepend=-1) == 0] = -1
    np.put_along_axis(found, ranked, ascending, axis=1)
    return np.take_along_axis(found, np.argsort(found < 0, axis=1, kind="stable"), axis=1)


def in_turn(search: Callable[[Any, int], np.ndarray], stretches: Stretches, count: int) -> Any:
    """`count` distinct sites for each query, from `search(stretch, number)` for each in turn."""
    if len(stretches) == 1:
        return search(stretches[0], count)
    each = -(-3 * count // (2 * len(stretches)))
    found = np.stack([search(stretch, each) for stretch in stretches], axis=2)
    return _distinct(found.reshape(len(found), -1))[:, :count]


def _colours(sites: Sites, earlier: np.ndarray, reach: np.ndarray, count: int) -> np.ndarray:
    """One of `count` colours for each site, such that sites of a colour bear on different places.

    A site inherits the presence of each colour from its `earlier` neighbours, by inverse distance,
    and takes the faintest. An observation at the distance `reach` damps what it inherits.
    """
    found = np.arange(len(sites), dtype=np.int32)
    if len(sites) <= count:
        return found
    presence = np.zeros((len(sites) + 1, count), np.float32)  # the last row is for no neighbour
    sites, earlier = _nudged(sites), earlier[:, :12]
    squares: Any = sum((column[earlier] - column[:, None]) ** 2 for column in sites.T)
    weights = (earlier >= 0) / np.where(earlier >= 0, squares, 1)
    weights /= weights.sum(axis=1, keepdims=True) + 1 / (reach[:, None] ** 2 + squares[-1, 0])
    for i, (parents, shares) in enumerate(zip(earlier, weights.astype(np.float32), strict=True)):
        presence[i] = shares @ presence[parents] + 1e-20  # which is clear of subnormal numbers
        found[i] = i if i < count else presence[i].argmin()
        presence[i, found[i]] += 1
    return found


# Which rows depend on which. A program asks the host, which remembers its latest answers.
#
# A fit holds the scales of the sites, so its steps share one search.


_KEPT_BYTES, _KEPT_ANSWERS = 2**27, 256  # beyond the latest answer
_lock, _answers = threading.Lock(), dict[Any, tuple[np.ndarray, ...]]()


def _remembered(fn: Callable[..., Any], options: tuple, *arrays: Any) -> tuple[np.ndarray, ...]:
    arrays = tuple(np.asarray(array, order="C") for array in arrays)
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


def from_host(fn: Callable[..., Any], options: tuple, shapes: list[tuple], *arrays: Array) -> Any:
    """`fn(*arrays, *options)`, which returns integer arrays of these shapes."""
    types = tuple(jax.ShapeDtypeStruct(shape, jnp.int32) for shape in shapes)
    return ask_host(functools.partial(_remembered, fn, options), types, *arrays)


def _order(sites: np.ndarray, ordering: str) -> np.ndarray:
    is_given = ordering == "given" or not len(sites)
    return np.arange(len(sites)) if is_given else coarse_to_fine(sites)


def _renumbered(found: np.ndarray, rows: np.ndarray) -> np.ndarray:
    return np.append(rows, -1).astype(np.int32)[found]


def _earlier(sites: Sites, stretches: Stretches, count: int) -> np.ndarray:
    return in_turn(lambda stretch, k: nearest_earlier(sites * stretch, k), stretches, count)


def _families(sites: Any, informative: Any, stretches: Stretches, count: int, ordering: str) -> Any:
    (rows,) = np.nonzero(informative)
    rows = rows[_order(sites[rows], ordering)]
    table = np.full((len(sites), count + 1), -1, np.int32)
    table[: len(rows), :-1] = _renumbered(_earlier(sites[rows], stretches, count), rows)
    table[: len(rows), -1] = rows
    return (table,)


class Search(NamedTuple):
    """How neighbours are found."""

    stretches: Stretches
    neighbors: int
    ordering: str


def families(sites: Array, informative: Bool[Array, " n"], search: Search) -> Int[Array, "n k+1"]:
    """In order, each informative row's nearest earlier ones, and then that row. The rest is −1."""
    return from_host(_families, search, [(len(sites), search.neighbors + 1)], sites, informative)[0]


class Graph(NamedTuple):
    """How new rows depend on each other. All but `order` are in that order."""

    order: Int[Array, " m"]
    earlier: Int[Array, "m k"]  # the places of the nearest new rows that come before
    colours: Int[Array, " m"]
    levels: Int[Array, " m"]  # which rise, and are higher than those of the `earlier` rows


def _levels(earlier: np.ndarray) -> np.ndarray:
    found = np.zeros(len(earlier) + 1, np.int32)  # the last is for no neighbour
    for i, parents in enumerate(earlier):
        found[i] = found[parents].max() + 1
    return found[:-1]


def _nearby(new: Any, sites: Any, informative: Any, stretches: Stretches, j: int, far: int) -> Any:
    (rows,) = np.nonzero(informative)
    rows = rows[np.lexsort(sites[rows].T)]
    near = in_turn(lambda by, k: nearest(sites[rows] * by, new * by, k), stretches, j)
    near = _distinct(np.hstack([near, around(sites[rows], new, near, far)])) if far else near
    return (_renumbered(near, rows),)


def nearby(new: Array, sites: Array, informative: Array, search: Search, is_far: bool) -> Array:
    """The rows of the data for each `new` site: from each search, and perhaps from `around` it."""
    j = min(search.neighbors * len(search.stretches), len(sites))
    far = is_far * (4 * min(search.neighbors, j) // 3)
    options = search.stretches, j, far
    return from_host(_nearby, options, [(len(new), j + far)], new, sites, informative)[0]


def _graph(new: Any, closest: Any, search: Search, colours: int) -> Any:
    order = _order(new, search.ordering)
    new, reach = new[order], np.linalg.norm(new - closest, axis=1)[order]
    earlier = _earlier(new, search.stretches, search.neighbors)
    coloured, levels = _colours(new, earlier, reach, colours), _levels(earlier)
    ranked = np.argsort(levels, kind="stable")
    earlier = _renumbered(earlier, np.argsort(ranked))
    return tuple(a[ranked] for a in (order.astype(np.int32), earlier, coloured, levels))


def graph(new: Array, closest: Array, search: Search, colours: int) -> Graph:
    """That of the `new` sites, given the site of the data that is closest to each."""
    m, k = len(new), min(search.neighbors, max(len(new) - 1, 1))
    options = search._replace(neighbors=k), colours
    return Graph(*from_host(_graph, options, [(m,), (m, k), (m,), (m,)], new, closest))
