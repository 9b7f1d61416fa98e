"""Processes on the line that have a finite state, as products of a few kinds of factor.

A `Chain` is Σⱼ φⱼ(t)·gⱼ(t), for known functions φ and independent copies g of one Markov process.
Its covariance is Σⱼ weightⱼ φⱼ(s) φⱼ(t) times that process's correlation. Without a basis φ is 1,
and without a lag g is constant. The product of two chains is a chain.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import block_diag
from jaxtyping import Array, Float

from jaxkern.core.precision import matmul

_FAR = 800.0  # e⁻ᵃ is zero from here on, and a⁵ is still finite


def poisson_terms(x: Array, count: int) -> list[Array]:
    """e⁻ˣ xʲ/j! for j < count."""
    decay = jnp.exp(-x)
    return [decay * x**j * (1 / math.factorial(j)) for j in range(count)]


def scaled_gaps(rate: Array, gaps: Array) -> Array:
    """rate·gaps, for gaps up to infinity."""
    far = jnp.isinf(gaps)
    return jnp.where(far, _FAR, jnp.minimum(jnp.where(far, 0, gaps) * rate, _FAR))


def decays(rate: Array, gaps: Array, order: int) -> list[Array]:
    """How much of each of a part's coordinates passes into its value, over these gaps."""
    return poisson_terms(scaled_gaps(rate, gaps), order + 1)


def stationary_covariance(order: int) -> np.ndarray:
    """That of the coordinates of one part with unit variance."""
    return matern_patterns((order,))[1].sum(axis=0)


