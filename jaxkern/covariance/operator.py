"""K + diag(noise) as an operator, which evaluates each pair of tiles once and stores none."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Float

from jaxkern.covariance.matrices import pair_block, tile_size
from jaxkern.kernels.base import Kernel
from jaxkern.numerics.execution.sharding import (
    count_devices,
    from_tiles,
    share_out,
    stream,
    to_tiles,
)
from jaxkern.numerics.execution.tiles import count_rows
from jaxkern.numerics.precision import matmul


class Covariance(NamedTuple):
    """C = K + diag(noise), where `features` is `kernel._features(X)`."""

    kernel: Kernel
    features: Any
    noise: Float[Array, " n"]


def _pairs(tiles: int, mesh: Mesh | None, dtype: Any) -> tuple[Array, Array]:
    """The lower triangle's pairs of tiles, in equal shares, each with the weight of its mirror.

    A tile on the diagonal is its own mirror image, so it counts half. Padding counts for nothing.
    """
    pairs = np.stack(np.tril_indices(tiles), axis=1).astype(np.int32)
    weights = np.where(pairs[:, 0] == pairs[:, 1], 0.5, 1).astype(dtype)
    extra = -len(pairs) % count_devices(mesh)
    return jnp.asarray(np.pad(pairs, ((0, extra), (0, 0)))), jnp.pad(weights, (0, extra))


def multiply(C: Covariance, V: Float[Array, "n k"], mesh: Mesh | None) -> Float[Array, "n k"]:
    """C @ V. Each device takes an equal share of the tiles."""

    def local(shared: Any, pairs: Any) -> tuple[Array, None]:
        kernel, F, V = shared

        def term(pair: Array, weight: Array) -> Array:
            K, (left, right) = pair_block(kernel, F, pair), weight * V[pair]
            return jnp.stack([matmul(K, right), matmul(left.T, K).T])

        def add(total: Array, item: Any) -> tuple[Array, None]:
            return total.at[item[0]].add(jax.checkpoint(term, prevent_cse=False)(*item)), None

        return jax.lax.scan(add, jnp.zeros_like(V), pairs)

    F, tiles = to_tiles(C.features, tile_size(), None, "edge"), to_tiles(V, tile_size(), None)
    total, _ = share_out(local, (C.kernel, F, tiles), _pairs(len(tiles), mesh, V.dtype), mesh)
    return from_tiles(total, len(V), None) + C.noise[:, None] * V


def contract(
    C: Covariance, U: Float[Array, "n k"], V: Float[Array, "n k"], mesh: Mesh | None
) -> Float[Array, ""]:
    """The sum of U * (C @ V), in the form whose gradient in C is cheapest."""

    def term(shared: Any, item: Any) -> tuple[Array, None]:
        (kernel, F, U, V), (pair, weight) = shared, item
        U, V = U[pair], V[pair]
        W = matmul(weight * jnp.hstack([U[0], V[0]]), jnp.hstack([V[1], U[1]]).T)
        return jnp.sum(W * pair_block(kernel, F, pair)), None

    F = to_tiles(C.features, tile_size(), None, "edge")
    shared = C.kernel, F, *to_tiles((U, V), tile_size(), None)
    total, _ = stream(term, shared, _pairs(count_rows(F), mesh, V.dtype), mesh)
    return total + jnp.sum(C.noise[:, None] * U * V)
