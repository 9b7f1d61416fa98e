"""The log density of N(0, K + diag(noise)), with derivatives that bypass the Cholesky factor.

K comes as the tiles of its lower triangle, in the order of `numpy.tril_indices`, which halves
the kernel evaluations and the memory. One tile is the whole matrix, and stays in XLA. Several
tiles go to LAPACK on the host, whose `potri` inverts in a third of the flops of two solves.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, Float

from jaxkern.numerics.cholesky import add_diagonal, cholesky, pivots_hold
from jaxkern.numerics.precision import matmul


class _Gradient(NamedTuple):
    """With α = K⁻¹r and W = ½(ααᵀ − pK⁻¹), the tangent is ⟨W, dK⟩ − ⟨α, dr⟩."""

    value: Any
    tiles: Any
    noise: Any
    residual: Any


def _side(tiles: Any) -> int:
    return math.isqrt(2 * tiles.shape[0])


def _value(xp: Any, pivots: Any, whitened: Any) -> Any:
    n, p = whitened.shape
    constant = 0.5 * n * p * math.log(2 * math.pi)
    return -0.5 * xp.sum(whitened**2) - p * xp.sum(xp.log(pivots)) - constant


def _xla(tiles: Array, noise: Array, r: Array, *, gradient: bool) -> Any:
    (n, p), m, b = r.shape, _side(tiles), tiles.shape[1]
    I, J = np.tril_indices(m)
    K = tiles[0]
    if m > 1:
        K = jnp.zeros((m, b, m, b), r.dtype).at[I, :, J].set(tiles).reshape(m * b, -1)[:n, :n]
        K = jnp.tril(K) + jnp.tril(K, -1).T
    L = cholesky(add_diagonal(K, noise))
    whitened = solve_triangular(L, r, lower=True)
    value = _value(jnp, jnp.diagonal(L), whitened)
    if not gradient:
        return value
    root = solve_triangular(L, jnp.eye(n, dtype=r.dtype), lower=True, trans=1)
    alpha = matmul(root, whitened)
    W = 0.5 * (matmul(alpha, alpha.T) - p * matmul(root, root.T))
    folded = W[None]
    if m > 1:
        folded = jnp.pad(jnp.tril(W) + jnp.tril(W, -1), (0, m * b - n))
        folded = folded.reshape(m, b, m, b)[I, :, J]
    return _Gradient(value, folded, jnp.diagonal(W), -alpha)


def _lapack(tiles: Any, noise: Any, r: Any, *, gradient: bool) -> Any:
    tiles, noise, r = np.asarray(tiles), np.asarray(noise), np.asarray(r)
    (n, p), b = r.shape, tiles.shape[1]
    potrf, potri, trtrs = scipy.linalg.get_lapack_funcs(("potrf", "potri", "trtrs"), (r,))
    syrk = scipy.linalg.get_blas_funcs("syrk", (r,))
    # Every routine works in place on the lower triangle of K, which is the upper one of K.T.
    K = np.empty((n, n), r.dtype)
    places = [(i * b, j * b) for i in range(_side(tiles)) for j in range(i + 1)]
    views = [K[i : i + b, j : j + b] for i, j in places]
    for view, tile in zip(views, tiles, strict=True):
        view[...] = tile[: view.shape[0], : view.shape[1]]
    diagonal = K.reshape(-1)[:: n + 1]
    diagonal += noise
    before = diagonal.copy()
    if potrf(K.T, clean=False, overwrite_a=True)[1] or not pivots_hold(diagonal, before):
        failed = _Gradient(*(np.full_like(a, np.nan) for a in (noise[0], tiles, noise, r)))
        return failed if gradient else failed.value
    whitened = trtrs(K.T, r, trans=1)[0]
    value = np.asarray(_value(np, diagonal, whitened), r.dtype)
    if not gradient:
        return value
    alpha = trtrs(K.T, whitened)[0]
    potri(K.T, overwrite_c=True)
    syrk(1.0, alpha, beta=-p, c=K.T, overwrite_c=True)
    # An entry below the diagonal stands for its mirror image too, so it keeps 2W.
    diagonal *= 0.5
    folded = np.zeros(tiles.shape, r.dtype)
    for (i, j), view, tile in zip(places, views, folded, strict=True):
        tile[: view.shape[0], : view.shape[1]] = np.tril(view) if i == j else view
    return _Gradient(value, folded, diagonal.copy(), -alpha)


def _evaluate(tiles: Array, noise: Array, r: Array, *, gradient: bool) -> Any:
    if tiles.shape[0] == 1:
        return _xla(tiles, noise, r, gradient=gradient)
    value = jax.ShapeDtypeStruct((), r.dtype)
    shapes = _Gradient(value, tiles, noise, r) if gradient else value
    callback = np.errstate(all="ignore")(functools.partial(_lapack, gradient=gradient))
    return jax.pure_callback(callback, shapes, tiles, noise, r, vmap_method="sequential")


@jax.custom_jvp
def _gradient(tiles: Array, noise: Array, r: Array) -> _Gradient:
    return _evaluate(tiles, noise, r, gradient=True)


@_gradient.defjvp
def _gradient_jvp(primals: Any, tangents: Any) -> Any:
    return jax.jvp(functools.partial(_xla, gradient=True), primals, tangents)


def _or_impossible(value: Array) -> Array:
    return jnp.where(jnp.isnan(value), -jnp.inf, value)


@jax.custom_jvp
def log_density(
    tiles: Float[Array, "t b b"], noise: Float[Array, " n"], r: Float[Array, "n p"]
) -> Float[Array, ""]:
    """Σⱼ log N(r[:, j]; 0, K + diag(noise)), or −inf where that matrix does not factorise."""
    return _or_impossible(_evaluate(tiles, noise, r, gradient=False))


@log_density.defjvp
def _log_density_jvp(primals: Any, tangents: Any) -> Any:
    value, *slopes = _gradient(*primals)
    tangent = sum(jnp.sum(slope * t) for slope, t in zip(slopes, tangents, strict=True))
    return _or_impossible(value), tangent
