"""Vecchia's log density and its gradient, each in one pass over tiles of families.

A family is a row's neighbours and then that row. With its covariance LLᵀ and w = L⁻¹r, the row's
term is −½e² − log(√(2π)·L₋₁₋₁), where e = w₋₁ = uᵀr and u is the last column of L⁻ᵀ. So the
precision matrix is Σ uuᵀ. The term's slope in the covariance is the symmetric part of uvᵀ, with
v = L⁻ᵀw·e − ½(e² + 1)u, and nothing is differentiated through a factorisation.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, Bool, Float, Int

from jaxkern.core.arrays import add, along
from jaxkern.core.errors import or_impossible, unless
from jaxkern.kernels.base import Kernel
from jaxkern.linalg.cholesky import pivots_hold
from jaxkern.runtime.tiles import take


class Rows(NamedTuple):
    """What the density reads of each row."""

    features: Any
    variance: Float[Array, " n"]  # with the noise
    r: Float[Array, "n p"]

    @classmethod
    def of(cls, kernel: Kernel, X: Array, noise: Array, r: Array) -> Self:
        """Those of a method's arguments."""
        return cls(F := kernel._features(X), kernel._diagonal(F) + noise, r)


class Terms(NamedTuple):
    """The families, with −1 for a missing member, and the weight of each in the sum."""

    members: Int[Array, "t k"]
    weights: Float[Array, " t"]


