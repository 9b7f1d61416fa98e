"""Inference for sums of Matérn processes, whose state is small."""

import functools
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array, Float, PRNGKeyArray

from jaxkern.core.errors import unless
from jaxkern.core.parameters import Module, replace
from jaxkern.core.precision import matmul, safe_sqrt
from jaxkern.covariance.draws import as_draws
from jaxkern.inference.base import Conditioned, Evidence, Inference, Smoother, with_noise
from jaxkern.inference.state_space.kalman import (
    Filter,
    among,
    by_time,
    following,
    kalman_filter,
    linear_recursion,
    log_density,
    times,
    unsort,
)
from jaxkern.kernels.algebra import Sum
from jaxkern.kernels.base import Kernel
from jaxkern.kernels.chains import matern_patterns, poisson_terms, scaled_gaps
from jaxkern.linalg.cholesky import least_jitter
from jaxkern.runtime.tiles import map_rows

# A sum of Matérn processes on the line, as a Markov process with a small state.
#
# A part of smoothness q + ½ is white noise passed through q + 1 equal first-order lags, which are
# its coordinates. Over a gap of a = rate·Δt they move by e⁻ᵃ aʲ/j!, and gain a covariance that is
# the stationary one times incomplete gamma functions of 2a. That has no cancellation at small gaps.
# Coordinate 0 of the whole state is changed to hold the sum of the parts, which is observed.


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _gamma(x: Array, count: int) -> list[Array]:
    """The regularised incomplete gamma functions P(k, x) = Σ_{j≥k} e⁻ˣ xʲ/j!, for k = 1…count."""
    if count == 1:
        return [-jnp.expm1(-x)]
    *terms, last = poisson_terms(x, count + 1)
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
    return _gamma(x, count), [term * dx for term in poisson_terms(x, count)]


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
            a = scaled_gaps(self.rates[i], gaps)
            moves += poisson_terms(a, q + 1)
            spreads += [self.variances[i] * share for share in _gamma(2 * a, 2 * q + 1)]
        A, Q = matern_patterns(self.orders)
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


# The filter for sums of Matérn processes, whose state is small, a time at a step.


_TILE = 16384


def _process(kernel: Kernel) -> MaternProcess:
    rates, orders = zip(*(chain.lags[0] for chain in kernel._markov()), strict=True)
    variances = [chain.variance for chain in kernel._markov()]
    return MaternProcess(jnp.stack(rates), jnp.stack(variances), orders)


def _one_way(process: MaternProcess, t: Array, residual: Array, noise: Array) -> Array:
    order = by_time(t, noise)
    return log_density(*process.steps(gaps(t[order])), noise[order], residual[order])


_both_ways = jax.custom_jvp(_one_way)


def _both_ways_jvp(primals: Any, tangents: Any) -> Any:
    # Matern12 has a corner at tied times, where the filter finds the slope on one side. Running
    # time backwards finds the other, and their mean is what the kernel itself reports.
    moving = jax.tree.map(lambda t: not isinstance(t, SymbolicZero), tangents)

    def value(moved: Any) -> Array:
        process, t, *data = eqx.combine(moved, primals)
        forwards = _one_way(process, t, *data)
        return (forwards + _one_way(process, -t, *data)) / 2 if moving[1] else forwards

    return jax.jvp(value, (eqx.filter(primals, moving),), (eqx.filter(tangents, moving),))


_both_ways.defjvp(_both_ways_jvp, symbolic_zeros=True)


def _least_jitter(A: Array, Q: Array, noise: Array) -> Array:
    A, Q, noise = jax.lax.stop_gradient((A, Q, noise))
    return least_jitter(lambda jitter: kalman_filter(A, Q, noise + jitter).factorises, Q[0, 0, 0])


