"""A Cholesky factor of K + noise, from which any number of variances follow without a solve.

It is held as the tiles of its lower triangle, and built in place from the kernel's own tiles. So
it takes n²/2 numbers and n³/3 operations, and then n² for each variance. Conjugate gradients take
2n² for each variance at each of their steps.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxkern.core.errors import unless
from jaxkern.core.precision import matmul
from jaxkern.covariance.matrices import Covariance
from jaxkern.kernels.base import Kernel
from jaxkern.linalg.cholesky import add_diagonal, pivots_hold, whitened
from jaxkern.runtime.memory import memory_limit
from jaxkern.runtime.tiles import count_rows, take, to_tiles

Tiles = Float[Array, "t b b"]
"""Tile (i, j) of the factor, for j ≤ i, is number i(i + 1)/2 + j."""

SIDE = 1024


def pays(n: int, m: int, dtype: Any) -> bool:
    """Whether a factor of n rows beats solves of some twenty steps for m, and fits with ease."""
    return m > max(256, n / 100) and n**2 / 2 * jnp.dtype(dtype).itemsize <= memory_limit() / 4


def _tiled(features: Any, noise: Array, side: int) -> tuple[Any, Array, Array]:
    """The rows in tiles, with a mask that is false in the padding."""
    return *to_tiles((features, noise), side, mode="edge"), to_tiles(
        jnp.ones(len(noise), bool), side
    )


def _substituted(L: Tiles, cross: Callable[[Array], Array], count: Any, W: Array) -> Array:
    """W with its first `count` tiles replaced by those of cross·L⁻ᵀ, by forward substitution."""

    def solve(j: Array, W: Array) -> Array:
        first = j * (j + 1) // 2
        rest = jax.lax.fori_loop(
            0, j, lambda k, rest: rest - matmul(W[k], L[first + k].T), cross(j)
        )
        return W.at[j].set(whitened(L[first + j].T, rest))

    return jax.lax.fori_loop(0, count, solve, W)


def factorise(C: Covariance) -> Tiles:
    """The factor, a row of tiles at a time. Its last entry is NaN unless C is clearly positive."""
    kernel, features, noise = jax.lax.stop_gradient(C)
    F, noise, real = _tiled(features, noise, SIDE)
    count, b = real.shape

    def block(i: Array, j: Array) -> Array:
        both = take(F, jnp.stack([i, j]))
        return jnp.where(real[i][:, None] & real[j], kernel._block(take(both, 0), take(both, 1)), 0)

    def add_row(i: Array, L: Tiles) -> Tiles:
        W = _substituted(L, lambda j: block(i, j), i, jnp.zeros((count, b, b), noise.dtype))
        own = add_diagonal(block(i, i), jnp.where(real[i], noise[i], 1))
        rest = jax.lax.fori_loop(0, i, lambda k, rest: rest - matmul(W[k], W[k].T), own)
        root = jnp.linalg.cholesky(rest)
        W = W.at[i].set(unless(~pivots_hold(jnp.diagonal(root), jnp.diagonal(own)), root))
        return jax.lax.fori_loop(0, i + 1, lambda k, L: L.at[i * (i + 1) // 2 + k].set(W[k]), L)

    return jax.lax.fori_loop(
        0, count, add_row, jnp.zeros((math.comb(count + 1, 2), b, b), noise.dtype)
    )


def variances(L: Tiles, kernel: Kernel, centers: Any, rows: Any) -> Float[Array, " m"]:
    """k(x, x) − kᵀC⁻¹k, given the features of the centres and of a tile of rows."""
    F, _, real = _tiled(centers, jnp.zeros(count_rows(centers)), L.shape[1])

    def cross(j: Array) -> Array:
        return jnp.where(real[j], kernel._block(rows, take(F, j)), 0)

    W = _substituted(
        L, cross, len(real), jnp.zeros((len(real), count_rows(rows), L.shape[1]), L.dtype)
    )
    return kernel._diagonal(rows) - jnp.sum(W**2, axis=(0, 2))
