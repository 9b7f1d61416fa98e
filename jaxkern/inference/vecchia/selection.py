"""The best few of a row's candidates for neighbours, by greedy conditional selection.

Under a product or a sum over different columns, near rows do not screen off far ones: a station's
own past tells what no other station can. So candidates come from several searches, and each next
neighbour is the one that lowers the row's variance most, given those before it and the low-rank
part (Huan, Guinness, Katzfuss, Owhadi and Schäfer, 2023).
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from jaxkern.core.precision import matmul
from jaxkern.covariance.matrices import tile_size
from jaxkern.covariance.nystrom import nugget
from jaxkern.inference.vecchia.landmarks import Basis
from jaxkern.kernels.base import Kernel
from jaxkern.runtime.tiles import map_rows, on_cpu, stored, take

CANDIDATES = 4  # for each neighbour


def _greedy(
    column_of: Callable[[Array], Array], variance: Array, noise: Array, count: int
) -> Int[Array, " count"]:
    """The pivots of a partial Cholesky factorisation that tell most of the matrix's last row."""
    size = len(noise)
    # Rounding must not decide between equals, such as the day before and the day after.
    favour = 1 - np.arange(size - 1, dtype=noise.dtype) * jnp.finfo(noise.dtype).eps ** (2 / 3)

    def pivot(state: tuple[Array, Array, Array], i: Array) -> tuple[Any, Array]:
        factor, variance, cross = state
        gains = jnp.where(variance < jnp.inf, cross**2 / variance, -1)
        best = jnp.argmax(gains[:-1] * favour)
        column = (column_of(best) - matmul(factor[:, best], factor)) * jax.lax.rsqrt(variance[best])
        variance = jnp.maximum(variance - column**2, noise).at[best].set(jnp.inf)
        return (factor.at[i].set(column), variance, cross - column * column[-1]), best

    first = jnp.zeros((count, size), noise.dtype), variance + noise, column_of(jnp.array(size - 1))
    return jax.lax.scan(pivot, first, jnp.arange(count))[1]


def selected(
    kernel: Kernel, X: Array, noise: Array, Z: Array, candidates: Int[Array, "t c"], count: int
) -> Int[Array, "t count+1"]:
    """These families, with `count` neighbours each, beside a low-rank part through Z."""
    if candidates.shape[1] == count + 1:
        return candidates
    kernel, X, noise, Z = jax.lax.stop_gradient((kernel, X, noise, Z))
    F, basis = kernel._features(X), Basis.of(kernel, Z).at(kernel, X)
    prior = kernel._diagonal(F)
    left, noise = prior - jnp.sum(basis**2, axis=1), floored(noise, prior)

    def one(family: Array) -> Array:
        own, shared = take(F, family), matmul(basis[family], basis[family].T)

        def column_of(i: Array) -> Array:
            column = stored(kernel._block(take(own, i[None]), own)[0], candidates[0, 0] < -1)
            return jnp.where((family >= 0) & (family[i] >= 0), column - shared[i], 0)

        chosen = _greedy(column_of, left[family], noise[family], count)
        return jnp.append(family[chosen], family[-1])

    entries = tile_size() ** 2 * (2 if on_cpu() else 16)
    return map_rows(jax.vmap(one), candidates, max(1, entries // candidates.shape[1] ** 2))


def floored(noise: Array, prior: Array) -> Array:
    """The noise, or the least that keeps a family of rows with this prior variance positive."""
    return jnp.where(prior + noise == 0, 1, jnp.maximum(noise, nugget(noise.dtype) * prior))
