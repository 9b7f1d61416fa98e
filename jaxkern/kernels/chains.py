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


class Harmonics(NamedTuple):
    """The Fourier series of exp(κ(cos θ − 1)), where θ is `frequency` times the lag."""

    frequency: Float[Array, ""]
    concentration: Float[Array, ""]
    kept: int = 0  # harmonics, which `truncated` sets

    def shares(self) -> Float[Array, " kept+1"]:
        """The variance of each harmonic: e^−κ I₀(κ), and then 2e^−κ Iⱼ(κ)."""
        size, dtype = 4 * self.kept + 32, self.concentration.dtype
        j, angles = np.arange(self.kept + 1)[:, None], np.pi * (np.arange(size) + 0.5) / size
        transform = np.cos(j * angles) * np.where(j == 0, 1, 2) / size
        values = jnp.exp(self.concentration * (np.cos(angles) - 1).astype(dtype))
        return matmul(jnp.asarray(transform, dtype), values)

    def weights(self) -> Array:
        shares = self.shares()
        return jnp.concatenate([shares, shares[1:]])

    def values(self, t: Array, origin: Array) -> Array:
        angles = self.frequency * (t - origin)[:, None] * np.arange(self.kept + 1, dtype=t.dtype)
        return jnp.hstack([jnp.cos(angles), jnp.sin(angles[:, 1:])])


class Powers(NamedTuple):
    """The binomial series of (s·t + offset)^degree. None is an offset of zero."""

    degree: int
    offset: Any

    def _exponents(self) -> range:
        return range(self.degree if self.offset is None else 0, self.degree + 1)

    def weights(self) -> Any:
        if self.offset is None:
            return np.ones(1, bool)  # which keeps the precision of what it multiplies
        n = self.degree
        return jnp.stack([math.comb(n, j) * self.offset ** (n - j) for j in self._exponents()])

    def values(self, t: Array, origin: Array) -> Array:
        return jnp.stack([t**j for j in self._exponents()], axis=1)


class Lag(NamedTuple):
    """A Matérn process of unit variance and smoothness `order` + ½, in its own coordinates."""

    rate: Float[Array, ""]
    order: int

    def ahead(self, t: Array, start: Array) -> Float[Array, "*t s"]:
        """The weights on the state at `start` that forecast the value at t."""
        return jnp.stack(decays(self.rate, t - start, self.order), axis=-1)

    def transition(self, gap: Array) -> Float[Array, "s s"]:
        """The matrix that forecasts the whole state."""
        shifts = np.stack([np.eye(self.order + 1, k=j) for j in range(self.order + 1)])
        weights = jnp.stack(decays(self.rate, gap, self.order))
        return jnp.sum(weights[:, None, None] * shifts.astype(gap.dtype), axis=0)

    def _with_later(self, gaps: Array, coordinate: int) -> Array:
        column = stationary_covariance(self.order)[coordinate:, 0].tolist()
        terms = zip(column, decays(self.rate, gaps, self.order), strict=False)
        return functools.reduce(jnp.add, (share * decay for share, decay in terms))

    def behind(self, t: Array, end: Array) -> Float[Array, "*t s"]:
        """The covariance of the value at t with the state at `end`."""
        return jnp.stack([self._with_later(end - t, i) for i in range(self.order + 1)], axis=-1)

    def covariance(self, s: Array, t: Array) -> Array:
        return self._with_later(jnp.where(s >= t, s - t, t - s), 0)


class Walk(NamedTuple):
    """Brownian motion both ways from zero, as a `Lag`. For s ≤ t its covariance is s⁺ + (−t)⁺."""

    def ahead(self, t: Array, start: Array) -> Float[Array, "*t 2"]:
        return jnp.stack([jnp.ones_like(t), jnp.maximum(-t, 0)], axis=-1)

    def transition(self, gap: Array) -> Float[Array, "2 2"]:
        return jnp.eye(2, dtype=gap.dtype)

    def behind(self, t: Array, end: Array) -> Float[Array, "*t 2"]:
        return jnp.stack([jnp.maximum(t, 0), jnp.ones_like(t)], axis=-1)

    def covariance(self, s: Array, t: Array) -> Array:
        return jnp.maximum(jnp.minimum(s, t), 0) + jnp.maximum(-jnp.maximum(s, t), 0)