class Smoothed(Conditioned):
    """The posterior of `Stepwise`: for each sorted time, what its past and its future say."""

    process: MaternProcess
    order: Array  # the rows of `centers`, by time
    residual: Float[Array, "n p"]  # this and the noise are in the order of `centers`
    noise: Float[Array, " n"]
    m: Float[Array, "n d p"]
    P: Float[Array, "n d d"]
    r: Float[Array, "n d p"]
    N: Float[Array, "n d d"]
    parts: tuple[int, ...] = eqx.field(static=True)  # those of the process that are predicted
    column: int = eqx.field(static=True)
    signed: bool = eqx.field(static=True)  # whether some noise may be negative, and so has no draws

    def _sorted(self) -> tuple[Array, Array]:
        return self.centers[self.order, self.column], self.noise[self.order] + self.jitter

    def _filter(self) -> Filter:
        t, noise = self._sorted()
        return kalman_filter(*self.process.steps(gaps(t)), noise)

    def restricted(self, kernel: Sum, indices: tuple[int, ...]) -> Self:
        return replace(self, parts=among(self.parts, kernel, indices))

    def moments(self, kernel: Kernel, X: Array) -> tuple[Array, Array]:
        kernel._markov()  # which refuses observations
        t, h = self._sorted()[0], self.process.readout(self.parts)
        ends = jnp.pad(t, 1, constant_values=(-jnp.inf, jnp.inf))

        def tile(x: Array) -> tuple[Array, Array]:
            # Step from the last time at or before x, and on to the next. Past either end the gap
            # is infinite, so A is zero and the neighbour drops out.
            i = jnp.searchsorted(t, x, side="right")
            before, after = jnp.maximum(i - 1, 0), jnp.minimum(i, len(t) - 1)
            A, Q = self.process.steps(x - ends[i])
            cross = times(h, times(A, self.P[before], A.mT) + Q)
            u = times(cross, self.process.steps(ends[i + 1] - x)[0].mT)
            mean = times(h, A, self.m[before]) + times(u, self.r[after])
            variance = times(cross, h.T) - times(u, self.N[after], u.mT)
            return mean[:, 0], variance[:, 0, 0]

        return map_rows(tile, X[:, self.column], _TILE)

    def _merged(self, X: Array) -> tuple[Array, Array, Array]:
        """The order of the data and then the queries by time, with those times and their noise."""
        t = jnp.concatenate([self.centers[:, self.column], X[:, self.column]])
        noise = jnp.pad(self.noise + self.jitter, (0, len(X)), constant_values=jnp.inf)
        order = by_time(t, noise)
        return order, t[order], noise[order]

    def covariance(self, kernel: Kernel, X: Array) -> Array:
        # For x before z it is h (I − P_z Ñ_z) F_z ⋯ F_x₊₁ P_x hᵀ, where F carries the filter's
        # mean over one step, and Ñ is what the later steps say.
        kernel._markov()  # which refuses observations
        (order, t, noise), n = self._merged(X), len(self.centers)
        f = kalman_filter(*self.process.steps(gaps(t)), noise)
        h, asked = self.process.readout(self.parts), order >= n
        (rows,) = jnp.nonzero(asked, size=len(X))
        F, restart = times(f.G, f.A), jnp.roll(asked, 1)[:, None, None]
        between = linear_recursion(jnp.where(restart, 0, F), jnp.where(restart, F, 0))[rows]
        A, N, cross = following(f.A)[rows], following(f.information()[0])[rows], times(h, f.P[rows])
        left = h - times(cross, A.mT, N, A)
        carried = linear_recursion(between, cross.mT * jnp.eye(len(X), dtype=t.dtype)[:, None])
        lower = times(left, carried)[:, 0]
        place = jnp.argsort(order[rows])
        return (lower + jnp.tril(lower, -1).T)[place][:, place]

    def sample(self, key: PRNGKeyArray, kernel: Kernel, X: Array, count: int) -> Array:
        if self.signed:
            return super().sample(key, kernel, X, count)
        # Matheron's rule: a prior draw, plus the posterior mean of the data less its own.
        kernel._markov()  # which refuses observations
        (order, t, _), (n, p) = self._merged(X), self.residual.shape
        prior_key, noise_key = jax.random.split(key)
        states = unsort(self.process.simulate(prior_key, t, count * p), order)
        normals = jax.random.normal(noise_key, (n, count * p), t.dtype)
        errors = safe_sqrt(self.noise + self.jitter)[:, None] * normals
        missed = jnp.tile(self.residual, count) - states[:n, 0] - errors
        f = self._filter()
        m, v = f.forward(missed[self.order])
        draws = replace(self, m=m, r=f.backward(v)[0]).moments(kernel, X)[0]
        draws += times(self.process.readout(self.parts), states[n:])[:, 0]
        return as_draws(draws, count)

    def solve(self, B: Float[Array, "n k"]) -> Float[Array, "n k"]:
        """(K + noise + jitter)⁻¹B."""
        f = self._filter()
        return unsort(f.backward(f.forward(B[self.order])[1])[1], self.order)

    def _explained(self, key: PRNGKeyArray, kernel: Kernel, values: Array) -> Array:
        if self.signed:
            raise ValueError(
                "Under StateSpace, sample_functions needs a likelihood that is log-concave. Use "
                "sample, or inference=Variational()."
            )
        return self.solve(with_noise(key, values, self.noise + self.jitter))