def matern_patterns(orders: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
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


class Truncation(NamedTuple):
    """How an infinite basis is written down."""

    harmonics: int
    origin: Any  # the time from which phases count, so that an offset costs no digits


class Harmonics(NamedTuple):
    """The Fourier series of exp(κ(cos θ − 1)), where θ is `frequency` times the lag."""

    frequency: Float[Array, ""]
    concentration: Float[Array, ""]

    def shares(self, count: int) -> Float[Array, " count+1"]:
        """The variance of each harmonic from 0 to `count`: e^−κ I₀(κ), and then 2e^−κ Iⱼ(κ)."""
        size, dtype, j = 4 * count + 32, self.concentration.dtype, np.arange(count + 1)[:, None]
        angles = np.pi * (np.arange(size) + 0.5) / size
        transform = np.cos(j * angles) * np.where(j == 0, 1, 2) / size
        values = jnp.exp(self.concentration * (np.cos(angles) - 1).astype(dtype))
        return matmul(jnp.asarray(transform, dtype), values)

    def weights(self, cut: Truncation) -> Array:
        shares = self.shares(cut.harmonics)
        return jnp.concatenate([shares, shares[1:]])

    def values(self, t: Array, cut: Truncation) -> Array:
        j = np.arange(cut.harmonics + 1, dtype=t.dtype)
        angles = self.frequency * (t - cut.origin)[:, None] * j
        return jnp.hstack([jnp.cos(angles), jnp.sin(angles[:, 1:])])

    def lost(self, count: int) -> Any:
        """The share of the variance in later harmonics, which bounds the error at every lag."""
        return 1 - jnp.sum(self.shares(count))


class Powers(NamedTuple):
    """The binomial series of (s·t + offset)^degree. None is an offset of zero."""

    degree: int
    offset: Any

    def _exponents(self) -> range:
        return range(self.degree if self.offset is None else 0, self.degree + 1)

    def weights(self, cut: Truncation) -> Any:
        if self.offset is None:
            return np.ones(1, cut.origin.dtype)
        n = self.degree
        return jnp.stack([math.comb(n, j) * self.offset ** (n - j) for j in self._exponents()])

    def values(self, t: Array, cut: Truncation) -> Array:
        return jnp.stack([t**j for j in self._exponents()], axis=1)

    def lost(self, count: int) -> Any:
        return 0


class Lag(NamedTuple):
    """A Matérn process of unit variance and smoothness `order` + ½, in its own coordinates."""

    rate: Float[Array, ""]
    order: int

    def ahead(self, gaps: Array) -> Float[Array, "*gaps s"]:
        """The weights on the state that forecast the value, a gap later."""
        return jnp.stack(decays(self.rate, gaps, self.order), axis=-1)

    def transition(self, gap: Array) -> Float[Array, "s s"]:
        """The matrix that forecasts the whole state."""
        shifts = np.stack([np.eye(self.order + 1, k=j) for j in range(self.order + 1)])
        return jnp.sum(self.ahead(gap)[:, None, None] * shifts.astype(gap.dtype), axis=0)

    def _with_later(self, gaps: Array, coordinate: int) -> Array:
        column = stationary_covariance(self.order)[coordinate:, 0].tolist()
        terms = zip(column, decays(self.rate, gaps, self.order), strict=False)
        return functools.reduce(jnp.add, (share * decay for share, decay in terms))

    def behind(self, gaps: Array) -> Float[Array, "*gaps s"]:
        """The covariance of the value with the state, a gap later."""
        return jnp.stack([self._with_later(gaps, i) for i in range(self.order + 1)], axis=-1)

    def correlation(self, differences: Array) -> Array:
        return self._with_later(jnp.where(differences >= 0, differences, -differences), 0)


def _by_rows(factors: Sequence[Array]) -> Array:
    """The Kronecker product of each row."""
    return functools.reduce(lambda a, b: (a[:, :, None] * b[:, None]).reshape(len(a), -1), factors)


class Chain(NamedTuple):
    """One independent term of a process. The methods take its basis at the times, from `values`."""

    variance: Float[Array, ""]
    lags: tuple[Lag, ...] = ()
    bases: tuple[Harmonics | Powers, ...] = ()

    @property
    def is_matern(self) -> bool:
        return len(self.lags) == 1 and not self.bases

    def weights(self, cut: Truncation) -> Float[Array, " b"]:
        return _by_rows([self.variance[None, None], *(b.weights(cut)[None] for b in self.bases)])[0]

    def values(self, t: Array, cut: Truncation) -> Float[Array, "n b"]:
        """φ at each time. The product with zero carries a NaN."""
        return _by_rows([1 + 0 * t[:, None], *(basis.values(t, cut) for basis in self.bases)])

    def correlation(self, differences: Array) -> Any:
        return math.prod(lag.correlation(differences) for lag in self.lags)

    def ahead(self, values: Array, gaps: Array) -> Float[Array, "n s"]:
        return _by_rows([*(lag.ahead(gaps) for lag in self.lags), values])

    def behind(self, weighted: Array, gaps: Array) -> Float[Array, "n s"]:
        return _by_rows([*(lag.behind(gaps) for lag in self.lags), weighted])

    def transition(self, gap: Array, size: int) -> Float[Array, "s s"]:
        factors = *(lag.transition(gap) for lag in self.lags), jnp.eye(size, dtype=gap.dtype)
        return functools.reduce(jnp.kron, factors)


def multiplied(factors: Sequence[list[Chain]]) -> list[Chain]:
    """The terms of a product of sums."""

    def pair(a: Chain, b: Chain) -> Chain:
        return Chain(a.variance * b.variance, a.lags + b.lags, a.bases + b.bases)

    return [functools.reduce(pair, choice) for choice in itertools.product(*factors)]


class Process(NamedTuple):
    """A sum of chains, whose state is all of theirs. The methods take the results of `values`."""

    chains: list[Chain]
    cut: Truncation

    def values(self, t: Float[Array, " n"]) -> list[Array]:
        return [chain.values(t, self.cut) for chain in self.chains]

    def _weighted(self, values: list[Array]) -> list[Array]:
        return [v * chain.weights(self.cut) for chain, v in zip(self.chains, values, strict=True)]

    def variance(self, values: list[Array]) -> Float[Array, " n"]:
        return jnp.sum(jnp.hstack(self._weighted(values)) * jnp.hstack(values), axis=1)

    def covariance(self, left: list[Array], right: list[Array], differences: Array) -> Array:
        parts = zip(self.chains, self._weighted(left), right, strict=True)
        terms = (matmul(a, b.T) * chain.correlation(differences) for chain, a, b in parts)
        return functools.reduce(jnp.add, terms)

    def ahead(self, values: list[Array], gaps: Array) -> Float[Array, "n s"]:
        """The forecast of f from the state, these gaps earlier."""
        return jnp.hstack([c.ahead(v, gaps) for c, v in zip(self.chains, values, strict=True)])

    def behind(self, values: list[Array], gaps: Array) -> Float[Array, "n s"]:
        """The covariance of f with the state, these gaps later."""
        parts = zip(self.chains, self._weighted(values), strict=True)
        return jnp.hstack([chain.behind(weighted, gaps) for chain, weighted in parts])

    def transition(self, gap: Array) -> Float[Array, "s s"]:
        return block_diag(*(c.transition(gap, len(c.weights(self.cut))) for c in self.chains))


def truncation_error(chains: list[Chain], harmonics: int) -> Any:
    """The largest share of a chain's variance that its bases leave out."""
    errors = [sum(basis.lost(harmonics) for basis in chain.bases) for chain in chains]
    return functools.reduce(jnp.maximum, errors)
