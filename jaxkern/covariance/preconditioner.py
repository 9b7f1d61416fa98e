"""A preconditioner for K + noise, made of its Nyström approximation."""

import itertools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jaxtyping import Array, Float, PRNGKeyArray

from jaxkern.covariance.nystrom import block_size, rounding_error, spread_rows, whitener
from jaxkern.covariance.operator import Covariance
from jaxkern.numerics.execution.sharding import from_tiles, stream, to_tiles
from jaxkern.numerics.execution.tiles import take
from jaxkern.numerics.linalg.cholesky import add_diagonal, cholesky
from jaxkern.numerics.linalg.triangular import (
    cross_product,
    inverse_root,
    mirror,
    times_upper,
)
from jaxkern.numerics.precision import matmul


class Preconditioner(NamedTuple):
    """P = Q + D, where the diagonal D gives P the diagonal of C. With V = D^-½ L,

    P⁻¹ = D^-½ (I − V (I + VᵀV)⁻¹ Vᵀ) D^-½ = D^-½ G Gᵀ D^-½,

    where G = I − V M Vᵀ, M = R⁻ᵀ(R + I)⁻¹ and RRᵀ = I + VᵀV. The second form stays positive
    where the first is lost in rounding, as with little noise in float32.

    The landmarks do not depend on the kernel, so P, and any estimate that uses it, is smooth in
    the hyperparameters.
    """

    landmarks: Array
    whitener: Float[Array, "r r"]
    diagonal: Float[Array, " n"]  # D
    factor: Float[Array, "t b r"]  # V, in tiles that are split between the devices
    root: Float[Array, "r r"]  # R⁻ᵀ
    shifted_root: Float[Array, "r r"]  # (R + I)⁻ᵀ
    floor: Float[Array, ""]  # the rounding error of C's eigenvalues, and the least entry of D

    def solve(self, B: Float[Array, "n k"], mesh: Mesh | None) -> Float[Array, "n k"]:
        """P⁻¹B."""
        scale, V = jax.lax.rsqrt(self.diagonal)[:, None], self.factor.reshape(-1, len(self.root))
        rows = to_tiles(scale * B, block_size(), mesh).reshape(len(V), -1)
        # M is applied in its two factors, because their product rounds away the small entries.
        for left, right in itertools.permutations((self.root, self.shifted_root)):
            rows -= matmul(V, matmul(right, matmul(matmul(rows.T, V), left).T))
        return scale * from_tiles(rows.reshape(*self.factor.shape[:2], -1), len(B), mesh)

    def log_determinant(self) -> Float[Array, ""]:
        """log det P."""
        return jnp.sum(jnp.log(self.diagonal)) - 2 * jnp.sum(jnp.log(jnp.diagonal(self.root)))

    def probes(self, key: PRNGKeyArray, count: int, mesh: Mesh | None) -> Float[Array, "n count"]:
        """Vectors with covariance P, made of random signs, which vary less than normal ones."""
        n, dtype = len(self.diagonal), self.diagonal.dtype
        signs = jax.random.rademacher(key, (n + len(self.root), count), dtype)
        low_rank = from_tiles(matmul(self.factor, signs[n:]), n, mesh)
        return jnp.sqrt(self.diagonal)[:, None] * (signs[:n] + low_rank)


def preconditioner(C: Covariance, rank: int, seed: int, mesh: Mesh | None) -> Preconditioner:
    """The preconditioner of C on `rank` of its rows, in O(n·rank²) time. It has no derivative."""
    kernel, F, noise = jax.lax.stop_gradient(C)
    landmarks = spread_rows(len(noise), rank, seed)
    G, variance = take(F, landmarks), kernel._diagonal(F)
    U = whitener(kernel, G)
    floor = rounding_error(variance)

    def block(shared: Any, tile: Any) -> tuple[Array, tuple[Array, Array]]:
        (kernel, G, U, floor), ((F, variance, noise), real) = shared, tile
        L = times_upper(kernel._block(F, G), U)
        D = jnp.maximum(jnp.maximum(variance - jnp.sum(L**2, axis=1), 0) + noise, floor)
        V = L * (real * jax.lax.rsqrt(D))[:, None]
        return cross_product(V, V), (D, V)

    rows = to_tiles((F, variance, noise), block_size(), mesh, "edge")
    real = to_tiles(jnp.ones_like(noise), block_size(), mesh)
    inner, (D, V) = stream(block, (kernel, G, U, floor), (rows, real), mesh)
    R = cholesky(add_diagonal(mirror(inner), 1))
    roots = inverse_root(R), inverse_root(add_diagonal(R, 1))
    D = from_tiles(D, len(noise), mesh)
    return Preconditioner(jnp.asarray(landmarks), U, D, V, *roots, floor)
