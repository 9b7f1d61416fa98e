"""Orders and nearest neighbours, in NumPy and SciPy's k-d trees. −1 marks a missing neighbour."""

from typing import Any

import numpy as np
from jaxtyping import Float, Int
from scipy.spatial import KDTree

Sites = Float[np.ndarray, "n d"]

_ENTRIES = 2**20  # of one query's answer
_FINEST = 1e-10  # the share of the sites' extent below which they count as tied


def _nudged(sites: Sites) -> Sites:
    """The sites, moved by a hair. That breaks ties, of a grid too, in a way that rounding keeps."""
    centred = sites - sites[:1]
    hair = _FINEST * (np.abs(centred).max(initial=0) or 1)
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


def colours(sites: Sites, earlier: np.ndarray, reach: np.ndarray, count: int) -> np.ndarray:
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
