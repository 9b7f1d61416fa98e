"""The leading eigenpairs of a symmetric matrix, with derivatives that survive ties."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxkern.core.precision import matmul
from jaxkern.linalg.cholesky import unless_zero


class _Search(NamedTuple):
    """Orthonormal Ritz vectors as rows, from the largest value down, and their images under A."""

    values: Float[Array, " m"]
    basis: Float[Array, "m n"]
    images: Float[Array, "m n"]
    steps: Array
    unfinished: Array


def _eigh(A: Array) -> tuple[Array, Array]:
    values, vectors = jnp.linalg.eigh(A)
    return values[::-1], vectors[:, ::-1]


def _extend(basis: Array, rows: Array, key: Array) -> Array:
    """`basis` followed by `rows`, made orthonormal by Gram–Schmidt, twice for each row."""
    # The noise gives a direction to a row that is zero or lies in the span, as when A has low rank.
    sizes = jnp.max(jnp.abs(rows), axis=1, keepdims=True)
    noise = jax.random.uniform(key, rows.shape, rows.dtype, -1, 1)
    rows = rows / jnp.where(sizes > 0, sizes, 1) + 100 * jnp.finfo(rows.dtype).eps * noise

    def add(i: Array, full: Array) -> Array:
        row = rows[i]
        for _ in range(2):
            row = row - matmul(matmul(full, row), full)
        return full.at[len(basis) + i].set(row / jnp.linalg.norm(row))

    return jax.lax.fori_loop(0, len(rows), add, jnp.vstack([basis, jnp.zeros_like(rows)]))


def _search(A: Array, k: int, block: int, size: int) -> tuple[Array, Array, Array]:
    """Block Davidson: replace the worst Ritz vectors by the residuals of the best."""
    n, eps = len(A), jnp.finfo(A.dtype).eps

    def residuals(search: _Search) -> Array:
        return search.images[:block] - search.values[:block, None] * search.basis[:block]

    def step(search: _Search) -> _Search:
        basis = _extend(search.basis[:-block], residuals(search), jax.random.key(search.steps))
        images = jnp.vstack([search.images[:-block], matmul(A, basis[-block:].T).T])
        # Until the basis has filled up, its empty rows are sorted last.
        empty = jnp.all(basis == 0, axis=1)
        projected = matmul(basis, images.T)
        low = unless_zero(2 * jnp.linalg.norm(projected))
        values, rotation = _eigh(projected - jnp.diag(empty * low))
        rotation *= jnp.arange(size) < size - jnp.sum(empty)
        basis, images = matmul(rotation.T, basis), matmul(rotation.T, images)
        search = search._replace(values=values, basis=basis, images=images)
        errors = jnp.linalg.norm(residuals(search)[:k], axis=1)
        allowed = eps**0.7 * jnp.abs(values[:k]) + 16 * eps * jnp.abs(values[0])
        return search._replace(steps=search.steps + 1, unfinished=jnp.any(errors > allowed))

    # Past this many steps, a full decomposition is the cheaper way.
    limit = max(30, n // (2 * block))
    zeros = jnp.zeros((size, n), A.dtype)
    first = _Search(zeros[:, 0], zeros, zeros, jnp.asarray(0), jnp.asarray(True))
    end = jax.lax.while_loop(lambda s: s.unfinished & (s.steps < limit), step, first)
    return end.values[:k], end.basis[:k].T, end.unfinished


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def leading_eigenpairs(A: Float[Array, "n n"], k: int) -> tuple[Array, Array]:
    """The k largest eigenvalues of a symmetric A, largest first, and their vectors as columns.

    A few of many are found by iteration, in O(n²k) for each step. Otherwise, and where the
    iteration is slow, A is decomposed in full, as it is for a derivative. Vectors whose
    eigenvalues tie have no derivative within their span, and it is reported as zero.
    """

    def in_full(_: Any = None) -> tuple[Array, Array, Array]:
        values, vectors = _eigh(A)
        return values[:k], vectors[:, :k], jnp.asarray(False)

    block = k + 3
    size = 3 * block + 24
    if len(A) < max(300, 4 * size):
        return in_full()[:2]
    # A loop of at most one turn, because under `vmap` a `cond` would always run both branches.
    return jax.lax.while_loop(lambda state: state[2], in_full, _search(A, k, block, size))[:2]


@leading_eigenpairs.defjvp
def _leading_eigenpairs_jvp(k: int, primals: Any, tangents: Any) -> Any:
    (A,), (dA,) = primals, tangents
    values, V = leading_eigenpairs(A, k)
    spectrum, U = _eigh(jax.lax.stop_gradient(A))
    scale = jnp.where(spectrum[0] > 0, spectrum[0], 1)
    gaps = spectrum[:k] - spectrum[:, None]
    inverse_gaps = jnp.where(jnp.abs(gaps) <= 64 * jnp.finfo(A.dtype).eps * scale, 0, 1 / gaps)

    def along(B: Array) -> Array:
        return V * jnp.sum(V * B, axis=0)

    def shifted(B: Array) -> Array:
        return values * B - matmul(A, B) + scale * along(B)

    def solve(_: Any, B: Array) -> Array:
        return matmul(U, inverse_gaps * matmul(U.T, B)) + along(B) / scale

    # (λ − A) dv = (dA − dλ) v, with dv ⟂ v. Stating the operator keeps higher derivatives right.
    moved = matmul(dA, V)
    dV = jax.lax.custom_linear_solve(shifted, moved - along(moved), solve, symmetric=True)
    return (values, V), (jnp.sum(V * moved, axis=0), dV)
