"""Vecchia's log density and its gradient, each in one pass over tiles of families.

A family is a row's neighbours and then that row. With its covariance LLᵀ and w = L⁻¹r, the row's
term is −½e² − log(√(2π)·L₋₁₋₁), where e = w₋₁ = uᵀr and u is the last column of L⁻ᵀ. So the
precision matrix is Σ uuᵀ. The term's slope in the covariance is the symmetric part of uvᵀ, with
v = L⁻ᵀw·e − ½(e² + 1)u, and nothing is differentiated through a factorisation.

With a low-rank part Φβ, the families have the covariance that remains, and r is the targets less
Φβ. A first pass gives the posterior of β. The density is a maximum over that posterior, as for a
`Trend`, so the gradient holds it.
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
from jaxkern.core.precision import matmul
from jaxkern.inference.trend import Coefficients
from jaxkern.inference.vecchia.landmarks import Basis
from jaxkern.kernels.base import Kernel
from jaxkern.linalg.cholesky import cholesky, inverse_root, pivots_hold
from jaxkern.runtime.tiles import from_tiles, on_cpu, stored, take, to_tiles


class Rows(NamedTuple):
    """What the density reads of each row."""

    features: Any
    variance: Float[Array, " n"]  # with the noise
    r: Float[Array, "n p"]
    basis: Float[Array, "n rank"]  # Φ. In a tile, its families come first.

    @classmethod
    def of(cls, kernel: Kernel, X: Array, noise: Array, r: Array, Z: Array) -> Self:
        """Those of a method's arguments, with the landmarks Z."""
        F, basis = kernel._features(X), Basis.of(kernel, Z).at(kernel, X)
        return cls(F, kernel._diagonal(F) + noise, r, basis)


class Terms(NamedTuple):
    """The families, with −1 for a missing member, and the weight of each in the sum."""

    members: Int[Array, "t k"]
    weights: Float[Array, " t"]


