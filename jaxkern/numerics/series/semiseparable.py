"""The Cholesky factor of a covariance whose distant blocks have low rank, a block at a time.

Block j of the rows has the covariance Cⱼ within itself, and Uⱼ Aⱼ₋₁ ⋯ Aᵢ₊₁ Vᵢᵀ with an earlier
block i. This is the Kalman filter with each block as one observation, so a large state costs a
few dense products for each block. It tracks D, the part of the state's covariance that is known.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, Float

from jaxkern.numerics.execution.tiles import take
from jaxkern.numerics.linalg.cholesky import pivots_hold
from jaxkern.numerics.poison import or_impossible, unless
from jaxkern.numerics.precision import matmul


class Block(NamedTuple):
    """Some consecutive rows, between the states at their start and at their end."""

    C: Float[Array, "c c"]
    U: Float[Array, "c s"]  # the forecast of the rows from the first state
    V: Float[Array, "c s"]  # their covariance with the second
    A: Float[Array, "s s"]  # the forecast of the second state from the first


class Factor(NamedTuple):
    """A block, given all the earlier ones. It is NaN from the first that does not factorise."""

    L: Float[Array, "c c"]  # the root of the rows' covariance
    U: Float[Array, "c s"]
    W: Float[Array, "c s"]  # the covariance of the whitened rows with the second state
    A: Float[Array, "s s"]
    D: Float[Array, "s s"]  # of the first state

    def whiten(self, B: Array, trans: int = 0) -> Array:
        return solve_triangular(self.L, B, trans, lower=True)

    def forward(self, m: Float[Array, "s p"], y: Float[Array, "c p"]) -> tuple[Array, Array]:
        """From the mean of the first state: that of the second, and the rows' innovations e."""
        e = self.whiten(y - matmul(self.U, m))
        return matmul(self.A, m) + matmul(self.W.T, e), e

    def backward(self, r: Float[Array, "s p"], e: Float[Array, "c p"]) -> tuple[Array, Array]:
        """From the log density's slope in the second state: that in the first, and α = C⁻¹y."""
        alpha = self.whiten(e - matmul(self.W, r), trans=1)
        return matmul(self.A.T, r) + matmul(self.U.T, alpha), alpha

    def information(self, N: Float[Array, "s s"]) -> Array:
        """From the covariance of that slope in the second state, the one in the first."""
        U = self.whiten(self.U)
        F = self.A - matmul(self.W.T, U)
        return matmul(U.T, U) + matmul(F.T, matmul(N, F))

    def precision(self, N: Float[Array, "s s"]) -> Float[Array, " c"]:
        """The rows' entries on the diagonal of C⁻¹."""
        root = self.whiten(jnp.eye(len(self.L), dtype=N.dtype), trans=1)
        gain = matmul(root, self.W)
        return jnp.sum(root**2, axis=1) + jnp.sum(matmul(gain, N) * gain, axis=1)


def _factorise(D: Array, block: Block) -> tuple[Array, Factor]:
    C, U, V, A = block
    UD = matmul(U, D)
    L = jnp.linalg.cholesky(C - matmul(UD, U.T))
    L = unless(~pivots_hold(jnp.diagonal(L), jnp.diagonal(C)), L)
    W = solve_triangular(L, V - matmul(UD, A.T), lower=True)
    return matmul(matmul(A, D), A.T) + matmul(W.T, W), Factor(L, U, W, A, D)


def _scan(step: Callable[..., Any], first: Any, items: Any, reverse: bool = False) -> Any:
    return jax.lax.scan(jax.checkpoint(step, prevent_cse=False), first, items, reverse=reverse)


def _nothing_known(block: Callable[[Any], Block], items: Any) -> Array:
    A = jax.eval_shape(block, take(items, 0)).A
    return jnp.zeros(A.shape, A.dtype)


def factorise(block: Callable[[Any], Block], items: Any) -> Factor:
    """The stacked factors, where `block` builds one block from each of the items."""
    return _scan(lambda D, item: _factorise(D, block(item)), _nothing_known(block, items), items)[1]


def log_density(block: Callable[[Any], Block], items: Any, y: Float[Array, "b c p"]) -> Array:
    """Σⱼ log N(y[..., j]; 0, C), or −inf. It keeps no factor, and under `grad` only each D."""

    def step(state: tuple[Array, Array], rows: Any) -> tuple[Any, Array]:
        D, factor = _factorise(state[0], block(rows[0]))
        m, e = factor.forward(state[1], rows[1])
        volume = jnp.sum(jnp.log(math.sqrt(2 * math.pi) * jnp.diagonal(factor.L)))
        return (D, m), -0.5 * jnp.sum(e**2) - y.shape[2] * volume

    D = _nothing_known(block, items)
    first = D, jnp.zeros((len(D), y.shape[2]), D.dtype)
    return or_impossible(jnp.sum(_scan(step, first, (items, y))[1]))


class Sweeps(NamedTuple):
    """What the earlier and the later blocks say of each, for some columns of targets."""

    m: Float[Array, "b s p"]  # at its start
    e: Float[Array, "b c p"]
    r: Float[Array, "b s p"]  # at its end
    alpha: Float[Array, "b c p"]


def _no_state(factors: Factor, columns: int) -> Array:
    return jnp.zeros((factors.A.shape[1], columns), factors.A.dtype)


def sweep(factors: Factor, y: Float[Array, "b c p"]) -> Sweeps:
    """Solve for y, forwards and then backwards."""

    def forward(m: Array, item: tuple[Factor, Array]) -> Any:
        following, e = item[0].forward(m, item[1])
        return following, (m, e)

    def backward(r: Array, item: tuple[Factor, Array]) -> Any:
        previous, alpha = item[0].backward(r, item[1])
        return previous, (r, alpha)

    m, e = _scan(forward, zeros := _no_state(factors, y.shape[2]), (factors, y))[1]
    return Sweeps(m, e, *_scan(backward, zeros, (factors, e), reverse=True)[1])


def information(factors: Factor) -> Float[Array, "b s s"]:
    """N, the covariance of r."""
    zeros = jnp.zeros_like(factors.D[0])
    return _scan(lambda N, factor: (factor.information(N), N), zeros, factors, reverse=True)[1]


def explained(factors: Factor, columns: Callable[[Any], Array], items: Any, count: int) -> Array:
    """BᵀC⁻¹B, where `columns` builds a block's rows of B from each of the items."""

    def step(state: tuple[Array, Array], item: tuple[Factor, Any]) -> Any:
        m, e = item[0].forward(state[0], columns(item[1]))
        return (m, state[1] + matmul(e.T, e)), None

    first = _no_state(factors, count), jnp.zeros((count, count), factors.A.dtype)
    return _scan(step, first, (factors, items))[0][1]


def correlate(factors: Factor, e: Float[Array, "b c k"]) -> Float[Array, "b c k"]:
    """The rows that have these innovations: draws from N(0, C), for standard normal ones."""

    def step(m: Array, item: tuple[Factor, Array]) -> tuple[Array, Array]:
        (L, U, W, A, _), e = item
        return matmul(A, m) + matmul(W.T, e), matmul(U, m) + matmul(L, e)

    return _scan(step, _no_state(factors, e.shape[2]), (factors, e))[1]
