"""`Exact`, for correlated outputs that share one kernel and have no gaps: O(n³ + p³) time."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxkern.covariance.matrices import dense, diagonal, rows_per_tile
from jaxkern.gp.inference.base import Conditioned, Evidence
from jaxkern.gp.inference.exact import Exact
from jaxkern.kernels.base import Kernel
from jaxkern.numerics.execution.tiles import map_rows
from jaxkern.numerics.linalg import kronecker
from jaxkern.numerics.linalg.kronecker import Eigenbasis, Separable
from jaxkern.numerics.poison import unless
from jaxkern.numerics.precision import matmul

_ENTRIES = 2**22  # of the solves that the derivatives of a tile's variances take


def _separable(kernel: Any, X: Array, noise: Array) -> Separable:
    (inner,), (B,) = kernel.kernels, kernel.matrices
    return Separable(dense(inner, inner.check_inputs(kernel.points(X))), B, noise[: len(B)])


def _as_matrices(columns: Float[Array, "np k"], p: int) -> Float[Array, "k n p"]:
    return columns.T.reshape(columns.shape[1], -1, p)


def _as_columns(matrices: Float[Array, "k n p"]) -> Float[Array, "np k"]:
    return matrices.reshape(len(matrices), -1).T


def _by_solves(C: Separable, basis: Eigenbasis, cross: Array) -> Float[Array, "m p m p"]:
    """The covariance that the data explain."""
    right = cross[:, None, :, None] * C.B[:, None, :]
    return jnp.einsum("zrnq,qo,xn->xozr", kronecker.solve(C, basis, right), C.B, cross)


@jax.custom_jvp
def _variances(C: Separable, basis: Eigenbasis, cross: Float[Array, "m n"]) -> Float[Array, "m p"]:
    """The diagonal of `_by_solves`."""
    return matmul(matmul(cross, basis.V) ** 2, matmul(basis.gains, matmul(basis.T.T, C.B) ** 2))


@_variances.defjvp
def _variances_jvp(primals: Any, tangents: Any) -> Any:
    def plain(C: Separable, cross: Array) -> Array:
        one = jax.vmap(lambda row: jnp.diagonal(_by_solves(C, primals[1], row[None])[0, :, 0]))
        return map_rows(one, cross, max(1, _ENTRIES // (len(C.K) * C.B.size)))

    with jax.default_matmul_precision("highest"):
        return _variances(*primals), jax.jvp(plain, primals[::2], tangents[::2])[1]


class Decomposed(Conditioned):
    """The posterior of `Kronecker`."""

    K: Float[Array, "n n"]
    eigenbasis: tuple[Array, ...]
    residual: Float[Array, "np k"]
    noise: Float[Array, " np"]

    def _parts(self, kernel: Any, X: Array) -> tuple[Separable, Eigenbasis, Array]:
        (inner,), (B,) = kernel.kernels, kernel.matrices
        cross = dense(inner, *(inner.check_inputs(kernel.points(r)) for r in (X, self.centers)))
        C = Separable(self.K, B, self.noise[: len(B)] + self.jitter * self.noise[: len(B)])
        return C, Eigenbasis(*jax.lax.stop_gradient(self.eigenbasis)), cross

    def moments(self, kernel: Any, X: Array) -> tuple[Array, Array]:
        p, weights = kernel.count, _as_matrices(self.coefficients, kernel.count)

        def tile(blocks: Array) -> tuple[Array, Array]:
            C, basis, cross = self._parts(kernel, rows := blocks.reshape(-1, X.shape[1]))
            mean = jnp.moveaxis(matmul(cross, matmul(weights, C.B)), 0, -1)
            return mean, diagonal(kernel, rows).reshape(-1, p) - _variances(C, basis, cross)

        mean, variance = map_rows(tile, X.reshape(-1, p, X.shape[1]), rows_per_tile(len(self.K)))
        return mean.reshape(len(X), -1), variance.ravel()

    def covariance(self, kernel: Kernel, X: Array) -> Array:
        return dense(kernel, X) - _by_solves(*self._parts(kernel, X)).reshape(len(X), len(X))


class Kronecker(Exact):
    """It takes an `Outputs` kernel of one part, and noise that is the same in each block."""

    def _evidence(self, kernel: Any, X: Array, residual: Array, noise: Array) -> Evidence:
        C = _separable(kernel, X, noise)
        return Evidence(kronecker.log_density(C, _as_matrices(residual, kernel.count)))

    def _condition(self, kernel: Any, X: Array, residual: Array, noise: Array) -> Any:
        C = _separable(kernel, X, noise)
        # Noise that is lost in the rounding of K ⊗ B is raised, by a share that is the jitter.
        least = 20 * jnp.finfo(noise.dtype).eps * jnp.trace(C.K) * jnp.sum(C.B.diagonal() / C.noise)
        jitter = jax.lax.stop_gradient(jnp.maximum(least - 1, 0))
        C = C._replace(noise=C.noise * (1 + jitter))
        basis = kronecker.decompose(C)
        alpha = _as_columns(kronecker.solve(C, basis, _as_matrices(residual, kernel.count)))
        jitter = unless(jnp.isnan(alpha).any(), jitter)
        return Decomposed(X, alpha, jitter, C.K, tuple(basis), residual, noise)

    def _solved(self, kernel: Kernel, X: Array, B: Array, noise: Array) -> Array:
        return self._condition(kernel, X, B, noise).coefficients
