"""A sum of Matérn processes on the line, as a Markov process with a small state.

A part of smoothness q + ½ is white noise passed through q + 1 equal first-order lags, which are
its coordinates. Over a gap of a = rate·Δt they move by e⁻ᵃ aʲ/j!, and gain a covariance that is
the stationary one times incomplete gamma functions of 2a. That has no cancellation at small gaps.
Coordinate 0 of the whole state is changed to hold the sum of the parts, which is what is observed.
"""

import functools
import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxkern.numerics.precision import matmul, safe_sqrt
from jaxkern.numerics.series.recursions import linear_recursion, times
from jaxkern.parameters import Module

_FAR = 800.0  # e⁻ᵃ is zero from here on, and a⁵ is still finite


def _poisson(x: Array, count: int) -> list[Array]:
    """e⁻ˣ xʲ/j! for j < count."""
    decay = jnp.exp(-x)
    return [decay * x**j * (1 / math.factorial(j)) for j in range(count)]


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _gamma(x: Array, count: int) -> list[Array]:
    """The regularised incomplete gamma functions P(k, x) = Σ_{j≥k} e⁻ˣ xʲ/j!, for k = 1…count."""
    if count == 1:
        return [-jnp.expm1(-x)]
    *terms, last = _poisson(x, count + 1)
    series = jnp.ones_like(x)
    for j in range(count + 20, count, -1):
        series = 1 + series * jnp.minimum(x, 2) * (1 / j)
    tails = [jnp.where(x < 2, last * series, 1 - sum(terms))]
    for term in terms[:0:-1]:
        tails.insert(0, tails[0] + term)
    return tails


@_gamma.defjvp
def _gamma_jvp(count: int, primals: Any, tangents: Any) -> Any:
    (x,), (dx,) = primals, tangents
    return _gamma(x, count), [term * dx for term in _poisson(x, count)]


def _scaled(rate: Array, gaps: Array) -> Array:
    """rate·gaps, for gaps up to infinity."""
    far = jnp.isinf(gaps)
    return jnp.where(far, _FAR, jnp.minimum(jnp.where(far, 0, gaps) * rate, _FAR))


def decays(rate: Array, gaps: Array, order: int) -> list[Array]:
    """How much of each of a part's coordinates passes into its value, over these gaps."""
    return _poisson(_scaled(rate, gaps), order + 1)


def stationary_covariance(order: int) -> np.ndarray:
    """That of the coordinates of one part with unit variance."""
    return _patterns((order,))[1].sum(axis=0)


def _patterns(orders: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    """The constant matrices of which A and Q are combinations, in the parts' own coordinates."""
    d, first = sum(orders) + len(orders), 0
    moves, spreads = [], []
    for q in orders:
        move, spread = np.zeros((q + 1, d, d)), np.zeros((2 * q + 1, d, d))
        for i, j in np.ndindex(q + 1, q + 1):
            if j >= i:
                move[j - i, first + i, first + j] = 1
            k = 2 * q - i - j
            spread[k, first + i, first + j] = (
                2 ** (i + j) * math.comb(k, q - i) / math.comb(2 * q, q)
            )
        moves.append(move)
        spreads.append(spread)
        first += q + 1
    return np.concatenate(moves), np.concatenate(spreads)


def _combine(weights: list[Array], patterns: np.ndarray) -> Array:
    flat = jnp.asarray(patterns.reshape(len(patterns), -1), weights[0].dtype)
    return matmul(jnp.stack(weights).T, flat).reshape(-1, *patterns.shape[1:])


def _root(Q: Array) -> Array:
    """Cholesky factors of a stack of matrices, with a zero column where a pivot vanishes."""
    columns = []
    for j in range(Q.shape[-1]):
        pivot = safe_sqrt(Q[:, j : j + 1, j : j + 1])
        columns.append(Q[:, :, j : j + 1] / jnp.where(pivot == 0, jnp.inf, pivot))
        Q = Q - columns[-1] * columns[-1].mT
    return jnp.concatenate(columns, axis=-1)


def gaps(t: Float[Array, " n"]) -> Float[Array, " n"]:
    """The step up to each of the sorted times. The first comes from the infinite past."""
    return jnp.diff(t, prepend=-jnp.inf)


class MaternProcess(Module):
    """Independent parts with smoothness `orders` + ½ and `rates` √(2ν)/lengthscale, added up."""

    rates: Float[Array, " parts"]
    variances: Float[Array, " parts"]
    orders: tuple[int, ...] = eqx.field(static=True)

    def _values(self) -> np.ndarray:
        """For each part, the row that takes its value from the parts' own coordinates."""
        sizes = np.array(self.orders) + 1
        return np.eye(sizes.sum())[np.cumsum(sizes) - sizes]

    def _basis(self) -> np.ndarray:
        """The change from the parts' own coordinates to the state's."""
        values = self._values()
        return np.vstack([values.sum(axis=0), np.eye(values.shape[1])[1:]])

    def readout(self, parts: tuple[int, ...]) -> Float[Array, "1 d"]:
        """The row that takes the sum of some of the parts from the state."""
        row = self._values()[list(parts)].sum(axis=0, keepdims=True)
        return jnp.asarray(row @ np.linalg.inv(self._basis()), self.rates.dtype)

    def _steps(self, gaps: Array, basis: np.ndarray) -> tuple[Array, Array]:
        moves, spreads = [], []
        for i, q in enumerate(self.orders):
            a = _scaled(self.rates[i], gaps)
            moves += _poisson(a, q + 1)
            spreads += [self.variances[i] * share for share in _gamma(2 * a, 2 * q + 1)]
        A, Q = _patterns(self.orders)
        A, Q = basis @ A @ np.linalg.inv(basis), basis @ Q @ basis.T
        return _combine(moves, A), _combine(spreads, Q)

    def steps(
        self, gaps: Float[Array, " n"]
    ) -> tuple[Float[Array, "n d d"], Float[Array, "n d d"]]:
        """A and Q of x ← A x + N(0, Q), over gaps from zero to infinity."""
        return self._steps(gaps, self._basis())

    def simulate(self, key: Array, t: Float[Array, " n"], count: int) -> Float[Array, "n d count"]:
        """Draws of the state at sorted times."""
        basis = self._basis()
        # In their own coordinates the parts factorise apart, however unequal their variances.
        A, Q = self._steps(gaps(t), np.eye(len(basis)))
        normals = jax.random.normal(key, (len(t), len(basis), count), t.dtype)
        return times(jnp.asarray(basis, t.dtype), linear_recursion(A, times(_root(Q), normals)))