def _tile_length(size: int, rank: int) -> int:
    """How many families to hold at once: enough for a CPU's cache, or to fill an accelerator."""
    return max(1, (2**17 if on_cpu() else 2**25) // (size * (size + rank // 4)))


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
    between: Array, variance: Array, basis: Array, present: Bool[Array, "k t"], never: Array
) -> Float[Array, "t k k"]:
    """Each family's L. A missing member is independent of the others."""
    k, t = variance.shape
    both = present & _of_partners(present.ravel(), k).reshape(between.shape)
    between = jnp.where(both, stored(between, never), 0)
    places, own = np.diag(np.arange(k)), np.arange(k)
    places[own, _partners(k)] = k + np.arange(between.size // t).reshape(-1, k)
    places = np.where(places == 0, places.T, places)
    entries = stored(jnp.vstack([variance, between.reshape(-1, t)]), never)
    C = entries[np.tril(places) + np.tril(places, -1).T].T
    if basis.size:
        C -= jnp.where(present.T[..., None] & present.T[:, None], matmul(basis, basis.mT), 0)
    return jax.lax.linalg.cholesky(C, symmetrize_input=False)


def _solve(L: Array, right: Float[Array, "k t c"], trans: int = 0) -> Float[Array, "k t c"]:
    return solve_triangular(L, right.swapaxes(0, 1), trans, lower=True).swapaxes(0, 1)


class _Tile(NamedTuple):
    """Some factorised families, with their members along the first axis of other arrays."""

    L: Float[Array, "t k k"]
    present: Bool[Array, "k t 1"]
    weights: Float[Array, " t"]  # NaN unless the family factorises

    @classmethod
    def of(cls, between: Array, rows: Rows, terms: Terms) -> Self:
        present = terms.members.T >= 0
        variance = jnp.where(present, rows.variance, 1)
        L = _factors(between, variance, rows.basis, present, terms.members[0, 0] < -1)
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
    """Scan `step(total, a tile's rows, its terms)`, which also gives a result for each term."""
    length = _tile_length(terms.members.shape[1], rows.basis.shape[1])
    # The padding is a family with no member.
    members, weights = to_tiles((terms.members + 1, terms.weights), length)

    def body(total: Any, terms: Terms) -> Any:
        own = Rows(*take(rows[:-1], terms.members.T), rows.basis[terms.members])  # type: ignore[call-arg]
        return step(total, own, terms)

    tiled = Terms(members - 1, weights)
    total, each = jax.lax.scan(jax.checkpoint(body, prevent_cse=False), first, tiled)
    return total, from_tiles(each, len(terms.weights))


def _scattered(totals: Any, values: Any, members: Array) -> Any:
    return jax.tree.map(lambda total, value: total.at[members].add(value), totals, values)


def _combined(u: Float[Array, "k t"], basis: Float[Array, "t k r"]) -> Float[Array, "t r"]:
    """uᵀΦ for each family."""
    return matmul(u.T[:, None], basis)[:, 0]


class _Whitened(NamedTuple):
    """For each term: u, uᵀr and uᵀΦ."""

    u: Float[Array, "t k"]
    e: Float[Array, "t p"]
    a: Float[Array, "t r"]


def _whitened(kernel: Kernel, rows: Rows, terms: Terms) -> tuple[Array, Any, _Whitened]:
    """`integrated`, and what it is made of. A program keeps only the parts that it reads."""

    def step(total: Array, rows: Rows, terms: Terms) -> Any:
        tile = _Tile.of(_entries(kernel, rows.features), rows, terms)
        u = tile.last_and(rows.r[..., :0])
        e = jnp.sum(u * jnp.where(tile.present, rows.r, 0), axis=0)
        return total + tile.total(e), _Whitened(u[..., 0].T, e, _combined(u[..., 0], rows.basis))

    value, each = _over_tiles(step, jnp.zeros((), rows.r.dtype), rows, terms)
    if not (rank := rows.basis.shape[1]):
        return value, None, each
    # Beside a low-rank part every term has a weight of one, but for those that are zero anyway.
    inner = jnp.einsum("ti,tj->ij", each.a, each.a)
    root = inverse_root(cholesky(jnp.eye(rank, dtype=value.dtype) + inner))
    w = matmul(root.T, matmul(each.e.T, each.a).T)
    value += jnp.sum(w**2) / 2 + rows.r.shape[1] * jnp.sum(jnp.log(jnp.diagonal(root)))
    return value, Coefficients(matmul(root, w), root), each


def integrated(kernel: Kernel, rows: Rows, terms: Terms) -> tuple[Array, Coefficients | None]:
    """The log density, or NaN, and the posterior of β if there is a low-rank part."""
    return _whitened(kernel, rows, terms)[:2]


def _value_and_slopes(kernel: Kernel, rows: Rows, terms: Terms) -> tuple[Array, Kernel, Rows]:
    p, (value, beta) = rows.r.shape[1], integrated(kernel, rows, terms)
    if beta is not None:
        rows = rows._replace(r=rows.r - matmul(rows.basis, beta.mean))
        spread = p * matmul(beta.root, beta.root.T)

    def step(totals: Any, rows: Rows, terms: Terms) -> Any:
        entries, back = eqx.filter_vjp(_entries, kernel, rows.features)
        tile = _Tile.of(entries, rows, terms)
        w = tile.whiten(rows.r)
        e, k = w[-1], len(w)
        w = jnp.sum(w * e, axis=2, keepdims=True)
        if beta is not None:  # its uncertainty counts as further columns of r
            a = _combined(tile.last_and(w[..., :0])[..., 0], rows.basis)
            z = matmul(a, spread)
            w += tile.whiten(matmul(rows.basis, z[..., None]).swapaxes(0, 1))
        u, v = jnp.unstack(tile.last_and(w), axis=2)
        u, v = u * tile.weights, v - 0.5 * (w[-1, :, 0] + p) * u
        # In a circle of even length, opposite members meet twice.
        shares = np.where(2 * _partners(k)[:, :1] == k, 0.5, 1).astype(u.dtype)
        both = stored(jnp.stack([u, v]).reshape(2, -1), never := terms.members[0, 0] < -1)
        crossed = both[::-1, None] * _of_partners(both, k)
        slopes = stored(shares * (crossed[0] + crossed[1]), never)
        d_kernel, d_features = back(slopes.reshape(entries.shape))
        d_rows: Any = d_features, u * v, -u[..., None] * e
        d_rows, d_basis = _scattered(totals[2][:-1], d_rows, terms.members.T), totals[2].basis
        if beta is not None:
            along_u = matmul(e, beta.mean.T) - z - _combined(v, rows.basis)
            along_v = -tile.weights[:, None] * a
            change = u.T[..., None] * along_u[:, None] + v.T[..., None] * along_v[:, None]
            d_basis = _scattered(d_basis, change, terms.members)
        d_rows = Rows(*d_rows, d_basis)  # type: ignore[call-arg]
        return (*add(totals[:2], (tile.total(e), d_kernel)), d_rows), None

    zeros = jax.tree.map(jnp.zeros_like, eqx.filter((kernel, rows), eqx.is_inexact_array))
    first = jnp.zeros((), rows.r.dtype), *zeros
    total, d_kernel, d_rows = _over_tiles(step, first, rows, terms)[0]
    return total if beta is None else value, d_kernel, d_rows  # which then takes one pass


@eqx.filter_custom_jvp
def log_density(kernel: Kernel, rows: Rows, terms: Terms) -> Float[Array, ""]:
    """The weighted sum of the terms over all columns, or −inf if a family does not factorise."""
    return or_impossible(integrated(kernel, rows, terms)[0])


@log_density.def_jvp
def _log_density_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    value, *slopes = _value_and_slopes(*primals)
    return or_impossible(value), unless(jnp.isnan(value), along(tuple(slopes), tangents[:2]))


def precision(kernel: Kernel, rows: Rows, terms: Terms) -> tuple[Float[Array, "n p"], Array]:
    """The precision matrix times r, and its diagonal."""
    value, beta, (u, e, a) = _whitened(kernel, rows, terms)
    weighted = unless(jnp.isnan(value), terms.weights[:, None] * u)

    def spread(values: Float[Array, "t c"]) -> Float[Array, "n c"]:
        """Σ u·values, a member at a time."""

        def scatter(total: Array, column: tuple[Array, Array]) -> tuple[Array, None]:
            return total.at[column[0]].add(column[1][:, None] * values), None

        zeros = jnp.zeros((len(rows.r), values.shape[1]), u.dtype)
        return jax.lax.scan(scatter, zeros, (terms.members.T, weighted.T))[0]

    own = jnp.zeros_like(rows.variance).at[terms.members].add(weighted * u)
    if beta is None:
        return spread(e), own
    return spread(e - matmul(a, beta.mean)), own - jnp.sum(spread(matmul(a, beta.root)) ** 2, 1)