def _tile_length(size: int) -> int:
    """How many families of this size to hold at once."""
    return max(1, 2**17 // size**2)


@jax.custom_jvp
def _stored(values: Array, never: Bool[Array, ""]) -> Array:
    """The values, through a loop that never runs. XLA fuses across any plainer barrier.

    A kernel that is fused with the gathers around it is not vectorised, and is five times slower.
    """
    return jax.lax.while_loop(lambda s: s[0], lambda s: (~s[0], -s[1]), (never, values))[1]


_stored.defjvp(lambda primals, tangents: (_stored(*primals), tangents[0]))


def _partners(size: int) -> np.ndarray:
    """Row s has the member that is s + 1 places on from each, in a circle: that meets all pairs."""
    return (np.arange(size) + np.arange(1, size // 2 + 1)[:, None]) % size


def _of_partners(values: Float[Array, "... kt"], k: int) -> Float[Array, "... s kt"]:
    """The values at `_partners`, by slices, which are quicker than a gather."""
    twice, t = jnp.concatenate([values, values], axis=-1), values.shape[-1] // k
    return jnp.stack([twice[..., s * t : (s + k) * t] for s in range(1, k // 2 + 1)], axis=-2)


def _entries(kernel: Kernel, F: Any) -> Float[Array, "s k t"]:
    """Each member's covariance with its `_partners`.

    It equals `_block` for each family, from half the pairs. They lie along one long axis, where
    XLA vectorises the kernel, as it does not along the short side of a small matrix.
    """
    k, t = jax.tree.leaves(F)[0].shape[:2]
    own = jax.tree.map(lambda leaf: jnp.moveaxis(leaf.reshape(k * t, *leaf.shape[2:]), 0, -1), F)

    def pair(*points: Any) -> Array:
        return kernel._block(*take(points, None))[0, 0]

    pairs = jax.vmap(jax.vmap(pair, -1), (None, -2))
    return pairs(own, jax.tree.map(lambda leaf: _of_partners(leaf, k), own)).reshape(-1, k, t)


def _factors(
    between: Array, variance: Float[Array, "k t"], present: Bool[Array, "k t"], never: Array
) -> Float[Array, "t k k"]:
    """Each family's L. A missing member is independent of the others."""
    k, t = variance.shape
    both = present & _of_partners(present.ravel(), k).reshape(between.shape)
    between = jnp.where(both, _stored(between, never), 0)
    places, own = np.diag(np.arange(k)), np.arange(k)
    places[own, _partners(k)] = k + np.arange(between.size // t).reshape(-1, k)
    places = np.where(places == 0, places.T, places)
    entries = _stored(jnp.vstack([variance, between.reshape(-1, t)]), never)
    C = entries[np.tril(places) + np.tril(places, -1).T]
    return jax.lax.linalg.cholesky(C.T, symmetrize_input=False)


def _solve(L: Array, right: Float[Array, "k t c"], trans: int = 0) -> Float[Array, "k t c"]:
    return solve_triangular(L, right.swapaxes(0, 1), trans, lower=True).swapaxes(0, 1)


class _Tile(NamedTuple):
    """Some factorised families, with their members along the first axis of other arrays."""

    L: Float[Array, "t k k"]
    present: Bool[Array, "k t 1"]
    weights: Float[Array, " t"]  # NaN unless the family factorises

    @classmethod
    def of(cls, between: Array, variance: Array, terms: Terms) -> Self:
        present = terms.members.T >= 0
        variance = jnp.where(present, variance, 1)
        L = _factors(between, variance, present, terms.members[0, 0] < -1)
        holds = jax.vmap(pivots_hold)(jnp.diagonal(L, axis1=1, axis2=2), variance.T)
        return cls(L, present[..., None], jnp.where(holds, terms.weights, jnp.nan))

    def whiten(self, r: Float[Array, "k t p"]) -> Float[Array, "k t p"]:
        """w."""
        return _solve(self.L, jnp.where(self.present, r, 0))

    def last_and(self, right: Float[Array, "k t c"]) -> Float[Array, "k t 1+c"]:
        """u, and then L⁻ᵀ `right`."""
        last = jnp.zeros(self.present.shape, right.dtype).at[-1].set(1)
        return self.present * _solve(self.L, jnp.concatenate([last, right], axis=2), trans=1)

    def total(self, e: Float[Array, "t p"]) -> Array:
        volume = e.shape[1] * jnp.log(math.sqrt(2 * math.pi) * self.L[:, -1, -1])
        return -jnp.sum(self.weights * (0.5 * jnp.sum(e**2, axis=1) + volume))


def _over_tiles(step: Callable[..., Any], first: Any, rows: Rows, terms: Terms) -> Any:
    """Fold `step(total, a tile's rows, its terms)`."""
    count, size = terms.members.shape
    tiles = -(-count // _tile_length(size))
    members = jnp.pad(terms.members, ((0, -count % tiles), (0, 0)), constant_values=-1)
    weights = jnp.pad(terms.weights, (0, -count % tiles))

    def body(total: Any, terms: Terms) -> tuple[Any, None]:
        return step(total, take(rows, terms.members.T), terms), None

    tiled = Terms(members.reshape(tiles, -1, size), weights.reshape(tiles, -1))
    return jax.lax.scan(jax.checkpoint(body, prevent_cse=False), first, tiled)[0]


def _scattered(totals: Any, values: Any, terms: Terms) -> Any:
    return jax.tree.map(lambda total, value: total.at[terms.members.T].add(value), totals, values)


def _value(kernel: Kernel, rows: Rows, terms: Terms) -> Array:
    def step(total: Array, rows: Rows, terms: Terms) -> Array:
        tile = _Tile.of(_entries(kernel, rows.features), rows.variance, terms)
        return total + tile.total(tile.whiten(rows.r)[-1])

    return _over_tiles(step, jnp.zeros((), rows.r.dtype), rows, terms)


def _value_and_slopes(kernel: Kernel, rows: Rows, terms: Terms) -> tuple[Array, Kernel, Rows]:
    def step(totals: Any, rows: Rows, terms: Terms) -> Any:
        entries, back = eqx.filter_vjp(_entries, kernel, rows.features)
        tile = _Tile.of(entries, rows.variance, terms)
        w = tile.whiten(rows.r)
        e, k = w[-1], len(w)
        u, v = jnp.unstack(tile.last_and(jnp.sum(w * e, axis=2, keepdims=True)), axis=2)
        u, v = u * tile.weights, v - 0.5 * jnp.sum(e**2 + 1, axis=1) * u
        # In a circle of even length, opposite members meet twice.
        shares = np.where(2 * _partners(k)[:, :1] == k, 0.5, 1).astype(u.dtype)
        both = _stored(jnp.stack([u, v]).reshape(2, -1), never := terms.members[0, 0] < -1)
        crossed = both[::-1, None] * _of_partners(both, k)
        slopes = _stored(shares * (crossed[0] + crossed[1]), never)
        d_kernel, d_features = back(slopes.reshape(entries.shape))
        d_rows = _scattered(totals[2], Rows(d_features, u * v, -u[..., None] * e), terms)
        return *add(totals[:2], (tile.total(e), d_kernel)), d_rows

    zeros = jax.tree.map(jnp.zeros_like, eqx.filter((kernel, rows), eqx.is_inexact_array))
    return _over_tiles(step, (jnp.zeros((), rows.r.dtype), *zeros), rows, terms)


@eqx.filter_custom_jvp
def log_density(kernel: Kernel, rows: Rows, terms: Terms) -> Float[Array, ""]:
    """The weighted sum of the terms over all columns, or −inf if a family does not factorise."""
    return or_impossible(_value(kernel, rows, terms))


@log_density.def_jvp
def _log_density_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    value, *slopes = _value_and_slopes(*primals)
    return or_impossible(value), unless(jnp.isnan(value), along(tuple(slopes), tangents[:2]))


def precision(kernel: Kernel, rows: Rows, terms: Terms) -> tuple[Float[Array, "n p"], Array]:
    """The precision matrix times r, and its diagonal."""

    def step(totals: Any, rows: Rows, terms: Terms) -> Any:
        tile = _Tile.of(_entries(kernel, rows.features), rows.variance, terms)
        u = tile.last_and(rows.r[..., :0])
        weighted = tile.weights[:, None] * u
        return _scattered(
            totals, (weighted * jnp.sum(u * rows.r, 0), (weighted * u)[..., 0]), terms
        )

    return _over_tiles(step, (jnp.zeros_like(rows.r), jnp.zeros_like(rows.variance)), rows, terms)
