"""Draws with covariance K that need no Cholesky factor."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jaxtyping import Array, Float, PRNGKeyArray

from jaxkern.core.inputs import float_dtype
from jaxkern.core.precision import matmul
from jaxkern.covariance.matrices import Covariance, multiply
from jaxkern.covariance.nystrom import block_size, rounding_error
from jaxkern.kernels.base import Kernel
from jaxkern.kernels.spectra import Plane, Source, Waves, repeat
from jaxkern.linalg.cholesky import times_upper
from jaxkern.linalg.krylov import square_root_times
from jaxkern.runtime.tiles import from_tiles, stream, to_tiles


def completed_draws(
    key: PRNGKeyArray,
    kernel: Kernel,
    F: Any,
    landmarks: tuple[Any, Float[Array, "r r"]],
    weights: Float[Array, "r k"],
    *,
    accuracy: Array,
    max_steps: int,
    mesh: Mesh | None,
) -> Float[Array, "n k"]:
    """L·weights plus draws from N(0, K − LLᵀ), so that standard normal weights give N(0, K).

    L = k(X, Z) U, where `F` is the features of X, and `landmarks` those of Z with their whitener
    U. The draws are exactly normal, and their covariance is within `accuracy` in the spectral
    norm. They are NaN if that takes more than `max_steps` products with K.
    """
    variance = kernel._diagonal(F)
    n = len(variance)

    def block(shared: Any, tile: Any) -> tuple[None, Array]:
        kernel, (G, U) = shared
        return None, times_upper(kernel._block(tile, G), U)

    _, L = stream(block, (kernel, landmarks), to_tiles(F, block_size(), mesh, "edge"), mesh)
    K = Covariance(kernel, F, jnp.zeros_like(variance))

    def remainder(V: Array) -> Array:
        W = jnp.tensordot(L, to_tiles(V, block_size(), mesh), ((0, 1), (0, 1)), precision="highest")
        return multiply(K, V, mesh) - from_tiles(matmul(L, W), n, mesh)

    normals = jax.random.normal(key, (n, weights.shape[1]), weights.dtype)
    rest = square_root_times(remainder, normals, accuracy, rounding_error(variance), max_steps)
    return from_tiles(matmul(L, weights), n, mesh) + rest


def as_draws(columns: Float[Array, "m k"], count: int) -> Float[Array, "count m p"]:
    """Draws that stand side by side as columns, in the layout of `sample`."""
    return jnp.swapaxes(columns.reshape(len(columns), count, -1), 0, 1)


# Draws from a kernel's prior as functions: a sum of random waves for each term of the kernel.


def draw_paths(
    key: PRNGKeyArray, kernel: Kernel, X: Array, batch: tuple[int, ...], count: int
) -> tuple[Waves | Plane, ...]:
    """Independent draws with `count` waves a term, for inputs like X, whose values are not used.

    Each draw has frequencies of its own, so the draws' covariance is the kernel for any `count`.
    """
    terms = kernel._terms(X)

    def one(source: Source) -> tuple[Waves | Plane, ...]:
        return tuple(part._draw(source, rows.shape[1], variance) for part, rows, variance in terms)

    return repeat(one, key, batch, count, float_dtype(X))


def path_values(
    kernel: Kernel, paths: tuple[Waves | Plane, ...], X: Array, origin: Array | None
) -> Float[Array, "*batch m"]:
    """The draws at the rows of X. Phases count from one row, so an offset costs no digits."""
    rows = [term.X for term in kernel._terms(X)]
    origins = [0] * len(rows) if origin is None else [term.X for term in kernel._terms(origin)]
    values = [path(x, start) for path, x, start in zip(paths, rows, origins, strict=True)]
    return sum(values[1:], values[0])