def _by_rows(factors: Sequence[Array]) -> Array:
    """The Kronecker product of each row."""
    return functools.reduce(lambda a, b: (a[:, :, None] * b[:, None]).reshape(len(a), -1), factors)


class Chain(NamedTuple):
    """One independent term of a process. The methods take its basis at the times, from `values`."""

    variance: Float[Array, ""]
    lags: tuple[Lag | Walk, ...] = ()
    bases: tuple[Harmonics | Powers, ...] = ()

    @property
    def is_matern(self) -> bool:
        return list(map(type, self.lags)) == [Lag] and not self.bases

    def weights(self) -> Float[Array, " b"]:
        return _by_rows([self.variance[None, None], *(b.weights()[None] for b in self.bases)])[0]

    def values(self, t: Array, origin: Array) -> Float[Array, "n b"]:
        """φ at each time. The product with zero carries a NaN."""
        return _by_rows([1 + 0 * t[:, None], *(basis.values(t, origin) for basis in self.bases)])

    def covariance(self, s: Array, t: Array) -> Any:
        """That of g."""
        return math.prod(lag.covariance(s, t) for lag in self.lags)

    def transition(self, gap: Array) -> Float[Array, "s s"]:
        copies = jnp.eye(len(self.weights()), dtype=gap.dtype)
        return functools.reduce(jnp.kron, (*(lag.transition(gap) for lag in self.lags), copies))


def multiplied(factors: Sequence[list[Chain]]) -> list[Chain]:
    """The terms of a product of sums."""

    def pair(a: Chain, b: Chain) -> Chain:
        return Chain(a.variance * b.variance, a.lags + b.lags, a.bases + b.bases)

    return [functools.reduce(pair, choice) for choice in itertools.product(*factors)]


def harmonics_of(chains: list[Chain]) -> list[Harmonics]:
    """Their infinite bases, in order."""
    return [basis for chain in chains for basis in chain.bases if isinstance(basis, Harmonics)]


def truncated(chains: list[Chain], counts: int | tuple[int, ...]) -> list[Chain]:
    """The chains with so many harmonics for each of `harmonics_of`, or for all."""
    each = itertools.repeat(counts) if isinstance(counts, int) else iter(counts)

    def cut(basis: Any) -> Any:
        return basis._replace(kept=next(each)) if isinstance(basis, Harmonics) else basis

    return [chain._replace(bases=tuple(map(cut, chain.bases))) for chain in chains]


class At(NamedTuple):
    """Some times, with each chain's basis there. Zeros in a basis leave that chain out."""

    t: Float[Array, " n"]
    values: list[Array]


class Process(NamedTuple):
    """A sum of truncated chains, whose state is all of theirs."""

    chains: list[Chain]
    origin: Array  # the time from which phases count, so that an offset costs no digits

    def at(self, t: Float[Array, " n"]) -> At:
        return At(t, [chain.values(t, self.origin) for chain in self.chains])

    def _each(self, *places: At) -> Any:
        return zip(self.chains, *(at.values for at in places), strict=True)

    def variance(self, at: At) -> Float[Array, " n"]:
        terms = (matmul(v**2, c.weights()) * c.covariance(at.t, at.t) for c, v in self._each(at))
        return functools.reduce(jnp.add, terms)

    def covariance(self, left: At, right: At) -> Float[Array, "n m"]:
        terms = (
            matmul(a * chain.weights(), b.T) * chain.covariance(left.t[:, None], right.t)
            for chain, a, b in self._each(left, right)
        )
        return functools.reduce(jnp.add, terms)

    def ahead(self, at: At, start: Array) -> Float[Array, "n s"]:
        """The forecast of f from the state at an earlier time."""
        parts = ([*(lag.ahead(at.t, start) for lag in c.lags), v] for c, v in self._each(at))
        return jnp.hstack(list(map(_by_rows, parts)))

    def behind(self, at: At, end: Array) -> Float[Array, "n s"]:
        """The covariance of f with the state at a later time."""
        parts = (
            [*(lag.behind(at.t, end) for lag in chain.lags), values * chain.weights()]
            for chain, values in self._each(at)
        )
        return jnp.hstack(list(map(_by_rows, parts)))

    def transition(self, gap: Array) -> Float[Array, "s s"]:
        return block_diag(*(chain.transition(gap) for chain in self.chains))
