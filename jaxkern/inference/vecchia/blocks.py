"""`Vecchia` for the sites of a likelihood.

Its covariance less the noise depends on that noise, and need not be positive, so the search for
the sites cannot run on it. The search runs on a simpler prior that is: the same low-rank part,
with what remains independent between blocks of nearby rows. A site depends on its row's marginal
only through the likelihood's third derivative, so those sites serve `Vecchia`'s own evidence and
posterior, which restore the dependence between the blocks.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, Float, Int

from jaxkern.core.precision import matmul
from jaxkern.covariance.matrices import tile_size
from jaxkern.inference.base import Conditioned, Evidence, Inference, Smoother
from jaxkern.inference.exact import Exact
from jaxkern.inference.vecchia.landmarks import Basis, remainder
from jaxkern.inference.vecchia.neighbours import from_host
from jaxkern.kernels.base import Kernel
from jaxkern.linalg.cholesky import cholesky, inverse_root, lower_factor
from jaxkern.runtime.tiles import map_rows, take

_BLOCK = 128  # rows, at the most
_ERROR = 0.005  # nats for each row, at random, that sites from the blocks may cost


def _partition(sites: np.ndarray, count: int, size: int) -> tuple[np.ndarray, np.ndarray]:
    """The rows of each block, from cuts across the widest coordinate, and each row's place."""
    members = np.full((count, size), -1, np.int32)

    def cut(rows: np.ndarray, blocks: np.ndarray) -> None:
        if len(blocks) == 1:
            blocks[0, : len(rows)] = rows
            return
        rows = rows[np.argsort(sites[rows, sites[rows].std(axis=0).argmax()], kind="stable")]
        half = len(blocks) // 2
        cut(rows[: len(rows) * half // len(blocks)], blocks[:half])
        cut(rows[len(rows) * half // len(blocks) :], blocks[half:])

    cut(np.lexsort(sites.T), members)
    return members, np.argsort(members.ravel())[-len(sites) :].astype(np.int32)


class Blocks(NamedTuple):
    """The prior ΦΦᵀ + R, where R is zero between blocks. A missing member has no variance."""

    members: Int[Array, "b k"]
    places: Int[Array, " n"]
    basis: Float[Array, "b k r"]
    R: Float[Array, "b k k"]

    def smoother(self, noise: Float[Array, " n"]) -> Smoother:
        """With S = diag(noise)^−½ and I + SRS = LLᵀ, nothing cancels where the noise is large."""
        members, places, basis, R = self
        s = jnp.where(members >= 0, jax.lax.rsqrt(noise)[members], 0)[..., None]
        eye = jnp.eye(members.shape[1], dtype=R.dtype)
        L = jax.vmap(lower_factor)(eye + s * R * s.mT)
        whitener = solve_triangular(L, s * eye, lower=True)
        A = matmul(whitener, basis)
        flat, U = A.reshape(members.size, A.shape[2]), jnp.eye(A.shape[2], dtype=A.dtype)
        if A.size:
            U = inverse_root(cholesky(U + matmul(flat.T, flat)))

        def by_row(values: Array) -> Array:
            return values.reshape(members.size, *values.shape[2:])[places]

        def solve(B: Array) -> tuple[Array, Array]:
            w = matmul(whitener, B[members])
            beta = matmul(U, matmul(U.T, matmul(w.reshape(members.size, -1).T, flat).T))
            alpha = matmul(whitener.mT, w - matmul(A, beta))
            return by_row(matmul(basis, beta) + matmul(R, alpha)), by_row(alpha)

        def of_blocks(chosen: Array) -> Array:
            w = matmul(R[chosen], whitener[chosen].mT)
            shared = matmul(basis[chosen] - matmul(w, A[chosen]), U)
            own = jnp.diagonal(R[chosen], axis1=1, axis2=2)
            return own - jnp.sum(w**2, axis=2) + jnp.sum(shared**2, axis=2)

        def variance() -> Array:
            return by_row(map_rows(of_blocks, jnp.arange(len(R)), _tile_length()))

        def log_det() -> Array:
            pivots = jnp.diagonal(L, axis1=1, axis2=2)
            return 2 * (jnp.sum(jnp.log(pivots)) - jnp.sum(jnp.log(jnp.diagonal(U))))

        return Smoother(solve, variance, log_det)


def _tile_length() -> int:
    return tile_size() ** 2 // _BLOCK**2


def _after(noise: Array, compute: Callable[[], Any]) -> Any:
    """`compute()`, or NaN if the sites have failed.

    In a branch, its arrays take their memory only once the blocks have given theirs up.
    """
    compute = jax.jit(compute)  # which traces it once

    def blank(leaf: Any) -> Array:
        return jnp.full(leaf.shape, jnp.nan if leaf.dtype.kind == "f" else 0, leaf.dtype)

    shapes = jax.eval_shape(compute)
    return jax.lax.cond(jnp.isnan(noise).any(), lambda: jax.tree.map(blank, shapes), compute)


class _Rough(Evidence):
    """An evidence whose gradient holds sites that are only near their best."""

    error: Float[Array, ""]

    def for_fitting(self) -> tuple[Array, Array]:
        return self.value, self.error


class OnSites(Inference):
    """`method`, with the smoother of some `blocks`, or without any that of `Exact`."""

    method: Inference
    blocks: Blocks | None

    @classmethod
    def of(cls, method: Inference, kernel: Kernel, X: Array, sites: Array, Z: Array) -> Self:
        """That for rows at these sites, with a low-rank part through the landmarks Z."""
        size = math.ceil(len(X) / (count := math.ceil(len(X) / _BLOCK)))
        members, places = from_host(_partition, (count, size), [(count, size), (len(X),)], sites)
        F, basis = kernel._features(X), Basis.of(kernel, Z).at(kernel, X)

        def block(rows: Array) -> Array:
            return remainder(kernel._block(*[take(F, rows)] * 2), basis[rows], rows)

        R = map_rows(jax.vmap(block), members, _tile_length())
        return cls(method, Blocks(members, places, basis[members], R))

    def _smoother(self, kernel: Kernel, X: Array, noise: Array) -> Smoother:
        if self.blocks is None:
            return Exact()._smoother(kernel, X, noise)
        return self.blocks.smoother(noise)

    def _evidence(self, kernel: Kernel, X: Array, residual: Array, noise: Array) -> Evidence:
        value = _after(noise, lambda: self.method._evidence(kernel, X, residual, noise).value)
        error = 0 if self.blocks is None else _ERROR * len(X) ** 0.5
        return _Rough(value, jnp.full_like(value, error))

    def _condition(self, kernel: Kernel, X: Array, residual: Array, noise: Array) -> Conditioned:
        return _after(noise, lambda: self.method._condition(kernel, X, residual, noise))

    def _solved(self, kernel: Kernel, X: Array, B: Array, noise: Array) -> Array:
        return self.method._solved(kernel, X, B, noise)

    def _leave_one_out(self, kernel: Kernel, X: Array, residual: Array, noise: Array) -> Any:
        return self.method._leave_one_out(kernel, X, residual, noise)
