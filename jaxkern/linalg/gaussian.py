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

from jaxkern.core.arrays import along
from jaxkern.core.errors import or_impossible
from jaxkern.core.precision import matmul
from jaxkern.linalg.cholesky import add_diagonal, cholesky, pivots_hold
from jaxkern.runtime import callbacks
from jaxkern.runtime.memory import WithWorkspace
from jaxkern.runtime.threads import threads_for, threads_to_factorise


class _Gradient(NamedTuple):
    """With α = K⁻¹r and W = ½(ααᵀ − pK⁻¹), the tangent is ⟨W, dK⟩ − ⟨α, dr⟩."""

    value: Any
    tiles: Any
    noise: Any
    residual: Any


def _side(tiles: Any) -> int:
    return math.isqrt(2 * tiles.shape[0])


def _value(xp: Any, pivots: Any, whitened: Any) -> Any:
    # The constant goes with each pivot, so that a row of padding adds nothing, not even rounding.
    volume = xp.sum(xp.log(math.sqrt(2 * math.pi) * pivots))
    return -0.5 * xp.sum(whitened**2) - whitened.shape[1] * volume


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


def _lapack(results: Any, tiles: Any, noise: Any, r: Any) -> None:
    """`_xla` on XLA's own buffers. It fills in the value alone, or a whole `_Gradient`."""
    value, *slopes = map(np.asarray, results)
    (n, p), b = r.shape, tiles.shape[1]
    potrf, potri, trtrs = scipy.linalg.get_lapack_funcs(("potrf", "potri", "trtrs"), (r,))
    syrk = scipy.linalg.get_blas_funcs("syrk", (r,))
    # NumPy reuses this memory or maps it in huge pages. A buffer of XLA's faults in on each call.
    K = np.empty((n, n), r.dtype)
    # Every routine works in place on the lower triangle of K, which is the upper one of K.T.
    places = [(i * b, j * b) for i in range(_side(tiles)) for j in range(i + 1)]
    views = [K[i : i + b, j : j + b] for i, j in places]
    for view, tile in zip(views, tiles, strict=True):
        view[...] = tile[: view.shape[0], : view.shape[1]]
    diagonal = K.reshape(-1)[:: n + 1]
    diagonal += noise
    before = diagonal.copy()
    if potrf(K.T, clean=False, overwrite_a=True)[1] or not pivots_hold(diagonal, before):
        for result in (value, *slopes):
            result[...] = np.nan
        return
    whitened = trtrs(K.T, r, trans=1)[0]
    value[...] = _value(np, diagonal, whitened)
    if not slopes:
        return
    alpha = trtrs(K.T, whitened)[0]
    potri(K.T, overwrite_c=True)
    syrk(1.0, alpha, beta=-p, c=K.T, overwrite_c=True)
    # An entry below the diagonal stands for its mirror image too, so it keeps 2W.
    diagonal *= 0.5
    for (i, j), view, tile in zip(places, views, slopes[0], strict=True):
        rows, columns = view.shape
        tile[:rows, :columns] = np.tril(view) if i == j else view
        tile[rows:], tile[:, columns:] = 0, 0
    slopes[1][...], slopes[2][...] = diagonal, -alpha


def _on_host(_context: Any, results: Any, *buffers: Any) -> None:
    tiles, noise, r = map(np.asarray, buffers)
    with np.errstate(all="ignore"), threads_for(len(r)), threads_to_factorise(len(r)):
        _lapack(results, tiles, noise, r)


def _evaluate(tiles: Array, noise: Array, r: Array, *, gradient: bool) -> Any:
    if tiles.shape[0] == 1 or callbacks.buffer_callback is None:
        return _xla(tiles, noise, r, gradient=gradient)
    work, value = (jax.ShapeDtypeStruct(shape, r.dtype) for shape in [(len(r), len(r)), ()])
    results = callbacks.buffer_callback(
        WithWorkspace(_on_host, work),
        (value, tiles, noise, r) if gradient else (value,),
        input_output_aliases={0: 1} if gradient else None,
        vmap_method="sequential",
    )(tiles, noise, r)
    return _Gradient(*results) if gradient else results[0]


@jax.custom_jvp
def _gradient(tiles: Array, noise: Array, r: Array) -> _Gradient:
    return _evaluate(tiles, noise, r, gradient=True)


@_gradient.defjvp
def _gradient_jvp(primals: Any, tangents: Any) -> Any:
    return jax.jvp(functools.partial(_xla, gradient=True), primals, tangents)


@jax.custom_jvp
def log_density(
    tiles: Float[Array, "t b b"], noise: Float[Array, " n"], r: Float[Array, "n p"]
) -> Float[Array, ""]:
    """Σⱼ log N(r[:, j]; 0, K + diag(noise)), or −inf where that matrix does not factorise."""
    return or_impossible(_evaluate(tiles, noise, r, gradient=False))


@log_density.defjvp
def _log_density_jvp(primals: Any, tangents: Any) -> Any:
    value, *slopes = _gradient(*primals)
    return or_impossible(value), along(tuple(slopes), tangents)
