"""Titsias's collapsed bound and its gradient, each in one pass over blocks of rows.

With k(Z, Z)⁻¹ = UUᵀ, A = k(X, Z) U and W = diag(1 / noise), let B = I + AᵀWA and v = B⁻¹AᵀWr.
The bound is −½[rᵀWr − vᵀBv + p·(log det B + Σ log(2π·noise) + tr W(K − AAᵀ))].
"""

import math
from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jax.scipy.linalg import cho_solve
from jax.sharding import Mesh
from jaxtyping import Array, Float, Shaped

from jaxkern.covariance.nystrom import block_size, cross_and_diagonal, landmark_gram, whitener
from jaxkern.kernels.base import Kernel
from jaxkern.numerics.execution.sharding import from_tiles, stream, to_tiles
from jaxkern.numerics.linalg.cholesky import add_diagonal, cholesky
from jaxkern.numerics.linalg.triangular import cross_product, inverse_root, mirror, times_upper
from jaxkern.numerics.poison import or_impossible
from jaxkern.numerics.precision import matmul
from jaxkern.numerics.trees import add, along, pull_back


class Problem(NamedTuple):
    """What the bound depends on."""

    kernel: Kernel
    Z: Shaped[Array, "m d"]
    X: Shaped[Array, "n d"]
    r: Float[Array, "n p"]
    noise: Float[Array, " n"]

    def tiles(self, mesh: Mesh | None) -> tuple[Array, Array, Array, Array]:
        """X, r and the noise in blocks, and a mask that is zero in the padding."""
        rows = to_tiles((self.X, self.r, self.noise), block_size(), mesh, "edge")
        return *rows, to_tiles(jnp.ones_like(self.noise), block_size(), mesh)


class Summary(NamedTuple):
    """All that is kept of the rows. The whitened inducing values have the posterior N(v, B⁻¹)."""

    bound: Float[Array, ""]
    U: Float[Array, "m m"]
    B: Float[Array, "m m"]
    root: Float[Array, "m m"]  # B⁻¹ = root·rootᵀ
    v: Float[Array, "m p"]


def _rows(kernel: Kernel, X: Array, G: Any) -> tuple[Array, Array]:
    return cross_and_diagonal(kernel, kernel._features(X), G)


def summarise(problem: Problem, mesh: Mesh | None) -> Summary:
    """One pass over the rows. The bound is NaN where it cannot be computed."""
    kernel, p = problem.kernel, problem.r.shape[1]
    G = kernel._features(problem.Z)
    U = whitener(kernel, G)

    def block(shared: Any, tile: Any) -> tuple[Any, None]:
        (kernel, G, U), (X, r, noise, real) = shared, tile
        cross, variance = _rows(kernel, X, G)
        scale = (real / jnp.sqrt(noise))[:, None]
        # Whitening before squaring keeps the digits when k(Z, Z) is close to singular.
        A, r = scale * times_upper(cross, U), scale * r
        lost = real * variance / noise - jnp.sum(A**2, axis=1)
        rest = jnp.sum(r**2) + p * jnp.sum(real * jnp.log(2 * math.pi * noise) + lost)
        return (cross_product(A, A), matmul(r.T, A).T, rest), None

    (inner, c, rest), _ = stream(block, (kernel, G, U), problem.tiles(mesh), mesh)
    B = add_diagonal(mirror(inner), 1)
    L = cholesky(B)
    v = cho_solve((L, True), c)
    bound = -0.5 * (rest - jnp.sum(c * v)) - p * jnp.sum(jnp.log(jnp.diagonal(L)))
    return Summary(bound, U, B, inverse_root(L), v)


def _gradient(problem: Problem, summary: Summary, mesh: Mesh | None) -> Problem:
    # With e = r − Av and S = p(I − B⁻¹), the slope in A is W(evᵀ + AS), and AᵀWe = v.
    kernel, (n, p), (_, U, B, root, v) = problem.kernel, problem.r.shape, summary
    G, back = eqx.filter_vjp(lambda kernel, Z: kernel._features(Z), kernel, problem.Z)
    S = p * add_diagonal(-matmul(root, root.T), 1)

    def block(shared: Any, tile: Any) -> tuple[Any, Any]:
        (kernel, G, U, SU, v, alpha), (X, r, noise, real) = shared, tile
        (cross, variance), pull = eqx.filter_vjp(_rows, kernel, X, G)
        A, w = times_upper(cross, U), real / noise
        e, T = r - matmul(A, v), matmul(A, SU)
        d_kernel, d_X, d_G = pull((w[:, None] * (T + matmul(e, alpha.T)), -0.5 * p * w))
        squares = jnp.sum(e**2, axis=1) + p * variance - jnp.sum(T * cross, axis=1)
        return (d_kernel, d_G), (d_X, -w[:, None] * e, 0.5 * w * (w * squares - p))

    shared = kernel, G, U, matmul(S, U.T), v, matmul(U, v)
    through_rows, rows = stream(block, shared, problem.tiles(mesh), mesh)
    inner = matmul(v, v.T) + p * add_diagonal(B, -1) - S
    through_gram = pull_back(landmark_gram, -0.5 * matmul(matmul(U, inner), U.T), kernel, G)
    d_kernel, d_G = add(through_rows, through_gram)
    through_features, d_Z = back(d_G)
    return Problem(add(d_kernel, through_features), d_Z, *from_tiles(rows, n, mesh))


@eqx.filter_custom_jvp
def bound(problem: Problem, *, mesh: Mesh | None) -> Float[Array, ""]:
    """The bound, or −inf where it cannot be computed."""
    return or_impossible(summarise(problem, mesh).bound)


@bound.def_jvp
def _bound_jvp(primals: Any, tangents: Any, *, mesh: Mesh | None) -> tuple[Array, Array]:
    (problem,) = primals
    summary = summarise(problem, mesh)
    return or_impossible(summary.bound), along(_gradient(problem, summary, mesh), *tangents)