class Stepwise(Inference):
    """`StateSpace` for sums of Matérn kernels. It keeps its digits at tiny gaps without noise."""

    column: int = eqx.field(static=True)
    signed: bool = eqx.field(static=True, default=False)

    def _filter(self, kernel: Kernel, X: Array, noise: Array) -> tuple[Filter, Array]:
        order = by_time(t := X[:, self.column], noise)
        return kalman_filter(*_process(kernel).steps(gaps(t[order])), noise[order]), order

    def _evidence(self, kernel: Kernel, X: Array, residual: Array, noise: Array) -> Evidence:
        process = _process(kernel)
        density = _both_ways if 0 in process.orders else _one_way
        return Evidence(density(process, X[:, self.column], residual, noise))

    def _condition(self, kernel: Kernel, X: Array, residual: Array, noise: Array) -> Smoothed:
        process, order = _process(kernel), by_time(X[:, self.column], noise)
        A, Q = process.steps(gaps(X[order, self.column]))
        jitter = _least_jitter(A, Q, noise[order])
        f = kalman_filter(A, Q, noise[order] + jitter)
        m, v = f.forward(residual[order])
        (r, alpha), N = f.backward(v), f.information()[0]
        parts = tuple(range(len(process.orders)))
        data, passes = (process, order, residual, noise), (m, f.P, r, N)
        return Smoothed(
            X, unsort(alpha, order), jitter, *data, *passes, parts, self.column, self.signed
        )

    def _smoother(self, kernel: Kernel, X: Array, noise: Array) -> Smoother:
        f, order = self._filter(kernel, X, noise)
        u = times(f.P[:, :1], following(f.A).mT)  # the covariance of f with the next forecast

        def solve(B: Array) -> tuple[Array, Array]:
            m, v = f.forward(B[order])
            r, alpha = f.backward(v)
            return unsort(m[:, 0] + times(u, following(r))[:, 0], order), unsort(alpha, order)

        def variance() -> Array:
            return unsort(
                (f.P[:, :1, :1] - times(u, following(f.information()[0]), u.mT))[:, 0, 0], order
            )

        def log_det() -> Array:
            return unless(~f.factorises, jnp.sum(jnp.log(jnp.abs(f.s / noise[order]))))

        return Smoother(solve, variance, log_det)

    def _sample_prior(
        self, key: PRNGKeyArray, kernel: Kernel, X: Array, count: int, p: int
    ) -> Array:
        process, order = _process(kernel), jnp.argsort(X[:, self.column])
        draws = unsort(process.simulate(key, X[order, self.column], count * p)[:, 0], order)
        return as_draws(draws, count)

    def _leave_one_out(
        self, kernel: Kernel, X: Array, residual: Array, noise: Array
    ) -> tuple[Array, Array]:
        f, order = self._filter(kernel, X, noise)
        variance = jnp.where(f.factorises, 1 / f.information()[1], jnp.nan)
        error = f.backward(f.forward(residual[order])[1])[1] * variance[:, None]
        return unsort(error, order), unsort(variance, order)
