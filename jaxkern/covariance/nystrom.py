"""The Nyström approximation Q = k(X, Z) k(Z, Z)⁻¹ k(Z, X), and the preconditioner made of it."""

import itertools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Float, PRNGKeyArray

from jaxkern.covariance.matrices import tile_size
from jaxkern.covariance.operator import Covariance
from jaxkern.kernels.base import Kernel
from jaxkern.numerics.linalg.cholesky import add_diagonal, cholesky, jittered_cholesky
from jaxkern.numerics.linalg.triangular import (
    cross_product,
    inverse_root,
    mirror,
    times_lower,
    times_upper,
)
from jaxkern.numerics.precision import matmul
from jaxkern.numerics.sharding import from_tiles, stream, to_tiles
from jaxkern.numerics.tiles import take
from jaxkern.numerics.trees import add, pull_back


def block_size() -> int:
    """How many rows to hold against all the landmarks at once."""
    return 4 * tile_size()


def nugget(dtype: Any) -> float:
    """The share by which a landmark's variance is raised: 4e-11, or 2e-5 in float32."""
    return float(jnp.finfo(dtype).eps) ** (2 / 3)


def rounding_error(variance: Float[Array, " n"]) -> Float[Array, ""]:
    """How far rounding can move an eigenvalue of a Gram matrix with this diagonal."""
    info = jnp.finfo(variance.dtype)
    return jnp.maximum(2 * info.eps * jnp.sum(variance), info.tiny / info.eps)


def landmark_gram(kernel: Kernel, G: Any) -> Float[Array, "m m"]:
    """k(Z, Z) from the features of Z, as if each landmark were observed with a little noise.

    K − Q stays positive semi-definite, and Q is smooth in the kernel even where landmarks meet.
    """
    K = kernel._block(G, G)
    variance = jnp.diagonal(K)
    return add_diagonal(K, jnp.where(variance == 0, 1, nugget(K.dtype) * variance))


def whitener(kernel: Kernel, G: Any) -> Float[Array, "m m"]:
    """The upper triangular U with Q = LLᵀ for L = k(X, Z) U."""
    K = landmark_gram(kernel, G)
    return inverse_root(jittered_cholesky(K, jnp.mean(jnp.diagonal(K)))[0])


def spread_rows(n: int, count: int, seed: int) -> np.ndarray:
    """One random row from each of `count` equal stretches, so that a sorted series has no gap.

    They come shuffled. The columns of L then fall in size, as they would with pivoting, and sums
    of their products keep many more digits.
    """
    count, random = min(n, count), np.random.default_rng(seed)
    edges = np.arange(count + 1) * n // count
    return random.permutation(random.integers(edges[:-1], edges[1:]))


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


def control_variate(
    P: Preconditioner, C: Covariance, W: Float[Array, "n s"], mesh: Mesh | None
) -> Covariance:
    """The gradient in C of ⟨M, P(C)⟩, with M = P⁻¹ − WWᵀ/s held constant.

    For W = P⁻¹·probes its expectation is zero. Added to the probes' estimate of the gradient of
    log det C, it cancels the error of that estimate as far as P resembles C (Wenger et al., 2022).
    """
    kernel, F, _ = jax.lax.stop_gradient(C)
    G, W = take(F, P.landmarks), jax.lax.stop_gradient(W) / W.shape[1] ** 0.5
    D, tiles = to_tiles((P.diagonal, F), block_size(), mesh, "edge")
    W, real = to_tiles((W, jnp.ones_like(P.diagonal)), block_size(), mesh)
    WL = jnp.tensordot(jnp.sqrt(D)[..., None] * W, P.factor, ((0, 1), (0, 1)), precision="highest")

    # With H = k(X, Z) k(Z, Z)⁻¹ = L·whitenerᵀ, and N the part of M off its diagonal,
    # ⟨M, dP⟩ = 2⟨NH, dk(X, Z)⟩ − ⟨HᵀNH, dk(Z, Z)⟩ + ⟨diag M, diag dC⟩.
    def block(shared: Any, tile: Any) -> tuple[Any, Any]:
        (kernel, G, U, inverse, WL), (F, D, V, W, real) = shared, tile
        root, VB = jnp.sqrt(D)[:, None], matmul(V, inverse)
        diagonal = (real - jnp.sum(VB * V, axis=1)) / D - jnp.sum(W**2, axis=1)
        NL = VB / root - matmul(W, WL) - diagonal[:, None] * root * V
        cotangent = 2 * times_lower(NL, U.T), diagonal
        d_kernel, d_F, d_G = pull_back(cross_and_diagonal, cotangent, kernel, F, G)
        return (d_kernel, d_G, cross_product(root * V, NL)), (d_F, diagonal)

    shared = kernel, G, P.whitener, matmul(P.root, P.root.T), WL
    (d_kernel, d_G, LNL), rows = stream(block, shared, (tiles, D, P.factor, W, real), mesh)
    d_F, d_noise = from_tiles(rows, len(P.diagonal), mesh)
    HNH = matmul(matmul(P.whitener, mirror(LNL)), P.whitener.T)
    d_kernel, d_G = add((d_kernel, d_G), pull_back(landmark_gram, -HNH, kernel, G))
    d_F = jax.tree.map(lambda leaf, extra: leaf.at[P.landmarks].add(extra), d_F, d_G)
    return Covariance(d_kernel, d_F, d_noise)


def cross_and_diagonal(kernel: Kernel, F: Any, G: Any) -> tuple[Array, Array]:
    """All that Q + diag(K − Q) needs of some rows: k(X, Z) and each k(x, x)."""
    return kernel._block(F, G), kernel._diagonal(F)
