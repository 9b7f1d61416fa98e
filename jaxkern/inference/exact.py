"""Exact inference by Cholesky: algorithm 2.1 of Rasmussen and Williams (2006)."""

from typing import ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import cho_solve, solve_triangular
from jaxtyping import Array, Float, PRNGKeyArray

from jaxkern.core.arrays import to_device, to_host
from jaxkern.core.parameters import replace
from jaxkern.core.precision import matmul
from jaxkern.covariance.matrices import dense, diagonal, lower_tiles
from jaxkern.inference.base import (
    Evidence,
    Inference,
    Smoother,
    Whitened,
    is_informative,
    with_noise,
)
from jaxkern.kernels.base import Kernel
from jaxkern.linalg.cholesky import add_diagonal, cholesky, jittered_cholesky, pivots_hold, whitened
from jaxkern.linalg.gaussian import log_density
from jaxkern.runtime.tiles import pad_rows

_TILE = 256


class Factorised(Whitened):
    """The posterior of `Exact`, with K + diag(noise) + jitter·I = upperᵀ·upper."""

    upper: Float[Array, "n n"]  # in memory, the lower factor in LAPACK's column order
    noise: Float[Array, " n"]

    _pads: ClassVar[bool] = True

    def whiten(self, cross: Array) -> Array:
        return whitened(self.upper, cross)

    def _explained(self, key: PRNGKeyArray, kernel: Kernel, values: Array) -> Array:
        return cho_solve((self.upper.T, True), with_noise(key, values, self.noise + self.jitter))

    def _padded(self, size: int) -> Self:
        """On the host, the state with further rows that are too noisy to say anything."""
        state, n = to_host(self), len(self.centers)
        # They repeat the last row, whose standard deviation is the norm of the last column.
        deviation = abs(state.upper[:, -1]).max() / np.finfo(state.upper.dtype).eps
        upper = np.diag(np.full(size, deviation))
        coefficients = np.zeros((size, state.coefficients.shape[1]), upper.dtype)
        upper[:n, :n], coefficients[:n] = state.upper, state.coefficients
        centers, noise = pad_rows(state.centers, size), pad_rows(state.noise, size)
        return replace(state, centers=centers, coefficients=coefficients, upper=upper, noise=noise)

    def _cropped(self, n: int) -> "Factorised":
        """On the host, the state of the first n rows, when the rest said nothing."""
        centers, coefficients, jitter, upper, noise = to_host(jax.tree.leaves(self))
        parts = centers[:n], coefficients[:n], jitter, upper[:n, :n], noise[:n]
        return jax.tree.unflatten(jax.tree.structure(self), to_device(parts))


class Exact(Inference):
    """Inference by a Cholesky factorisation: exact, in O(n³) time and O(n²) memory."""

    _pads: ClassVar[bool] = True
    _is_exact: ClassVar[bool] = True

    def _evidence(self, kernel: Kernel, X: Array, residual: Array, noise: Array) -> Evidence:
        if len(X) <= _TILE:
            return Evidence(log_density(dense(kernel, X)[None], noise, residual))

        def in_tiles() -> Array:
            return log_density(lower_tiles(kernel, X, _TILE), noise, residual)

        def whole() -> Array:
            return log_density(jax.checkpoint(dense)(kernel, X)[None], noise, residual)

        return Evidence(jax.lax.platform_dependent(cpu=in_tiles, default=whole))

    def _condition(self, kernel: Kernel, X: Array, residual: Array, noise: Array) -> Factorised:
        K = add_diagonal(dense(kernel, X), noise)
        prior = diagonal(kernel, X)
        informative = is_informative(prior, noise).astype(prior.dtype)
        L, jitter = jittered_cholesky(K, prior @ informative / jnp.maximum(jnp.sum(informative), 1))
        return Factorised(X, cho_solve((L, True), residual), jitter, L.T, noise)

    def _solved(self, kernel: Kernel, X: Array, B: Array, noise: Array) -> Array:
        return self._condition(kernel, X, B, noise).coefficients

    def _smoother(self, kernel: Kernel, X: Array, noise: Array) -> Smoother:
        K = dense(kernel, X)
        L = cholesky(add_diagonal(K, noise))
        held = jax.lax.stop_gradient(L)

        def solve(B: Array) -> tuple[Array, Array]:
            # So that no derivative goes through the factor.
            alpha = jax.lax.custom_linear_solve(
                lambda A: matmul(K, A) + noise[:, None] * A,
                B,
                lambda _, B: cho_solve((held, True), B),
                symmetric=True,
            )
            return matmul(K, alpha), alpha

        def variance() -> Array:
            # K − KC⁻¹K equals N − NC⁻¹N, and each row takes the one that cancels less.
            is_weak = noise > jnp.diagonal(K)
            M = jnp.where(is_weak[:, None], K, jnp.diag(noise))
            w = solve_triangular(L, M.T, lower=True).T
            return jnp.diagonal(M) - matmul(w**2, jnp.ones_like(noise))

        return Smoother(solve, variance, lambda: jnp.sum(jnp.log(jnp.diagonal(L) ** 2 / noise)))

    def _update(
        self, state: Factorised, kernel: Kernel, X: Array, residual: Array, noise: Array
    ) -> Factorised:
        centers, noises = jnp.vstack([state.centers, X]), jnp.concatenate([state.noise, noise])
        cross, own = dense(kernel, X, state.centers), noise + state.jitter
        w = state.whiten(cross)
        schur = add_diagonal(dense(kernel, X), own) - matmul(w, w.T)

        def border() -> Factorised:
            # The factor gains the rows [w, L], and α the solution of the Schur complement's system.
            L = cholesky(schur)
            new = cho_solve((L, True), residual - matmul(cross, state.coefficients))
            shift = solve_triangular(state.upper.T, matmul(w.T, new), lower=True, trans=1)
            upper = jnp.block([[state.upper, w.T], [jnp.zeros_like(w), L.T]])
            alpha = jnp.vstack([state.coefficients - shift, new])
            return Factorised(centers, alpha, state.jitter, upper, noises)

        def afresh() -> Factorised:
            old = matmul(state.upper.T, matmul(state.upper, state.coefficients))
            return self._condition(kernel, centers, jnp.vstack([old, residual]), noises)

        pivots = jnp.diagonal(cholesky(jax.lax.stop_gradient(schur)))
        return jax.lax.cond(pivots_hold(pivots, diagonal(kernel, X) + own), border, afresh)

    def _leave_one_out(
        self, kernel: Kernel, X: Array, residual: Array, noise: Array
    ) -> tuple[Array, Array]:
        # Rasmussen and Williams (5.12): the error is αᵢ / K⁻¹ᵢᵢ and the variance is 1 / K⁻¹ᵢᵢ.
        L = cholesky(add_diagonal(dense(kernel, X), noise))
        root = solve_triangular(L, jnp.eye(len(X), dtype=L.dtype), lower=True)
        variance = 1 / jnp.sum(root**2, axis=0)
        return cho_solve((L, True), residual) * variance[:, None], variance
