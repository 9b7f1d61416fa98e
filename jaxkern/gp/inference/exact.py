"""Exact inference by Cholesky: algorithm 2.1 of Rasmussen and Williams (2006)."""

import jax
import jax.numpy as jnp
from jax.scipy.linalg import cho_solve, solve_triangular
from jaxtyping import Array, Float

from jaxkern.covariance.matrices import dense, diagonal, lower_tiles
from jaxkern.gp.inference.base import Evidence, Inference, Whitened
from jaxkern.kernels.base import Kernel
from jaxkern.numerics.linalg.cholesky import add_diagonal, cholesky, jittered_cholesky
from jaxkern.numerics.linalg.gaussian import log_density
from jaxkern.numerics.tiles import on_cpu

_TILE = 256


class Factorised(Whitened):
    """The posterior of `Exact`, with K + diag(noise) + jitter·I = upperᵀ·upper."""

    upper: Float[Array, "n n"]  # in memory, the lower factor in LAPACK's column order
    noise: Float[Array, " n"]

    def whiten(self, cross: Array) -> Array:
        return solve_triangular(self.upper.T, cross.T, lower=True).T


class Exact(Inference):
    """Inference by a Cholesky factorisation: exact, in O(n³) time and O(n²) memory."""

    def _evidence(self, kernel: Kernel, X: Array, residual: Array, noise: Array) -> Evidence:
        if len(X) <= _TILE:
            tiles = dense(kernel, X)[None]
        elif on_cpu():
            tiles = lower_tiles(kernel, X, _TILE)
        else:
            tiles = jax.checkpoint(dense)(kernel, X)[None]
        return Evidence(log_density(tiles, noise, residual))

    def _condition(self, kernel: Kernel, X: Array, residual: Array, noise: Array) -> Factorised:
        K = add_diagonal(dense(kernel, X), noise)
        L, jitter = jittered_cholesky(K, jnp.mean(diagonal(kernel, X)))
        return Factorised(X, cho_solve((L, True), residual), jitter, L.T, noise)

    def _leave_one_out(
        self, kernel: Kernel, X: Array, residual: Array, noise: Array
    ) -> tuple[Array, Array]:
        # Rasmussen and Williams (5.12): the error is αᵢ / K⁻¹ᵢᵢ and the variance is 1 / K⁻¹ᵢᵢ.
        L = cholesky(add_diagonal(dense(kernel, X), noise))
        root = solve_triangular(L, jnp.eye(len(X), dtype=L.dtype), lower=True)
        variance = 1 / jnp.sum(root**2, axis=0)
        return cho_solve((L, True), residual) * variance[:, None], variance
