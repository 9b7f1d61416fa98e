"""A solve to float64's accuracy from a factor in float32, which takes half the time.

Each step solves for the residual, which is computed in float64, and gains the digits that float32
has beyond the matrix's condition number.
"""

import math
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float
from scipy.linalg import lapack

from jaxkern.runtime import callbacks
from jaxkern.runtime.memory import WithWorkspace
from jaxkern.runtime.threads import threads_for_lapack, threads_to_factorise

_STEPS = 12


def _refined(tiles: np.ndarray, ridge: np.ndarray, B: np.ndarray) -> Any:
    n, b, count = len(B), tiles.shape[1], math.isqrt(2 * len(tiles))
    rows = [slice(i * b, min(n, (i + 1) * b)) for i in range(count)]
    blocks = [
        (rows[i], rows[j], tile[: n - i * b, : n - j * b])
        for i, j, tile in zip(*np.tril_indices(count), tiles, strict=True)
    ]
    # The trace bounds the largest eigenvalue, and the ridge the least.
    trace = sum(tile.trace() for I, J, tile in blocks if I == J) + ridge.max()
    if not ridge.min() > 10 * np.finfo(np.float32).eps * trace:
        return np.nan
    single = np.empty((n, n), np.float32)
    for I, J, tile in blocks:
        np.multiply(tile, n / trace, out=single[I, J], casting="same_kind")
    single.reshape(-1)[:: n + 1] += ridge * (n / trace)
    with threads_to_factorise(n):
        upper, failed = lapack.spotrf(single.T, clean=False, overwrite_a=True)
    X, R, eps = np.zeros_like(B), B, np.finfo(B.dtype).eps
    for _ in range(0 if failed else _STEPS):
        size = abs(R).max(axis=0) + np.finfo(B.dtype).tiny
        X += lapack.spotrs(upper, R / size)[0] * size * (n / trace)
        R = B - ridge[:, None] * X
        for I, J, tile in blocks:
            R[I] -= tile @ X[J]
            R[J] -= 0 if I == J else tile.T @ X[I]
        # That is as small a residual as a factor in float64 leaves.
        if (abs(R).max(axis=0) <= eps * trace / n**0.5 * 10 * abs(X).max(axis=0)).all():
            return X
    return np.nan


def _on_host(_context: Any, result: Any, *buffers: Any) -> None:
    with np.errstate(all="ignore"), threads_for_lapack():
        np.asarray(result)[...] = _refined(*map(np.asarray, buffers))


def refined_solve(
    tiles: Float[Array, "t b b"], ridge: Float[Array, " n"], B: Float[Array, "n k"]
) -> Float[Array, "n k"]:
    """(K + diag(ridge))⁻¹B on a CPU, from K's `lower_tiles`; NaN if float32 does not serve."""
    work = WithWorkspace(_on_host, jax.ShapeDtypeStruct((len(B), len(B)), np.float32))
    return callbacks.buffer_callback(work, B)(tiles, ridge, B)
