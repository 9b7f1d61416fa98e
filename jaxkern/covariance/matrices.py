"""Gram matrices, and products with them that never hold the whole matrix."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Float

from jaxkern.core.frames import Schema
from jaxkern.core.inputs import as_floats, float_dtype
from jaxkern.core.parameters import cast, checked
from jaxkern.core.precision import matmul
from jaxkern.kernels.base import Kernel, require_kernel
from jaxkern.kernels.reading import read_for
from jaxkern.observe.functionals import Rows
from jaxkern.observe.kernels import check_rows, in_precision, on_arrays
from jaxkern.runtime.float64 import follows_data
from jaxkern.runtime.pinning import pinned
from jaxkern.runtime.programs import program
from jaxkern.runtime.tiles import (
    count_devices,
    count_rows,
    from_tiles,
    map_rows,
    on_cpu,
    share_out,
    stream,
    take,
    to_tiles,
)


def tile_size() -> int:
    """The side of a square tile: one that stays in a CPU's cache, or that fills an accelerator."""
    return 512 if on_cpu() else 4096


def rows_per_tile(columns: int) -> int:
    """How many rows of a wide block to take at once, for a tile of a few million entries."""
    return max(32, 8 * tile_size() ** 2 // columns)


def check_kernel(
    kernel: Kernel, X: Any, *, observations: bool = False
) -> tuple[Kernel, Rows, Schema]:
    """A user's kernel and inputs, checked for a jitted core; and how the inputs were read."""
    require_kernel(kernel)
    kernel, X, schema = read_for(checked(kernel), X)
    X = check_rows(kernel, X) if observations else kernel.check_inputs(X)
    return pinned(kernel, X), X, schema


def check_like(kernel: Kernel, X: Any, known: Rows, name: str, known_name: str) -> Rows:
    """Further inputs, with the columns and the precision of inputs that are already `known`."""
    X = check_rows(kernel, X, name)
    return X if kernel._is_encoded else conformed(X, known, name, known_name)


def conformed(X: Rows, known: Rows, name: str, known_name: str) -> Rows:
    """`check_like`, for inputs that a kernel has checked."""
    if X.shape[1] != known.shape[1]:
        raise ValueError(
            f"{name} has shape {X.shape} and {known_name} {known.shape}, but their columns must "
            f"agree. One point is a row of shape (1, {known.shape[1]})."
        )
    if X.dtype != known.dtype and jnp.issubdtype(known.dtype, jnp.floating):
        return in_precision(X, name, known.dtype)
    return X


def jitter_scale(variance: Float[Array, " n"], mixed: Any) -> Array:
    """What jitter is relative to: the mean variance, or each row's own if their units are mixed."""
    return variance if mixed else jnp.mean(variance)


def strips(kernel: Kernel, F: Any, G: Any) -> Float[Array, "n m"]:
    """`kernel._block(F, G)`, in strips whose intermediates (d for each pair) stay in cache."""
    size = max(32, 2 * tile_size() ** 2 // count_rows(G))
    return map_rows(lambda rows: kernel._block(rows, G), F, size)


def dense(kernel: Kernel, X: Rows, Z: Rows | None = None) -> Float[Array, "n m"]:
    """`gram` for checked inputs and a cast kernel."""
    kernel, *sets = on_arrays(kernel, X, *([] if Z is None else [Z]))
    features = list(map(kernel._features, sets))
    return strips(kernel, features[0], features[-1])


def diagonal(kernel: Kernel, X: Rows) -> Float[Array, " n"]:
    """`gram_diagonal` for checked inputs and a cast kernel."""
    kernel, X = on_arrays(kernel, X)
    return kernel._diagonal(kernel._features(X))


def pair_block(kernel: Kernel, F: Any, pair: Array) -> Float[Array, "b b"]:
    """The kernel between two tiles of features, whose numbers are `pair`."""
    # A gather, unlike a dynamic slice, leaves the kernel's loop free to be vectorised.
    both = take(F, pair)
    return kernel._block(take(both, 0), take(both, 1))


def lower_tiles(kernel: Kernel, X: Array, size: int) -> Float[Array, "t b b"]:
    """The tiles on and below the diagonal of the Gram matrix, recomputed under `grad`."""
    F = to_tiles(kernel._features(X), size, mode="edge")
    tile = jax.checkpoint(functools.partial(pair_block, kernel, F), prevent_cse=False)

    def step(pair: Array, _: None) -> tuple[Array, Array]:
        i, j = pair
        return jnp.where(i == j, jnp.stack([i + 1, 0]), jnp.stack([i, j + 1])), tile(pair)

    return jax.lax.scan(step, jnp.zeros(2, jnp.int32), length=math.comb(count_rows(F) + 1, 2))[1]


def product(kernel: Kernel, X: Rows, Z: Rows, V: Array) -> Float[Array, "n *p"]:
    """`gram_matvec` for checked inputs and a cast kernel."""
    kernel, X, Z = on_arrays(kernel, X, Z)
    F, G, size = kernel._features(X), kernel._features(Z), tile_size()
    if len(Z) <= size:
        return map_rows(lambda rows: matmul(kernel._block(rows, G), V), F, size**2 // len(Z))
    columns = to_tiles(G, size, mode="edge"), to_tiles(V, size)

    def strip(rows: Any) -> Array:
        def add(total: Array, tile: Any) -> tuple[Array, None]:
            G, V = tile
            return total + matmul(kernel._block(rows, G), V), None

        zeros = jnp.zeros((count_rows(rows), *V.shape[1:]), V.dtype)
        return jax.lax.scan(jax.checkpoint(add, prevent_cse=False), zeros, columns)[0]

    return map_rows(strip, F, size)


@program(
    mend="gram_matvec multiplies by the matrix without storing it, and a GP can use "
    "inference=Iterative() or Sparse(points)."
)
def _run(kernel: Kernel, X: Array, Z: Array | None, V: Array | None) -> Array:
    kernel = cast(kernel, float_dtype(X))
    return dense(kernel, X, Z) if Z is None or V is None else product(kernel, X, Z, V)


@program
def _run_diagonal(kernel: Kernel, X: Array) -> Array:
    return diagonal(cast(kernel, float_dtype(X)), X)


def _check_both(kernel: Kernel, X: Any, Z: Any) -> tuple[Kernel, Rows, Rows]:
    kernel, X, schema = check_kernel(kernel, X, observations=True)
    return kernel, X, check_like(kernel, schema.numbers(Z, "Z"), X, "Z", "X has shape")


@follows_data
def gram(kernel: Kernel, X: Any, Z: Any = None) -> Float[Array, "n m"]:
    """The matrix of k(xᵢ, zⱼ), in the precision of `X`. `Z` defaults to `X`.

    Example:
        ```python
        K = jk.gram(jk.RBF(), [0.0, 1.0, 2.0])  # shape (3, 3)
        ```
    """
    if Z is None:
        return _run(*check_kernel(kernel, X, observations=True)[:2], None, None)
    return _run(*_check_both(kernel, X, Z), None)


@follows_data
def gram_diagonal(kernel: Kernel, X: Any) -> Float[Array, " n"]:
    """k(xᵢ, xᵢ) for each row of `X`, in linear time and memory."""
    return _run_diagonal(*check_kernel(kernel, X, observations=True)[:2])


@follows_data
def gram_matvec(kernel: Kernel, X: Any, Z: Any, V: Any) -> Float[Array, "n *p"]:
    """`gram(kernel, X, Z) @ V` in tiles, so that memory is linear, under `grad` too.

    `V` has shape `(m,)` or `(m, p)`, for the m rows of `Z`.
    """
    kernel, X, Z = _check_both(kernel, X, Z)
    V = as_floats(V, "V", float_dtype(X))
    if V.ndim not in (1, 2) or len(V) != len(Z):
        raise ValueError(
            f"V has shape {V.shape} and Z has shape {Z.shape}, but V needs a row for each row of Z."
        )
    return _run(kernel, X, Z, V)


# K + diag(noise) as an operator, which evaluates each pair of tiles once and stores none.


class Covariance(NamedTuple):
    """C = K + diag(noise), where `features` is `kernel._features(X)`."""

    kernel: Kernel
    features: Any
    noise: Float[Array, " n"]


def _pairs(tiles: int, mesh: Mesh | None, dtype: Any) -> tuple[Array, Array]:
    """The lower triangle's pairs of tiles, in equal shares, each with the weight of its mirror.

    A tile on the diagonal is its own mirror image, so it counts half. Padding counts for nothing.
    """
    pairs = np.stack(np.tril_indices(tiles), axis=1).astype(np.int32)
    weights = np.where(pairs[:, 0] == pairs[:, 1], 0.5, 1).astype(dtype)
    extra = -len(pairs) % count_devices(mesh)
    return jnp.asarray(np.pad(pairs, ((0, extra), (0, 0)))), jnp.pad(weights, (0, extra))


def multiply(C: Covariance, V: Float[Array, "n k"], mesh: Mesh | None) -> Float[Array, "n k"]:
    """C @ V. Each device takes an equal share of the tiles."""
    if V.shape[1] == 1 and len(V) > tile_size() and on_cpu():
        # XLA multiplies a tile by two columns sooner than by one, which it leaves to one core.
        return multiply(C, jnp.hstack([V, V]), mesh)[:, :1]

    def local(shared: Any, pairs: Any) -> tuple[Array, None]:
        kernel, F, V = shared

        def term(pair: Array, weight: Array) -> Array:
            K, (left, right) = pair_block(kernel, F, pair), weight * V[pair]
            return jnp.stack([matmul(K, right), matmul(left.T, K).T])

        def add(total: Array, item: Any) -> tuple[Array, None]:
            pair, weight = item
            return total.at[pair].add(jax.checkpoint(term, prevent_cse=False)(pair, weight)), None

        return jax.lax.scan(add, jnp.zeros_like(V), pairs)

    F, tiles = to_tiles(C.features, tile_size(), mode="edge"), to_tiles(V, tile_size())
    total, _ = share_out(local, (C.kernel, F, tiles), _pairs(len(tiles), mesh, V.dtype), mesh)
    return from_tiles(total, len(V)) + C.noise[:, None] * V


def contract(
    C: Covariance, U: Float[Array, "n k"], V: Float[Array, "n k"], mesh: Mesh | None
) -> Float[Array, ""]:
    """The sum of U * (C @ V), in the form whose gradient in C is cheapest."""

    def term(shared: Any, item: Any) -> tuple[Array, None]:
        (kernel, F, U, V), (pair, weight) = shared, item
        U, V = U[pair], V[pair]
        W = matmul(weight * jnp.hstack([U[0], V[0]]), jnp.hstack([V[1], U[1]]).T)
        return jnp.sum(W * pair_block(kernel, F, pair)), None

    F = to_tiles(C.features, tile_size(), mode="edge")
    shared = C.kernel, F, *to_tiles((U, V), tile_size())
    total, _ = stream(term, shared, _pairs(count_rows(F), mesh, V.dtype), mesh)
    return total + jnp.sum(C.noise[:, None] * U * V)
